"""The caller's state, Macs, and machines that are short of disk or memory."""

import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, flags, tiny_config, tiny_data
from photo_folder import GOOD, A, B, picture, posix, table

import data_prep
import predict
import train
from socrel_kit.pretrained.zoo import CachingZoo
from socrel_kit.util import devices
from socrel_kit.util.errors import UserError

pytestmark = pytest.mark.usefixtures("in_a_photo_folder")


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
        train.fit(tiny_config(dropout=0.5), data=tiny_data(4))
        train.fit(tiny_config("consor", data="good.csv"), verbose=True)
        assert state() == before
    finally:
        torch.use_deterministic_algorithms(False)


def test_no_mac_trains_wrongly(monkeypatch):
    assert "torchvision>=0.29; sys_platform == 'darwin'" in (ROOT / "pyproject.toml").read_text()
    monkeypatch.setattr(devices.torchvision, "__version__", "0.28.0")
    with pytest.raises(UserError, match="wrong gradients"):
        devices.check_mps_gradients(torch.device("mps"))
    for device, plain in ("mps", True), ("cpu", False):
        cnn = CachingZoo(torch.device(device), None, None).cnn(tiny_config(finetune=True))
        levels = cnn(torch.zeros(2, 64, 64, 3).permute(0, 3, 1, 2))  # as Pillow lays it out
        assert all(level.is_contiguous() == plain for level in levels)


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
