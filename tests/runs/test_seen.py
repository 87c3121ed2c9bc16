"""A run knows its photos by their content, and never scores one that it has seen."""

import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, evaluate_run, read_csv, refused, tiny_config
from photo_folder import GOOD, SPLITS, A, B, fit, picture, table
from PIL import Image

import data_prep
import train
from socrel_kit.data.csv_rows import COLUMNS
from socrel_kit.data.tables import ReaderRules
from socrel_kit.runs import migrations
from socrel_kit.util.errors import UserError

pytestmark = pytest.mark.usefixtures("in_a_photo_folder")


def as_format_1(run, data):
    """The run as a release of format 1 would have stored it, for the same photos."""
    stored = json.loads((ROOT / "tests/stored_runs/format1-trgat/config.json").read_text())
    shutil.copytree(ROOT / "tests/stored_runs/format1-trgat", run)
    stored["settings"]["data"] = os.path.abspath(data)
    Path(run, "config.json").write_text(json.dumps(stored))
    splits = data_prep.read(data, rules=migrations.Format1Rules()).splits
    ids = [migrations.format1_id(scene) for scene in splits["train"] + splits["val"]]
    Path(run, "seen.json").write_text(json.dumps(ids))


@pytest.mark.parametrize("run", ["R", "old"])
@pytest.mark.parametrize("form", ["as test", "moved by a pixel", "saved again"])
def test_eval_leaves_out_the_runs_own_photos(run, form, capsys):
    as_format_1("old", "good.csv")
    rows = [[*row[:-1], "test"] for row in GOOD]
    for n, row in enumerate(rows):
        row[1] += form == "moved by a pixel"
        if form == "saved again":
            row[0] = f"other {n}.jpg"
            picture(n).resize((360, 290)).save(row[0], quality=50)
    header = [*COLUMNS, "note" if form == "moved by a pixel" else "split"]
    rows = [[*row[:-1], "test" if "split" in header else ""] for row in rows]
    result = evaluate_run(run, {"data": table("all.csv", rows, header)})
    assert {x.name for x in result.data.splits["test"]} == {row[0] for row in rows[6:]}
    assert "Left out 6 of the photos" in capsys.readouterr().out
    only_seen = table("seen.csv", rows[:4], header)
    assert "left out all 4" in refused(capsys, train.main, "--eval", run, "--data", only_seen)


def test_a_format_1_run_whose_data_is_gone_knows_names_and_boxes(capsys):
    as_format_1("old", table("gone.csv", GOOD))
    os.remove("gone.csv")
    data = table("all.csv", [[*row[:-1], "test"] for row in GOOD[2:]])
    assert evaluate_run("old", {"data": data}).metrics["test"]["photos_seen"] == 4
    assert "6 of this run's photos are no longer" in capsys.readouterr().err


def test_a_photo_that_was_replaced_stops_a_resume(capsys):
    picture(20).save("p1.png")
    args = "--resume", "--out", "R", "--data", "good.csv"
    assert "data changed" in refused(capsys, train.main, *args)


@pytest.mark.parametrize("data_is_gone", [False, True])
def test_eval_scores_new_frames_of_a_fixed_camera(data_is_gone):
    rows = []
    for n in range(16):
        frame = picture(0)
        frame.paste(picture(n + 1).resize((40, 90)), (20 + 21 * n, 200))
        frame.save(f"frame {n}.png")
        rows.append([f"frame {n}.png", *GOOD[n % 8][1:]])
    fit(
        table(
            "day1.csv",
            rows[::2][:4] + [[*x[:-1], y] for x, y in zip(rows[8::2], SPLITS[4:])] + GOOD[1:2],
        ),
        "D",
    )
    if data_is_gone:
        os.remove("day1.csv")
    Image.open("frame 2.png").resize((300, 225)).save("again.jpg", quality=60)
    day2 = [row[:-1] for row in [*rows[1::2], ["again.jpg", *GOOD[0][1:]]]]
    day2[-1][1:9] = [0.75 * x for x in A + B]
    test = evaluate_run("D", {"data": table("day2.csv", day2, COLUMNS)}).metrics["test"]
    assert (test["photos"], test["photos_seen"]) == (8, 1)


@pytest.mark.parametrize("small_table", [0, 100], ids=["held out", "cross-validated"])
def test_a_run_keeps_the_split_that_it_drew(small_table, monkeypatch):
    monkeypatch.setattr(ReaderRules, "small_table", small_table)
    fit(table("a.csv", [row[:-1] for row in GOOD], COLUMNS), "run")
    split, before = json.loads(Path("run/split.json").read_text()), read_csv("run/predictions.csv")
    assert {row[0] for row in before[1:]} == set(split["test"]) and len(split["train"]) > 2
    if split["val"]:  # folds are not stored, but drawn again in the same way
        monkeypatch.setattr(ReaderRules, "draw_split", lambda *_: pytest.fail("drawn again"))
    train.main(["--resume", "--out", "run"])
    assert read_csv("run/predictions.csv") == before


def test_fit_resumes_only_with_the_same_settings():
    before = Path("R/config.json").read_bytes()
    with pytest.raises(UserError, match="mirror=False, not True"):
        train.fit(tiny_config("socrel", data="good.csv", mirror=True), "R", resume=True)
    os.remove("R/last.pt"), os.remove("R/model.safetensors")
    with pytest.raises(UserError, match="data changed"):
        train.fit(tiny_config("socrel", data=str(table("a.csv", GOOD[1:]))), "R", resume=True)
    assert Path("R/config.json").read_bytes() == before
