"""What --eval and --compare report and write, on small and awkward data."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, read_csv, refused
from photo_folder import GOOD, A, B, fit, picture, relabelled, table

import predict
import train
from socrel_kit.data.csv_rows import COLUMNS
from socrel_kit.evaluation import compare, compare_report

pytestmark = pytest.mark.usefixtures("in_a_photo_folder")


def test_predictions_keep_the_tables_own_names_and_order():
    Path("trip").mkdir()
    picture(9).save("trip/new.png")
    box = {"0": A, "1": B, "Ann": [310, 30, 390, 280]}
    pairs = [("Ann", "1", "family"), ("0", "Ann", "friends"), ("0", "1", "family")]
    rows = [["trip/new.png", *box[a], *box[b], c, a, b] for a, b, c in pairs]
    train.main(
        ["--eval", "R", "--data", str(table("a.csv", rows, [*COLUMNS, "a", "b"])), "--out", "N"]
    )
    _, *written = read_csv("N/predictions.csv")
    assert [row[:4] for row in written] == [["trip/new.png", *pair] for pair in pairs]
    for (a, b, _), row in zip(pairs, written):
        others = [box[x] for x in box if x not in (a, b)]
        expected = predict.Predictor("R")("trip/new.png", [box[a], box[b], *others])
        np.testing.assert_allclose(np.array(row[4:], float), expected.probabilities[0], atol=1e-4)


def test_one_class_in_test(capsys):
    fit(table("a.csv", [*GOOD[:6], *relabelled(["couple"])[6:]]), "run")
    printed = capsys.readouterr().out
    assert json.loads(Path("run/metrics.json").read_text())["test"]["mAP"] is None
    assert re.search(r"^mAP +[\d.]+ \([\d.]+ to [\d.]+\) +-$", printed, re.M)
    assert re.search(r"^accuracy .* 0\.0 \(0\.0 to [5-9]\d\.\d\)$", printed, re.M)
    for split, classes in ("train", "couple"), ("val", "couple"), ("test", "family, friends"):
        assert f"{split} has no pair of: {classes};" in printed


def test_one_class_in_validation_keeps_the_last_epoch():
    fit(table("a.csv", [*GOOD[:4], *relabelled(["family"])[4:6], *GOOD[6:]]), "run", "trgat")
    assert [row[3] for row in read_csv("run/history.csv")[1:]] == ["", ""]


def test_compare_merges_only_seeds(capsys, monkeypatch):
    fit(table("x.csv", GOOD), "C/a")
    fit(table("renamed.csv", GOOD[::-1]), "C/b", seed=1)
    shutil.copytree("C/a", "C/copy")
    fit(table("x.csv", [*GOOD[:6], *relabelled(["couple"])[6:]]), "C/other test", seed=2)
    fit(table("x.csv", GOOD[1:]), "C/other training", seed=3)
    monkeypatch.setattr(train, "get_lr", lambda *_: 0.0)
    fit(table("x.csv", GOOD), "C/other code", seed=4)
    capsys.readouterr()
    tables = compare.read_tables(compare.finished_runs("C"))
    rows = sum(tables, [])
    assert sorted(len(row.runs) for row in rows) == [1, 1, 1, 2]
    assert "copy is C/a again" in capsys.readouterr().err
    texts = re.split(r"\n\nOn other test photos.*\n\n", compare_report.markdown(tables))
    small, large = sorted(texts, key=len)
    assert small.count("`socrel") == 1 and "| accuracy (95%) |" in small  # one class has no mAP
    assert large.count("`socrel") == large.count("training data") == 3 and large.count("code") == 2


def test_compare_reads_both_formats():
    shutil.copytree(ROOT / "tests/stored_runs", "C")
    shutil.copytree("R", "C/R")
    rows = sum(compare.read_tables(compare.finished_runs("C")), [])
    assert len(rows) == len(list(Path("C").rglob("metrics.json")))
    estimates = [row.estimate("mAP") for row in rows]
    assert all(x.low <= row.mean("mAP") <= x.high for x, row in zip(estimates, rows))


@pytest.mark.parametrize("name", ["report.png", "predictions.csv"])
def test_eval_replaces_only_its_own_files(name, capsys):
    for _ in range(2):
        train.main(["--eval", "R", "--out", "scores"])
    shutil.copy("p1.png", name)
    assert name in refused(capsys, train.main, "--eval", "R", "--out", ".")
