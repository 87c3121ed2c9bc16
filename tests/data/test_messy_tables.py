"""Tables as people really type and save them."""

import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import flags, refused, script, tiny_config
from photo_folder import GOOD, A, B, check, picture, relabelled, table

import data_prep
import train
from socrel_kit.data.csv_rows import COLUMNS

pytestmark = pytest.mark.usefixtures("in_a_photo_folder")


def test_a_copy_in_test_is_refused(capsys):
    shutil.copy("p0.png", "p0 (1).png")
    data = table("a.csv", [*GOOD[:7], ["p0 (1).png", *A, *B, "family", "test"]])
    assert "line 9: one photo is in two splits" in check(capsys, data)


def test_no_data_depends_on_the_models_seed():
    unsplit = table("a.csv", [row[:-1] for row in GOOD], COLUMNS)
    for data in "toy", str(unsplit):
        one, other = (data_prep.load(tiny_config(data=data, seed=seed)) for seed in (0, 1))
        assert [(x.name, x.boxes) for x in one.scenes] == [(x.name, x.boxes) for x in other.scenes]


def test_an_open_quote(capsys):
    lines = [",".join(map(str, row)) for row in [[*COLUMNS, "split", "note"], *GOOD]]
    lines[5] += ',"blurry'
    Path("a.csv").write_text("\n".join(lines))
    assert "line 6: a quotation mark" in check(capsys, "a.csv")


def test_a_split_column_named_set(capsys):
    data_prep.main(["check", "--json", "--data", str(table("a.csv", GOOD, [*COLUMNS, "set"]))])
    report = json.loads(capsys.readouterr().out)
    assert [report[split]["photos"] for split in ("train", "val", "test")] == [4, 2, 2]


def test_a_slip_of_one_pixel_hides_no_second_label(capsys):
    data = table("a.csv", [*GOOD, ["p0.png", 41, *A[1:], *B, "friends", "train"]])
    assert "line 10: one pair has two labels" in check(capsys, data)


def test_boxes_in_percent(capsys):
    rows = [[row[0], 10, 10, 35, 93.3, 50, 10, 75, 93.3, *row[-2:]] for row in GOOD]
    assert "percent" in check(capsys, table("a.csv", rows))
    for n in range(8):
        picture(n).resize((100, 100)).save(f"p{n}.png")
    data_prep.check("a.csv")


def test_spellings_and_missing_values(capsys):
    data = table("a.csv", relabelled(["no relation", "no_relation", "#N/A", "family"]))
    message = check(capsys, data)
    assert "line 4: #N/A" in message and "line 8: #N/A" in message
    assert data_prep.read("a.csv").classes == ["family", "no relation"]


@pytest.mark.parametrize(("encoding", "name"), [("cp949", "친구"), ("cp1251", "друзья")])
def test_another_encoding(encoding, name, capsys):
    message = check(capsys, table("a.csv", relabelled([name, "x"]), encoding=encoding))
    assert "encoding" in message and "UTF-8" in message


@pytest.mark.parametrize("model", ["socrel", "clip-zeroshot", "consor"])
def test_a_long_class_name(model, capsys):
    data = table("a.csv", relabelled(["people who meet and talk " * 20, "family"]))
    assert "too long for CLIP" in refused(capsys, train.main, "--data", data, *flags(model))


def test_chinese_names_on_a_western_stream():
    data = table("a.csv", relabelled(["朋友", "家人"]))
    western = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = script("data_prep.py", "check", "--data", data, env=western)
    assert done.returncode == 0 and "\\u670b\\u53cb" in done.stdout
