"""The docs say what the code does."""

import re

from helpers import ROOT

from socrel_kit.evaluation.paper_report import TABLES
from socrel_kit.models import MODELS


def text(name):
    return (ROOT / name).read_text(encoding="utf-8")


def test_every_setting_and_model_is_documented():
    settings = {key for recipe in MODELS.values() for key in recipe.types}
    assert [key for key in settings if f"`{key}`" not in text("docs/runs.md")] == []
    assert [name for name in MODELS if f"`{name}`" not in text("docs/runs.md")] == []
    assert [name for name in TABLES if f"`{name}`" not in text("docs/runs.md")] == []


def test_every_equation_has_its_line_and_its_test():
    for paper, last in ("TRGAT", 12), ("ConSoR", 14):
        marks = re.findall(rf"# {paper} Eq\. (\d+(?:, \d+)*)", text("socrel.py"))
        assert {int(n) for mark in marks for n in mark.split(",")} == set(range(1, last + 1))
    tests = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    for name in re.findall(r"`(test_\w+)`", text("docs/papers.md")):
        assert f"def {name}(" in tests


def test_links_lead_somewhere():
    course = [*ROOT.glob("notebooks/*.*[db]"), *ROOT.glob("notebooks/solutions/*.ipynb")]
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *course]:
        for link in re.findall(
            r"\]\((?!http|#)([\w./-]+\.\w+)[#)]", page.read_text(encoding="utf-8")
        ):
            assert (page.parent / link).exists(), f"{page.name}: {link}"
