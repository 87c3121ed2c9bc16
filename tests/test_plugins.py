"""A user's own model, as docs/own-model.md builds it, and the settings that a model reads."""

import ast
import json
import re
import shlex
import shutil
from dataclasses import fields
from graphlib import TopologicalSorter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    evaluate_run,
    flags,
    read_csv,
    refused,
    script,
    small,
    tiny_config,
    tiny_model,
    toy_table,
)

import predict
import socrel
import train
from socrel_kit import models
from socrel_kit.config import configure, settings_read
from socrel_kit.data.toy import CLASSES, toy_world
from socrel_kit.evaluation import compare
from socrel_kit.models import MODELS, make_collator, register
from socrel_kit.rivals import TRGATOrRival
from socrel_kit.runs.folder import load_model, read_run
from socrel_kit.settings import Config
from socrel_kit.util.errors import UserError

PAGE = (ROOT / "docs" / "own-model.md").read_text(encoding="utf-8")
CODE = "\n\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.S))
pytestmark = pytest.mark.usefixtures("registry")


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(CODE)
    return toy_table(tmp_path / "data")


def in_a_cell(code=CODE):
    exec(code, {"__name__": "__main__"})


def test_the_pages_commands_end_in_a_row_for_each(table, capsys):
    [commands] = re.findall(r"```sh\n(.*?)```", PAGE, re.S)
    for line in commands.splitlines():
        capsys.readouterr()
        tiny = [] if "--compare" in line else ["--data", str(table), *flags()[2:]]
        train.main([*shlex.split(line)[2:], *tiny])
    scores, differences = capsys.readouterr().out.split("| minus `trgat")
    names = re.findall(r"`(\w+) .*?(mix=0.2)?`", scores)
    assert differences.count("`mine") == 2 and Path("differences.png").exists()
    assert sorted(names) == [("mine", ""), ("mine", "mix=0.2"), ("trgat", "")]
    assert len({path.read_text() for path in Path("runs").rglob("predictions.csv")}) == 7
    assert read_run(Path("runs/less")).config.lr == 3e-3  # and not the laptop preset's


@pytest.mark.parametrize("name", ["mine", "sum", "distance"])
def test_a_cells_class_trains_resumes_evaluates_and_predicts(name, table, monkeypatch):
    in_a_cell()
    config = tiny_config(name, data=str(table), epochs=2)
    whole = train.fit(config, "whole")
    replace = Path.replace

    def stop_after_an_epoch(temporary, path):
        replace(temporary, path)
        if path.name == "last.pt":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", stop_after_an_epoch)
        train.fit(config, "cut")
    in_a_cell()  # a cell may be run again
    assert np.array_equal(
        train.fit(whole.config, "cut", resume=True).probabilities, whole.probabilities
    )
    again = evaluate_run("cut", {"device": "cpu"})
    assert np.array_equal(again.probabilities, whole.probabilities)
    scene = whole.data.splits["test"][0]
    found = predict.Predictor("cut", "cpu")(scene.source, scene.boxes).probabilities
    np.testing.assert_allclose(found, whole.probabilities[: len(found)], atol=1e-4)
    del MODELS[name]
    assert [row.name.split()[0] for row in compare.read_tables(compare.finished_runs("."))[0]] == [
        name
    ]
    with pytest.raises(UserError, match="from a notebook. Run its cell"):
        predict.Predictor("cut")


def test_a_run_opens_only_with_its_plugin(table, capsys):
    train.main(
        ["--plugin", "mine.py", "--data", str(table), "--out", "run", *flags(), "--model", "mine"]
    )
    shutil.copy("mine.py", "run")  # even there, it must not be run unasked
    args = "run", table.with_name("fête 0.png"), "--box", "1,1,50,99", "60,1,120,99"
    done = script("predict.py", *args)
    assert done.returncode == 2 and "--plugin mine.py" in done.stderr
    done = script("predict.py", *args, "--plugin", "mine.py")
    assert "0 and 1" in done.stdout and done.stderr == ""
    for old, new, message in [
        ("return ResidualLayer(s)", "return socrel.TRGATLayer(s)", "ResidualLayer"),
        ("class Mine", "class Other", "the class Mine from mine.py"),
    ]:  # either would take the weights without complaint
        Path("other.py").write_text(CODE.replace(old, new))
        assert message in refused(capsys, train.main, "--plugin", "other.py", "--eval", "run")
    Path("other.py").write_text(CODE.replace("edges + self.mix", "edges - self.mix"))
    train.main(["--plugin", "other.py", "--eval", "run"])
    assert "has changed since" in capsys.readouterr().err


def test_a_run_of_a_patched_class_never_loads_as_the_plain_one(table, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(socrel.TRGATLayer, "forward", lambda _, x, y, graph: (x, y, {}))
        train.fit(tiny_config(data=str(table)), "run")
        predict.Predictor("run")
    with pytest.raises(UserError, match="patched functions"):
        predict.Predictor("run")


@pytest.mark.parametrize(
    ("base", "settings"),
    [
        (socrel.TRGAT, {"like": "gat"}),
        (socrel.TRGAT, {"like": "pairwise"}),
        (socrel.TRGAT, {"like": "trgat", "laptop": {"reasoning": "gr2n"}}),
        (socrel.ConSoR, {"like": "consor", "encoders": "vit-bert"}),
    ],
)
def test_a_class_that_would_ignore_its_architecture_is_refused(base, settings):
    with pytest.raises(UserError, match="would ignore. Subclass socrel_kit"):
        register("mine", **settings)(type("Mine", (base,), {}))


def test_a_layer_on_the_rivals_class_is_used_or_refused():
    mine = type("Mine", (TRGATOrRival,), {"make_layer": lambda self, s: torch.nn.Identity()})
    register("mine", like="trgat")(mine)
    assert isinstance(tiny_model("mine").reasoner.layers[0], torch.nn.Identity)
    with pytest.raises(UserError, match="never calls make_layer"):
        tiny_config("mine", reasoning="gat")


def test_mistakes_in_registering(table, capsys):
    for name, like, message in ("trgat", None, "another name"), ("x", "trgut", "mean trgat"):
        with pytest.raises(UserError, match=message):
            register(name, like=like)
    Path("empty.py").touch()
    assert "registers no model" in refused(
        capsys, train.main, "--plugin", "empty.py", "--model", "x"
    )
    assert "no such file" in refused(capsys, train.main, "--plugin", "absent.py", "--model", "x")
    typed = "--plugin", "mine.py", "--model", "distance", "--set"
    assert "whole number" in refused(capsys, train.main, *typed, "hidden=1.5")
    assert "name it in @register" in refused(capsys, train.main, *typed, "dim=8")


@pytest.mark.parametrize(
    ("model", "typed"),
    [
        ("consor", "triangles=false layers=9"),
        ("trgat", "side=none mirror=true"),
        ("gat", "triangles=false"),
        ("gr2n", "layers=3"),
        ("consor-visual", "word_lists=scene"),
        ("clip-zeroshot", "lr=0.1 finetune=true"),
        ("socrel", "lr=0.1 dropout=0.5"),
    ],
)
def test_a_setting_that_the_model_does_not_read_is_refused(model, typed, capsys):
    message = refused(capsys, train.main, "--model", model, "--set", *typed.split())
    assert f"does not read {', '.join(x.split('=')[0] for x in typed.split())}." in message


def test_a_stored_run_may_hold_any_setting(tmp_path):
    run = shutil.copytree(ROOT / "tests/stored_runs/format1-consor-tiny", tmp_path / "run")
    stored = json.loads((run / "config.json").read_text())
    stored["settings"] |= {"triangles": False, "layers": 9}
    (run / "config.json").write_text(json.dumps(stored))
    assert load_model(run, "cpu")[1].layers == 9
    assert "layers" not in read_run(run).name and read_csv(run / "predictions.csv")


@pytest.mark.parametrize("name", list(MODELS))
def test_a_model_declares_just_the_settings_that_it_reads(name):
    papers, looked_up = {x.name for x in fields(socrel.Settings)}, set()

    class Watched(Config):
        def __getattribute__(self, key):
            looked_up.add(key)
            return super().__getattribute__(key)

    config = configure(name, **small(name))
    model = models.build(Watched(**vars(config)), CLASSES, torch.device("cpu"))
    batch, labels = make_collator(config)(toy_world(2).splits["train"], "0")
    model.loss(model(batch), labels)
    by_others = {"memory", "probe_first"}  # the loop reads these
    only_checked = {"heads", "finetune", "layers", "triangles", "box_gaps"}
    declared = settings_read(config) & papers
    assert declared - by_others <= looked_up and looked_up & papers <= declared | only_checked


def test_imports_run_one_way():
    def imports(path):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (x.name for x in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (node.module, *(f"{node.module}.{x.name}" for x in node.names))

    scripts = {path.stem: set(imports(path)) for path in ROOT.glob("*.py")}
    kit = {f"socrel_kit.{path.stem}": set(imports(path)) for path in ROOT.glob("socrel_kit/*.py")}
    assert not any(found & {"train", "predict", "data_prep"} for found in kit.values())
    assert not scripts["socrel"] & {*kit, *scripts}
    TopologicalSorter(scripts | kit).prepare()  # raises on a cycle


def test_an_auxiliary_loss_trains_and_its_parts_are_logged(table):
    in_a_cell()
    config = tiny_config("auxiliary", data=table, epochs=2)
    before = models.build(config, CLASSES, torch.device("cpu")).reasoner.to_distance.bias
    assert not torch.equal(train.fit(config, "run").model.reasoner.to_distance.bias, before)
    header, *rows = read_csv("run/history.csv")
    for row in (dict(zip(header, row)) for row in rows):
        parts = float(row["loss_relation"]), float(row["loss_distance"])
        assert min(parts) > 0 and sum(parts) == pytest.approx(float(row["loss"]))
