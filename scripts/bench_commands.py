"""Whole commands, from start to end, each with its defaults on the CPU.

    python scripts/bench.py --commands SAMPLE ANNOTATIONS [CASE ...]

SAMPLE holds a thousand or so of PISC's photos in its layout, and ANNOTATIONS all its annotations.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

import data_prep

ROOT = Path(__file__).parents[1]


def run(folder, script, *args):
    """The seconds, the peak memory in GB, and the output."""
    command = [sys.executable, ROOT / script, *map(str, args), "--device", "cpu"]
    own_cache = os.environ | {"SOCREL_CACHE": str(folder / "cache")}
    log, began = folder / "log", time.perf_counter()
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=folder, env=own_cache, stdout=output, stderr=output)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, log.read_text()[-2000:]
    peak = usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    return time.perf_counter() - began, peak, log.read_text()


def main(sample, annotations, names):
    test = data_prep.read("pisc", sample).splits["test"]
    test = [scene for scene in test if Image.open(scene.source).size == scene.annotated_size]
    boxes = [",".join(map(str, box)) for box in test[0].boxes]
    train = ["train.py", "--data", "pisc", "--root"]
    cases = {
        "trgat-boxes": [*train, annotations, "--model", "trgat-boxes"],
        "socrel": [*train, sample, "--model", "socrel"],
        "socrel-warm": [*train, sample, "--model", "socrel"],
        "trgat": [*train, sample, "--model", "trgat"],
        "consor": [*train, sample, "--model", "consor"],
        "folder": ["predict.py", "photos"],
        "photo": ["predict.py", test[0].source, "--box", *boxes],
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "photos").mkdir()
        for scene in test[:40]:
            shutil.copy(scene.source, folder / "photos")
        for name in names or cases:
            if not name.endswith("-warm"):
                shutil.rmtree(folder / "cache", ignore_errors=True)
            seconds, peak, output = run(folder, *cases[name])
            forecast = re.search(r"expected time: about [\d.]+ \w+", output)
            print(f"{name:12}{seconds:7.1f} s{peak:5.1f} GB", forecast[0] if forecast else "")
