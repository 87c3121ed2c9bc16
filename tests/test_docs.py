"""The docs and the notebooks say what the code does."""

import re

import nbformat
import pytest
from helpers import ROOT

from socrel_kit.models import MODELS
from socrel_kit.papers import TABLES

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def text(name):
    return (ROOT / name).read_text(encoding="utf-8")


def test_every_setting_and_model_is_documented():
    settings = {key for recipe in MODELS.values() for key in recipe.kinds}
    assert [key for key in settings if f"`{key}`" not in text("docs/runs.md")] == []
    assert [name for name in MODELS if f"`{name}`" not in text("docs/runs.md")] == []
    assert [name for name in TABLES if f"`{name}`" not in text("docs/runs.md")] == []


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
