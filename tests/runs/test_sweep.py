"""Several seeds, and the papers' tables, from one command."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    flags,
    read_csv,
    refused,
    small,
    tiny_config,
    toy_table,
    train_tiny,
    write_csv,
)

import socrel
import train
from socrel_kit import models
from socrel_kit.config import configure
from socrel_kit.data.toy import CLASSES, toy_world
from socrel_kit.evaluation.paper_report import TABLES, plan_table
from socrel_kit.models import make_collator
from socrel_kit.pretrained.cache import DiskCache
from socrel_kit.pretrained.detector import Detector
from socrel_kit.runs.writer import RunWriter

INPUTS = ROOT / "tests/stored_runs/inputs"
PLUGIN = (INPUTS / "mine.py").read_text()
TINY = flags(epochs=2)[2:]


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toy_table(tmp_path / "data", 16)


def command(*words, tiny=TINY):
    return ["--data", "data/pairs.csv", *map(str, words), *tiny]


def count_epochs(monkeypatch, stop_at=None):
    done, save_checkpoint = [], RunWriter.save_checkpoint

    def counted(run, checkpoint):
        if len(done) == stop_at:
            done.append("stopped")
            raise KeyboardInterrupt
        done.append(run.config)
        save_checkpoint(run, checkpoint)

    monkeypatch.setattr(RunWriter, "save_checkpoint", counted)
    return done


def add_table(monkeypatch, **recipes):
    rows = [{"title": title, "recipe": recipe} for title, recipe in recipes.items()]
    monkeypatch.setitem(TABLES, "ours", {"title": "Ours", "against": "a", "rows": rows})


def scores(path):
    return [row[:-1] for row in read_csv(path)]  # all but the minutes


def test_an_interrupted_table_goes_on_to_the_same_end(monkeypatch, capsys):
    table = command("--table", "trgat-3", "--seed", 0, 1)
    train.main([*table, "--out", "whole"])
    said = capsys.readouterr().out
    assert said.index("expected time") < said.index("run 1 of 8")
    assert Path("whole/trgat-3.md").read_text("utf-8").split("\n\n![")[0] in said

    epochs = count_epochs(monkeypatch, stop_at=10)  # in the fourth run's second epoch
    with pytest.raises(SystemExit):
        train.main([*table, "--out", "cut"])
    assert not Path("cut/trgat-3.md").exists()
    train.main([*table, "--out", "cut"])
    assert "8 runs in cut, of which 3 are finished" in capsys.readouterr().out
    assert len(epochs) - 1 == 6 * 3 + 2 * 2  # no epoch twice; GAT's row has no refit
    assert scores("cut/trgat-3.csv") == scores("whole/trgat-3.csv")

    header, *rows = read_csv("cut/trgat-3.csv")
    rows = {row[0]: dict(zip(header, row)) for row in rows}
    assert [row["paper"] for row in rows.values()] == ["77.4", "78.2", "78.1", "69.3"]
    own = [
        json.loads(x.read_bytes())["test"]["mAP"] for x in Path("cut").glob("gat*/*/metrics.json")
    ]
    assert float(rows["GAT"]["ours"]) == pytest.approx(sum(own) / 2, abs=1e-3)
    gap = float(rows["GAT"]["ours"]) - float(rows["2 layers"]["ours"])
    assert float(rows["GAT"]["difference"]) == pytest.approx(gap, abs=2e-3)
    assert "the paper's mAP on PISC fine" in said and Path("cut/trgat-3.png").exists()


def test_rows_and_tables_that_share_a_recipe_train_it_once(monkeypatch):
    add_table(monkeypatch, a="trgat layers=2", b="trgat", c="trgat layers=1")
    epochs = count_epochs(monkeypatch)
    train.main(command("--table", "ours", "--out", "T"))
    assert [config.layers for config in epochs] == [2, 2, 2, 1, 1, 1]
    assert "seeds' part is unknown" in Path("T/ours.md").read_text("utf-8")
    train.main(command("--table", "trgat-3", "--out", "T"))
    assert {config.layers for config in epochs[6:]} == {3}


def test_a_table_of_consor_with_models_that_read_different_settings():
    both = small("gr2n") | small("consor")
    train.main(command("--table", "consor-3", tiny=["--set", *(f"{k}={both[k]}" for k in both)]))
    header, *rows = read_csv("runs/tables-pairs-fine/consor-3.csv")
    assert [row[1].split()[0] for row in rows] == ["pairwise", "gr2n", "consor"]
    assert rows[-1][header.index("paper_trainable_millions")] == "20.0"


def test_each_seed_is_the_run_that_it_would_be_alone(capsys):
    train.main(command("--seed", 0, 1, 1, "--out", "S"))
    assert "interval over test photos and seeds" in capsys.readouterr().out
    assert sorted(path.name for path in Path("S").iterdir()) == ["seed-0", "seed-1"]
    train.main(command("--seed", 1, "--out", "alone"))
    first, second, alone = (
        read_csv(f"{x}/predictions.csv") for x in ("S/seed-0", "S/seed-1", "alone")
    )
    assert first != second == alone

    def refusal(*words):
        return refused(capsys, train.main, *words)

    assert "lr=0.0005, not 0.1" in refusal(*command("--seed", 0, 2, "--out", "S"), "lr=0.1")
    assert "Repeat the command" in refusal("--resume", "--out", "S")
    assert "single run" in refusal(*command("--seed", 0, 1, "--out", "alone"))
    write_csv("data/pairs.csv", read_csv("data/pairs.csv")[:-1])
    assert "data changed" in refusal(*command("--seed", 0, 2, "--out", "S"))
    assert not Path("S/seed-2").exists()


def test_an_edited_plugin_never_reports_its_old_scores(registry, capsys, monkeypatch):
    sweep = command("--plugin", "mine.py", "--model", "mine", "--seed", 0, 1, "--out", "S")
    Path("mine.py").write_text(PLUGIN)
    train.main(sweep)
    epochs = count_epochs(monkeypatch)
    Path("mine.py").write_text(PLUGIN.replace("graph):\n", 'graph):\n        """Why."""  # How.\n'))
    train.main(sweep)
    assert not epochs and "note" not in capsys.readouterr().err
    for old, new in ("0.5", "0.6"), ("SCALE * edges", "SCALE + edges"):
        Path("mine.py").write_text(PLUGIN.replace(old, new))
        assert "code has changed since S/seed-0, S/seed-1" in refused(capsys, train.main, *sweep)


def test_an_edit_to_the_papers_code_stops_a_table(capsys, monkeypatch):
    add_table(monkeypatch, a="trgat")
    train.main(command("--table", "ours"))
    monkeypatch.setattr(socrel, "box_gaps", lambda boxes: 0 * socrel.union_boxes(boxes))
    assert "code has changed" in refused(capsys, train.main, *command("--table", "ours"))


def test_a_sweep_of_an_earlier_release_goes_on_with_a_note(registry, capsys):
    shutil.copytree(ROOT / "tests/stored_runs/format2-sweep", "S")
    before = Path("S/seed-0/config.json").read_bytes()
    Path("mine.py").write_text(PLUGIN)
    tiny = flags(backbone="resnet18.a1_in1k", pretrained=True)[2:]
    words = ["--plugin", "mine.py", "--model", "mine", "--seed", "0", "1", "--out", "S", "--data"]
    for _ in range(2):
        train.main([*words, str(INPUTS / "format2-halfway-table/sweep.csv"), *tiny])
        assert "S/seed-0 was stored by an earlier release" in capsys.readouterr().err
    assert (
        Path("S/seed-1/metrics.json").exists()
        and Path("S/seed-0/config.json").read_bytes() == before
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--table trgat-3 --set layers=1", "differ in layers"),
        ("--table consor-4 --set classifier=linear", "differ in classifier"),
        ("--table trgat-3 --model gat", "differ in model"),
        ("--table trgat-3 --set side=none", "no row of this table reads side"),
        ("--table trgat-4", "trgat-3"),
        ("--table trgat-3 --seed 0 -1", "0 or more"),
        ("--table trgat-3 --out .", "trgat-3.md exists"),
        ("--against trgat", "needs --compare"),
        ("--eval trgat-pisc --mistakes 3", "needs --out"),
    ],
)
def test_what_is_refused_before_any_training(words, cause, capsys):
    shutil.copy("data/pairs.csv", "trgat-3.md")
    assert cause in refused(capsys, train.main, *words.split())
    assert not Path("runs").exists()


@pytest.mark.parametrize("preset", ["paper", "laptop"])
@pytest.mark.parametrize("name", TABLES)
def test_every_table_can_be_planned(name, preset):
    table = TABLES[name]
    rows, _ = plan_table(name, {"data": "pipa", "preset": preset}, [0], "T")
    assert table["against"] in [row["title"] for row in table["rows"]]
    shared = 2 if name == "consor-fig5" else 0  # the whole model stands in each of its three charts
    assert len({folder for [folder] in rows}) == len(rows) - shared


def behaviour(recipe):
    """What a tiny model of this row answers after training: its settings must change that."""
    name, *words = recipe.split()
    settings = dict(word.split("=") for word in words)
    config, data = tiny_config(name, **settings), toy_world(2)
    data.splits["val"] = scenes = data.splits["train"]
    if config.memory == "objects":
        Detector(torch.device("cpu")).add_objects(scenes[:1], DiskCache(0))
        assert scenes[0].objects[0] == (0, 0, 1, 1)
        scenes[1].objects = [(0.0, 0.0, 1.0, 1.0), (0.1, 0.2, 0.4, 0.9)]
    model, checkpoint = train_tiny(config, data)
    models.load_weights(model, checkpoint.get("weights", checkpoint["best"]))  # the refit's too
    logits = model.eval()(make_collator(config)(scenes)[0]).logits
    assert logits.isfinite().all()
    return str(logits.tolist())


@pytest.mark.parametrize("name", [name for name in TABLES if name != "consor-5"])
def test_each_row_of_a_table_runs_and_is_a_different_model(name):
    # The rows that only name another CLIP are left to test_consor.py.
    recipes = {row["recipe"] for row in TABLES[name]["rows"] if "clip=" not in row["recipe"]}
    assert len(set(map(behaviour, recipes))) == len(recipes)


def test_vit_and_bert_change_only_the_encoders():
    def build(**settings):
        config = configure("consor", "pisc", preset="paper", device="cpu", **settings)
        return models.build(config, CLASSES, torch.device("cpu"))

    clip, plain = build(pretrained=False), build(encoders="vit-bert", pretrained=False)
    assert models.count_trainable(plain.cir) == models.count_trainable(clip.cir)
    wider_text, image_embedding = (
        5 * 256 * 192,
        768 * 512,
    )  # BERT is 256 wider, and ViT has no projection
    assert (
        models.count_trainable(plain) == models.count_trainable(clip) + wider_text + image_embedding
    )
    stored = build(encoders="vit-bert", pretrained=False, joint_width=768)
    assert round(models.count_trainable(stored) / 1e6, 1) == 20.3  # as earlier releases built it
