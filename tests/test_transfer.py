"""--init, --limit, and the cross-validation of a small table."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import evaluate_run, flags, read_csv, refused, tiny_config, toy_table, write_csv

import data_prep
import predict
import train
from socrel_kit import transfer
from socrel_kit.data.toy import CLASSES
from socrel_kit.evaluation import crossval
from socrel_kit.runs.folder import load_model, read_run
from socrel_kit.runs.parent import configure_from
from socrel_kit.runs.writer import RunWriter
from socrel_kit.util import logistic
from socrel_kit.util.errors import UserError

BOXES = [(10, 10, 80, 150), (70, 20, 150, 160), (140, 15, 210, 150)]
MODELS = ["socrel", "trgat", "consor", "gr2n", "trgat-boxes"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A parent of each kind, trained on the first 12 of 32 photos."""
    folder = tmp_path_factory.mktemp("transfer")
    header, *rows = read_csv(toy_table(folder, 32))
    is_first = [int(row[0].split()[1].split(".")[0]) < 12 for row in rows]
    for name, wanted in ("first.csv", True), ("rest.csv", False):
        write_csv(folder / name, [header, *(x for x, y in zip(rows, is_first) if y == wanted)])
    for model in MODELS:
        train.fit(tiny_config(model, data=folder / "first.csv"), folder / model)
    return folder


@pytest.fixture(autouse=True)
def at_home(home, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(home, tmp_path / "home"))


def variant(source="rest.csv", names=None, split=True, name="mine.csv"):
    """A table with its classes renamed, or left unlabelled, and perhaps with no split."""
    header, *rows = read_csv(source)
    rows = [[*row[:-2], (names or {}).get(row[-2], row[-2]), row[-1]] for row in rows]
    return str(write_csv(name, [row if split else row[:-1] for row in [header, *rows]]))


def log_odds(run, classes):
    predictor = predict.Predictor(run, "cpu")
    p = predictor("fête 0.png", BOXES).probabilities
    logits = np.log(p[:, [predictor.classes.index(name) for name in classes]])
    return (logits - logits.mean(1, keepdims=True)) * float(predictor.model.temperature)


@pytest.mark.parametrize("model", MODELS)
def test_a_class_of_the_same_name_carries_over(model, monkeypatch):
    """In another order and spelling, beside a new class, and through two generations."""
    monkeypatch.setattr(transfer, "STRENGTHS", (1e7, 1e7, 3.0))
    monkeypatch.setattr(logistic, "FOLDS", 99)  # too few photos to choose a weaker one
    table = variant(names={"no relation": "No_Relation", "couple": "a new one", "colleagues": ""})
    frozen = {} if model == "socrel" else {"lr": 1e-12}
    train.fit(configure_from(model, table, **frozen), "child")
    train.fit(configure_from("child", variant("first.csv", name="back.csv")), "grandchild")
    assert read_run(Path("child")).classes == ["a new one", "family", "friends", "No_Relation"]
    temperature = float(load_model(Path(model))[0].temperature)
    expected = log_odds(model, ["family", "friends", "no relation"]) / temperature
    shutil.rmtree(model)  # a run is whole without its parent
    found = log_odds("child", ["family", "friends", "No_Relation"])
    np.testing.assert_allclose(found, expected, atol=2e-3)
    temperature = float(load_model(Path("child"))[0].temperature)
    found = log_odds("grandchild", ["family", "friends", "no relation"])
    np.testing.assert_allclose(found, expected / temperature, atol=2e-3)


def test_a_few_labels_move_a_known_class_only_if_held_out_photos_gain():
    x, photo = torch.randn(200, 3), torch.arange(200) // 5
    prior = 4 * torch.stack([x[:, 0], -x[:, 0]], dim=1)
    agreeing = torch.multinomial(prior.softmax(1), 1)[:, 0]

    def accuracy_and_size(labels):
        pairs = logistic.LabelledPairs([x], prior, labels, torch.ones(200), photo, True)
        weight, bias, _ = transfer.solve_residual(pairs, torch.tensor([False, False]), 3)
        return (pairs.logits(weight, bias).argmax(1) == labels).float().mean(), weight.abs().max()

    assert accuracy_and_size(agreeing)[1] < 0.005
    assert accuracy_and_size((x[:, 1] > 0).long())[0] > 0.7  # the parent has a half


def test_a_new_class_is_learned_from_one_example():
    header, *rows = read_csv("rest.csv")
    n = next(n for n, row in enumerate(rows) if row[-1] == "train")
    rows[n][-2] = "twins"
    result = train.fit(configure_from("socrel", str(write_csv("mine.csv", [header, *rows]))), "run")
    predictor, column = predict.Predictor("run"), result.data.classes.index("twins")
    scenes = result.data.splits["train"]
    found = predictor([x.source for x in scenes], [x.boxes for x in scenes])
    p = np.concatenate([x.probabilities[:, column] for x in found])
    assert p[0] > np.percentile(p, 90)


def test_the_steps_decay_towards_the_parent():
    def distance(init_decay):
        config = configure_from("trgat-boxes", "rest.csv", epochs=3, init_decay=init_decay)
        weight = train.fit(config).model.node_mlp[0].weight
        return (weight - load_model(Path("trgat-boxes"))[0].node_mlp[0].weight).norm()

    assert 0 < distance(100) < distance(0) / 5


def test_the_command_takes_the_parents_settings_and_resumes(capsys, monkeypatch):
    command = ["--init", "trgat", "--data", "rest.csv", "--epochs", "2"]
    train.main([*command, "--out", "whole"])
    assert "trgat alone" in capsys.readouterr().out
    run = read_run(Path("whole"))
    assert run.config.dim == 16 and "init=trgat" in run.name
    save = RunWriter.save_checkpoint
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RunWriter, "save_checkpoint", lambda *args: (save(*args), 1 / 0))
        train.main(command)
    train.main([*command, "--resume"])
    assert read_csv("runs/trgat-rest/predictions.csv") == read_csv("whole/predictions.csv")
    assert "depend on that" in refused(capsys, train.main, *command, "--set", "layers=1")
    assert "not consor" in refused(capsys, train.main, *command, "--model", "consor")
    train.main([*command, "--seed", "0", "1", "--out", "seeds"])
    shutil.copy("whole/model.safetensors", "trgat")
    assert "has changed" in refused(capsys, train.main, *command, "--resume")
    assert "has changed" in refused(capsys, train.main, *command, "--seed", 0, 1, "--out", "seeds")


def test_a_photo_that_the_parent_saw_is_never_scored():
    everything = variant("pairs.csv", split=False)
    result = train.fit(configure_from("socrel", everything), "child")
    test = result.metrics["test"]
    assert (test["photos_seen"], test["photos"], test["reference"]["photos"]) == (9, 23, 23)
    train.fit(configure_from("socrel", "rest.csv"), "other")
    shutil.rmtree("socrel")
    test = evaluate_run("other", {"data": everything}).metrics["test"]
    assert (test["photos_seen"], test["photos"]) == (9 + 15, 3 + 5)
    with pytest.raises(UserError, match="already seen every photo"):
        train.fit(configure_from("child", everything))


def test_a_small_table_is_cross_validated_by_whole_groups(capsys, monkeypatch):
    header, *rows = read_csv(variant(split=False))
    shutil.copy("fête 12.png", "copy.png")
    rows += [["copy.png", *row[1:]] for row in rows if row[0] == "fête 12.png"]
    write_csv("mine.csv", [header, *rows])
    fitted, prepare, predict_logits = [], crossval.prepare_model, crossval.predict_logits

    def spy_on_fit(model, config, scenes, *args):
        fitted.append({x.name for x in scenes})
        return prepare(model, config, scenes, *args)

    def spy_on_scoring(model, scenes, loader):
        assert fitted[-1].isdisjoint(x.name for x in scenes)
        return predict_logits(model, scenes, loader)

    monkeypatch.setattr(crossval, "prepare_model", spy_on_fit)
    monkeypatch.setattr(crossval, "predict_logits", spy_on_scoring)
    train.main(["--data", "mine.csv", "--out", "run", *flags("socrel")])
    assert "5-fold cross-validation" in capsys.readouterr().out
    assert len(fitted) == 5 and all(("copy.png" in x) == ("fête 12.png" in x) for x in fitted)
    scores, before = (
        json.loads(Path("run/metrics.json").read_text()),
        read_csv("run/predictions.csv"),
    )
    assert list(scores) == ["val", "test"] and scores["test"]["photos"] == 21
    assert len(before) == 1 + len(rows) and load_model(Path("run"))[0].photos == 21
    train.main(["--resume", "--out", "run"])
    assert read_csv("run/predictions.csv") == before
    assert "already seen" in refused(capsys, train.main, "--eval", "run")
    assert not train.fit(tiny_config("trgat-boxes", data="mine.csv")).data.folds


def test_a_run_of_format_4_keeps_its_drawn_split(monkeypatch):
    table = variant(split=False)
    with monkeypatch.context() as patch:
        patch.setattr(data_prep.ReaderRules, "small_table", 0)
        before = train.fit(tiny_config("socrel", data=table), "run")
    stored = json.loads(Path("run/config.json").read_text())
    Path("run/config.json").write_text(json.dumps(stored | {"format": 4, "reader": 3}))
    after = train.fit(tiny_config("socrel", data=table), "run", resume=True)
    assert after.metrics["test"]["photos"] == before.metrics["test"]["photos"] < 5
    np.testing.assert_array_equal(after.probabilities, before.probabilities)


def test_a_limit_draws_the_same_photos_for_every_model_and_seed(capsys):
    def photos(model, limit, seed=0):
        config = tiny_config(model, data="pairs.csv", limit=limit, seed=seed)
        data = train.fit(config, f"runs/{model}-{limit}").data
        assert len(data.splits["test"]) == 8
        return {scene.name for scene in data.splits["train"]}

    five = photos("socrel", 5)
    assert len(five) == 5 and five == photos("trgat-boxes", 5, 1) and five < photos("socrel", 9)
    assert len(photos("socrel", 99)) == 16
    train.main(["--compare", "runs"])
    printed = capsys.readouterr().out
    assert "limit=5" in printed and "training data" not in printed and "other test" not in printed


def test_the_shipped_model_is_scored_beside_a_small_table(capsys):
    names = dict(zip(CLASSES, ["friends", "family", "couple", "professional", "no relation"]))
    table = variant("first.csv", names, split=False)
    train.main(["--model", "socrel", "--data", table, "--out", "scratch"])
    assert "socrel-pisc alone" in capsys.readouterr().out
    train.main(["--init", "socrel-pisc", "--data", table, "--out", "warm"])
    assert "dropped: commercial" in " ".join(capsys.readouterr().out.split())
    a, b = (json.loads(Path(x, "metrics.json").read_text())["test"] for x in ("scratch", "warm"))
    assert a["reference"] == b["reference"] and b["reference"]["photos"] == 12


def test_merged_classes_are_traced_to_the_parents():
    parents = torch.arange(60) % 4
    p = (3 * torch.eye(4)[parents] + torch.randn(60, 4)).softmax(1)
    labels = torch.tensor([0, 1, 0, 2])[parents]
    found = transfer.class_given_parents(p, labels, torch.ones(60), torch.zeros(3, 4))
    torch.testing.assert_close(found, torch.eye(3)[[0, 1, 0, 2]].T, atol=0.1, rtol=0)
