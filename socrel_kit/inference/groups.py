"""A probability for each pair -> who is with whom, and as what."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from socrel_kit.data.class_names import class_key
from socrel_kit.data.scenes import Pair

MIN_CONFIDENCE = 0.6  # below this probability, an answer is by default called unsure


@dataclass
class Group:
    people: list[int]
    probabilities: np.ndarray  # (C,), the mean over its pairs
    label: int
    exceptions: dict[Pair, np.ndarray]  # its pairs whose own likeliest class is another
    unsure: bool

    @property
    def runner_up(self) -> int:
        return next(int(c) for c in np.argsort(-self.probabilities) if c != self.label)


def unrelated_class(classes: list[str]) -> int | None:
    names = ("norelation", "none", "unrelated", "strangers")
    return next((n for n, name in enumerate(classes) if class_key(name) in names), None)


def find_groups(
    probabilities: np.ndarray, people: int, classes: list[str], threshold: float = MIN_CONFIDENCE
) -> list[Group]:
    """Average-linkage clustering: two groups merge while some relation is on average likelier than
    none for the pairs between them. With no class for "no relation", all are in one group."""
    of_pair = dict(zip(combinations(range(people), 2), probabilities))
    unrelated = unrelated_class(classes)
    margin = np.zeros((len(classes), people, people))  # of each class over "no relation"
    for (a, b), p in of_pair.items():
        margin[:, a, b] = margin[:, b, a] = p if unrelated is None else p - p[unrelated]

    members = np.eye(people)  # (groups, people)
    while len(members) > 1:
        weights = members / members.sum(1, keepdims=True)
        between = np.triu((weights @ margin @ weights.T).max(0), 1)  # (groups, groups)
        first, second = np.unravel_index(between.argmax(), between.shape)
        if between[first, second] <= 0:
            break
        members[first] += members[second]
        members = np.delete(members, second, axis=0)

    groups = []
    for row in members[members.sum(1) > 1]:
        people_in_group = np.flatnonzero(row).tolist()
        inside = {pair: of_pair[pair] for pair in combinations(people_in_group, 2)}
        mean = np.mean(list(inside.values()), axis=0)
        label = next(int(c) for c in np.argsort(-mean) if c != unrelated)
        exceptions = {pair: p for pair, p in inside.items() if p.argmax() != label}
        exceptions = exceptions if len(inside) > 1 else {}
        groups.append(
            Group(people_in_group, mean, label, exceptions, bool(mean[label] < threshold))
        )
    return groups
