"""How long a run will take and how much disk it needs, from forward passes over a few photos."""

import random
import time
from typing import NamedTuple

import torch

import socrel
from socrel_kit import models
from socrel_kit.data.loader import Loader
from socrel_kit.data.scenes import Data
from socrel_kit.pretrained.cache import DiskCache
from socrel_kit.settings import Config
from socrel_kit.util import devices, distributed


class Cost(NamedTuple):
    seconds: float
    run_bytes: float
    cache_bytes: float


@torch.no_grad()
def estimate_cost(
    model: socrel.Model, config: Config, data: Data, loader: Loader, cache: DiskCache, runs: int = 1
) -> Cost:
    """The cost of so many runs, which differ only in their seeds and so share the cache."""
    train, val, test = map(len, data.splits.values())
    sample = random.Random(0).sample(data.splits["train"], min(train, 16 + min(train // 100, 48)))

    def seconds_per_photo() -> tuple[float, float]:
        start = time.perf_counter()
        batches = [loader.collate(scenes, seed="0/0")[0] for scenes in loader.batched(sample)]
        loaded = time.perf_counter()
        with devices.autocast(loader.device, devices.amp_dtype(config.amp, loader.device)):
            for batch in batches:
                model.eval()(batch.to(loader.device)).logits.cpu()
        return (loaded - start) / len(sample), (time.perf_counter() - loaded) / len(sample)

    model.eval()(loader.collate(data.splits["val"][:1])[0].to(loader.device))  # one-off work
    before = cache.bytes_offered
    _, cold = seconds_per_photo()
    new_bytes = (cache.bytes_offered - before) / len(sample)
    load, warm = seconds_per_photo()  # now the frozen features are cached, if they fit

    views = max(1, loader.collate.views)
    epochs = config.epochs if model.takes_steps(config) else 1
    epochs += config.refit_epochs if model.refit_layer(config) else 0
    steps = runs * epochs * train
    scorings = runs * ((epochs + 1) * val + test) / views
    distinct = min(steps, train * max(1, config.views / views)) + (val + test) / views
    cache_bytes = min(distinct * new_bytes, max(0, cache.budget - cache.size()))
    uncached = 1 - cache_bytes / (distinct * new_bytes) if new_bytes else 0
    misses = distinct + uncached * (steps + scorings - distinct)
    load /= 1 + loader.data_loader.num_workers
    # The backward pass and the optimiser together cost about three forward passes.
    seconds = steps * (load + 4 * warm) + scorings * (load + warm) + misses * max(0, cold - warm)
    # The weights are stored three times, beside the optimiser's state and the EMA.
    run_bytes = 3 * sum(x.nbytes for x in models.stored_weights(model).values()) + 400 * train + 1e5
    extra_copies = 1 + (config.optimizer == "adamw") + (config.average > 0)
    run_bytes += 4 * models.count_trainable(model) * extra_copies
    return Cost(seconds / distributed.world_size() + 2 * runs, runs * run_bytes, cache_bytes)


def describe_cost(*costs: Cost) -> str:
    def size(count: float) -> str:
        return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"

    seconds, run_bytes, cache_bytes = map(sum, zip(*costs))
    duration = f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"
    return (
        f"expected time: about {f'{seconds:.0f} seconds' if seconds < 120 else duration}. "
        f"Expected disk: {size(run_bytes)} for the run, and {size(cache_bytes)} more of frozen "
        f"features in {DiskCache(0).folder}, which is safe to delete."
    )
