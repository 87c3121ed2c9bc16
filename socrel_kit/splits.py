"""Drawing a split for photos that came without one. It depends on the data alone."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from itertools import count

from socrel_kit.copies import groups_of_copies
from socrel_kit.files import fold
from socrel_kit.near_duplicates import THRESHOLD, merge_similar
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


def shuffled_copies(scenes: list[Scene]) -> list[list[Scene]]:
    """The copies of each photo, in an order that depends only on their names."""
    shuffled = sorted(
        scenes, key=lambda x: (hashlib.sha256(fold(x.name).encode()).digest(), x.name)
    )
    return groups_of_copies(shuffled)


def held_out_size(scenes: list[Scene]) -> int:
    """How many photos validation and test should each have."""
    return round(0.15 * sum(not scene.missing for scene in scenes) or 0.15 * len(scenes))


def assign_groups(groups: list[list[Scene]]) -> dict[str, list[Scene]]:
    """Whole groups go to about 70% train, 15% validation and 15% test."""
    groups = sorted(groups, key=lambda group: group[0].missing)  # prefer photos that are there
    classes = [frozenset([ANY, *(c for x in group for c in x.labels.values())]) for group in groups]
    placed = cover(classes)
    splits: dict[str, list[Scene]] = {split: [] for split in SPLITS}
    for n, split in placed.items():
        splits[split] += groups[n]
    size = held_out_size([scene for group in groups for scene in group])
    for n, group in enumerate(groups):
        if n not in placed:
            has_room = [s for s in ("test", "val") if len(splits[s]) + len(group) <= size]
            splits[[*has_room, "train"][0]] += group
    return splits


def draw_split(scenes: list[Scene]) -> dict[str, list[Scene]]:
    """Copies and near-duplicates stay in one split.

    All the frames of a fixed camera are near-duplicates, and would leave the other splits empty.
    So while the split is lopsided, the largest groups are broken up by a stricter threshold. No
    cosine passes the last one, which leaves only true copies together.
    """
    size = held_out_size(scenes)
    groups, oversized = [], [scenes]
    for threshold in THRESHOLD, 0.95, 0.98, 2:
        for group in oversized:
            groups += merge_similar(shuffled_copies(group), threshold)
        oversized = [group for group in groups if len(group) > max(size, 1)]
        groups = [group for group in groups if len(group) <= max(size, 1)]
        splits = assign_groups(groups + oversized)
        train, val, test = map(len, splits.values())
        if min(val, test) >= max(1, size / 2) and train >= len(scenes) / 4:
            break
    return splits
