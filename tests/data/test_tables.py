"""A user's table, however it was saved, and the mistakes that it may hold."""

import unicodedata

import numpy as np
import pytest
from helpers import write_csv
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import data_prep
from socrel_kit.data.csv_rows import COLUMNS
from socrel_kit.data.tables import read_table
from socrel_kit.data.toy import toy_scene
from socrel_kit.util.errors import UserError

HEADER = [*COLUMNS, "split"]
A, B, C = (40, 30, 180, 400), (200.5, 25, 330, 410.25), (-8, 50, 90, 490)
ROWS = [
    ["fête.jpg", *A, *B, "frère et sœur", "train"],
    ["fête.jpg", *C, *A, "collègues", "train"],
    ["a b.jpg", *A, *B, "collègues", "val"],
    ["sub/c.jpg", *B, *C, "frère et sœur", "test"],
]
CLEAN = {
    "train": [("fête.jpg", [A, B, C], {(0, 1): 1, (0, 2): 0})],
    "val": [("a b.jpg", [A, B], {(0, 1): 0})],
    "test": [("c.jpg", [B, C], {(0, 1): 1})],
}
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


def with_photos(folder):
    (folder / "sub").mkdir(parents=True)
    for row in ROWS:
        toy_scene(row[0]).open()[0].resize((640, 480)).save(folder / row[0])
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return with_photos(tmp_path_factory.mktemp("mes données"))


def content(path, **options):
    data = data_prep.require_valid(read_table(path, **options), path.name)
    scenes = {k: [(x.name, x.boxes, x.labels) for x in v] for k, v in data.splits.items()}
    return [name.lower() for name in data.classes], scenes


@seeded
@given(
    delimiter=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    order=st.permutations(range(len(HEADER) + 1)),
    habits=st.sets(
        st.sampled_from(["title", "empty", "spaces", "case", "comma", "windows", "nfd", "quotes"])
    ),
    rng=st.randoms(use_true_random=False),
)
def test_a_spreadsheets_file_gives_the_clean_result(
    folder, delimiter, encoding, newline, order, habits, rng
):
    def cell(value):
        text = str(value)
        text = text.replace(".", ",") if "comma" in habits and isinstance(value, float) else text
        text = rng.choice([text.upper(), text.title(), text]) if "case" in habits else text
        text = text.replace("/", "\\") if "windows" in habits else text
        text = (
            unicodedata.normalize("NFD", text) if "nfd" in habits and encoding != "cp1252" else text
        )
        return f" {text}\N{NO-BREAK SPACE}" if "spaces" in habits else text

    rows = [[*HEADER, "notes"]] + [[*row, 'a note; with "commas", too'] for row in ROWS]
    rows = [[cell(row[n]) for n in order] for row in rows]
    if "empty" in habits:
        rows = [x for row in rows for x in (row, rng.choice([[], [""] * len(order)]))]
    rows = [["Our photos, 2024"], [], *rows] if "title" in habits else rows
    dialect = dict(delimiter=delimiter, lineterminator=newline, quoting=int("quotes" in habits))
    path = write_csv(folder / "messy.csv", rows, encoding, **dialect)
    assert content(path) == (["collègues", "frère et sœur"], CLEAN)


@seeded
@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 4), st.integers(1, 4)), min_size=1),
)
def test_a_pair_list_reads_as_the_same_csv_does_and_no_photo_is_in_two_splits(folder, pairs):
    boxes = [(10 * n, 5, 10 * n + 50, 90) for n in range(5)]
    ends = [(photo, a, (a + step) % 5) for photo, a, step in pairs]
    rows = [[f"my {p}.jpg", *boxes[a], *boxes[b], 3 * (a + b)] for p, a, b in ends]
    (folder / "list.txt").write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
    listed = read_table(folder / "list.txt")
    table = read_table(write_csv(folder / "list.csv", [COLUMNS, *rows]))
    assert not listed.problems and listed.classes == table.classes == sorted(table.classes, key=int)
    scenes = [[x for split in data.splits.values() for x in split] for data in (listed, table)]
    assert [(x.name, x.boxes, x.labels) for x in scenes[0]] == [
        (x.name, x.boxes, x.labels) for x in scenes[1]
    ]
    assert sorted(x.name for x in scenes[0]) == sorted({row[0] for row in rows})
    assert sum(len(x.labels) for x in scenes[0]) == len({(p, min(ab), max(ab)) for p, *ab in ends})


@seeded
@given(st.integers(0, 200), st.binary(max_size=12), st.integers(0, 12))
def test_a_damaged_table_is_read_or_refused_but_never_crashes(folder, at, junk, cut):
    clean = write_csv(folder / "clean.csv", [HEADER, *ROWS]).read_bytes()
    (folder / "damaged.csv").write_bytes(clean[:at] + junk + clean[at + cut :])
    try:
        assert all(content(folder / "damaged.csv")[1].values())
    except UserError as error:
        assert "damaged.csv" in str(error)


def test_photos_may_be_under_root_or_a_folder_deeper(tmp_path):
    with_photos(tmp_path / "photos" / "unzipped")
    path = write_csv(tmp_path / "pairs.csv", [HEADER, *ROWS])
    assert content(path, root=tmp_path / "photos")[1] == CLEAN


def test_all_mistakes_come_in_one_message_by_line(tmp_path):
    folder = with_photos(tmp_path)
    Image.effect_noise((640, 480), 50).save(folder / "cut.jpg")
    (folder / "cut.jpg").write_bytes((folder / "cut.jpg").read_bytes()[:20000])
    Image.new("RGB", (320, 240)).save(folder / "small.jpg")
    mistakes = {
        "empty or inverted": ["fête.jpg", 90, 30, 40, 400, *B, "x", "train"],
        "fractions from 0 to 1": ["fête.jpg", 0.1, 0.2, 0.5, 0.9, *B, "x", "train"],
        "smaller copy": ["small.jpg", *A, 0, 0, 50, 50, "x", "train"],
        "two labels: x here, frère et sœur on line 2": ["fête.jpg", *B, *A, "x", "train"],
        "paired with themselves": ["fête.jpg", *A, *A, "x", "train"],
        "two splits: train here, val on line 4": ["a b.jpg", *A, *C, "x", "train"],
        "gone.jpg is missing": ["gone.jpg", *A, *B, "x", "train"],
        "truncated": ["cut.jpg", *A, *B, "x", "train"],
        "a_y1 is 'n/a'": ["fête.jpg", 1, "n/a", 5, 9, *B, "x", "train"],
        "a fraction, or thousands": ["fête.jpg", "1,200", 0, 1300, 9, *B, "x", "train"],
        "image is empty": ["", *B, *C, "x", "train"],
        "Use train, val or test": ["fête.jpg", *B, *C, "x", "holdout"],
        "more cells": ["fête.jpg", *B, *C, "x", "y", "train"],
    }
    path = write_csv(folder / "pairs.csv", [HEADER, *ROWS[:3], *mistakes.values()])
    with pytest.raises(UserError) as caught:
        content(path)
    lines = str(caught.value).splitlines()
    for number, cause in enumerate(mistakes, 5):
        assert any(f"pairs.csv, line {number}:" in line and cause in line for line in lines), cause
    assert "the test split is empty" in lines[-1]


def read_lines(folder, *lines, header=",".join(HEADER), encoding="utf-8"):  # noqa: B008
    (folder / "typed.csv").write_text("\n".join([header, *lines]) + "\n", encoding)
    return read_table(folder / "typed.csv")


def line(photo="a.jpg", relation="x", rest="train", a="40,30,140,280", b="200,30,300,280"):
    return f"{photo},{a},{b},{relation},{rest}"


@pytest.mark.parametrize(
    "lines",
    [
        [line(rest='train,"blurry'), line("b.jpg")],
        [line(rest='train,"blurry'), line("b.jpg"), line("c.jpg", rest='train,"dark"')],
        [line(rest='train,"blurry'), line('"b.jpg"')],
        [line(relation='"friends'), line("b.jpg")],
        [line('"a.jpg'), line("b.jpg")],
        [line(rest='train,"blurry'), *(line(f"{n}.jpg") for n in range(5000))],
    ],
)
def test_an_open_quote_is_refused_at_its_line(tmp_path, lines):
    with pytest.raises(UserError, match="line 3: a quotation mark"):
        read_lines(tmp_path, line("first.jpg"), *lines, header=",".join([*HEADER, "note"]))


@pytest.mark.parametrize("note_first", [False, True])
def test_a_note_may_span_lines(tmp_path, note_first):
    order = -1 if note_first else 1
    rows = [[*HEADER, "note"], *([*row, "one,\ntwo"] for row in ROWS)]
    data = read_table(write_csv(tmp_path / "a.csv", [row[::order] for row in rows]))
    assert not data.problems and sum(len(x.labels) for x in data.scenes) == len(ROWS)


def test_no_row_is_lost_above_a_header_or_misread_below_a_second(tmp_path):
    with pytest.raises(UserError, match="line 1: a row above the header"):
        read_table(write_csv(tmp_path / "a.csv", [ROWS[0], HEADER, *ROWS[1:]]))
    joined = [HEADER, *ROWS[:2], *(row[::-1] for row in [HEADER, *ROWS[2:]])]
    assert content(write_csv(with_photos(tmp_path) / "a.csv", joined))[1] == CLEAN


@pytest.mark.parametrize("name", ["set", "Subset", "partition", "data split", "usage", ""])
def test_the_split_column_may_have_another_name(folder, name):
    assert content(write_csv(folder / "named.csv", [[*COLUMNS, name], *ROWS]))[1] == CLEAN


def test_a_column_that_may_be_the_split_is_never_ignored(tmp_path):
    header = ",".join([*COLUMNS, "partition"])
    assert "Use train, val" in read_lines(tmp_path, line(rest="0"), header=header).problems[0]
    assert read_lines(tmp_path, line(rest="wedding"), header=header).drawn_split
    with pytest.raises(UserError, match="partition and set both"):
        read_lines(tmp_path, line(rest="train,test"), header=f"{header},set")


@seeded
@given(st.lists(st.tuples(*[st.integers(-2, 2)] * 4), min_size=3, max_size=3))
def test_a_box_that_slips_is_one_person(folder, slips):
    others = [f"{200 + 50 * n},30,{240 + 50 * n},280" for n in range(7)]
    boxes = [np.add((40, 30, 140, 280), slip) for slip in [*slips, *[(0, 0, 0, 0)] * 4]]
    lines = [line(a=",".join(map(str, box)), b=other) for box, other in zip(boxes, others)]
    [scene] = read_lines(folder, *lines).scenes
    assert len(scene.boxes) == 8 and scene.boxes[0] == (40, 30, 140, 280)


def test_a_pair_listed_both_ways_with_two_labels(tmp_path):
    back = line(relation="child", a="200,30,300,280", b="40,30,140,280")
    [problem] = read_lines(tmp_path, line(relation="parent"), back).problems
    assert "line 3" in problem and "no direction" in problem


@pytest.mark.parametrize("name", ["#N/A", "#REF!", "#NAME?", "#DIV/0!", "#NV", "NaN", "NA", "?"])
def test_a_missing_value_is_no_class(tmp_path, name):
    data = read_lines(tmp_path, line(relation="#1 fan"), line("b.jpg", name))
    assert data.classes == ["#1 fan"] and f"line 3: {name} is a missing" in data.problems[0]


def read_classes(folder, common, rare, times):
    names = [rare] * times + [common] * 6
    return read_lines(folder, *(line(f"{n}.jpg", name) for n, name in enumerate(names)))


@pytest.mark.parametrize(
    ("common", "rare", "times"),
    [("friends", "freinds", 1), ("friends", "Friend", 5), ("family", "famly", 2),
     ("family", "fanily", 1), ("professional", "proffesional", 3), ("colleagues", "collegues", 1),
     ("no relation", "no_realtion", 1), ("couple", "copule", 6), ("couple", "couplee", 1)],
)  # fmt: skip
def test_a_typo_is_refused_at_its_lines(tmp_path, common, rare, times):
    problems = read_classes(tmp_path, common, rare, times).problems
    assert len(problems) == times and f"line 2: {rare} looks like a typo of {common}" in problems[0]


@pytest.mark.parametrize(
    ("common", "rare"),
    [("grandpa-grandchild", "grandma-grandchild"), ("father-child", "mother-child"),
     ("mother", "brother"), ("intimate", "non-intimate"), ("formal", "informal"),
     ("class 1", "class 2"), ("class12", "class21"), ("team a", "team b"), ("hermano", "hermana"),
     ("son", "sons-in-law"), ("朋友", "女友")],
)  # fmt: skip
def test_classes_that_only_look_alike_are_kept(tmp_path, common, rare):
    data = read_classes(tmp_path, common, rare, 1)
    assert not data.problems and len(data.classes) == 2


def test_spellings_of_a_class(tmp_path):
    names = ["no_relation", "no relation", "No-Relation", "NoRelation", "3", "3.0", "-3", "_x", "x"]
    names += ["x.", "ｘ"]
    data = read_lines(tmp_path, *(line(f"{n}.jpg", name) for n, name in enumerate(names)))
    assert data.classes == ["-3", "3", "_x", "no relation", "x"]


@pytest.mark.parametrize(
    ("encoding", "name"),
    [("cp949", "친구"), ("gbk", "朋友"), ("big5", "家人"), ("shift_jis", "友達"),
     ("cp1251", "друзья"),
     ("koi8_r", "семья"), ("cp1253", "φίλοι"), ("cp1255", "חברים"), ("cp1256", "عائلة"),
     ("cp1250", "małżeństwo"), ("cp1250", "přátelé"), ("cp1254", "arkadaş"), ("cp874", "เพื่อน"),
     ("mac_roman", "collègues"), ("cp850", "Brüder")],
)  # fmt: skip
def test_another_encoding_is_never_garbled(tmp_path, encoding, name):
    with pytest.raises(UserError, match="UTF-8"):
        read_lines(tmp_path, line(relation=name), line("b.jpg"), encoding=encoding)


@pytest.mark.parametrize("name", ["Brüder", "Großeltern", "compañeros", "relação", "søskende"])
def test_western_european_text_still_reads(tmp_path, name):
    assert read_lines(tmp_path, line(relation=name), encoding="cp1252").classes == [name]


def test_a_missing_column_is_named(tmp_path):
    with pytest.raises(UserError, match="line 1: no column relation"):
        read_table(write_csv(tmp_path / "a.csv", [[*COLUMNS[:-1], "kind"], ROWS[0][:-1]]))


@pytest.mark.parametrize("people", [128, 5000])
def test_the_limit_on_people(folder, people):
    crowd = [
        ["fête.jpg", *A, 3 * (n % 70), 3 * (n // 70), 600, 400, "x", "train"]
        for n in range(people - 1)
    ]
    path = write_csv(folder / "crowd.csv", [HEADER, *crowd, *ROWS[2:]])
    if people == 128:
        assert len(content(path)[1]["train"][0][1]) == 128
    else:
        with pytest.raises(UserError, match="limit is 128"):
            content(path)
