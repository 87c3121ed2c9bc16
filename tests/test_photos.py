"""Photos as cameras and editors save them."""

import numpy as np
import pytest
from PIL import Image

from socrel_kit.batches import load
from socrel_kit.copies import identify
from socrel_kit.scenes import Scene, scene_problems
from socrel_kit.toy import toy_scene

TOY = toy_scene("train-0001")
PHOTO, BOXES = TOY.open()
TURNS = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}  # EXIF tag -> the transpose that it undoes


def tagged(path, tag):
    exif = Image.Exif()
    exif[0x0112] = tag
    return {"fp": path, "exif": exif, "quality": 95}


def problems(scene):
    return identify([scene]) or scene_problems(scene, scene.identity.size)


def assert_reads(path, expected=PHOTO, **fields):
    scene = Scene("a", path, TOY.boxes, **fields)
    photo, boxes = scene.open()
    assert problems(scene) == [] and photo.mode == "RGB"
    assert np.abs(np.asarray(photo, float) - np.asarray(expected.convert("RGB"))).mean() < 3
    np.testing.assert_allclose(boxes, BOXES)


@pytest.mark.parametrize(
    ("mode", "name"),
    [("L", "a.jpg"), ("LA", "a.png"), ("RGBA", "a.png"), ("P", "a.png"), ("CMYK", "a.jpg"),
     ("RGB", "a.webp"), ("RGB", "a.JPG"), ("RGB", "a.tiff"), ("RGB", "a.heic"),
     ("RGB", "a.avif"), ("RGB", "a.jfif")],
)  # fmt: skip
def test_modes_and_formats(tmp_path, mode, name):
    photo = PHOTO.quantize() if mode == "P" else PHOTO.convert(mode)
    photo.save(tmp_path / name, **({} if "tiff" in name else {"quality": 95}))
    assert_reads(tmp_path / name, PHOTO.convert("L") if mode[0] == "L" else PHOTO)


@pytest.mark.parametrize(
    ("kind", "white", "name"),
    [("uint16", 65535, "a.png"), ("uint16", 4095, "a.tif"), ("int32", 255, "a.tif"),
     ("float32", 1, "a.tif"), ("float32", 255, "a.tif"), ("float32", 65535, "a.tif")],
)  # fmt: skip
def test_deep_grey_photos(tmp_path, kind, white, name):
    values = np.asarray(PHOTO.convert("L")) / 255 * white
    Image.fromarray(values.astype(kind)).save(tmp_path / name)
    assert_reads(tmp_path / name, PHOTO.convert("L"))


@pytest.mark.parametrize("value", [-3, 7, 1e9, np.nan])
def test_a_float_photo_with_no_clear_white_is_refused(tmp_path, value):
    Image.new("F", PHOTO.size, value).save(tmp_path / "a.tif")
    [problem] = problems(Scene("a", tmp_path / "a.tif", TOY.boxes))
    assert "which is white" in problem


def test_what_is_transparent_shows_white(tmp_path):
    Image.new("RGBA", PHOTO.size, (0, 0, 0, 0)).save(tmp_path / "a.png")
    assert_reads(tmp_path / "a.png", Image.new("RGB", PHOTO.size, "white"))


@pytest.mark.parametrize("tag", TURNS)
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tiff", "a.webp", "a.avif", "a.heic"])
def test_a_users_boxes_are_in_the_photo_as_shown(tmp_path, tag, name):
    options = tagged(tmp_path / name, tag)
    PHOTO.transpose(TURNS[tag]).save(
        options["fp"], exif=options["exif"].tobytes(), **({} if "tiff" in name else {"quality": 95})
    )
    assert_reads(tmp_path / name)


def test_piscs_boxes_follow_its_stated_size(tmp_path):
    PHOTO.save(**tagged(tmp_path / "stale tag.jpg", 6))
    PHOTO.transpose(TURNS[6]).save(**tagged(tmp_path / "true tag.jpg", 6))
    PHOTO.resize((256, 256)).save(tmp_path / "stretched.png")
    assert_reads(tmp_path / "stale tag.jpg", frame=PHOTO.size)
    assert_reads(tmp_path / "true tag.jpg", frame=PHOTO.size)
    assert_reads(tmp_path / "stretched.png", PHOTO.resize((256, 256)), frame=PHOTO.size)


def test_fifty_megapixels(tmp_path):
    PHOTO.resize((29 * PHOTO.width, 29 * PHOTO.height), Image.NEAREST).save(tmp_path / "a.jpg")
    scene = Scene("a", tmp_path / "a.jpg", [tuple(29 * x for x in box) for box in TOY.boxes])
    image, boxes = load(scene, PHOTO.width)
    assert problems(scene) == []
    assert (image.float() - load(TOY, PHOTO.width)[0]).abs().mean() < 4
    np.testing.assert_allclose(boxes, BOXES)


@pytest.mark.parametrize("side", [9000, 10000, 20000])
def test_too_many_pixels_are_refused(tmp_path, side):
    Image.new("1", (side, side)).save(tmp_path / "a.png")
    [problem] = problems(Scene("a", tmp_path / "a.png", TOY.boxes))
    assert "limit of 80 megapixels" in problem


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.avif", "a.heic"])
@pytest.mark.parametrize("share", [0, 0.7])
def test_a_truncated_photo_is_found(tmp_path, name, share):
    PHOTO.save(tmp_path / name)
    whole = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(whole[: int(share * len(whole))])
    [problem] = problems(Scene("a", tmp_path / name, TOY.boxes))
    assert name in problem and "truncated" in problem


def test_an_overhanging_box_is_clipped():
    _, boxes = Scene("a", lambda: PHOTO, [(-10, -5, 96, 170)]).open()
    assert boxes.tolist() == [[0, 0, 0.25, 1]]
