"""How long a run will take and how much disk it needs, judged from a rehearsal on a few photos."""

import math
import random
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from socrel_kit import devices, models, processes
from socrel_kit.batches import in_groups
from socrel_kit.cache import Cache
from socrel_kit.scenes import Scene


@dataclass
class Cost:
    """Of one visit to one photo."""

    seconds: float  # but for the frozen network
    frozen_seconds: float  # for what the cache did not hold
    bytes: float  # of its frozen features
    new_bytes: float  # those that the cache did not hold


@dataclass
class Work:
    cost: Cost
    photos: int
    visits: float  # to each photo
    different: float = 1  # of those visits: the others ask for the same features again


def rehearse(
    visit: Callable[[Sequence[Scene]], object], scenes: Sequence[Scene], cache: Cache
) -> Cost:
    before, began = cache.tally.copy(), time.perf_counter()
    visit(scenes)
    seconds, tally = time.perf_counter() - began, cache.tally - before
    frozen = tally["microseconds"] / 1e6
    totals = seconds - frozen, frozen, tally["bytes"], tally["new bytes"]
    return Cost(*(total / len(scenes) for total in totals))


def works_of(trainer: Any, runs: int, most_photos: int) -> list[Work]:
    """Rehearse steps and scoring with train.py's Trainer, before any training and leaving no
    trace. Its runs differ only in their seeds, and so share their frozen features."""
    c, model, splits = trainer.config, trainer.model, trainer.data.splits

    def step(scenes: Sequence[Scene]) -> None:
        model.train()
        groups = [processes.my_share(group) for group in in_groups(scenes, c.batch_size)]
        for batch, labels in trainer.loader(groups, "0/0"):
            trainer.backward(batch, labels)
            trainer.update(rate=0, steps_done=0)

    def sample(scenes: list[Scene]) -> list[Scene]:
        count = min(len(scenes), most_photos, max(16, len(scenes) // 50))
        return random.Random(0).sample(scenes, count)

    weights = models.snapshot(model)
    with devices.seeded(0, trainer.device):
        visit = step if trainer.takes_steps else trainer.logits
        visit(splits["train"][:2])  # what happens only once, such as embedding the word lists
        scoring = rehearse(trainer.logits, sample(splits["val"] + splits["test"]), trainer.cache)
        learning = rehearse(visit, sample(splits["train"]), trainer.cache)
    models.restore(model, weights)
    trainer.begin_phase("train")

    views, phases = trainer.loader.views, trainer.phases
    visits = runs * (phases.count("train") + phases.count("refit") / 2) if trainer.parameters else 0
    if not trainer.takes_steps:
        learning.seconds *= 2.2  # solving takes a little longer than reading the features
    different = min(visits, max(1, c.views / views) if views else 1)
    return [
        Work(learning, len(splits["train"]), visits, different),
        Work(scoring, len(splits["val"]), runs * (len(phases) + 1)),
        Work(scoring, len(splits["test"]), runs),
    ]


def run_bytes(trainer: Any) -> float:
    """The weights are in model.safetensors, and twice in last.pt beside the optimiser's state."""
    c = trainer.config
    weights = sum(x.nbytes for x in models.own_weights(trainer.model).values())
    stored = 3 * weights + 400 * len(trainer.data.scenes) + 10**5
    if trainer.takes_steps:
        stored += 4 * trainer.parameters * ((c.optimizer == "adamw") + (c.average > 0) + 1)
    return stored


def expected_cost(trainers: Iterable[tuple[Any, int]], began: float, most_photos: int = 128) -> str:
    """trainers gives each recipe's Trainer, and how many seeds it will have."""
    works: list[Work] = []
    stored, runs = 0.0, 0
    for trainer, seeds in trainers:
        found = works_of(trainer, seeds, most_photos)
        if works:  # what it found in the cache, an earlier recipe has counted
            for work in found:
                work.cost.bytes = work.cost.new_bytes
        works += found
        stored += seeds * run_bytes(trainer)
        runs += seeds
    return forecast(works, trainer.cache, time.perf_counter() - began, stored, runs)


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{math.ceil(seconds)} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"


def forecast(works: Sequence[Work], cache: Cache, spent: float, stored: float, runs: int) -> str:
    """spent is the seconds that the run has taken so far."""
    room = max(0, cache.budget - cache.size())
    seconds = spent + 1.5 * runs  # to draw the report, mostly
    need, recomputed = 0.0, False
    for x in works:  # the cache fills in this order
        need += x.photos * x.different * x.cost.bytes
        new = x.photos * x.different * x.cost.new_bytes
        unstored = max(0, 1 - room / new) if new else 0  # the share that every visit computes
        room = max(0, room - new)
        again = unstored * (x.visits - x.different)
        recomputed |= again > 0
        computed = x.different + again
        seconds += x.photos * (x.visits * x.cost.seconds + computed * x.cost.frozen_seconds)
    text = f"expected time: about {duration(seconds)}. Expected disk: {size(stored)} for the "
    text += "run" if runs == 1 else f"{runs} runs"
    if not need:
        return f"{text}."
    text += f", and {size(min(need, cache.budget))} of frozen features in {cache.folder}"
    text += ", which is safe to delete."
    if recomputed:
        text += (
            f" The features are {size(need)} in all, and what does not fit within cache_gb or half "
            "of the free disk is computed again; the time includes that."
        )
    return text


def size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
