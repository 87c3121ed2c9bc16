"""Predicting an archive: its time beside that of the networks alone, and its memory.

    python scripts/bench_archive.py SAMPLE [--photos 1 30 1000] [--sizes small large] [--python]

Each case runs in a process of its own, with the default model: the command with --csv or, with
--python, a Predictor on a list. Large photos are the sample's, enlarged to 12 megapixels.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import wraps
from importlib import import_module
from itertools import cycle, islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))


def measure(folder, interface):
    """In the case's process. The networks are timed where they run, from a tensor to a tensor."""
    sys.argv = ["socrel-predict", folder] if interface == "command" else sys.argv
    predict = import_module("predict")  # first, as in the command
    socrel, transformers, psutil = map(import_module, ["socrel", "transformers", "psutil"])

    seconds, memory = {"networks": 0, "photos": 0}, []

    def timed(owner, name):
        function = getattr(owner, name)

        @wraps(function)
        def wrapper(*args, **kwargs):
            began = time.perf_counter()
            result = function(*args, **kwargs)
            seconds["networks"] += time.perf_counter() - began
            seconds.setdefault("first", began)
            memory.append(psutil.Process().memory_info().rss / 1e9)
            return result

        setattr(owner, name, wrapper)

    timed(transformers.DetrModel, "forward")
    timed(socrel.CLIP, "encode_image")
    if interface == "command":
        predict.main([folder, "--csv", f"{folder}/pairs.csv", "--device", "cpu"])
    else:
        predict.Predictor(device="cpu")(sorted(Path(folder).iterdir()))
    seconds["photos"] = time.perf_counter() - seconds["first"]
    early = max(memory[: max(2, len(memory) // 10)])
    print(json.dumps(seconds | {"early": early, "peak": max(memory)}))


def fill(folder, sample, count, size):
    from PIL import Image

    photos = [x for x in sorted(Path(sample).rglob("*.jpg")) if Image.open(x).size != (256, 256)]
    for n, photo in enumerate(islice(cycle(photos[::-1]), count)):
        image, path = Image.open(photo), folder / f"{n:04d}.jpg"
        scale = (12e6 / image.width / image.height) ** 0.5
        if size == "small":
            path.symlink_to(photo.absolute())
        else:
            enlarged = image.resize((int(scale * image.width), int(scale * image.height)))
            enlarged.save(path, quality=92)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sample")
    parser.add_argument("--photos", type=int, nargs="+", default=[1, 30, 1000])
    parser.add_argument("--sizes", nargs="+", default=["small", "large"])
    parser.add_argument("--python", action="store_true")
    args = parser.parse_args()
    interface = "python" if args.python else "command"
    for count, size in ((count, size) for count in args.photos for size in args.sizes):
        with tempfile.TemporaryDirectory() as folder:
            fill(Path(folder), args.sample, count, size)
            env = os.environ | {"SOCREL_BENCH_CASE": json.dumps([folder, interface])}
            began = time.perf_counter()
            done = subprocess.run([sys.executable, __file__], env=env, capture_output=True)
            whole = time.perf_counter() - began
        assert done.returncode == 0, done.stderr.decode()
        x = json.loads(done.stdout.splitlines()[-1])
        print(
            f"{interface} {count} {size}: {whole:.1f} s in all, {x['photos']:.1f} s once loaded, "
            f"{x['photos'] / x['networks']:.2f} and {whole / x['networks']:.2f} of the networks' "
            f"{x['networks']:.1f} s; {x['early']:.2f} GB after a tenth, {x['peak']:.2f} GB at most",
            flush=True,
        )


if __name__ == "__main__":
    if "SOCREL_BENCH_CASE" in os.environ:
        measure(*json.loads(os.environ["SOCREL_BENCH_CASE"]))
    else:
        main()
