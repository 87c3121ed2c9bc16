"""The docs and the notebooks say what the code does."""

import re
import shlex

import nbformat
import pytest
import torch
from helpers import ROOT, tiny_config

import train
from socrel_kit import cli
from socrel_kit.batches import make_batch
from socrel_kit.cache import Cache
from socrel_kit.detector import Detector
from socrel_kit.models import MODELS
from socrel_kit.toy import toy_world

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def text(name):
    return (ROOT / name).read_text(encoding="utf-8")


def table_commands():
    """The flags of each row of the papers' tables, by the heading that it stands under."""
    section = text("docs/results.md").split("## The papers' tables")[1]
    for table in section.split("\n### ")[1:]:
        yield pytest.param(re.findall(r"`(--model [^`]+)`", table), id=table.splitlines()[0])


def behaviour(flags):
    """What a tiny model of this command answers after training: its row must change that."""
    given = cli.train_flags(shlex.split(flags)).settings
    config, data = tiny_config(**given), toy_world(2)
    data.splits["val"] = scenes = data.splits["train"]
    if config.memory == "objects":
        Detector(torch.device("cpu")).add_objects(scenes[:1], Cache(0))
        assert scenes[0].objects[0] == (0, 0, 1, 1)
        scenes[1].objects = [(0.0, 0.0, 1.0, 1.0), (0.1, 0.2, 0.4, 0.9)]
    if "clip" in given:  # at full size, so the words are left out to save time
        config = tiny_config(**given, word_lists=[], class_last=True)
    trainer = train.Trainer(config, data)
    while not trainer.finished:
        trainer.run_epoch()
    logits = trainer.model.eval()(make_batch(scenes, config)[0]).logits
    assert logits.isfinite().all()
    return str(logits.tolist())


@pytest.mark.parametrize("commands", list(table_commands()))
def test_each_row_of_a_table_runs_and_is_a_different_model(commands):
    outputs = [behaviour(flags) for flags in commands]
    assert len(commands) >= 2 and len(set(outputs)) == len(commands)


def test_every_setting_and_model_is_documented():
    settings = {key for recipe in MODELS.values() for key in recipe.kinds}
    assert [key for key in settings if f"`{key}`" not in text("docs/runs.md")] == []
    assert [name for name in MODELS if f"`{name}`" not in text("docs/runs.md")] == []


def test_every_equation_has_its_line_and_its_test():
    for paper, last in ("TRGAT", 12), ("ConSoR", 14):
        marks = re.findall(rf"# {paper} Eq\. (\d+(?:, \d+)*)", text("socrel.py"))
        assert {int(n) for mark in marks for n in mark.split(",")} == set(range(1, last + 1))
    tests = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/test_*.py"))
    for name in re.findall(r"`(test_\w+)`", text("docs/papers.md")):
        assert f"def {name}(" in tests


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *NOTEBOOKS]:
        for link in re.findall(
            r"\]\((?!http|#)([\w./-]+\.\w+)[#)]", page.read_text(encoding="utf-8")
        ):
            assert (page.parent / link).exists(), f"{page.name}: {link}"


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_saved_as_run(path):
    """nbval would silently skip the comparison for a cell without an execution count."""
    cells = nbformat.read(path, 4).cells
    code = [cell for cell in cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell.outputs]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 4  # with the diagram
    assert not any(o.output_type == "error" or o.get("name") == "stderr" for o in outputs)
    assert 'DATA = "toy"' in code[0].source  # so no dataset's photo is in the outputs
    assert "You will learn" in cells[0].source and "## Exercises" in cells[-1].source
    assert path.stat().st_size < 1_000_000 and path.name in text("README.md")
