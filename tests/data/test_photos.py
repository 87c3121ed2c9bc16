"""Photos as cameras and editors save them."""

import struct

import numpy as np
import pytest
from PIL import Image

from socrel_kit.data.duplicates import identify
from socrel_kit.data.loader import load_resized
from socrel_kit.data.photos import read_photo
from socrel_kit.data.scenes import Scene, scene_problems
from socrel_kit.data.toy import toy_scene
from socrel_kit.util.errors import UserError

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
    assert_reads(tmp_path / "stale tag.jpg", annotated_size=PHOTO.size)
    assert_reads(tmp_path / "true tag.jpg", annotated_size=PHOTO.size)
    assert_reads(tmp_path / "stretched.png", PHOTO.resize((256, 256)), annotated_size=PHOTO.size)


def test_fifty_megapixels(tmp_path):
    PHOTO.resize((29 * PHOTO.width, 29 * PHOTO.height), Image.NEAREST).save(tmp_path / "a.jpg")
    scene = Scene("a", tmp_path / "a.jpg", [tuple(29 * x for x in box) for box in TOY.boxes])
    image, boxes = load_resized(scene, PHOTO.width)
    assert problems(scene) == []
    assert (image.float() - load_resized(TOY, PHOTO.width)[0]).abs().mean() < 4
    np.testing.assert_allclose(boxes, BOXES)


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_two_hundred_megapixels_are_read_at_a_reduced_size(tmp_path, name):
    large = PHOTO.convert("L").resize((16320, 12240), Image.NEAREST)
    large.save(tmp_path / name, compress_level=1)
    photo, size = read_photo(tmp_path / name)
    assert size == large.size and photo.width * photo.height < 17e6
    difference = np.asarray(photo.resize(PHOTO.size).convert("L"), float) - PHOTO.convert("L")
    assert np.abs(difference).mean() < 3


@pytest.mark.parametrize("side", [16000, 30000])
def test_too_many_pixels_are_refused(tmp_path, side):
    Image.new("1", (side, side)).save(tmp_path / "a.png")
    [problem] = problems(Scene("a", tmp_path / "a.png", TOY.boxes))
    assert "limit of 250 megapixels" in problem


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_with_no_end_marker_is_read_unless_pixels_are_missing(tmp_path, progressive):
    PHOTO.save(tmp_path / "a.jpg", quality=95, progressive=progressive)
    whole = (tmp_path / "a.jpg").read_bytes()
    (tmp_path / "a.jpg").write_bytes(whole[:-2])
    assert_reads(tmp_path / "a.jpg")
    (tmp_path / "a.jpg").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(UserError, match="truncated"):
        read_photo(tmp_path / "a.jpg")


def test_an_odd_exif_tag_does_not_stop_a_photo_from_being_turned(tmp_path):
    turned = b"Exif\0\0II*\0" + struct.pack("<IHHHIHH", 8, 2, 274, 3, 1, 6, 0)
    gps = struct.pack("<HHIII", 0x8825, 4, 1, 38, 0)
    signed_altitude = struct.pack("<HHHIIIii", 1, 6, 10, 1, 56, 0, -12, 1)
    exif = turned + gps + signed_altitude
    PHOTO.transpose(TURNS[6]).save(tmp_path / "a.jpg", exif=exif, quality=95)
    assert_reads(tmp_path / "a.jpg")


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
@pytest.mark.parametrize(
    "exif", [b"Exif\0\0junk at all", b"Exif\0\0II*\0\xff\xff\0\0", b"Exif\0\0II"]
)
def test_unreadable_exif_is_ignored(tmp_path, name, exif):
    PHOTO.save(tmp_path / name, exif=exif, quality=95)
    assert_reads(tmp_path / name)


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
