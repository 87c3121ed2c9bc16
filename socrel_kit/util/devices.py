"""Choosing the device and its precision, and seeding it."""

import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
import torchvision

from socrel_kit.util.errors import UserError, note

CPU = torch.device("cpu")


@cache
def pick_device(name: str = "auto") -> torch.device:
    """The device of this name, or the best one that works."""
    if name == "auto":
        with warnings.catch_warnings(action="ignore"):  # the note gives the reason instead
            has_gpu = torch.cuda.is_available() or shutil.which("nvidia-smi") is not None
            try:
                if has_gpu and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
                    return pick_device("cuda")
            except UserError as error:
                note(f"using the CPU, though there seems to be an NVIDIA GPU, because {error}")
        return pick_device("mps" if torch.backends.mps.is_available() else "cpu")
    try:
        if name == "cuda" and "LOCAL_RANK" in os.environ:  # torchrun gives each process one GPU
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        return (torch.ones(1, device=name) + 1).device  # an old GPU fails only when it computes
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"the device {name!r} is not available here: {str(error).strip().splitlines()[0]}\n"
            "The README has the install line for each kind of GPU, and --device cpu always works."
        ) from None


def check_mps_gradients(device: torch.device) -> None:
    """pip already requires this version on a Mac, but a clone can run without being installed."""
    if device.type == "mps" and torch.torch_version.TorchVersion(torchvision.__version__) < "0.29":
        raise UserError(
            f"on MPS, torchvision {torchvision.__version__} gives RoIAlign wrong gradients. Run "
            'pip install -U "torchvision>=0.29", or pass --device cpu.'
        )


def amp_dtype(amp: bool, device: torch.device) -> torch.dtype | None:
    """The 16-bit type that this hardware supports natively, if any. Emulation would be slower."""
    if amp and device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 else torch.float16
    if amp and device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return None


def autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager:
    return torch.autocast(device.type, dtype) if dtype else nullcontext()


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Reproducible work, after which the caller's random state and settings are restored."""
    deterministic: Any = torch.utils.deterministic
    mode, fill = torch.get_deterministic_debug_mode(), deterministic.fill_uninitialized_memory
    gpus = [device] if device.type in ("cuda", "mps") else []
    with torch.random.fork_rng(gpus, device_type=device.type if gpus else "cuda"):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.get_device_module(device).manual_seed(seed)
        if device.type == "cpu":  # or the gradient of x[index] is summed in a random order
            torch.set_deterministic_debug_mode("error")
            deterministic.fill_uninitialized_memory = False  # filling only costs time
        try:
            yield
        finally:
            torch.set_deterministic_debug_mode(mode)
            deterministic.fill_uninitialized_memory = fill
