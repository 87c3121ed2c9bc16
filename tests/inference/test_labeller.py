"""The labeller, by its buttons."""

import io
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from helpers import read_csv, write_csv
from photo_folder import A, B
from PIL import Image

import data_prep
from socrel_kit.inference.archive import PAIR_COLUMNS
from socrel_kit.inference.labeller import Labeller

pytestmark = pytest.mark.usefixtures("in_a_photo_folder")
PEOPLE = [A, B, [310, 40, 390, 270]]


def make_table(**dialect):
    """Three photos of three people. The model is least certain of the fifth pair."""
    rows = []
    for n in range(3):
        for a, b in combinations(range(3), 2):
            p = 0.5 if len(rows) == 4 else 0.9
            rows.append([f"p{n}.png", a, b, "", *PEOPLE[a], *PEOPLE[b], "x", p, 0.1, "a, note"])
    header = [*PAIR_COLUMNS, "predicted", "family", "friends", "notes"]
    return write_csv(Path("pairs.csv"), [header, *rows], **dialect)


def click(labeller, *titles):
    for title in titles:
        buttons = [x for row in labeller.children for x in getattr(row, "children", [])]
        [button] = [x for x in buttons if x.description == title]
        button.click()


def relations():
    return [row[3] for row in read_csv("pairs.csv")[1:]]


def test_each_answer_is_saved_at_once_and_a_new_labeller_resumes():
    before = read_csv(make_table())
    labeller = Labeller("pairs.csv")
    assert labeller.classes == ["family", "friends"]
    click(labeller, "family", "Skip", "friends", "family", "Back", "friends")
    assert relations() == ["family", "", "friends", "friends", *[""] * 5]
    assert [x[:3] + x[4:] for x in read_csv("pairs.csv")[1:]] == [x[:3] + x[4:] for x in before[1:]]
    labeller = Labeller("pairs.csv")
    assert "3 of 9" in labeller.status.value and "p1.png: how are 0 and 2" in labeller.status.value
    click(labeller, "Back", "family", *["family"] * 6)  # the last is the one that was skipped
    assert relations() == ["family", "family", "friends", *["family"] * 6]
    assert "All are saved" in labeller.status.value and labeller.answers[0].disabled


def test_a_group_keeps_its_labelled_pairs_and_can_be_corrected():
    labeller = Labeller(make_table(), ["couple", "family", "friends"])
    click(labeller, "couple", "1", "friends", "Back", "family", "Everyone", "friends")
    assert relations() == ["couple", "family", "family", *["friends"] * 3, "", "", ""]


def test_a_dropped_box_loses_its_rows_until_back_is_clicked():
    labeller = Labeller(make_table())
    click(labeller, "family", "Not a person")
    assert len(relations()) == 9 and "only that box" in labeller.message.value
    before = read_csv("pairs.csv")
    click(labeller, "2", "Not a person")
    assert read_csv("pairs.csv") == [before[0], *before[3:]]
    click(labeller, "friends", "Back", "Back")
    assert relations() == ["family", "", "friends", *[""] * 6]


def test_the_least_certain_pair_comes_first():
    labeller = Labeller(make_table())
    labeller.by_certainty.value = True
    click(labeller, "family")
    assert relations().index("family") == 4


def test_an_edit_made_meanwhile_is_never_overwritten():
    labeller = Labeller(make_table())
    rows = read_csv("pairs.csv")
    rows[9][3] = "neighbours"
    write_csv("pairs.csv", rows)
    click(labeller, "family")
    assert relations()[::8] == ["family", "neighbours"] and "edited" in labeller.message.value
    rows = read_csv("pairs.csv")
    rows[2][3] = "rivals"
    write_csv("pairs.csv", rows)
    click(labeller, "family")
    assert relations()[:3] == ["family", "rivals", ""] and "not saved" in labeller.message.value
    Path("pairs.csv").write_text("ruined")
    click(labeller, "family")
    assert Path("pairs.csv").read_text() == "ruined" and "no header" in labeller.message.value


def test_a_failed_save_is_shown_and_changes_nothing(monkeypatch):
    labeller = Labeller(make_table())
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda *_: open("/no/such/folder"))  # noqa: SIM115
        click(labeller, "family")
    assert "Nothing was saved" in labeller.message.value and "0 of 9" in labeller.status.value
    click(labeller, "Skip", "friends")
    assert relations()[:2] == ["", "friends"]


def test_names_stay_text_in_a_table_as_a_spreadsheet_saved_it():
    text = make_table(delimiter=";").read_text().replace("p0.png", "<i>é.png").replace("0.", "0,")
    Path("pairs.csv").write_text(f"My pairs\n{text}", "cp1252")
    labeller = Labeller("pairs.csv", ["=1+1", "<b>x</b>"])
    assert "&lt;i&gt;é.png" in labeller.status.value and "no such photo" in labeller.message.value
    click(labeller, "=1+1", "<b>x</b>")
    assert "<b>" not in labeller.message.value and ";'=1+1;" in Path("pairs.csv").read_text("utf-8")
    assert data_prep.read("pairs.csv").classes == ["<b>x</b>", "=1+1"]


def test_only_the_highlighted_people_are_bright():
    labeller = Labeller(make_table())

    def brightness():
        grey = np.asarray(Image.open(io.BytesIO(labeller.picture.value)).convert("L"), float)
        scale = grey.shape[1] / 400
        return np.array([grey[200:300, int(scale * (x[0] + 10)) :][:, :80].mean() for x in PEOPLE])

    first = brightness()
    click(labeller, "Skip")
    np.testing.assert_allclose(brightness() / first, [1, 0.55, 1 / 0.55], atol=0.06)
