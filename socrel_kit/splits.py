"""Drawing a split for photos that came without one. It depends on the data alone."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from itertools import count

from socrel_kit.copies import groups_of_copies
from socrel_kit.files import fold
from socrel_kit.scenes import SPLITS, Scene

ANY = -1  # a class that every photo has, so that no split is left empty
Need = tuple[int, str]  # a class, and a split that must hold it


def meet(
    needs: list[Need], classes: list[frozenset[int]], placed: dict[int, str], steps: Iterator[int]
) -> dict[int, str] | None:
    """Place more photos until every need is met, going back on a choice that leads nowhere.
    classes[n] are those of photo n. None if it cannot be done within a thousand steps."""
    met = {(c, split) for n, split in placed.items() for c in classes[n]}
    unmet = [need for need in needs if need not in met]
    if not unmet:
        return placed
    if next(steps) > 1000:
        return None
    free: dict[
        frozenset[int], int
    ] = {}  # photos with equal classes are equally good: try the first
    supply: Counter[int] = Counter()
    for n, some in enumerate(classes):
        if n not in placed:
            free.setdefault(some, n)
            supply.update(some)
    demand = Counter(c for c, _ in unmet)
    wanted, split = min(reversed(unmet), key=lambda need: supply[need[0]] - demand[need[0]])
    if supply[wanted] < demand[wanted]:
        return None
    for some, n in free.items():
        if wanted in some and (found := meet(needs, classes, placed | {n: split}, steps)):
            return found
    return None


def cover(classes: list[frozenset[int]]) -> dict[int, str]:
    """Splits for a few photos, so that each split has each class. Where there are too few photos
    for that, training comes first, then test."""
    order = ["train", "test", "val"]
    wishes = [(ANY, split) for split in order]
    wishes += [(c, split) for split in order for c in sorted(set().union(*classes) - {ANY})]
    needs: list[Need] = []
    placed: dict[int, str] = {}
    for wish in wishes:
        found = meet([*needs, wish], classes, placed, count())
        found = found or meet([*needs, wish], classes, {}, count())  # by moving the others too
        if found:
            needs.append(wish)
            placed = found
    return placed


def draw_split(scenes: list[Scene]) -> dict[str, list[Scene]]:
    """About 70% train, 15% validation and 15% test. Copies of a photo stay together."""
    shuffled = sorted(
        scenes, key=lambda x: (hashlib.sha256(fold(x.name).encode()).digest(), x.name)
    )
    groups = groups_of_copies(shuffled)
    groups.sort(key=lambda group: group[0].missing)  # a photo that is there serves a split better
    classes = [frozenset([ANY, *(c for x in group for c in x.labels.values())]) for group in groups]
    placed = cover(classes)
    splits: dict[str, list[Scene]] = {split: [] for split in SPLITS}
    for n, split in placed.items():
        splits[split] += groups[n]
    share = round(0.15 * sum(not scene.missing for scene in scenes) or 0.15 * len(scenes))
    for n, group in enumerate(groups):
        if n not in placed:
            has_room = [s for s in ("test", "val") if len(splits[s]) + len(group) <= share]
            splits[[*has_room, "train"][0]] += group
    return splits
