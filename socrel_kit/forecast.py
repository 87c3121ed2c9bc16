"""How long a run will take and how much disk it needs, judged from a rehearsal on a few photos."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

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


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{math.ceil(seconds)} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"


def forecast(works: Sequence[Work], cache: Cache, spent: float, run_bytes: float) -> str:
    """spent is the seconds that the run has taken so far."""
    room = max(0, cache.budget - cache.size())
    seconds = spent + 1.5  # to draw the report, mostly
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
    text = f"expected time: about {duration(seconds)}. Expected disk: {size(run_bytes)} for the run"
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
