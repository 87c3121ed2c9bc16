"""predict.py and Predictor."""

import json
import os
import shutil

import numpy as np
import pytest
from helpers import flags, read_csv, toy_table
from matplotlib.cbook import get_sample_data
from PIL import Image

import predict
import train
from predict import Predictor
from socrel_kit.data.tables import read_table

CPU = ["--device", "cpu"]  # as the runs were trained
BOXES = ["--box", "10,10,100,150", "--box", "-5,20,200,170"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return toy_table(tmp_path_factory.mktemp("photos"), classes=["$a^$", "_b", "c", "d", "e"])


@pytest.fixture(scope="module")
def runs(table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for model in ("trgat", "consor", "socrel"):
        train.main(["--data", str(table), "--out", str(folder / model), *flags(model, epochs=1)])
    return folder


def ask(capsys, *args):
    predict.main([str(x) for x in args])
    return capsys.readouterr()


def refused(capsys, *args):
    with pytest.raises(SystemExit) as caught:
        ask(capsys, *args)
    assert caught.value.code == 2
    return capsys.readouterr()


@pytest.mark.parametrize("model", ["trgat", "consor", "socrel"])
def test_probabilities_equal_those_of_the_run(model, table, runs, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SOCREL_CACHE", str(tmp_path / "cache"))
    scene = read_table(table).splits["test"][0]
    boxes = [x for box in scene.boxes for x in ("--box", ",".join(map(str, box)))]
    printed = ask(
        capsys, runs / model, scene.source, *boxes, "--json", "--draw", tmp_path / "g.png", *CPU
    )
    answer = json.loads(printed.out)
    header, *rows = read_csv(runs / model / "predictions.csv")
    rows = [row for row in rows if row[0] == scene.name]
    assert answer["boxes"] == [list(box) for box in scene.boxes] and len(answer["pairs"]) == len(
        rows
    )
    for pair, row in zip(answer["pairs"], rows):
        assert [pair["a"], pair["b"]] == [int(row[1]), int(row[2])]
        expected = dict(zip(header[4:], map(float, row[4:])))
        assert pair["probabilities"] == pytest.approx(expected, abs=1e-4)
        assert pair["relation"] == max(pair["probabilities"], key=pair["probabilities"].get)
    assert np.asarray(Image.open(tmp_path / "g.png")).std() > 10
    words = {"trgat": 0, "consor": 4, "socrel": 0}[model]  # the word lists
    assert len(list(tmp_path.glob("cache/*"))) == words  # nothing that came from the photo


def test_consor_shows_its_words_and_where_it_looked(table, runs, capsys):
    text = ask(capsys, runs / "consor", table.with_name("fête 0.png"), *BOXES).out
    assert "scene words:" in text and "emotion words:" in text and "attended most to" in text


def test_fewer_than_two_people_is_an_answer(table, runs, capsys):
    args = runs / "trgat", table.with_name("fête 0.png"), *BOXES[:2]
    assert "1 person. A relation needs two" in ask(capsys, *args).out
    assert json.loads(ask(capsys, *args, "--json").out)["pairs"] == []


def test_a_hundred_people(table, runs):
    boxes = [(3 * n, 10, 3 * n + 40, 150) for n in range(100)]
    found = Predictor(runs / "trgat")(table.with_name("fête 0.png"), boxes)
    assert found.probabilities.shape == (4950, 5) and np.allclose(found.probabilities.sum(1), 1)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (["--box", "1,2,3"], "four numbers"),
        (["--box", "90,10,20,150"], "inverted"),
        (["--box", "0.1,0.1,0.5,0.9"], "fractions"),
        (["--box", "900,10,990,150"], "far outside"),
        (BOXES[:2], "given twice"),
        (["--box", *(f"{n},0,200,99" for n in range(130))], "limit is 128"),
        (["--draw", "graph.txt"], ".png"),
        (["--classes", "a", "b"], "its own classes"),
    ],
)
def test_mistakes(extra, cause, table, runs, capsys):
    assert (
        cause in refused(capsys, runs / "trgat", table.with_name("fête 0.png"), *BOXES, *extra).err
    )


def test_wrong_paths_and_drawing_over_the_photo(table, runs, capsys):
    photo = table.with_name("fête 0.png")
    assert "no such photo" in refused(capsys, runs / "trgat", "absent.jpg", *BOXES).err
    assert "not a run" in refused(capsys, runs, photo, *BOXES).err
    assert "the photo itself" in refused(capsys, runs / "trgat", photo, *BOXES, "--draw", photo).err


def test_a_photo_is_opened_once(table, runs, tmp_path, monkeypatch, capsys):
    photo, opened, open_ = table.with_name("fête 0.png"), [], Image.open
    monkeypatch.setattr(Image, "open", lambda path: opened.append(path) or open_(path))
    ask(capsys, runs / "trgat", photo, "--draw", tmp_path / "g.png")
    ask(capsys, runs / "trgat", photo, *BOXES, "--draw", tmp_path / "g.png")
    assert opened == [photo, photo]


def test_a_toy_run_says_so(table, runs, tmp_path, capsys):
    copy = shutil.copytree(runs / "trgat", tmp_path / "copy")
    assert ask(capsys, copy, table.with_name("fête 0.png"), *BOXES).err == ""
    stored = json.loads((copy / "config.json").read_text())
    stored["settings"]["data"] = "toy"
    (copy / "config.json").write_text(json.dumps(stored))
    assert "toy world" in ask(capsys, copy, table.with_name("fête 0.png"), *BOXES).err


def test_zero_shot_and_the_detector_on_a_folder(tmp_path, capsys):
    portrait, two = Image.open(get_sample_data("grace_hopper.jpg")), Image.new("RGB", (1024, 600))
    two.paste(portrait, (0, 0))
    two.paste(portrait.transpose(Image.FLIP_LEFT_RIGHT), (512, 0))
    two.save(tmp_path / "b two.JPG")
    Image.new("RGB", (300, 300), "green").save(tmp_path / "c none.png")
    (tmp_path / "a broken.jpg").write_text("not a photo")
    printed = refused(capsys, "clip-zeroshot", tmp_path, "--json", "--draw", tmp_path / "out")
    both, nobody = map(json.loads, printed.out.splitlines())
    assert "weak" in printed.err and "a broken.jpg" in printed.err
    left, right = np.array(both["boxes"])
    assert left[0] < 256 < left[2] < 600 and 420 < right[0] < 768 < right[2]
    assert len(both["pairs"][0]["probabilities"]) == 6
    assert nobody == {"image": "c none.png", "boxes": [], "pairs": [], "groups": [], "left_out": []}
    assert sorted(os.listdir(tmp_path / "out")) == ["b two.JPG.png", "c none.png.png"]
