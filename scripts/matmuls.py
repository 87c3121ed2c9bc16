"""The time that some work's matrix products and convolutions take alone: a floor under its own."""

import time
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"}


def is_product(op):
    """A fused attention kernel is two products, and its softmax cannot be timed apart."""
    name = op.overloadpacket.__name__
    return name in PRODUCTS or name.startswith("_scaled_dot_product")


def describe(x):
    if isinstance(x, torch.Tensor):
        return torch.Tensor, tuple(x.shape), x.stride(), x.dtype, x.device
    return (list, *map(describe, x)) if isinstance(x, list) else (None, x)


def random_argument(description):
    """An argument like the one described. A tensor has the same layout, and random values."""
    kind, *parts = description
    if kind is not torch.Tensor:
        return list(map(random_argument, parts)) if kind is list else parts[0]
    shape, stride, dtype, device = parts
    length = 1 + sum((size - 1) * step for size, step in zip(shape, stride))
    return torch.rand(max(0, length), device=device).to(dtype).as_strided(shape, stride)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if is_product(op):
            named = tuple((key, describe(x)) for key, x in kwargs.items())
            self.calls[op, describe(list(args)), named] += 1
        return op(*args, **kwargs)


def matmul_seconds(work, synchronize):
    """Record the products of work(), then run each again with nothing in between."""
    with Recorder() as recorder:
        work()
    total = 0
    for (op, args, kwargs), count in recorder.calls.items():
        args, kwargs = random_argument(args), {key: random_argument(x) for key, x in kwargs}
        op(*args, **kwargs)  # to warm up
        repeats = min(count, 5)
        synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            op(*args, **kwargs)
        synchronize()
        total += (time.perf_counter() - began) * count / repeats
    return total
