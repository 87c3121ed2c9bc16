"""A disk cache for what frozen networks compute.

An entry is named by a hash of all that decides it: the weights, the precision, the code and the
libraries' versions, and the very tensors that go in (pixels and boxes, or tokens).
"""

import hashlib
import os
import shutil
import time
from collections import Counter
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
from socrel_kit.devices import autocast
from socrel_kit.files import atomically, cache_folder
from socrel_kit.fingerprints import Fingerprint, is_library

Tensors = tuple[Tensor, ...]


def digest(text: str, tensors: Iterable[Tensor]) -> str:
    sha = hashlib.sha256(text.encode())
    for x in tensors:
        sha.update(f"{x.dtype}{x.shape}".encode())
        sha.update(x.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return sha.hexdigest()


class Cache:
    """A folder of tensors by key, within a budget."""

    def __init__(self, gigabytes: float, keep_photos: bool = True) -> None:
        """Without keep_photos only the word lists are stored: nothing that came from a photo."""
        self.folder = cache_folder()
        self.wanted = 1e9 * gigabytes
        self.keep_photos = keep_photos
        self.allowance = 0.0  # bytes that may be written before the folder is measured again
        self.full = False
        self.tally: Counter[str] = Counter()  # of photos' bytes and work so far, for forecasts

    def size(self) -> int:
        total = 0
        for entry in os.scandir(self.folder) if self.folder.is_dir() else []:
            with suppress(FileNotFoundError):  # another run may be renaming it
                total += entry.stat().st_size
        return total

    @cached_property
    def budget(self) -> float:
        """The bytes that were asked for, but never more than half of the room on the disk."""
        existing = next(p for p in [self.folder, *self.folder.absolute().parents] if p.exists())
        return min(self.wanted, (shutil.disk_usage(existing).free + self.size()) / 2)

    def has_room(self, size: int) -> bool:
        if size > self.allowance and not self.full:
            room = self.budget - self.size()
            self.allowance = max(room / 8, size)  # not all of it: others may be writing too
            self.full = room < size
        self.allowance -= size
        return not self.full

    def load(self, key: str) -> Tensors | None:
        try:
            named = load((self.folder / f"{key}.safetensors").read_bytes())
        except (OSError, SafetensorError):  # absent or damaged: it will be computed again
            return None
        return tuple(named[str(n)] for n in range(len(named)))

    def store(self, key: str, values: Tensors) -> None:
        with suppress(OSError):  # a full disk or a deleted folder costs only time
            if self.has_room(sum(x.nbytes + 100 for x in values)):
                self.folder.mkdir(parents=True, exist_ok=True)
                with atomically(self.folder / f"{key}.safetensors") as draft:
                    draft.write_bytes(save({str(n): x.cpu() for n, x in enumerate(values)}))


def pack(values: Tensors, bits: int) -> Tensors:
    """Round to 16 bits or, for feature maps, perhaps to 8: then each becomes bytes and their rows'
    largest sizes. A few values are huge, so bytes count square roots, to keep the small ones."""
    packed = []
    for x in values:
        if bits == 8 and x.ndim == 3:
            largest = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12)
            roots = x.sign() * (x.abs() / largest).sqrt()
            packed += [(127 * roots).round().to(torch.int8).contiguous(), largest.contiguous()]
        else:
            packed.append(x.half().contiguous())
    return tuple(packed)


def unpack(packed: Tensors, like: Tensor) -> Tensors:
    values = []
    parts = (socrel.send(x, like.device) for x in packed)
    for part in parts:
        x = part.to(like.dtype)
        if part.dtype == torch.int8:
            x = x.abs().mul_(x).mul_(next(parts) / 127**2)
        values.append(x)
    return tuple(values)


class Recall:
    """Runs a frozen network in low precision, on whatever the cache does not already hold."""

    def __init__(
        self,
        network: socrel.Pretrained,
        cache: Cache | None,
        precision: torch.dtype | None,
        bits: int = 16,
    ) -> None:
        self.network = network
        self.cache = cache
        self.precision = precision
        self.bits = bits
        self.state: tuple[list[tuple[int, int]], str] = ([], "")
        for layer in network.modules() if precision else []:
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.to(precision)  # once here, or autocast would do it at every call

    def network_key(self) -> str:
        """Hashing the weights is slow, so it is done again only when one has been written to."""
        tensors = [*self.network.parameters(), *self.network.buffers()]
        writes = [(id(x), x._version) for x in tensors]
        if writes != self.state[0]:
            libraries = [version(x) for x in ("torch", "torchvision", "timm", "open_clip_torch")]
            facts = self.network, self.precision, self.bits, self.network.device.type, libraries
            self.state = writes, digest(repr(facts), tensors)
        return self.state[1]

    def code_key(self, function: Callable) -> str:
        """Worked out at every call: a notebook may have changed the code since the last."""
        parts = [x for x in self.network.modules() if not is_library(type(x).__module__)]
        owner = getattr(function, "__self__", self.network)
        settings = owner.settings.flat() if isinstance(owner, socrel.Model) else {}  # type: ignore[attr-defined]
        code = [function, pack, *(x.forward for x in parts)]
        return Fingerprint(code, [*parts, owner], settings).hash()

    def compute(self, function: Callable, items: Sequence[Any]) -> list[Tensors]:
        """A GPU takes the items together. A CPU would gain little by it, and one at a time an
        answer does not depend, even in its last bit, on what else was in the batch."""
        device = self.network.device
        groups = [[item] for item in items] if device.type == "cpu" else [items]
        with torch.no_grad(), autocast(device, self.precision):
            answers = [answer for group in groups if group for answer in function(group)]
        if self.cache is None:
            return answers
        # Rounded even when not stored, so a cold, a warm and a full cache give the same numbers.
        return [pack(answer, self.bits) for answer in answers]

    def __call__(
        self,
        function: Callable[[Any], Iterable[Tensors]],
        items: Sequence,
        always_keep: bool = False,
    ) -> list[Tensors]:
        """function(items), an answer for each item. An item is a tensor, a tuple of tensors, or
        sentences. The function is a method of the network, or of a model that has it."""
        cache = self.cache
        if cache is None or not (cache.keep_photos or always_keep):
            answers = self.compute(function, items)
        else:
            prefix = f"{self.network_key()} {self.code_key(function)}"
            keys = [key_of(prefix, item) for item in items]
            known = {key: values for key in keys if (values := cache.load(key))}
            missing = {key: item for key, item in zip(keys, items) if key not in known}
            began = time.perf_counter()
            for key, values in zip(missing, self.compute(function, list(missing.values()))):
                cache.store(key, values)
                known[key] = values
            answers = [known[key] for key in keys]
            if not always_keep:
                cache.tally["microseconds"] += round(1e6 * (time.perf_counter() - began))
                cache.tally["bytes"] += sum(x.nbytes for key in keys for x in known[key])
                cache.tally["new bytes"] += sum(x.nbytes for key in missing for x in known[key])
        like = self.network.normalise.mean
        return [unpack(answer, like) for answer in answers]


def key_of(prefix: str, item: Any) -> str:
    parts = [item] if isinstance(item, Tensor) else item
    text = [x for x in parts if isinstance(x, str)]
    return digest(f"{prefix} {text}", [x for x in parts if isinstance(x, Tensor)])
