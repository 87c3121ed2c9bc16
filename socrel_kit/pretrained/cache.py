"""A disk cache for the features that frozen networks compute.

An entry's key is a hash of all that decides it: the weights, the precision, the code, the
libraries' versions, and the input itself (pixels and boxes, or tokens).
"""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

import socrel
from socrel_kit.util.devices import autocast
from socrel_kit.util.files import atomic_write, cache_folder
from socrel_kit.util.hashing import attributes, code_hash, module_origin

Tensors = tuple[Tensor, ...]


def hash_values(*values: Any) -> str:
    sha = hashlib.sha256()
    for x in values:
        if isinstance(x, Tensor):
            sha.update(x.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        sha.update(repr((x.dtype, x.shape) if isinstance(x, Tensor) else x).encode())
    return sha.hexdigest()


class DiskCache:
    """A folder of tensors by key, within a budget."""

    def __init__(self, gigabytes: float, keep_photos: bool = True) -> None:
        """Without keep_photos, only the corpora's embeddings are stored."""
        self.folder = cache_folder()
        self.gigabytes = gigabytes
        self.keep_photos = keep_photos
        self.allowance = 0.0  # bytes that may be written before the folder is measured again
        self.is_full = False
        self.bytes_offered = 0  # to store(), whether or not they fitted

    def size(self) -> int:
        total = 0
        for entry in os.scandir(self.folder) if self.folder.is_dir() else []:
            with suppress(FileNotFoundError):  # another run may be renaming it
                total += entry.stat().st_size
        return total

    @cached_property
    def budget(self) -> float:
        """The bytes that were asked for, but never more than half of the free disk."""
        existing = next(p for p in [self.folder, *self.folder.absolute().parents] if p.exists())
        return min(1e9 * self.gigabytes, (shutil.disk_usage(existing).free + self.size()) / 2)

    def load(self, key: str) -> Tensors | None:
        try:
            named = load((self.folder / f"{key}.safetensors").read_bytes())
        except (OSError, SafetensorError):  # absent or damaged, so it will be computed again
            return None
        return tuple(named[str(n)] for n in range(len(named)))

    def store(self, key: str, values: Tensors) -> None:
        size = sum(x.nbytes + 100 for x in values)
        self.bytes_offered += size
        with suppress(OSError):  # a full disk or a deleted folder costs only time
            if size > self.allowance and not self.is_full:
                room = self.budget - self.size()
                self.allowance = max(room / 8, size)  # not all of it: others may be writing too
                self.is_full = room < size
            self.allowance -= size
            if not self.is_full:
                self.folder.mkdir(parents=True, exist_ok=True)
                with atomic_write(self.folder / f"{key}.safetensors") as temporary:
                    temporary.write_bytes(save({str(n): x.cpu() for n, x in enumerate(values)}))


def quantise(values: Tensors, bits: int) -> Tensors:
    """To float16 or, for feature maps, perhaps to int8 with a scale for each row. Features have
    large outliers, so int8 stores square roots, which keep the small values' precision."""
    quantised = []
    for x in values:
        if bits == 8 and x.ndim == 3:
            scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12)
            roots = x.sign() * (x.abs() / scale).sqrt()
            quantised += [(127 * roots).round().to(torch.int8).contiguous(), scale.contiguous()]
        else:
            quantised.append(x.half().contiguous())
    return tuple(quantised)


def dequantise(quantised: Tensors, like: Tensor) -> Tensors:
    values = []
    parts = (socrel.to_device(x, like.device) for x in quantised)
    for part in parts:
        x = part.to(like.dtype)
        values.append(x.abs().mul_(x).mul_(next(parts) / 127**2) if part.dtype == torch.int8 else x)
    return tuple(values)


class FeatureCache:
    """Runs a frozen network in low precision, on the inputs that the disk cache does not hold."""

    def __init__(
        self, network: Any, disk: DiskCache | None, dtype: torch.dtype | None, bits: int = 16
    ) -> None:
        self.network = network
        self.disk = disk
        self.dtype = dtype
        self.bits = bits
        self.versions: list[tuple[int, int]] = []  # of the weights, when they were last hashed
        for layer in network.modules() if dtype else []:
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.to(dtype)  # once here, or autocast would do it at every call

    def __call__(self, function: Callable, items: Sequence, always: bool = False) -> list[Tensors]:
        """function(items), which gives a tuple of tensors for each item. It is a method of the
        network or of a model that has it, and an item is a tensor or a tuple of values."""
        if self.disk is None or not (self.disk.keep_photos or always):
            features = self.compute(function, items)
        else:
            prefix = self.key_prefix(function)
            keys = [hash_values(prefix, *([x] if isinstance(x, Tensor) else x)) for x in items]
            found = {key: values for key in keys if (values := self.disk.load(key))}
            misses = {key: item for key, item in zip(keys, items) if key not in found}
            for key, values in zip(misses, self.compute(function, list(misses.values()))):
                self.disk.store(key, values)
                found[key] = values
            features = [found[key] for key in keys]
        return [dequantise(values, like=self.network.normalise.mean) for values in features]

    def compute(self, function: Callable[[Any], Iterable], items: Sequence) -> list[Tensors]:
        """A GPU takes the items as one batch. A CPU gains little by that, and one at a time an
        item's features do not depend on the rest of its batch, even in their last bit."""
        device = self.network.device
        batches = [[item] for item in items] if device.type == "cpu" else [items]
        with torch.no_grad(), autocast(device, self.dtype):
            features = [values for batch in batches if batch for values in function(batch)]
        # Quantised even if they are not stored, so that a cold, a warm and a full cache agree.
        return features if self.disk is None else [quantise(x, self.bits) for x in features]

    def key_prefix(self, function: Any) -> str:
        """The weights are hashed again only after a write, but the code at every call."""
        weights = [*self.network.parameters(), *self.network.buffers()]
        versions = [(id(x), x._version) for x in weights]
        if versions != self.versions:
            libraries = [version(x) for x in ("torch", "torchvision", "timm", "open_clip_torch")]
            setup = self.network, self.dtype, self.bits, self.network.device.type, libraries
            self.versions, self.weights_hash = versions, hash_values(setup, *weights)
        modules = [
            x for x in self.network.modules() if module_origin(type(x).__module__) != "library"
        ]
        owner = getattr(function, "__self__", self.network)
        scopes = [scope for x in (*modules, owner) for scope in attributes(x)]
        if hasattr(owner, "settings"):
            scopes.append(owner.settings.as_dict())
        code = [function, quantise, *(x.forward for x in modules)]
        return self.weights_hash + code_hash(code, scopes)
