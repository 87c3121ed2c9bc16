"""Inputs that could give a misleading score, lose a row or a file, or end in a traceback."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, flags, read_csv, refused, script, tiny_config, toy_table, write_csv
from matplotlib import font_manager
from PIL import Image, ImageDraw

import data_prep
import predict
import train
from socrel_kit import compare, devices, drawing, models, tables, upgrade
from socrel_kit.errors import UserError
from socrel_kit.photos import read_photo
from socrel_kit.sheets import COLUMNS
from socrel_kit.toy import toy_world

A, B = [40, 30, 140, 280], [200, 30, 300, 280]
BOX = ["--box", "40,30,140,280", "200,30,300,280"]
SPLITS = ["train"] * 4 + ["val"] * 2 + ["test"] * 2
GOOD = [[f"p{n}.png", *A, *B, ["family", "friends"][n % 2], SPLITS[n]] for n in range(8)]
posix = pytest.mark.skipif(sys.platform != "linux", reason="needs ulimit")


def picture(n):
    rng, photo = random.Random(n), Image.new("RGB", (400, 300), (200 - 9 * n, 200, 120))
    for _ in range(8):
        x, y, colour = rng.randrange(340), rng.randrange(240), tuple(rng.randbytes(3))
        ImageDraw.Draw(photo).ellipse((x, y, x + 80, y + 60), colour)
    return photo


def table(name, rows, header=(*COLUMNS, "split"), **options):
    return write_csv(Path(name), [header, *rows], **options)


def relabelled(names):
    return [[*row[:-2], names[n % len(names)], row[-1]] for n, row in enumerate(GOOD)]


def fit(data, out, model="socrel", **settings):
    train.main(["--data", str(data), "--out", str(out), *flags(model, **settings)])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Eight photos, good.csv, and the run R trained on them."""
    folder = tmp_path_factory.mktemp("cases")
    for n in range(8):
        picture(n).save(folder / f"p{n}.png")
    fit(table(folder / "good.csv", GOOD), folder / "R")
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(home, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(home, tmp_path / "copy"))


def check(capsys, path):
    return refused(capsys, data_prep.main, "check", "--data", path)


# A photo is known by its content


def as_format_1(run, data):
    """The run as a release of format 1 would have stored it, for the same photos."""
    stored = json.loads((ROOT / "tests/stored_runs/format1-trgat/config.json").read_text())
    shutil.copytree(ROOT / "tests/stored_runs/format1-trgat", run)
    stored["settings"]["data"] = os.path.abspath(data)
    Path(run, "config.json").write_text(json.dumps(stored))
    splits = data_prep.read(data, rules=upgrade.Format1Rules()).splits
    ids = [upgrade.photo_id(scene) for scene in splits["train"] + splits["val"]]
    Path(run, "seen.json").write_text(json.dumps(ids))


@pytest.mark.parametrize("run", ["R", "old"])
@pytest.mark.parametrize("form", ["as test", "moved by a pixel", "saved again"])
def test_eval_leaves_out_the_runs_own_photos(run, form, capsys):
    as_format_1("old", "good.csv")
    rows = [[*row[:-1], "test"] for row in GOOD]
    for n, row in enumerate(rows):
        row[1] += form == "moved by a pixel"
        if form == "saved again":
            row[0] = f"other {n}.jpg"
            picture(n).resize((360, 290)).save(row[0], quality=50)
    header = [*COLUMNS, "note" if form == "moved by a pixel" else "split"]
    rows = [[*row[:-1], "test" if "split" in header else ""] for row in rows]
    result = train.evaluate_run(run, {"data": table("all.csv", rows, header)})
    assert {x.name for x in result.data.splits["test"]} == {row[0] for row in rows[6:]}
    assert "Left out 6 of the photos" in capsys.readouterr().out
    only_seen = table("seen.csv", rows[:4], header)
    assert "left out all 4" in refused(capsys, train.main, "--eval", run, "--data", only_seen)


def test_a_format_1_run_whose_data_is_gone_knows_names_and_boxes(capsys):
    as_format_1("old", table("gone.csv", GOOD))
    os.remove("gone.csv")
    data = table("all.csv", [[*row[:-1], "test"] for row in GOOD[2:]])
    assert train.evaluate_run("old", {"data": data}).metrics["test"]["photos_seen"] == 4
    assert "2 of this run's photos are no longer" in capsys.readouterr().err


def test_a_copy_in_test_is_refused(capsys):
    shutil.copy("p0.png", "p0 (1).png")
    data = table("a.csv", [*GOOD[:7], ["p0 (1).png", *A, *B, "family", "test"]])
    assert "line 9: one photo is in two splits" in check(capsys, data)


def test_a_photo_that_was_replaced_stops_a_resume(capsys):
    picture(20).save("p1.png")
    args = "--resume", "--out", "R", "--data", "good.csv"
    assert "data changed" in refused(capsys, train.main, *args)


@pytest.mark.parametrize("data_is_gone", [False, True])
def test_eval_scores_new_frames_of_a_fixed_camera(data_is_gone):
    rows = []
    for n in range(16):
        frame = picture(0)
        frame.paste(picture(n + 1).resize((40, 90)), (20 + 21 * n, 200))
        frame.save(f"frame {n}.png")
        rows.append([f"frame {n}.png", *GOOD[n % 8][1:]])
    fit(
        table(
            "day1.csv",
            rows[::2][:4] + [[*x[:-1], y] for x, y in zip(rows[8::2], SPLITS[4:])] + GOOD[1:2],
        ),
        "D",
    )
    if data_is_gone:
        os.remove("day1.csv")
    Image.open("frame 2.png").resize((300, 225)).save("again.jpg", quality=60)
    day2 = [row[:-1] for row in [*rows[1::2], ["again.jpg", *GOOD[0][1:]]]]
    day2[-1][1:9] = [0.75 * x for x in A + B]
    test = train.evaluate_run("D", {"data": table("day2.csv", day2, COLUMNS)}).metrics["test"]
    assert (test["photos"], test["photos_seen"]) == (8, 1)


def test_a_run_keeps_the_split_that_it_drew(monkeypatch):
    fit(table("a.csv", [row[:-1] for row in GOOD], COLUMNS), "run")
    split, before = json.loads(Path("run/split.json").read_text()), read_csv("run/predictions.csv")
    assert {row[0] for row in before[1:]} == set(split["test"]) and len(
        sum(split.values(), [])
    ) == 8
    monkeypatch.setattr(tables, "draw_split", lambda _: pytest.fail("it was drawn again"))
    train.main(["--resume", "--out", "run"])
    assert read_csv("run/predictions.csv") == before


# A request is never silently something else


def test_predictions_keep_the_tables_own_names_and_order():
    Path("trip").mkdir()
    picture(9).save("trip/new.png")
    box = {"0": A, "1": B, "Ann": [310, 30, 390, 280]}
    pairs = [("Ann", "1", "family"), ("0", "Ann", "friends"), ("0", "1", "family")]
    rows = [["trip/new.png", *box[a], *box[b], c, a, b] for a, b, c in pairs]
    train.main(
        ["--eval", "R", "--data", str(table("a.csv", rows, [*COLUMNS, "a", "b"])), "--out", "N"]
    )
    _, *written = read_csv("N/predictions.csv")
    assert [row[:4] for row in written] == [["trip/new.png", *pair] for pair in pairs]
    for (a, b, _), row in zip(pairs, written):
        others = [box[x] for x in box if x not in (a, b)]
        expected = predict.Predictor("R")("trip/new.png", [box[a], box[b], *others])
        np.testing.assert_allclose(np.array(row[4:], float), expected.probabilities[0], atol=1e-4)


def test_fit_resumes_only_with_the_same_settings():
    before = Path("R/config.json").read_bytes()
    with pytest.raises(UserError, match="mirror=False, not True"):
        train.fit(tiny_config("socrel", data="good.csv", mirror=True), "R", resume=True)
    os.remove("R/last.pt"), os.remove("R/model.safetensors")
    with pytest.raises(UserError, match="data changed"):
        train.fit(tiny_config("socrel", data=str(table("a.csv", GOOD[1:]))), "R", resume=True)
    assert Path("R/config.json").read_bytes() == before


def test_a_folder_never_replaces_the_default_model(capsys):
    shutil.copytree("R", "socrel-pisc")
    assert predict.Predictor().classes == data_prep.PISC_CLASSES["fine"]
    assert predict.Predictor("socrel-pisc").classes == ["family", "friends"]
    assert "not the trained model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("main", "words", "cause"),
    [
        (train.main, "--compare . --epochs 3 --data pisc", "does not use --epochs, --data"),
        (train.main, "--compare . --out x", "does not use --out"),
        (train.main, "--compare . --set lr=1", "does not use --set"),
        (train.main, "--eval R --resume", "does not use --resume"),
        (train.main, "--eval R --epochs 1 --seed 0", "does not use --epochs, --seed"),
        (train.main, "--table trgat-3 --resume", "does not use --resume"),
        (train.main, "--root photos", "toy world does not use --root"),
        (train.main, "--data good.csv --level coarse", "does not use --level"),
        (train.main, "--plugin mine.py", "with --model"),
        (train.main, "--epochs 2 --set epochs=3", "Give it once"),
        (data_prep.main, "check --root photos", "does not use --root"),
        (data_prep.main, "check --seed 1", "--seed"),
        (predict.main, "R p0.png --everyone --box 1,1,90,90", "nobody is detected"),
    ],
)
def test_a_flag_that_would_be_ignored_is_refused(main, words, cause, capsys):
    assert cause in refused(capsys, main, *words.split())


# Small data


def test_one_class_in_test(capsys):
    fit(table("a.csv", [*GOOD[:6], *relabelled(["couple"])[6:]]), "run")
    printed = capsys.readouterr().out
    assert json.loads(Path("run/metrics.json").read_text())["test"]["mAP"] is None
    assert re.search(r"^mAP +[\d.]+ \([\d.]+ to [\d.]+\) +-$", printed, re.M)
    assert re.search(r"^accuracy .* 0\.0 \(0\.0 to [5-9]\d\.\d\)$", printed, re.M)
    for split, classes in ("train", "couple"), ("val", "couple"), ("test", "family, friends"):
        assert f"{split} has no pair of: {classes};" in printed


def test_one_class_in_validation_keeps_the_last_epoch():
    fit(table("a.csv", [*GOOD[:4], *relabelled(["family"])[4:6], *GOOD[6:]]), "run", "trgat")
    assert [row[3] for row in read_csv("run/history.csv")[1:]] == ["", ""]


def test_no_data_depends_on_the_models_seed():
    unsplit = table("a.csv", [row[:-1] for row in GOOD], COLUMNS)
    for data in "toy", str(unsplit):
        one, other = (train.load_data(tiny_config(data=data, seed=seed)) for seed in (0, 1))
        assert [(x.name, x.boxes) for x in one.scenes] == [(x.name, x.boxes) for x in other.scenes]


def test_compare_merges_only_seeds(capsys, monkeypatch):
    fit(table("x.csv", GOOD), "C/a")
    fit(table("renamed.csv", GOOD[::-1]), "C/b", seed=1)
    shutil.copytree("C/a", "C/copy")
    fit(table("x.csv", [*GOOD[:6], *relabelled(["couple"])[6:]]), "C/other test", seed=2)
    fit(table("x.csv", GOOD[1:]), "C/other training", seed=3)
    monkeypatch.setattr(train, "learning_rate", lambda *_: 0.0)
    fit(table("x.csv", GOOD), "C/other code", seed=4)
    capsys.readouterr()
    rows = compare.compare("C")
    assert sorted(len(row.runs) for row in rows) == [1, 1, 1, 2]
    assert "copy is C/a again" in capsys.readouterr().err
    tables = re.split(r"\n\nOn other test photos.*\n\n", compare.markdown(rows))
    small, large = sorted(tables, key=len)
    assert small.count("`socrel") == 1 and "| accuracy (95%) |" in small  # one class has no mAP
    assert large.count("`socrel") == large.count("training data") == 3 and large.count("code") == 2


def test_compare_reads_both_formats():
    shutil.copytree(ROOT / "tests/stored_runs", "C")
    shutil.copytree("R", "C/R")
    rows = compare.compare("C", times=50)
    assert len(rows) == len(list(Path("C").rglob("metrics.json")))
    estimates = [row.estimate("mAP") for row in rows]
    assert all(x.low <= row.mean("mAP") <= x.high for x, row in zip(estimates, rows))


# Tables


def test_an_open_quote(capsys):
    lines = [",".join(map(str, row)) for row in [[*COLUMNS, "split", "note"], *GOOD]]
    lines[5] += ',"blurry'
    Path("a.csv").write_text("\n".join(lines))
    assert "line 6: a quotation mark" in check(capsys, "a.csv")


def test_a_split_column_named_set(capsys):
    data_prep.main(["check", "--json", "--data", str(table("a.csv", GOOD, [*COLUMNS, "set"]))])
    report = json.loads(capsys.readouterr().out)
    assert [report[split]["photos"] for split in ("train", "val", "test")] == [4, 2, 2]


def test_a_slip_of_one_pixel_hides_no_second_label(capsys):
    data = table("a.csv", [*GOOD, ["p0.png", 41, *A[1:], *B, "friends", "train"]])
    assert "line 10: one pair has two labels" in check(capsys, data)


def test_boxes_in_percent(capsys):
    rows = [[row[0], 10, 10, 35, 93.3, 50, 10, 75, 93.3, *row[-2:]] for row in GOOD]
    assert "percent" in check(capsys, table("a.csv", rows))
    for n in range(8):
        picture(n).resize((100, 100)).save(f"p{n}.png")
    data_prep.check("a.csv")


def test_spellings_and_missing_values(capsys):
    data = table("a.csv", relabelled(["no relation", "no_relation", "#N/A", "family"]))
    message = check(capsys, data)
    assert "line 4: #N/A" in message and "line 8: #N/A" in message
    assert data_prep.read("a.csv").classes == ["family", "no relation"]


@pytest.mark.parametrize(("encoding", "name"), [("cp949", "친구"), ("cp1251", "друзья")])
def test_another_encoding(encoding, name, capsys):
    message = check(capsys, table("a.csv", relabelled([name, "x"]), encoding=encoding))
    assert "encoding" in message and "UTF-8" in message


# Photos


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


@pytest.mark.parametrize("name", ["report.png", "predictions.csv"])
def test_eval_replaces_only_its_own_files(name, capsys):
    for _ in range(2):
        train.main(["--eval", "R", "--out", "scores"])
    shutil.copy("p1.png", name)
    assert name in refused(capsys, train.main, "--eval", "R", "--out", ".")


def test_a_float_tiff_gives_the_answer_of_its_photo():
    grey = picture(0).convert("L")
    grey.save("grey.png")
    Image.fromarray(np.asarray(grey, "float32") / 255).save("float.tif")
    assert read_photo(Path("float.tif"))[0] == grey.convert("RGB")
    one, other = (predict.Predictor("R")(x, [A, B]) for x in ("grey.png", "float.tif"))
    assert np.array_equal(one.probabilities, other.probabilities)


# The caller's state, and Macs


@pytest.mark.parametrize("deterministic", [False, True])
def test_nothing_leaks_into_the_caller(deterministic):
    def state():
        return (
            torch.get_rng_state().tolist(),
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_deterministic_debug_mode(),
            torch.utils.deterministic.fill_uninitialized_memory,
            torch.is_grad_enabled(),
        )

    torch.use_deterministic_algorithms(deterministic, warn_only=deterministic)
    try:
        before = state()
        predictor = predict.Predictor("R")
        predictor("p0.png", [A, B])
        predictor("p0.png")
        train.Trainer(tiny_config(dropout=0.5), toy_world(4)).run_epoch()
        train.fit(tiny_config("consor", data="good.csv"), verbose=True)
        assert state() == before
    finally:
        torch.use_deterministic_algorithms(False)


def test_no_mac_trains_wrongly(monkeypatch):
    assert "torchvision>=0.29; sys_platform == 'darwin'" in (ROOT / "pyproject.toml").read_text()
    monkeypatch.setattr(devices.torchvision, "__version__", "0.28.0")
    with pytest.raises(UserError, match="wrong gradients"):
        devices.check_trains_rightly(torch.device("mps"))
    for device, plain in ("mps", True), ("cpu", False):
        cnn = models.Zoo(torch.device(device), None, None, dict).cnn(tiny_config(finetune=True))
        levels = cnn.see(torch.zeros(2, 64, 64, 3).permute(0, 3, 1, 2))  # as Pillow lays it out
        assert all(level.is_contiguous() == plain for level in levels)


# Tracebacks


@pytest.mark.parametrize("model", ["socrel", "clip-zeroshot", "consor"])
def test_a_long_class_name(model, capsys):
    data = table("a.csv", relabelled(["people who meet and talk " * 20, "family"]))
    assert "too long for CLIP" in refused(capsys, train.main, "--data", data, *flags(model))


def limited(limit, *args):
    command = [sys.executable, ROOT / "train.py", *args]
    shell = ["bash", "-c", f'ulimit {limit}; exec "$@"', "-", *map(str, command)]
    return subprocess.run(shell, capture_output=True, text=True)


@posix
def test_a_full_disk_at_a_checkpoint():
    done = limited("-f 50", "--data", "good.csv", "--out", "run", *flags())
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "no room" in done.stderr and "--resume" in done.stderr
    train.main(["--resume", "--out", "run"])
    assert Path("run/metrics.json").exists()


@posix
def test_a_crowd_trains_in_bounded_memory():
    rows = [[f"p{n}.png", *A, *B, "family", "train"] for n in range(8, 23)]
    for n in range(8, 23):
        picture(n).save(f"p{n}.png")
    for x in range(0, 256, 4):
        rows.append(["p2.png", x, 10, x + 40, 200, x + 2, 10, x + 42, 200, "friends", "train"])
    data = table("a.csv", [*GOOD[4:], *rows])
    assert max(len(scene.boxes) for scene in data_prep.read("a.csv").scenes) == 128
    done = limited("-v 9437184", "--data", data, *flags(batch_size=16, heads=8, dim=64))
    assert done.returncode == 0, done.stderr


def test_chinese_names_on_a_western_stream():
    data = table("a.csv", relabelled(["朋友", "家人"]))
    western = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = script("data_prep.py", "check", "--data", data, env=western)
    assert done.returncode == 0 and "\\u670b\\u53cb" in done.stdout


@pytest.mark.filterwarnings("error:Glyph")
def test_names_in_a_picture_are_never_empty_boxes(capsys, monkeypatch):
    shipped = [x for x in font_manager.fontManager.ttflist if "mpl-data" in x.fname]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", shipped)
    drawing.lettering.cache_clear()
    classes = [
        "朋友",
        "家人",
        "𝐀",
    ]  # the last is not in the usual font, but in another that is there
    fit(toy_table(Path("toy"), classes=[*classes, "x", "x"]), "run")
    predict.main(["run", "p0.png", *BOX, "--draw", "g.png"])
    [note] = [line for line in capsys.readouterr().err.splitlines() if "font" in line]
    assert "is 朋友" in note and "is 家人" in note and "𝐀" not in note
