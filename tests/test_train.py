"""Runs: their folder, --eval, --resume, failures, and several processes."""

import json
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    build,
    evaluate_run,
    flags,
    read_csv,
    refused,
    script,
    tiny_config,
    tiny_data,
    toy_table,
    train_tiny,
    write_csv,
)
from PIL import Image, ImageDraw
from safetensors.torch import load_file
from sklearn.metrics import average_precision_score

import data_prep
import train
from socrel_kit import models
from socrel_kit.config import configure
from socrel_kit.data.scenes import Data, Scene
from socrel_kit.data.toy import toy_world
from socrel_kit.evaluation import metrics
from socrel_kit.evaluation.evaluate import fit_temperature, predict_logits
from socrel_kit.models import make_loader
from socrel_kit.runs.folder import load_model
from socrel_kit.util.errors import UserError

RESULTS = ["model.safetensors", "metrics.json", "predictions.csv", "history.csv"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return toy_table(tmp_path_factory.mktemp("tables") / "mes données")


def command(table, out, model="trgat", **settings):
    return ["--data", str(table), "--out", str(out), *flags(model, **{"epochs": 2} | settings)]


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "première run"
    train.main(command(table, out, dropout=0.1))
    return out


def contents(folder, names=None):
    return {name: (folder / name).read_bytes() for name in names or sorted(os.listdir(folder))}


def test_the_default_model_learns_the_toy_world():
    result = train.fit(configure(device="cpu"))
    assert result.metrics["test"]["accuracy"] > 90


@pytest.mark.parametrize("model", ["consor", "consor-visual"])
def test_consor_learns_what_a_pair_wears(model):
    """The relation is the pair's colour. A third person wears the other, so the photo's mean colour
    cannot tell which pair is which."""

    def scene(n):
        rng, photo = random.Random(n), Image.new("RGB", (96, 96), "grey")
        label, loner = rng.randrange(2), rng.randrange(3)
        boxes = [(32 * k + 2, 20, 32 * k + 30, 90) for k in range(3)]
        for k, box in enumerate(boxes):
            ImageDraw.Draw(photo).rectangle(box, ["red", "blue"][label != (k == loner)])
        found = Scene(str(n), lambda: photo, boxes)
        found.labels = {pair: 2 if loner in pair else label for pair in found.pairs}
        return found

    scenes = [scene(n) for n in range(80)]
    splits = {"train": scenes[:48], "val": scenes[48:56], "test": scenes[56:]}
    config = tiny_config(model, epochs=20, lr=3e-3)
    result = train.fit(config, data=Data(["friends", "family", "no relation"], splits))
    assert result.metrics["test"]["accuracy"] > 95  # always saying "no relation" gets 67


def test_the_run_folder(run):
    assert {"config.json", "last.pt", "report.png", *RESULTS} < set(os.listdir(run))
    config, scores = (json.loads((run / f"{n}.json").read_text()) for n in ("config", "metrics"))
    assert config["format"] == 5 and config["packages"]["torch"]
    header, *rows = read_csv(run / "predictions.csv")
    assert header == ["image", "a", "b", "label", *config["classes"]]
    assert len(rows) == scores["test"]["pairs"] and all(int(r[1]) < int(r[2]) for r in rows)
    precisions = [
        average_precision_score(
            [r[3] == c for r in rows], [float(r[header.index(c)]) for r in rows]
        )
        for c in {row[3] for row in rows}
    ]
    assert scores["test"]["mAP"] == pytest.approx(100 * sum(precisions) / len(precisions))
    _, *history = read_csv(run / "history.csv")
    assert [row[1] for row in history] == ["train", "train", "refit"]
    assert scores["val"]["mAP"] == max(float(row[3]) for row in history)


def test_frozen_pretrained_weights_are_named_and_not_stored(table, tmp_path):
    train.main(command(table, tmp_path, backbone="resnet18.a1_in1k", pretrained=True, epochs=1))
    assert not any("cnn" in name for name in load_file(tmp_path / "model.safetensors"))
    stored = json.loads((tmp_path / "metrics.json").read_text())["test"]
    del stored["near_duplicates"]  # which only training counts
    assert evaluate_run(tmp_path, {"device": "cpu"}).metrics["test"] == stored


def test_the_refit_starts_from_the_best_weights_and_changes_only_the_classifier():
    epochs = []
    config = tiny_config(finetune=True, average=0.5)
    model, _ = train_tiny(
        config, tiny_data(8), on_epoch_end=lambda _, checkpoint: epochs.append(dict(checkpoint))
    )
    best, refit = epochs[0]["best"], epochs[1]["weights"]
    changed = {name for name in refit if not torch.equal(refit[name], best[name])}
    assert changed - {"temperature"} == {"reasoner.classifier.weight", "reasoner.classifier.bias"}
    assert models.count_trainable(model) == models.count_trainable(build(config))  # unfrozen again


def test_the_loss_gets_class_weights_to_the_power_of_balance_and_then_of_one():
    data, config, given = tiny_data(20), tiny_config(balance=0.5, batch_size=20), []
    model = build(config)
    loss = model.loss
    model.loss = lambda out, labels, weights: given.append(weights) or loss(out, labels, weights)
    train_tiny(config, data, model=model)
    labels = torch.from_numpy(metrics.labels_of(data.splits["train"]))
    for weights, power in zip(given, (0.5, 1), strict=True):
        expected = labels.bincount() ** -float(power)
        torch.testing.assert_close(weights, expected / expected[labels].mean())


def test_the_learning_rate_warms_up_and_decays_and_starts_again_for_the_refit():
    config, rates = tiny_config(lr=0.01, warmup=0.5), []
    train_tiny(config, tiny_data(16), lambda _, x: rates.append([g["lr"] for g in x.param_groups]))
    cosine = [1, (1 + 0.5**0.5) / 2, 0.5, (1 - 0.5**0.5) / 2]
    expected = 2 * [0.01 * x for x in [0.5 * cosine[0], *cosine[1:]]]
    assert rates == [pytest.approx([x, x]) for x in expected]


def test_gradients_are_clipped_and_only_matrices_decay():
    norms = []

    def check(model, optimizer):
        gradients = [
            p.grad for g in optimizer.param_groups for p in g["params"] if p.grad is not None
        ]
        norms.append(torch.nn.utils.get_total_norm(gradients).item())
        for group in optimizer.param_groups:
            assert all(group["weight_decay"] == 0.3 * (p.ndim > 1) for p in group["params"])

    train_tiny(tiny_config(clip_grad=0.01, weight_decay=0.3), tiny_data(4), check)
    assert norms == pytest.approx([0.01, 0.01], rel=1e-3)


def test_the_best_weights_are_the_ema_of_those_after_each_step():
    name, raw = "reasoner.classifier.weight", []
    config = tiny_config(average=0.2, batch_size=1, refit_epochs=0, lr=0.01)
    _, checkpoint = train_tiny(
        config,
        tiny_data(5),
        lambda model, _: raw.append(model.get_parameter(name).detach().clone()),
    )
    expected = raw[0]
    for decay, weights in zip(
        [0, 1 / 10, 2 / 11, 0.2, 0.2], [*raw[1:], checkpoint["weights"][name]]
    ):
        expected = decay * expected + (1 - decay) * weights
    torch.testing.assert_close(checkpoint["best"][name], expected)


def test_the_temperature_is_that_of_the_validation_logits(run):
    model, config, _ = load_model(run)
    scenes = data_prep.load(config).splits["val"]
    labels = torch.from_numpy(metrics.labels_of(scenes))
    logits = predict_logits(model, scenes, make_loader(config))
    assert 1 != model.temperature == fit_temperature(logits, labels, len(scenes))
    torch.testing.assert_close(model.probabilities(logits), (logits / model.temperature).softmax(1))


def test_the_seed_decides_the_result(table, run, tmp_path):
    train.main(command(table, tmp_path / "same", dropout=0.1))
    train.main(command(table, tmp_path / "other", dropout=0.1, seed=1))
    assert contents(tmp_path / "same", RESULTS) == contents(run, RESULTS)
    assert contents(tmp_path / "other", RESULTS[:1]) != contents(run, RESULTS[:1])


@pytest.mark.parametrize("model", ["trgat", "consor"])
def test_stopped_before_any_write_it_resumes_to_the_same_end(model, table, tmp_path, monkeypatch):
    extra = dict(refit_epochs=2, epochs=1, dropout=0.1) if model == "trgat" else {}
    train.main(command(table, tmp_path / "whole", model, **extra))
    replace, stops = Path.replace, 0

    def stop_at_a_write(temporary, path):
        nonlocal allowed
        allowed -= path.parent.name == "cut"
        if allowed < 0:
            raise KeyboardInterrupt
        return replace(temporary, path)

    monkeypatch.setattr(Path, "replace", stop_at_a_write)
    for allowed in (0, 1, 3, 4, 3, 2, 6, 99):  # noqa: B007
        try:
            train.main([*command(table, tmp_path / "cut", model, **extra), "--resume"])
        except SystemExit:
            stops += 1
    assert stops == 7 and contents(tmp_path / "cut", RESULTS) == contents(
        tmp_path / "whole", RESULTS
    )


def test_killed_outright_it_resumes_to_the_same_end(table, run, tmp_path):
    args = [sys.executable, ROOT / "train.py", *command(table, tmp_path, dropout=0.1)]
    with subprocess.Popen(args, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while not (tmp_path / "last.pt").exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert not (tmp_path / "metrics.json").exists()
    train.main(["--resume", "--out", str(tmp_path)])
    assert contents(tmp_path, RESULTS) == contents(run, RESULTS)


def test_a_run_is_never_overwritten(table, run, tmp_path, monkeypatch, capsys):
    before = contents(run)
    assert "--resume" in refused(capsys, train.main, *command(table, run))
    assert "epochs=2, not 5" in refused(capsys, train.main, "--resume", "--out", run, "--epochs", 5)
    assert "holds a run" in refused(capsys, train.main, "--eval", run, "--out", run)
    fewer = write_csv(table.with_name("fewer.csv"), read_csv(table)[:-1])
    assert "data changed" in refused(capsys, train.main, "--resume", "--out", run, "--data", fewer)
    assert contents(run) == before
    monkeypatch.chdir(tmp_path)
    for resume in ([], [], ["--resume"]):
        train.main(["--data", str(table), *flags(epochs=1), *resume])
    assert sorted(os.listdir("runs")) == ["trgat-pairs", "trgat-pairs-2"]


def test_a_moved_run_evaluates_other_data_and_keeps_its_own_results(table, run, tmp_path):
    moved = Path(shutil.copytree(run, tmp_path / "moved"))
    header, *rows = read_csv(table)
    train.main(["--eval", str(moved), "--device", "cpu", "--out", str(tmp_path / "again")])
    assert contents(tmp_path / "again", ["predictions.csv"]) == contents(run, ["predictions.csv"])
    rows = [row for row in rows if row[-2:] == ["no relation", "test"]]  # one class, one split
    result = evaluate_run(moved, {"data": write_csv(table.with_name("b.csv"), [header, *rows])})
    expected = [r[4:] for r in read_csv(run / "predictions.csv") if r[3] == "no relation"]
    assert result.metrics["test"]["pairs"] == len(expected)
    assert result.metrics["test"]["recall"]["no relation"] is not None
    assert contents(moved) == contents(run)


def test_eval_on_a_table_without_splits_scores_only_photos_that_are_new(table, run):
    unsplit = write_csv(table.with_name("unsplit.csv"), [row[:-1] for row in read_csv(table)])
    scenes = evaluate_run(run, {"data": unsplit}).data.splits["test"]
    assert {x.name for x in scenes} == {row[0] for row in read_csv(table) if row[-1] == "test"}


def test_eval_refuses_another_level_or_unknown_classes(table, run, capsys):
    assert "level=fine, not coarse. --eval takes that from the run" in refused(
        capsys, train.main, "--eval", run, "--level", "coarse"
    )
    header, *rows = read_csv(table)
    other = write_csv(table.with_name("c.csv"), [header, [*rows[0][:-2], "rivals", "test"]])
    assert "rivals" in refused(capsys, train.main, "--eval", run, "--data", other)


def test_a_non_finite_loss_keeps_the_last_good_state(table, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(train, "get_lr", lambda c, step, total: 1e30 if step >= total / 2 else 1e-3)
    assert "not finite" in refused(capsys, train.main, *command(table, tmp_path))
    state = torch.load(tmp_path / "last.pt", weights_only=True)
    assert len(state["history"]) == 1 and all(x.isfinite().all() for x in state["weights"].values())
    assert evaluate_run(tmp_path, {}).metrics["test"]["pairs"] > 0


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_loading_a_run_executes_nothing_from_it(run, tmp_path, capsys):
    copy = Path(shutil.copytree(run, tmp_path / "copy"))
    torch.save({"weights": Trap(tmp_path / "ran")}, copy / "last.pt")
    assert "last.pt is damaged" in refused(capsys, train.main, "--resume", "--out", copy)
    assert not (tmp_path / "ran").exists()
    text = (copy / "config.json").read_text()
    (copy / "config.json").write_text(text.replace("test_resnet", "local-dir:elsewhere"))
    assert "unknown backbone" in refused(capsys, train.main, "--eval", copy)
    (copy / "config.json").write_text(text.replace('"format": 5', '"format": 6'))
    assert "newer socrel" in refused(capsys, train.main, "--eval", copy)


def test_mistakes_in_settings_come_together(capsys):
    message = refused(
        capsys, train.main, "--set", "epocs=3", "lr=fast", "side=both", "dropout=1", "dim=-4"
    )
    for text in (
        "Did you mean epochs?",
        "lr=fast: expected a number",
        "shared, separate",
        "below 1",
        "above 0",
    ):
        assert text in message
    assert "Did you mean consor?" in refused(capsys, train.main, "--model", "ConSor2")
    assert "one size only" in refused(capsys, train.main, "--set", "backbone=vit_base_patch16_224")
    assert "KEY=VALUE" in refused(capsys, train.main, "--set", "lr")
    assert "not available" in refused(capsys, train.main, "--device", "cuda:99")


@pytest.mark.parametrize(("model", "name"), [("trgat", "resnet18.a1_in1k"), ("consor", "ViT-B-32")])
def test_a_model_that_cannot_be_downloaded_is_named(model, name, tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    done = script("train.py", "--model", model, "--device", "cpu", cwd=tmp_path, env=offline)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert name in done.stderr and "local copy" in done.stderr
    assert not (tmp_path / "runs").exists()


def test_users_text_stays_text(tmp_path):
    classes = ["=1+1", "$\\frac$", "_x", "@home", "no relation"]
    train.main(command(toy_table(tmp_path, classes=classes), tmp_path / "run", epochs=1))
    header, *rows = read_csv(tmp_path / "run" / "predictions.csv")
    assert "'=1+1" in header and not any(cell[0] in "=@" for row in rows for cell in row)


def test_spawned_workers_load_the_same_batches(table):
    config = tiny_config(data=str(table))
    groups = [data_prep.load(config).splits["train"][:2], toy_world(2).splits["train"]]
    expected, before = (
        list(make_loader(config)(groups, "", "0")),
        multiprocessing.get_start_method(),
    )
    multiprocessing.set_start_method("spawn", force=True)
    try:
        loaded = list(make_loader(tiny_config(workers=1))(groups, "", "0"))
    finally:
        multiprocessing.set_start_method(before, force=True)
    torch.testing.assert_close(
        *([(b.images, b.boxes, y) for b, y in x] for x in (loaded, expected))
    )


def torchrun(*args):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", "2"]
    local = ["--standalone", "--local-addr", "127.0.0.1"]
    done = subprocess.run(
        [*launch, *local, *map(str, args)], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_two_processes_compute_one_processs_gradient_and_scores(tmp_path):
    from two_processes import gradients_and_logits

    torchrun(ROOT / "tests" / "two_processes.py", tmp_path)
    expected = gradients_and_logits()
    for rank in (0, 1):
        torch.testing.assert_close(
            torch.load(tmp_path / f"{rank}.pt"), expected, rtol=1e-3, atol=1e-5
        )


def test_torchrun_writes_one_whole_run(table, run, tmp_path):
    printed = torchrun(ROOT / "train.py", *command(table, tmp_path, batch_size=5))
    assert printed.count("saved in") == 1
    ours, theirs = (read_csv(folder / "predictions.csv") for folder in (tmp_path, run))
    assert [row[:4] for row in ours] == [row[:4] for row in theirs]
    assert load_model(tmp_path)[2] == ours[0][4:]


def test_a_photo_that_breaks_during_training_is_a_users_error(tmp_path):
    config = tiny_config(data=str(toy_table(tmp_path)), workers=1)
    data = data_prep.load(config)
    data.splits["train"][0].source.unlink()
    with pytest.raises(UserError, match=r"^\S.*no such photo\.$"):
        train.fit(config, data=data)


@pytest.mark.parametrize(
    ("settings", "kept"), [({"settle": 0}, 0), ({"settle": 0.7}, 1), ({"select": "last"}, 2)]
)
def test_which_epoch_is_kept(settings, kept, monkeypatch):
    scores = iter([90, 60, 50])
    monkeypatch.setattr(train, "validate", lambda *_: {"mAP": next(scores), "accuracy": 0})
    config, weights = tiny_config("consor-visual", epochs=3, average=0, **settings), []
    model, _ = train_tiny(
        config, tiny_data(4), on_epoch_end=lambda _, x: weights.append(x["weights"])
    )
    torch.testing.assert_close(models.stored_weights(model), weights[kept], rtol=0, atol=0)
