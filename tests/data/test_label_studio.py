"""From photos to a dataset: the label command, empty rows, and Label Studio's export."""

import json

import pytest
from helpers import read_csv, refused, write_csv
from matplotlib.cbook import get_sample_data
from PIL import Image

import data_prep
from socrel_kit.data.csv_rows import COLUMNS
from socrel_kit.data.tables import read_table
from socrel_kit.data.toy import toy_scene
from socrel_kit.util.errors import UserError


def test_label_then_fill_in_then_read(tmp_path, capsys):
    portrait, three = Image.open(get_sample_data("grace_hopper.jpg")), Image.new("RGB", (1536, 600))
    for n in range(3):
        three.paste(portrait, (512 * n, 0))
    three.save(tmp_path / "=three.jpg")
    portrait.save(tmp_path / "one.jpg")
    table = tmp_path / "pairs.csv"
    data_prep.main(["label", str(tmp_path), "--out", str(table)])
    assert "fewer than two people: 1" in capsys.readouterr().out
    assert [x.name for x in (tmp_path / "pairs-pictures").iterdir()] == ["=three.jpg.png"]
    header, *rows = read_csv(table)
    assert [row[:4] for row in rows] == [["./=three.jpg", a, b, ""] for a, b in ("01", "02", "12")]
    assert "no pair has a relation yet" in refused(capsys, data_prep.main, "check", "--data", table)

    rows[1][3] = "twins"
    before = write_csv(table, [header, *rows]).read_bytes()
    [scene] = read_table(table).scenes
    assert scene.source.exists() and len(scene.boxes) == 3 and scene.labels == {(0, 2): 0}
    assert "may hold labels" in refused(capsys, data_prep.main, "label", tmp_path, "--out", table)
    assert table.read_bytes() == before


def test_an_empty_row_needs_no_split_and_a_photo_of_them_is_not_used(tmp_path):
    a, b, c = ([x, 0, x + 50, 150] for x in (0, 100, 200))
    rows = [["a.jpg", *a, *b, "", ""], ["a.jpg", *b, *c, "x", "val"], ["b.jpg", *a, *b, "", "test"]]
    data = read_table(write_csv(tmp_path / "a.csv", [[*COLUMNS, "split"], *rows]))
    assert not data.problems and data.classes == ["x"] and data.scenes == data.splits["val"]
    assert [(len(x.boxes), x.labels) for x in data.scenes] == [(3, {(1, 2): 0})]


def rectangle(name, x, y=10, width=25, height=50, rotation=0, label="Person"):
    value = dict(x=x, y=y, width=width, height=height, rotation=rotation, rectanglelabels=[label])
    sizes = {"original_width": 800, "original_height": 400}  # larger than the copy that is here
    return {"id": name, "type": "rectanglelabels", "value": value, **sizes}


def relation(a, b, *labels):
    return {"type": "relation", "from_id": a, "to_id": b, "direction": "right", "labels": labels}


PEOPLE = [rectangle("p", 0), rectangle("q", 30), rectangle("r", 70)]
DONE = {"result": [*PEOPLE, relation("q", "p", "friends"), relation("q", "r")]}


@pytest.fixture
def export(tmp_path):
    (tmp_path / "trip").mkdir()
    toy_scene("a").open()[0].resize((400, 200)).save(tmp_path / "trip" / "my photo.jpg")

    def read(*annotations, image="trip/my photo.jpg"):
        task = {"id": 7, "data": {"picture": image}, "annotations": annotations}
        skipped = {"id": 8, "data": {"picture": "x.jpg"}, "annotations": [], "predictions": [DONE]}
        (tmp_path / "export.json").write_text(json.dumps([task, skipped]))
        return data_prep.read(str(tmp_path / "export.json"))

    return read


@pytest.mark.parametrize(
    "image",
    [
        "/data/upload/3/0a1b2c3d-my_photo.jpg",
        "/data/local-files/?d=home/me/trip/my%20photo.jpg",
        "https://example.org/2024/my%20photo.jpg?size=large",
        "s3://bucket/trip/my photo.jpg",
    ],
)
def test_an_export_in_percent(export, image):
    data = export({"was_cancelled": True, "result": PEOPLE}, DONE, image=image)
    [scene] = data.scenes
    assert scene.boxes == [(0, 20, 100, 120), (120, 20, 220, 120), (280, 20, 380, 120)]
    assert scene.source.exists() and scene.labels == {(0, 1): 0} and data.classes == ["friends"]


def test_a_turned_rectangle(export):
    turned = rectangle("q", 50, 10, 25, 20, rotation=90)  # 100 by 40 pixels, about (200, 20)
    [scene] = export({"result": [PEOPLE[0], turned, relation("p", "q", "x")]}).scenes
    assert scene.boxes[1] == (160, 20, 200, 120)


def test_mistakes_in_an_export(export, tmp_path):
    assert "task 7: it has 2 annotations" in export(DONE, DONE).problems[0]
    assert not export(DONE, DONE | {"ground_truth": True}).problems
    assert "two labels" in export({"result": [*PEOPLE, relation("p", "q", "x", "y")]}).problems[0]
    assert "not a rectangle" in export({"result": [*PEOPLE, relation("p", "z", "x")]}).problems[0]
    (tmp_path / "min.json").write_text('[{"image": "a.jpg", "label": []}]')
    with pytest.raises(UserError, match="JSON-MIN"):
        data_prep.read(str(tmp_path / "min.json"))


def read_tasks(folder, files, addresses, annotation=DONE):
    for name in files:
        (folder / name).parent.mkdir(exist_ok=True)
        toy_scene(name).open()[0].save(folder / name)
    tasks = [{"data": {"image": x}, "annotations": [annotation]} for x in addresses]
    (folder / "export.json").write_text(json.dumps(tasks))
    return data_prep.read(str(folder / "export.json"))


UPLOAD, LOCAL = "/data/upload/1/0a1b2c3d-", "/data/local-files/?d="


@pytest.mark.parametrize(
    ("file", "address"),
    [
        ("IMG_2 (1).jpg", f"{UPLOAD}IMG_2_1.jpg"),
        ("trip/Ann's fête, day_2.jpg", f"{UPLOAD}Anns_f%C3%AAte_day_2.jpg"),
        ("trip/a.jpg", f"{LOCAL}trip%5Ca.jpg"),
        ("trip/a.jpg", f"{LOCAL}C:%5CUsers%5Cme%5CTrip%5CA.JPG"),
    ],
)
def test_a_name_that_label_studio_changed_is_found(file, address, tmp_path):
    [scene] = read_tasks(tmp_path, ["other/b.jpg", file], [address]).scenes
    assert scene.source == tmp_path / file


@pytest.mark.parametrize("files", [["a.jpg"], ["holiday/a.jpg"], ["a.jpg", "holiday/a.jpg"]])
def test_a_photo_of_that_name_in_another_folder_is_not_taken(files, tmp_path):
    [scene] = read_tasks(tmp_path, files, [f"{LOCAL}wedding/a.jpg"]).scenes
    assert scene.missing


@pytest.mark.parametrize(
    ("files", "addresses"),
    [
        (["a.jpg"], [f"{UPLOAD}a.jpg", "/data/upload/1/22222222-a.jpg"]),
        (["a.jpg", "holiday/a.jpg"], [f"{UPLOAD}a.jpg"]),
        (["a 1.jpg", "a (1).jpg"], [f"{UPLOAD}a_1.jpg"]),
        (["a.jpg"], ["s3://bucket/may/a.jpg", "s3://bucket/june/a.jpg"]),
    ],
)
def test_an_ambiguous_photo_is_refused(files, addresses, tmp_path):
    assert "is ambiguous" in read_tasks(tmp_path, files, addresses).problems[0]


@pytest.mark.parametrize("label", ["Person", "Guest"])
def test_only_people_are_in_the_graph(label, export):
    people = [rectangle(name, x, label=label) for name, x in (("p", 0), ("q", 30), ("r", 70))]
    result = [*people, rectangle("d", 50, label="Dog"), relation("p", "q", "friends")]
    assert len(export({"result": result}).scenes[0].boxes) == 3
    if label == "Person":
        assert "labelled dog" in export({"result": [*result, relation("p", "d", "x")]}).problems[0]


def test_a_photo_with_no_label_is_counted(tmp_path):
    read_tasks(tmp_path, ["a.jpg", "b.jpg", "c.jpg"], ["a.jpg", "b.jpg", "c.jpg"])
    tasks = json.loads((tmp_path / "export.json").read_text())
    tasks[1]["annotations"] = [{"result": [*PEOPLE, relation("p", "q")]}]
    tasks[2]["annotations"] = [{"result": PEOPLE}]
    (tmp_path / "export.json").write_text(json.dumps(tasks))
    data = data_prep.read(str(tmp_path / "export.json"))
    assert (len(data.scenes), data.unlabelled) == (1, 2)
