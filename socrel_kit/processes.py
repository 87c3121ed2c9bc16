"""Training in several processes under torchrun. With one process, all of this does nothing."""

import os
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from socrel import Output

Item = TypeVar("Item")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def tell(text: str) -> None:
    """Of several processes, only the first prints."""
    if rank() == 0:
        print(text if "\n" in text else textwrap.fill(text, 100), flush=True)


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Join the other processes, if torchrun started any."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def my_share(batch: list[Item]) -> list[Item]:
    """This process's photos of a training batch. Left with none it would stall the others, so it
    then repeats one, which whole_batch does not count."""
    return batch[rank() :: count()] or batch[:1]


def from_all(item: Item) -> list[Item]:
    """Every process's item, by rank."""
    items = [item] * count()
    if count() > 1:
        dist.all_gather_object(items, item)
    return items


def whole_batch(out: Output, labels: Tensor, counted: bool) -> tuple[Output, Tensor]:
    """The output and labels of all processes together, so that the loss is one process's loss.

    Gradients flow only through this process's rows. One that had no photo of its own in the
    last batch of an epoch passes counted=False, and adds no row.
    """

    def gather(x: Tensor) -> Tensor:
        x = x if counted else x[:0]
        parts = [part.to(x.device) for part in from_all(x.detach().cpu())]
        parts[rank()] = x
        return torch.cat(parts)

    if count() == 1:
        return out, labels
    people = None if out.people is None else torch.cat([gather(v) for v in out.people.chunk(2)])
    weights = None if out.weights is None else gather(out.weights)
    return Output(gather(out.logits), people, weights=weights), gather(labels)
