"""A user's folder of eight photos, for the tests that use the fixture in_a_photo_folder."""

import random
import sys
from pathlib import Path

import pytest
from helpers import flags, refused, write_csv
from PIL import Image, ImageDraw

import data_prep
import train
from socrel_kit.data.csv_rows import COLUMNS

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


def check(capsys, path):
    return refused(capsys, data_prep.main, "check", "--data", path)
