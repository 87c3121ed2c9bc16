"""Data-parallel training under torchrun. With one process, these functions change nothing."""

import os
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from socrel import Output
from socrel_kit.util.devices import pick_device


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def print_once(text: str) -> None:
    if rank() == 0:
        print(text if "\n" in text else textwrap.fill(text, 100), flush=True)


@contextmanager
def process_group(device: str) -> Iterator[None]:
    """Join the other processes, if torchrun started any."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group("nccl" if pick_device(device).type == "cuda" else "gloo")
    try:
        yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def shard(batch: list) -> list:
    """This process's photos of a batch. With none it would stall the others, so it then repeats
    one as padding, which gather_batch drops."""
    return batch[rank() :: world_size()] or batch[:1]


def all_gather(item: Any) -> list:
    """Every process's item, by rank. It is also a barrier."""
    items = [item] * world_size()
    if world_size() > 1:
        dist.all_gather_object(items, item)
    return items


def gather_batch(out: Output, labels: Tensor, photos: int) -> tuple[Output, Tensor]:
    """The output and labels of all the shards of a batch of so many photos, so that the loss equals
    a single process's. Gradients flow only through this process's rows."""

    def gather(x: Tensor) -> Tensor:
        x = x if rank() < photos else x[:0]
        parts = [part.to(x.device) for part in all_gather(x.detach().cpu())]
        parts[rank()] = x
        return torch.cat(parts)

    if world_size() == 1:
        return out, labels
    people = None if out.people is None else torch.cat([gather(v) for v in out.people.chunk(2)])
    weights = None if out.weights is None else gather(out.weights)
    # An extra that is one number becomes its mean over the processes.
    extras = {k: gather(x) if x.ndim else gather(x[None]).mean() for k, x in out.extras.items()}
    return Output(gather(out.logits), people, weights=weights, extras=extras), gather(labels)
