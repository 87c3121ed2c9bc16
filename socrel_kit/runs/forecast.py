"""How long a run will take and how much disk it needs, from timing the model on a few photos."""

import random
import time
from typing import NamedTuple

import numpy as np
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


def estimate_cost(
    model: socrel.Model, config: Config, data: Data, loader: Loader, cache: DiskCache, runs: int = 1
) -> Cost:
    """The cost of so many runs, which differ only in their seeds and so share the cache."""
    train, val, test = map(len, data.splits.values())
    if data.folds:  # each photo is encoded once, and then read again for every fold
        val = test = 0
    sample = random.Random(0).sample(data.splits["train"], min(train, 16 + min(train // 100, 48)))
    dtype = devices.amp_dtype(config.amp, loader.device)
    parameters = [p for p in model.parameters() if p.requires_grad]

    def seconds_per_photo(with_backward: bool) -> np.ndarray:
        """For loading, the forward pass and the backward pass. The model is left unchanged."""
        seconds = np.zeros(3)
        for scenes in loader.batched(sample):
            times = [time.perf_counter()]
            batch = loader.collate(scenes, seed="0/0")[0].to(loader.device)
            times.append(time.perf_counter())
            with torch.set_grad_enabled(with_backward), devices.autocast(loader.device, dtype):
                total = model.eval()(batch).logits.sum().cpu()  # .cpu() waits for a GPU
            times.append(time.perf_counter())
            if with_backward:
                torch.autograd.grad(total, parameters, materialize_grads=True)[0].cpu()
            seconds += np.diff([*times, time.perf_counter()])
        return seconds / len(sample)

    with torch.no_grad():  # one-off work, such as embedding the corpora
        model.eval()(loader.collate(data.splits["val"][:1])[0].to(loader.device))
    before = cache.bytes_offered
    _, cold, _ = seconds_per_photo(with_backward=False)
    new_bytes = (cache.bytes_offered - before) / len(sample)
    load, warm, backward = seconds_per_photo(bool(parameters))  # the features are now cached

    views = max(1, loader.collate.views)
    epochs = config.epochs if model.takes_steps(config) else 1
    epochs += config.refit_epochs if model.refit_layer(config) else 0
    epochs += len(data.folds)
    steps = runs * epochs * train if parameters or data.folds else 0  # zero-shot CLIP has none
    scorings = runs * ((epochs + 1) * val + test) / views
    distinct = min(steps, train * max(1, config.views / views)) + (val + test) / views
    cache_bytes = min(distinct * new_bytes, max(0, cache.budget - cache.size()))
    uncached = 1 - cache_bytes / (distinct * new_bytes) if new_bytes else 0
    misses = distinct + uncached * (steps + scorings - distinct)
    load /= 1 + loader.data_loader.num_workers
    seconds = steps * (load + warm + 1.5 * backward)  # the half is for the optimiser and the EMA
    seconds += scorings * (load + warm) + misses * max(0, cold - warm)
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
