"""A photo is known by its content, and a drawn split is fair."""

import io
import os
import random
from itertools import product
from pathlib import Path

import pytest
from helpers import write_csv
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageDraw, ImageEnhance

import data_prep
from socrel_kit.data import duplicates
from socrel_kit.data.csv_rows import COLUMNS
from socrel_kit.data.scenes import Scene
from socrel_kit.data.splits import draw_split
from socrel_kit.data.tables import read_table
from socrel_kit.data.toy import toy_scene
from socrel_kit.util.errors import UserError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
PORTRAIT = Image.open(get_sample_data("grace_hopper.jpg")).convert("RGB")
BOXES = [10, 10, 60, 120, 70, 10, 120, 120]


def picture(n):
    return toy_scene(f"copy {n}").open()[0]


def scene_of(photo, name="a", classes=()):
    return Scene(name, lambda: photo, [], {(0, n + 1): c for n, c in enumerate(classes)})


def group_sizes(photos):
    scenes = [scene_of(photo) for photo in photos]
    assert duplicates.identify(scenes) == []
    return [len(group) for group in duplicates.group_duplicates(scenes)]


@seeded
@given(
    number=st.integers(0, 30),
    kind=st.sampled_from(["JPEG", "WEBP", "PNG", "GIF", "BMP"]),
    quality=st.integers(20, 100),
    scale=st.tuples(st.floats(0.4, 2), st.floats(0.4, 2)),
    mode=st.sampled_from(["RGB", "L"]),
    turn=st.sampled_from([None, *Image.Transpose]),
)
def test_a_photo_saved_again_is_a_copy(number, kind, quality, scale, mode, turn):
    photo = picture(number) if number > 8 else PORTRAIT.crop((20 * number, 0, 500, 400))
    copy = photo.resize((round(scale[0] * photo.width), round(scale[1] * photo.height)))
    copy = copy if turn is None else copy.transpose(turn)
    copy.convert(mode).save(file := io.BytesIO(), kind, quality=quality)
    copy = Image.open(file).convert("RGB")
    assert group_sizes([photo, picture(99), copy]) == [2, 1]
    assert list(
        duplicates.close_signatures(
            [duplicates.perceptual_hash(copy)], [duplicates.perceptual_hash(photo)]
        )
    ) == [(0, 0)]


def test_different_pictures_raise_no_alarm():
    frames = [PORTRAIT.copy() for _ in range(4)]  # from a tripod: only one small figure moves
    for n, frame in enumerate(frames):
        ImageDraw.Draw(frame).rectangle((20 + 60 * n, 500, 45 + 60 * n, 560), "white")
    dark = [picture(n).point(lambda x: x // 16) for n in range(20)]
    flat = [Image.new("RGB", (99, 99), (20 * n, 90, 0)) for n in range(8)]
    noise = [Image.effect_noise((640, 480), 50).convert("RGB") for _ in range(8)]
    assert set(group_sizes([*map(picture, range(600)), *frames, *dark, *flat, *noise])) == {1}


def test_the_published_duplicates_are_counted_and_no_other_photo_is(real):
    data = data_prep.require_valid(data_prep.read("pisc", real / "pisc-sample", "coarse"), "pisc")
    groups = [[x.name for x in group] for group in duplicates.group_duplicates(data.scenes)]
    assert [sorted(names) for names in groups if len(names) > 1] == [["11953.jpg", "12252.jpg"]]
    trained = data.splits["train"][0]
    data.splits["test"].append(
        Scene("again.jpg", trained.source, trained.boxes, trained.labels, trained.annotated_size)
    )
    before = len(data.duplicates["test"])
    assert (
        data_prep.counts(data_prep.require_valid(data, "pisc"))["test"]["duplicates"] == before + 1
    )


@pytest.fixture
def table(tmp_path):
    for n in range(3):
        picture(n).save(tmp_path / f"{n}.png")
    rows = [[f"{n}.png", *BOXES, "x", split] for n, split in enumerate(["train", "val", "test"])]
    return write_csv(tmp_path / "pairs.csv", [[*COLUMNS, "split"], *rows])


def check(table):
    return data_prep.require_valid(read_table(table), table.name)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_in_another_split_is_refused(table, link):
    table.with_name("2.png").unlink()
    link(table.with_name("0.png"), table.with_name("2.png"))
    with pytest.raises(UserError, match="line 4: .*two splits: 2.png in test is a copy of 0.png"):
        check(table)


def test_a_second_check_opens_only_what_changed(table, monkeypatch):
    check(table)
    opened, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda x: opened.append(x.name) or read_bytes(x))
    check(table)
    before = table.with_name("2.png").stat()
    picture(0).save(table.with_name("2.png"))
    os.utime(table.with_name("2.png"), ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UserError, match="is a copy"):
        check(table)
    assert [name for name in opened if name.endswith(".png")] == ["2.png"]


PICTURES = [picture(n) for n in range(7)]


@seeded
@given(
    st.lists(st.tuples(st.integers(0, 6), st.sets(st.integers(0, 3), min_size=1)), max_size=9),
    st.randoms(use_true_random=False),
)
def test_a_drawn_split_is_as_complete_as_any_split_can_be(photos, rng):
    scenes = [scene_of(PICTURES[p], f"{p}-{n}", some) for n, (p, some) in enumerate(photos)]
    duplicates.identify(scenes)
    splits = draw_split(scenes)
    names = {split: [x.name for x in found] for split, found in splits.items()}
    assert sorted(sum(names.values(), [])) == sorted(x.name for x in scenes)
    homes = {(name[0], split) for split in names for name in names[split]}
    assert len(homes) == len({p for p, _ in photos})  # copies stay together
    again = draw_split(rng.sample(scenes, len(scenes)))
    assert names == {split: [x.name for x in found] for split, found in again.items()}

    everything = {(c, split) for _, some in photos for c in some for split in splits}
    pictures = sorted({p for p, _ in photos})
    for places in product(splits, repeat=len(pictures)):
        if {(c, places[pictures.index(p)]) for p, some in photos for c in some} == everything:
            assert {
                (c, s) for s in splits for x in splits[s] for c in x.labels.values()
            } == everything
            break
    assert len(pictures) < 3 or all(splits.values())


def test_a_hundred_photos_with_rare_classes():
    rng = random.Random(0)
    for _ in range(30):
        scenes = [scene_of(None, f"{n}.jpg", [rng.choice([0, 0, 0, 1])]) for n in range(100)]
        for rare in range(2, 9):
            for scene in rng.sample(scenes, 3):
                scene.labels[1, rare] = rare
        splits = draw_split(scenes)
        assert [len(found) for found in splits.values()] == [70, 15, 15]
        assert all(
            len({c for x in found for c in x.labels.values()}) == 9 for found in splits.values()
        )


def drawn_table(folder, photos):
    for name, photo in photos.items():
        photo.save(folder / name)
    rows = [[name, *BOXES, ["heads", "tails"][n % 2]] for n, name in enumerate(photos)]
    return check(write_csv(folder / "pairs.csv", [COLUMNS, *rows]))


def fixed_camera(count):
    frames = {f"camera_{n}.jpg": PORTRAIT.copy() for n in range(count)}
    for n, frame in enumerate(frames.values()):
        frame.paste(picture(n).resize((60, 90)), (11 * n, 500))
    return frames


@pytest.mark.parametrize("frames", [0, 30])
def test_a_burst_and_its_edits_stay_in_one_split(frames, real, tmp_path):
    photos = fixed_camera(frames)
    for n, path in enumerate(sorted(real.glob("pisc-sample/image/*.jpg"))[:20]):
        photo = Image.open(path).convert("RGB")
        width, height = photo.size
        photos[f"{n}_plain.jpg"] = photo
        photos[f"{n}_moved.jpg"] = photo.crop((0.03 * width, 0, width, 0.97 * height))
        photos[f"{n}_bright.jpg"] = ImageEnhance.Brightness(photos[f"{n}_moved.jpg"]).enhance(1.2)
    data = drawn_table(tmp_path, photos)
    homes = {(x.name.split("_")[0], split) for split, some in data.splits.items() for x in some}
    assert len(homes) == 20 + bool(frames) and not any(data.near_duplicates.values())
    assert min(map(len, data.splits.values())) >= 9


def test_a_fixed_camera_is_split_and_says_what_its_score_means(tmp_path, capsys):
    photos = fixed_camera(20)
    photos["copy.png"] = photos["camera_0.jpg"].resize((256, 300))
    data = drawn_table(tmp_path, photos)
    assert [len(some) for some in data.splits.values()] == [15, 3, 3]
    assert not any(data.duplicates.values())
    data_prep.check(str(tmp_path / "pairs.csv"))
    assert "3 of the test photos closely resemble" in capsys.readouterr().out
