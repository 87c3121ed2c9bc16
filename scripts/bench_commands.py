"""Whole commands, start to end, beside the same commands of the first release, which git provides.

    python scripts/bench.py --commands PISC [socrel folder photo trgat consor]

PISC is a folder in PISC's layout, of a thousand photos or so.
"""

import io
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path

from PIL import Image

import data_prep

ROOT = Path(__file__).parents[1]
RELEASE = "e60c741"
PISC = {"train": 16828, "val": 500, "test": 1250}  # photos at the fine level
PHOTOS = 2000  # from which the full size is projected
SHARE = PHOTOS / sum(PISC.values())


@dataclass
class Timing:
    seconds: float
    peak_gb: float = 0
    epoch_ends: list[float] = field(default_factory=list)
    output: str = ""


class Side:
    """One version of the project, with a cache and runs of its own."""

    def __init__(self, code, folder):
        self.code = code
        self.folder = folder
        folder.mkdir()

    def run(self, script, *args, stop_after_epoch=None):
        command = [sys.executable, self.code / script, *map(str, args), "--device", "cpu"]
        own = os.environ | {"SOCREL_CACHE": str(self.folder / "cache")}
        log, timing, began = self.folder / "log", Timing(0), time.perf_counter()
        with log.open("w") as errors:
            streams = dict(stdout=subprocess.PIPE, stderr=errors, text=True)
            process = subprocess.Popen(command, cwd=self.folder, env=own, **streams)
        for line in process.stdout:
            timing.output += line
            if line.startswith("epoch "):
                timing.epoch_ends.append(time.perf_counter() - began)
                if len(timing.epoch_ends) == stop_after_epoch:
                    process.terminate()
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0 or len(timing.epoch_ends) == stop_after_epoch, log.read_text()[-2000:]
        timing.seconds = time.perf_counter() - began
        timing.peak_gb = usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
        return timing

    def empty_cache(self):
        shutil.rmtree(self.folder / "cache", ignore_errors=True)


def enlarged(root, folder):
    """PHOTOS photos in PISC's proportions and at their annotated sizes. A photo that is used again
    has a few more pixels cut from its edge, so that no cache can tell."""
    scenes, info, labels = cycle(data_prep.read("pisc", root).scenes), [], {}
    for name in "image", "relationship_split":
        (folder / name).mkdir(parents=True)
    for split, count in PISC.items():
        numbers = range(len(info), len(info) + round(SHARE * count))
        (folder / f"relationship_split/{split}idx.json").write_text(json.dumps(list(numbers)))
        for n, scene in zip(numbers, scenes):
            photo, (width, height) = Image.open(scene.source), scene.annotated_size
            photo = photo.resize(scene.annotated_size, box=(n / 200, 0, *photo.size))
            photo.convert("RGB").save(folder / f"image/{n:05d}.jpg", quality=92)
            info.append({"id": n, "imgW": width, "imgH": height, "bbox": scene.boxes})
            labels[n] = {f"{a + 1} {b + 1}": c + 1 for (a, b), c in scene.labels.items()}
    (folder / "annotation_image_info.json").write_text(json.dumps(info))
    (folder / "relationship.json").write_text(json.dumps(labels))


def full_size(side, model, root, epochs=None):
    """With the cache's budget scaled as the photos are. Given the number of epochs, it stops after
    the second, and counts that one for each of the rest."""
    side.empty_cache()
    args = "--model", model, "--data", "pisc", "--root", root, "--set", f"cache_gb={20 * SHARE}"
    timing = side.run("train.py", *args, stop_after_epoch=2 if epochs else None)
    if epochs:
        first, second = timing.epoch_ends
        timing.seconds = second + (epochs - 2) * (second - first)
    stored = sum(x.stat().st_size for x in (side.folder / "cache").iterdir()) / 1e9
    print(f"  {side.folder.name}: {timing.seconds / SHARE / 3600:.1f} h and ", end="")
    print(f"{stored / SHARE:.1f} GB of cache at full size")
    return timing


def report(case, target, ours, theirs):
    print(
        f"{case:16}{ours.seconds:9.1f}{theirs.seconds:12.1f}{theirs.seconds / ours.seconds:8.2f}"
        f"{target:8}{ours.peak_gb:10.1f}{theirs.peak_gb:13.1f}",
        flush=True,
    )
    if promised := re.search(r"expected time: (about [\d.]+ \w+)", ours.output):
        print(f"  it expected {promised[1]}", flush=True)


def main(root, cases):
    cases = cases or ["socrel", "folder", "photo", "trgat", "consor"]
    with tempfile.TemporaryDirectory() as scratch:
        scratch = Path(scratch)
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE])
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(scratch / "code", filter="data")
        ours, theirs = Side(ROOT, scratch / "ours"), Side(scratch / "code", scratch / RELEASE)

        def both(*args):
            return ours.run(*args), theirs.run(*args)

        print(f"{'case':16}  ours, s  {RELEASE}, s   ratio  target  ours, GB  {RELEASE}, GB")
        if {"socrel", "folder", "photo"} & set(cases):  # the others predict with its run
            args = "train.py", "--model", "socrel", "--data", "pisc", "--root", root
            report("socrel, cold", 2, *both(*args, "--out", "run"))
            report("socrel, warm", 3, *both(*args))
        test = data_prep.read("pisc", root).splits["test"]
        test = [scene for scene in test if Image.open(scene.source).size == scene.annotated_size]
        if "folder" in cases:
            (scratch / "photos").mkdir()
            for scene in test[:40]:
                shutil.copy(scene.source, scratch / "photos")
            report("folder of 40", 2.5, *both("predict.py", "run", scratch / "photos"))
        if "photo" in cases:
            timings = []
            for scene in test[:7]:
                boxes = [",".join(map(str, box)) for box in scene.boxes]
                timings.append(both("predict.py", "run", scene.source, "--box", *boxes))
            medians = [
                Timing(statistics.median(x.seconds for x in side), max(x.peak_gb for x in side))
                for side in zip(*timings)
            ]
            report("one photo", 1.4, *medians)
        large = scratch / "large"
        if {"trgat", "consor"} & set(cases):
            enlarged(root, large)
        if "trgat" in cases:  # ours meets new views after its second epoch, so it runs to the end
            timings = full_size(ours, "trgat", large), full_size(theirs, "trgat", large, 8.5)
            report("trgat, 2,000", 2, *timings)
        if "consor" in cases:
            timings = full_size(ours, "consor", large, 4), full_size(theirs, "consor", large, 6)
            report("consor, 2,000", 2, *timings)
