"""The photos that predict.py reads, and the pictures that it writes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import refused, toy_table
from matplotlib import font_manager
from photo_folder import BOX, A, B, fit, picture
from PIL import Image

import data_prep
import predict
from socrel_kit.data.photos import read_photo
from socrel_kit.util.errors import UserError
from socrel_kit.util.figures import drawable

pytestmark = pytest.mark.usefixtures("in_a_photo_folder")


def test_a_folder_never_replaces_the_default_model(capsys):
    shutil.copytree("R", "socrel-pisc")
    assert predict.Predictor().classes == data_prep.PISC_CLASSES["fine"]
    assert predict.Predictor("socrel-pisc").classes == ["family", "friends"]
    assert "not the trained model" in capsys.readouterr().err


def test_a_folder_is_read_whole_and_what_is_skipped_is_named(capsys):
    names = ["a.jpg", "b.HEIC", "c.avif", "d.jfif", "sub/__a/b/c/d/e/f.jpg"]
    Path("folder", names[-1]).parent.mkdir(parents=True)
    for name in [*names, ".hidden.png"]:
        picture(0).save(Path("folder", name))
    for litter in "@eaDir/a.jpg/SYNOPHOTO_THUMB_M.jpg", "#recycle/a.jpg", "sub/@Recycle/a.jpg":
        Path("folder", litter).parent.mkdir(parents=True)
        picture(0).save(Path("folder", litter))
    Path("folder/clip.mov").touch()
    Path("folder/sub/loop").symlink_to(Path("folder").absolute())
    for _ in range(2):  # the second time, its own drawings are in the folder
        predict.main(["R", "folder", "--json", "--draw", "folder/graphs"])
        printed = capsys.readouterr()
        assert [json.loads(line)["image"] for line in printed.out.splitlines()] == names
    assert all(x in printed.err for x in ("clip.mov", ".hidden.png", "skipped 5, drawn by socrel"))
    predict.main(["R", "folder/b.HEIC", *BOX])
    assert "0 and 1" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["g.png", "g.JPG", "g.pdf", "g.svg"])
def test_draw_replaces_only_its_own_pictures(name, capsys):
    found = predict.Predictor("R")("p0.png", [A, B])
    found.draw(name)
    found.draw(name)
    shutil.copy("p1.png", name)
    assert "did not draw" in refused(capsys, predict.main, "R", "p0.png", *BOX, "--draw", name)
    with pytest.raises(UserError, match="did not draw"):
        found.draw(name)
    assert Path(name).read_bytes() == Path("p1.png").read_bytes()


def test_a_float_tiff_gives_the_answer_of_its_photo():
    grey = picture(0).convert("L")
    grey.save("grey.png")
    Image.fromarray(np.asarray(grey, "float32") / 255).save("float.tif")
    assert read_photo(Path("float.tif"))[0] == grey.convert("RGB")
    one, other = (predict.Predictor("R")(x, [A, B]) for x in ("grey.png", "float.tif"))
    assert np.array_equal(one.probabilities, other.probabilities)


@pytest.mark.filterwarnings("error:Glyph")
def test_names_in_a_picture_are_never_empty_boxes(capsys, monkeypatch):
    shipped = [x for x in font_manager.fontManager.ttflist if "mpl-data" in x.fname]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", shipped)
    drawable.cache_clear()
    classes = [
        "朋友",
        "家人",
        "𝐀",
    ]  # the last is not in the usual font, but in another that is there
    fit(toy_table(Path("toy"), classes=[*classes, "x", "x"]), "run")
    predict.main(["run", "p0.png", *BOX, "--draw", "g.png"])
    [note] = [line for line in capsys.readouterr().err.splitlines() if "font" in line]
    assert "is 朋友" in note and "is 家人" in note and "𝐀" not in note
