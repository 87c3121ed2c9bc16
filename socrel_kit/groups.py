"""A probability for each pair -> who is with whom, and as what."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from socrel_kit.scenes import Pair
from socrel_kit.spelling import class_key

SURE = 0.6  # below this probability, an answer is shown as doubtful


@dataclass
class Group:
    people: list[int]
    probabilities: np.ndarray  # (C,), the mean over its pairs
    label: int
    exceptions: dict[Pair, np.ndarray]  # its pairs whose own likeliest class is another

    @property
    def doubtful(self) -> bool:
        return bool(self.probabilities[self.label] < SURE)

    @property
    def runner_up(self) -> int:
        return next(int(c) for c in np.argsort(-self.probabilities) if c != self.label)


def unrelated_class(classes: list[str]) -> int | None:
    names = ("norelation", "none", "unrelated", "strangers")
    return next((n for n, name in enumerate(classes) if class_key(name) in names), None)


def find_groups(probabilities: np.ndarray, people: int, classes: list[str]) -> list[Group]:
    """Two groups join while, on average over the pairs between them, some relation is likelier than
    none; the clearest case goes first. A person left over is in no group. With no class for "no
    relation", all are in one."""
    of_pair = dict(zip(combinations(range(people), 2), probabilities))
    unrelated = unrelated_class(classes)
    lead = np.zeros((len(classes), people, people))  # of each class over "no relation"
    for (a, b), p in of_pair.items():
        lead[:, a, b] = lead[:, b, a] = p if unrelated is None else p - p[unrelated]

    members = np.eye(people)  # (groups, people)
    while len(members) > 1:
        shares = members / members.sum(1, keepdims=True)
        between = np.triu((shares @ lead @ shares.T).max(0), 1)  # (groups, groups)
        first, second = np.unravel_index(between.argmax(), between.shape)
        if between[first, second] <= 0:
            break
        members[first] += members[second]
        members = np.delete(members, second, axis=0)

    groups = []
    for row in members[members.sum(1) > 1]:
        some = np.flatnonzero(row).tolist()
        inside = {pair: of_pair[pair] for pair in combinations(some, 2)}
        mean = np.mean(list(inside.values()), axis=0)
        label = next(int(c) for c in np.argsort(-mean) if c != unrelated)
        exceptions = {
            pair: p for pair, p in inside.items() if p.argmax() != label and len(some) > 2
        }
        groups.append(Group(some, mean, label, exceptions))
    return groups
