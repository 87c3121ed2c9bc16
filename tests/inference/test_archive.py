"""Several photos at once, --csv, --threshold, and photos that are in memory."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import read_csv, refused, write_csv
from photo_folder import A, B, fit, picture, relabelled, table
from PIL import Image

import data_prep
import predict
from socrel_kit.data.csv_rows import CORNERS
from socrel_kit.pretrained.person_filter import People
from socrel_kit.util.errors import UserError

pytestmark = pytest.mark.usefixtures("in_a_photo_folder")
C = (310.0, 40.0, 390.0, 270.0)
PHOTOS = [f"p{n}.png" for n in range(8)]


@pytest.fixture
def detected(monkeypatch):
    """The photos that a stand-in detector was given. p3 shows one person, and the others three."""
    names = []

    class Detector:
        def people(self, scene, min_size):
            names.append(scene.name)
            return People([tuple(A)] if scene.name == "p3.png" else [tuple(A), tuple(B), C])

    monkeypatch.setattr(predict, "Detector", lambda device: Detector())
    return names


def test_files_folders_and_patterns_are_read_once_each(detected, capsys):
    Path("more").mkdir()
    shutil.copy("p0.png", "more")
    predict.main(["R", "p0.png", "more", "good.csv", "p[01].png", "--json", "--draw", "out"])
    printed = capsys.readouterr()
    names = [json.loads(line)["image"] for line in printed.out.splitlines()]
    assert names == ["p0.png", "more/p0.png", "p1.png"] and "good.csv" in printed.err
    assert all(Path("out", f"{name}.png").exists() for name in names)
    assert "no such photo" in refused(capsys, predict.main, "R", "p0.png", "gone.jpg")
    assert "not a run" in refused(capsys, predict.main, "socrel-psic", "p0.png")
    assert predict.split_names(["p0.png", "p1.png"]) == (None, ["p0.png", "p1.png"])


def test_the_table_holds_guesses_and_reads_back_once_it_has_labels(detected, capsys):
    fit(table("odd.csv", relabelled(["=1+1", "Split"])), "odd")
    shutil.copy("p0.png", "=cmd.png")
    predict.main(["odd", *PHOTOS, "=cmd.png", "--csv", "pairs.csv", "--threshold", "0"])
    header, *rows = read_csv("pairs.csv")
    assert header == [
        "\ufeffimage",
        "a",
        "b",
        "relation",
        *CORNERS,
        "predicted",
        "'=1+1",
        "p(Split)",
    ]
    assert len(rows) == 8 * 3 and rows[-1][:4] == ["./=cmd.png", "1", "2", ""]
    expected = predict.Predictor("odd")("p0.png", [A, B, C]).probabilities
    np.testing.assert_allclose(np.array([x[-2:] for x in rows[:3]], float), expected, atol=1e-4)
    assert [x[12] for x in rows[:3]] == [["'=1+1", "Split"][c] for c in expected.argmax(1)]
    assert "no pair has a relation" in refused(
        capsys, data_prep.main, "check", "--data", "pairs.csv"
    )
    for row, relation in zip(rows[::3], ["'=1+1", "Split"] * 2):
        row[3] = relation
    data = data_prep.read(str(write_csv("pairs.csv", [header, *rows])))
    assert data.classes == ["=1+1", "Split"] and sum(len(x.labels) for x in data.scenes) == 4


def test_the_threshold_decides_what_is_unsure(detected, capsys):
    confidence = predict.Predictor("R")("p0.png").probabilities.max(1)
    for threshold in 0, float(np.sort(confidence)[:2].mean()), 1:
        options = ["--threshold", str(threshold), "--json", "--csv", f"{threshold}.csv"]
        predict.main(["R", "p0.png", *options])
        expected = (confidence < threshold).tolist()
        assert [row[12] == "unsure" for row in read_csv(f"{threshold}.csv")[1:]] == expected
        assert [x["unsure"] for x in json.loads(capsys.readouterr().out)["pairs"]] == expected
    assert "unsure" in str(predict.Predictor("R", threshold=1)("p0.png"))
    assert "unsure" not in str(predict.Predictor("R", threshold=0)("p0.png"))


def test_an_interrupted_job_keeps_its_rows_and_labels_and_goes_on(detected, monkeypatch):
    command, add = ["R", *PHOTOS, "--csv"], predict.PredictionTable.add
    predict.main([*command, "whole.csv"])

    def add_until_p5(self, photo, prediction):
        if photo.name == "p5.png":
            raise KeyboardInterrupt
        add(self, photo, prediction)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(predict.PredictionTable, "add", add_until_p5)
        predict.main([*command, "pairs.csv"])
    part, whole = read_csv("pairs.csv"), read_csv("whole.csv")
    assert part == whole[:13]
    part[1][3] = whole[1][3] = "family"
    Path("pairs.csv").write_bytes(write_csv(Path("pairs.csv"), part).read_bytes().rstrip())
    detected.clear()
    predict.main([*command, "pairs.csv"])
    assert read_csv("pairs.csv") == whole and detected == PHOTOS[5:]


def test_no_other_table_is_touched(detected, capsys):
    predict.main(["R", "p0.png", "--csv", "pairs.csv"])
    fit("good.csv", "other", ridge=0.01)
    before = {name: Path(name).read_bytes() for name in ("good.csv", "pairs.csv")}
    for command in (
        ["R", "p1.png", "--csv", "good.csv"],
        ["other", "p1.png", "--csv", "pairs.csv"],
        ["R", "p1.png", "--csv", "pairs.csv", "--threshold", "0.9"],
    ):
        assert "may hold labels" in refused(capsys, predict.main, *command)
    assert before == {name: Path(name).read_bytes() for name in before}
    for saved in before["pairs.csv"].replace(b",", b";"), before["pairs.csv"][:-30]:
        Path("pairs.csv").write_bytes(saved)
        assert "unchanged" in refused(capsys, predict.main, "R", "p1.png", "--csv", "pairs.csv")
        assert Path("pairs.csv").read_bytes() == saved


def test_a_photo_in_memory_gives_the_answer_of_its_file():
    predictor, pixels = predict.Predictor("R"), np.array(picture(0))
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(0).transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    forms = [picture(0), picture(0).convert("RGBA"), Image.open("turned.png"), pixels, pixels / 255]
    forms += [pixels.astype(int), tensor, tensor / 255]
    expected = predictor("p0.png", [A, B]).probabilities
    for form in forms:
        np.testing.assert_allclose(predictor(form, np.array([A, B])).probabilities, expected)
    for wrong in np.zeros((2, 300, 400, 3)), pixels - 128.0, None:
        with pytest.raises(UserError, match="shape|white"):
            predictor(wrong, [A, B])


@pytest.mark.parametrize("model", ["socrel", "consor", "trgat"])
def test_a_list_is_batched_and_gives_each_photos_own_answer(model):
    fit("good.csv", "run", model)
    predictor, batches = predict.Predictor("run"), []
    photos = [*PHOTOS, picture(9), "p0.png"]
    boxes = [[A, B, C][: 1 + n % 3] for n in range(10)]
    with predictor.model.register_forward_pre_hook(lambda _, x: batches.append(len(x[0].boxes))):
        together = predictor(photos, boxes)
    assert batches == [5, 1] and predictor([]) == []
    for photo, its_boxes, found in zip(photos, boxes, together):
        alone = predictor(photo, its_boxes)
        np.testing.assert_allclose(found.probabilities, alone.probabilities, atol=1e-5)
        assert found.words == alone.words and found.scene.decoded is None
        if alone.attention is not None:
            np.testing.assert_allclose(found.attention, alone.attention, atol=1e-5)
    assert together[8]._repr_png_().startswith(b"\x89PNG") and "3 people" in repr(together[8])
