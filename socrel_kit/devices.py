"""Choosing the device and its precision, and borrowing torch's global state for a while."""

import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch
import torchvision
from torch.torch_version import TorchVersion

from socrel_kit.errors import UserError, note


def tried(name: str) -> torch.device:
    """The device, once it has computed something. Under torchrun, "cuda" is this process's own."""
    if name == "cuda" and "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return (torch.ones(1, device=name) + 1).device


@cache
def pick_device(name: str = "auto") -> torch.device:
    """The device of this name, or the best one that works. It is chosen once for a process."""
    if name != "auto":
        try:
            return tried(name)
        except (RuntimeError, AssertionError) as error:
            raise UserError(
                f"the device {name!r} is not available here. Try --device cpu. Torch says: "
                f"{str(error).strip().splitlines()[0]}"
            ) from None
    with warnings.catch_warnings(action="ignore"):  # the reason comes in the note
        has_gpu = torch.cuda.is_available() or shutil.which("nvidia-smi") is not None
        if has_gpu and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            try:
                return tried("cuda")
            except (RuntimeError, AssertionError) as error:
                note(
                    "this machine seems to have an NVIDIA GPU, but torch cannot use it, so the CPU "
                    f"will do the work. Torch says: {str(error).strip().splitlines()[0]}\n"
                    "The README has the install line for each kind of GPU."
                )
    return tried("mps" if torch.backends.mps.is_available() else "cpu")


def check_trains_rightly(device: torch.device) -> None:
    """pip already insists on this version on a Mac, but a clone can run without being installed."""
    if device.type == "mps" and TorchVersion(torchvision.__version__) < "0.29":
        raise UserError(
            f"on MPS, torchvision {torchvision.__version__} gives RoIAlign wrong gradients. Run "
            'pip install -U "torchvision>=0.29", or pass --device cpu.'
        )


def low_precision(amp: bool, device: torch.device) -> torch.dtype | None:
    """The 16-bit type that this hardware is fast at, if any. Emulated, it would be slower."""
    if amp and device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 else torch.float16
    if amp and device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return None


def autocast(device: torch.device, precision: torch.dtype | None) -> AbstractContextManager:
    return torch.autocast(device.type, precision) if precision else nullcontext()


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Repeatable work, after which the caller's generators and settings are as they were."""
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    filled = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    gpus = [device] if device.type in ("cuda", "mps") else []
    with torch.random.fork_rng(gpus, device_type=device.type if gpus else "cuda"):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.get_device_module(device).manual_seed(seed)
        if device.type == "cpu":  # or the gradient of x[index] adds up in a random order
            torch.set_deterministic_debug_mode("error")
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        try:
            yield
        finally:
            mode = "warn" if warned_only else "error"
            torch.set_deterministic_debug_mode(mode if was_deterministic else "default")
            torch.utils.deterministic.fill_uninitialized_memory = filled  # type: ignore[attr-defined]
