"""PISC and PIPA from their own files, against their published counts and a second reading."""

import json
import shutil
from itertools import combinations

import numpy as np
import pytest
from helpers import flags, read_csv, script
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import data_prep
import train
from socrel_kit.util.errors import UserError

COUNTS = {
    ("pisc", "fine"): [(16828, 55400), (500, 1505), (1250, 3961)],
    ("pisc", "coarse"): [(13141, 48982), (4000, 14536), (3999, 15463)],
    ("pisc-sample", "fine"): [(684, 2696), (64, 285), (164, 620)],
    ("pisc-sample", "coarse"): [(796, 3697), (80, 418), (185, 761)],
    ("pipa", "fine"): [(5857, 13729), (261, 709), (2452, 5106)],
    ("pipa", "coarse"): [(5857, 13729), (261, 709), (2452, 5106)],
}


@pytest.mark.parametrize(("folder", "level"), COUNTS)
def test_counts(real, folder, level, capsys):
    data_prep.main(
        ["check", "--data", folder[:4], "--root", str(real / folder), "--level", level, "--json"]
    )
    report = json.loads(capsys.readouterr().out)
    splits = [report[split] for split in ("train", "val", "test")]
    assert [(s["photos"], s["pairs"]) for s in splits] == COUNTS[folder, level]
    assert all(list(s["per_class"]) == report["classes"] for s in splits)
    assert all(sum(s["per_class"].values()) == s["pairs"] for s in splits)
    present = {"pisc": 0, "pipa": 3}.get(folder, sum(s["photos"] for s in splits))
    assert sum(s["photos"] - s["missing_photos"] for s in splits) == present


def graph_lists(real, name, split):
    stem = f"{real}/graph-lists/{name}/{name}_fine_relation_{split.replace('val', 'valid')}"
    with (
        open(f"{stem}_images.txt") as a,
        open(f"{stem}_bbox.json") as b,
        open(f"{stem}_relation.json") as c,
    ):
        return dict(zip(a.read().split(), zip(json.load(b), json.load(c))))


def test_pisc_agrees_with_the_graph_lists(real):
    crowds = 0
    for split, scenes in data_prep.read("pisc", real / "pisc").splits.items():
        theirs = graph_lists(real, "PISC", split)
        crowds += sum(len(scene.boxes) > 8 for scene in scenes)
        assert set(theirs) == {scene.name for scene in scenes if len(scene.boxes) <= 8}
        for scene in (scene for scene in scenes if scene.name in theirs):
            boxes, pairs = theirs[scene.name]
            assert scene.labels == {(a, b): label for a, b, label in pairs}
            assert np.array_equal(np.maximum(scene.boxes, 0), np.maximum(boxes, 0))
    assert crowds == 6


def test_pipa_agrees_with_the_graph_lists(real):
    def by_corner(boxes, pairs):
        corners = [(max(box[0], 0), max(box[1], 0)) for box in boxes]
        return sorted((*sorted([corners[a], corners[b]]), label) for a, b, label in pairs)

    fine, coarse = (data_prep.read("pipa", real / "pipa", level) for level in ("fine", "coarse"))
    domains, more_people = [0] * 4 + [1] * 3 + [2] + [3] * 4 + [4] * 4, 0
    for split, scenes in fine.splits.items():
        theirs = graph_lists(real, "PIPA", split)
        assert set(theirs) == {scene.name for scene in scenes}
        for scene, broad in zip(scenes, coarse.splits[split]):
            pairs = [(*pair, label) for pair, label in scene.labels.items()]
            assert by_corner(scene.boxes, pairs) == by_corner(*theirs[scene.name])
            assert broad.labels == {pair: domains[c] for pair, c in scene.labels.items()}
            more_people += len(scene.boxes) > len(theirs[scene.name][0])
            if scene.source.exists():  # a real photo, so the clipped far corners can be compared
                photo, boxes = scene.open()
                assert np.allclose(boxes * np.tile(photo.size, 2), theirs[scene.name][0], atol=1.01)
    assert more_people == 584


@pytest.fixture
def pipa(real, tmp_path, monkeypatch):
    """data/pipa with the real annotations, and stand-in photos for a few scenes of each split."""
    monkeypatch.chdir(tmp_path)
    root = tmp_path / "data" / "pipa"
    shutil.copytree(
        real / "pipa", root, ignore=shutil.ignore_patterns("images"), copy_function=shutil.copyfile
    )
    root.chmod(0o755)
    for split, scenes in data_prep.read("pipa").splits.items():
        (root / split).mkdir()  # as in the original release
        for n, scene in enumerate(scenes[:6]):
            Image.new("RGB", (1024, 1024), (40 * n, 90, 0)).save(root / split / scene.name)
    return root


@pytest.mark.parametrize("model", ["trgat", "consor"])
def test_pipa_trains_on_the_photos_that_are_there(pipa, model, capsys):
    command = ["--data", "pipa", "--epochs", "1", *flags(model)]
    with pytest.raises(SystemExit):
        train.main(command)
    assert "8552 of 8570 photos are missing" in capsys.readouterr().err
    train.main([*command, "--skip-missing"])
    run = pipa.parents[1] / "runs" / f"{model}-pipa"
    test = json.loads((run / "metrics.json").read_text())["test"]
    assert (test["photos"], test["photos_left_out"], len(test["recall"])) == (6, 2446, 16)
    assert len(read_csv(run / "predictions.csv")[0]) == 4 + 16


@pytest.mark.parametrize("side", [240, 2048])
def test_a_pipa_photo_at_another_size_is_refused(pipa, side):
    photo = sorted(pipa.glob("val/*.jpg"))[0]
    Image.new("RGB", (side, side)).save(photo)
    with pytest.raises(UserError, match=f"all_data.txt, line .*{photo.name}, which is {side} x"):
        data_prep.require_valid(data_prep.read("pipa"), "pipa", skip_missing=True)


def test_pisc_may_be_nested_and_eval_needs_only_the_test_split(real, tmp_path):
    inner = tmp_path / "PISC" / "download"
    (inner / "domain_split").mkdir(parents=True)
    (inner / "image" / "image").mkdir(parents=True)
    for name in "annotation_image_info.json", "domain.json":
        shutil.copyfile(real / "pisc-sample" / name, inner / name)
    shutil.copyfile(
        real / "pisc-sample/domain_split/testidx.json", inner / "domain_split/domain_testidx.json"
    )
    scenes = data_prep.read("pisc", real / "pisc-sample", "coarse").splits["test"]
    shutil.copyfile(scenes[0].source, inner / "image" / "image" / scenes[0].name.upper())
    nested = data_prep.read("pisc", tmp_path, "coarse", splits=["test"]).splits["test"]
    assert [s.labels for s in nested] == [s.labels for s in scenes]
    assert nested[0].open()[0].tobytes() == scenes[0].open()[0].tobytes()


@pytest.mark.parametrize(
    ("name", "link"), [("pipa", "coallaoh/PIPA_dataset"), ("pisc", "zenodo.org")]
)
def test_with_nothing_there_it_says_what_to_download(name, link, tmp_path):
    done = script("train.py", "--model", "trgat", "--data", name, cwd=tmp_path)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert all(text in done.stderr for text in (link, name, "--data toy"))
    assert not (tmp_path / "runs").exists()


heads = st.tuples(*[st.integers(-50, 900)] * 2, *[st.integers(8, 200)] * 2)
photos = st.lists(st.lists(heads, min_size=2, max_size=6), min_size=1, max_size=4)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)


def some_labels(people, classes, rng):
    pairs = list(combinations(range(people), 2))
    return {p: rng.randrange(classes) for p in rng.sample(pairs, rng.randint(1, len(pairs)))}


@seeded
@given(photos, st.randoms(use_true_random=False))
def test_any_pisc_annotation_reads_back(tmp_path_factory, photos, rng):
    root, labels = tmp_path_factory.mktemp("pisc"), [some_labels(len(p), 6, rng) for p in photos]
    files = {
        "annotation_image_info": [
            {"id": n, "imgW": 640, "imgH": 480, "bbox": boxes} for n, boxes in enumerate(photos)
        ],
        "relationship": {
            n: {" ".join(str(x + 1) for x in rng.sample(p, 2)): c + 1 for p, c in some.items()}
            for n, some in enumerate(labels)
        },
        "relationship_split/testidx": [rng.choice([n, str(n)]) for n in range(len(photos))],
    }
    (root / "relationship_split").mkdir()
    for name, content in files.items():
        (root / f"{name}.json").write_text(json.dumps(content), rng.choice(["utf-8-sig", "utf-16"]))
    scenes = data_prep.read("pisc", root, splits=["test"]).splits["test"]
    assert [(x.boxes, x.labels) for x in scenes] == list(zip(photos, labels))


@seeded
@given(photos, st.randoms(use_true_random=False))
def test_any_pipa_annotation_reads_back(tmp_path_factory, photos, rng):
    root, labels = tmp_path_factory.mktemp("pipa"), [some_labels(len(p), 16, rng) for p in photos]
    index, bodies = [], ([], [])
    for n, (boxes, some) in enumerate(zip(photos, labels)):
        for box in boxes:
            index += [f"7 {n} 1 2 3 4 9 0"] * rng.randint(0, 2)  # subset 0 is not counted
            index += [" ".join(map(str, [7, n, *box, 9, 3]))]
        for pair, label in some.items():
            for lines, person in zip(bodies, rng.sample(pair, 2)):
                lines.append(f"/a folder/f{person + 1}_7_{n}.jpg {label}")
    (root / "annotator_consistency3(x)").mkdir()
    names = [f"annotator_consistency3(x)/single_body{n}_eval_16.txt" for n in (1, 2)]
    for name, lines in zip(["index.txt", *names], [index, *bodies]):
        (root / name).write_bytes(rng.choice(["\n", "\r\n", " \n\n"]).join(lines).encode())
    scenes = data_prep.read("pipa", root, splits=["test"]).splits["test"]
    assert [(x.heads, x.labels) for x in scenes] == list(zip(photos, labels))
