"""--compare's choice of split, and the files that it writes."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, read_csv, refused
from photo_folder import fit

import train
from socrel_kit.util.markup import Code, latex_table, markdown_table

pytestmark = pytest.mark.usefixtures("in_a_photo_folder")


def test_validation_is_compared_without_reading_the_test_scores(capsys):
    fit("good.csv", "runs/a", "trgat-boxes")
    shutil.copytree("R", "runs/b")
    expected = []
    for run in Path("runs").iterdir():
        scores = json.loads((run / "metrics.json").read_text())
        (run / "metrics.json").write_text(json.dumps({"val": scores["val"]}))
        (run / "predictions.csv").write_text("unreadable")
        expected.append(scores["val"]["mAP"])
    capsys.readouterr()
    options = ["--split", "val", "--against", "socrel", "--out", "t.csv", "--draw", "t.png"]
    train.main(["--compare", "runs", *options])
    assert "validation photos" in capsys.readouterr().out
    header, *rows = read_csv("t.csv")
    rows = [dict(zip(header, row)) for row in rows]
    assert [float(row["score"]) for row in rows] == pytest.approx(sorted(expected), abs=1e-3)
    assert sum(bool(row["difference_low"]) for row in rows) == 1


def test_an_older_run_shows_its_validation_score_without_an_interval(capsys):
    run = ROOT / "tests/stored_runs/format3-trgat"
    train.main(["--compare", str(run), "--split", "val", "--draw", "t.png"])
    score = json.loads((run / "metrics.json").read_text())["val"]["mAP"]
    printed = capsys.readouterr().out
    assert f"| {score:.1f} | {score:.1f} |" in printed and "earlier release" in printed


@pytest.mark.parametrize("name", ["t.md", "t.csv", "t.tex"])
def test_out_replaces_only_its_own_tables(name, capsys):
    for _ in range(2):
        train.main(["--compare", "R", "--out", name])
    assert "socrel" in Path(name).read_text().split("\n", 1)[1]
    shutil.copy("good.csv", name)
    assert "did not write it" in refused(capsys, train.main, "--compare", "R", "--out", name)
    assert Path(name).read_bytes() == Path("good.csv").read_bytes()


def test_names_are_escaped():
    table = {"a_b": ["<i>*x*|", Code("`a`|_"), r"50% & $\x^{~}#"]}
    assert markdown_table(table).splitlines()[2:4] == [r"| \<i\>\*x\*\| |", r"| `` `a`\|_ `` |"]
    lines = latex_table(table).splitlines()
    assert lines[2] == r"a\_b \\" and lines[5] == r"\texttt{\`{}a\`{}\textbar{}\_} \\"
    assert lines[6] == r"50\% \& \$\textbackslash{}x\textasciicircum{}\{\textasciitilde{}\}\# \\"
