"""Drawing a split, folds or a subset of some photos. Each depends on the data alone."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from socrel_kit.data.duplicates import MIN_COSINE, group_duplicates, near_duplicates
from socrel_kit.data.scenes import SPLITS, Data, Scene
from socrel_kit.util.files import normalise_text
from socrel_kit.util.hashing import digest

FOLDS = 5
ANY = -1  # a class that every photo has, so that no split is left empty
Constraint = tuple[int, str]  # a class, and a split that must hold it
Assignment = dict[int, str]  # a group's index -> its split


def satisfy(
    constraints: list[Constraint], classes: list[frozenset], start: Assignment, steps: Iterator[int]
) -> Assignment | None:
    """Assign more groups, by backtracking, until all the constraints hold. classes[n] are those of
    group n. None if that cannot be done within a thousand steps."""
    held = {(c, split) for n, split in start.items() for c in classes[n]}
    unmet = [constraint for constraint in constraints if constraint not in held]
    if not unmet:
        return start
    if next(steps) > 1000:
        return None
    free: dict[frozenset, int] = {}  # groups with equal classes are equally good, so try the first
    supply: Counter[int] = Counter()
    for n in (n for n in range(len(classes)) if n not in start):
        free.setdefault(classes[n], n)
        supply.update(classes[n])
    demand = Counter(c for c, _ in unmet)
    scarcest, split = min(reversed(unmet), key=lambda x: supply[x[0]] - demand[x[0]])
    for n in free.values() if supply[scarcest] >= demand[scarcest] else []:
        if scarcest in classes[n] and (
            found := satisfy(constraints, classes, start | {n: split}, steps)
        ):
            return found
    return None


def stratify(classes: list[frozenset]) -> Assignment:
    """Assign a few groups, so that each split has each class. Where there are too few photos for
    that, training comes first, then test."""
    order = ["train", "test", "val"]
    wanted = [(ANY, split) for split in order]
    wanted += [(c, split) for split in order for c in sorted(set().union(*classes) - {ANY})]
    constraints: list[Constraint] = []
    assignment: Assignment = {}
    for constraint in wanted:
        more = [*constraints, constraint]
        if found := satisfy(more, classes, assignment, count()) or satisfy(
            more, classes, {}, count()
        ):
            constraints, assignment = more, found
    return assignment


def shuffled(scenes: list[Scene]) -> list[Scene]:
    return sorted(scenes, key=lambda scene: (digest(normalise_text(scene.name)), scene.name))


def held_out_size(scenes: list[Scene]) -> int:
    """How many photos validation and test should each have."""
    return round(0.15 * sum(not scene.missing for scene in scenes) or 0.15 * len(scenes))


def assign_groups(groups: list[list[Scene]]) -> dict[str, list[Scene]]:
    """Whole groups go to about 70% train, 15% validation and 15% test."""
    groups = sorted(groups, key=lambda group: group[0].missing)  # prefer photos that are there
    classes = [frozenset([ANY, *(c for x in group for c in x.labels.values())]) for group in groups]
    assignment = stratify(classes)
    splits: dict[str, list[Scene]] = {split: [] for split in SPLITS}
    for n, split in assignment.items():
        splits[split] += groups[n]
    size = held_out_size([scene for group in groups for scene in group])
    for group in (group for n, group in enumerate(groups) if n not in assignment):
        has_room = [split for split in ("test", "val") if len(splits[split]) + len(group) <= size]
        splits[[*has_room, "train"][0]] += group
    return splits


def groupings(scenes: list[Scene], max_size: float) -> Iterator[list[list[Scene]]]:
    """Groups of duplicates and near-duplicates, which must not be split.

    All the frames of a fixed camera are near-duplicates, and would be one group. So each next
    grouping breaks up the groups that are too large, by a stricter threshold.
    """
    groups, oversized = [], [scenes]
    for min_cosine in MIN_COSINE, 0.95, 0.98, None:
        for group in oversized:
            groups += group_duplicates(shuffled(group), min_cosine)
        oversized = [group for group in groups if len(group) > max_size]
        groups = [group for group in groups if len(group) <= max_size]
        yield groups + oversized


def draw_split(scenes: list[Scene]) -> dict[str, list[Scene]]:
    """The split of the first grouping that allows a balanced one."""
    size = max(1, held_out_size(scenes))
    for groups in groupings(scenes, size):
        splits = assign_groups(groups)
        train, val, test = map(len, splits.values())
        if min(val, test) >= size / 2 and train >= len(scenes) / 4:
            break
    return splits


def draw_folds(scenes: list[Scene]) -> list[list[Scene]]:
    """Whole groups are dealt to the smallest fold, in the order of their rarest classes, so that
    the photos of a rare class land in different folds."""
    photos_with = Counter(c for scene in scenes for c in set(scene.labels.values()))
    for groups in groupings(scenes, len(scenes) / 2):
        if max(map(len, groups)) <= len(scenes) / 2:
            break
    folds: list[list[Scene]] = [[] for _ in range(min(FOLDS, len(groups)))]
    groups.sort(
        key=lambda group: min((photos_with[c], c) for x in group for c in x.labels.values())
    )
    for group in groups:
        min(folds, key=len).extend(group)
    return folds


def as_cross_validated(data: Data) -> Data:
    """Every photo is trained on, and every photo is scored: by a model of the other folds."""
    scenes = sorted(data.scenes, key=lambda scene: scene.name)
    folds, alike = draw_folds(scenes), []
    for fold in folds:
        rest = [scene for other in folds if other is not fold for scene in other]
        alike += [x for x, row in zip(fold, near_duplicates(fold, rest, MIN_COSINE)) if row.any()]
    names = [scene.name for scene in scenes]
    return replace(
        data,
        splits=dict.fromkeys(SPLITS, scenes),
        folds=folds,
        is_small=False,
        drawn_split={"train": names, "val": [], "test": names},
        left_out=dict.fromkeys(SPLITS, sum(data.left_out.values())),
        near_duplicates={"val": alike, "test": alike},
    )


def first_photos(scenes: list[Scene], limit: int) -> list[Scene]:
    """At most so many of the photos, if limit is not 0. They are the same for every model and
    seed, and a smaller limit's are among them."""
    if not 0 < limit < len(scenes):
        return scenes
    kept = {scene.name for scene in shuffled(scenes)[:limit]}
    return [scene for scene in scenes if scene.name in kept]


def with_limit(data: Data, limit: int) -> Data:
    return replace(data, splits=data.splits | {"train": first_photos(data.splits["train"], limit)})
