"""Scores, in percent. Each labelled, unordered pair counts once."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from socrel_kit.scenes import Pair, Scene


def mean_average_precision(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """(pairs, C), (pairs,) -> average precision of each class that occurs in labels, averaged.
    Pairs with equal probabilities pass a threshold together, so ties earn nothing."""
    from sklearn.metrics import average_precision_score  # slow to import, so only when needed

    each = [average_precision_score(labels == c, probabilities[:, c]) for c in np.unique(labels)]
    return 100 * float(np.mean(each))


def confusion(predicted: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """(C, C) counts: a row for each true class, a column for each predicted one."""
    return np.bincount(labels * classes + predicted, minlength=classes**2).reshape(classes, classes)


def recall(predicted: np.ndarray, labels: np.ndarray, classes: int) -> list[float | None]:
    """For each class, the share of its pairs that were found; None if it has no pair."""
    counts = confusion(predicted, labels, classes)
    return [100 * float(row[c] / row.sum()) if row.any() else None for c, row in enumerate(counts)]


def closed_paths(graphs: Iterable[dict[Pair, int]], classes: int) -> tuple[np.ndarray, np.ndarray]:
    """For each class: the paths a - k - b with both edges in it and a known edge a - b, and how
    many of them have that third edge in the class too."""
    paths, closed = np.zeros(classes), np.zeros(classes)
    for graph in graphs:
        people = 1 + max((b for _, b in graph), default=0)
        edges = np.zeros((classes, people, people))
        for (a, b), label in graph.items():
            edges[label, a, b] = edges[label, b, a] = 1
        two_steps = edges @ edges  # [c, a, b]: the third people k who join a and b in class c
        paths += (two_steps * edges.sum(0)).sum((1, 2)) / 2
        closed += (two_steps * edges).sum((1, 2)) / 2
    return paths, closed


def transitivity(graphs: Iterable[dict[Pair, int]], classes: int) -> float | None:
    """When two edges of a triangle share a class, how often the third does. None if none do."""
    paths, closed = closed_paths(graphs, classes)
    return 100 * float(closed.sum() / paths.sum()) if paths.any() else None


def labels_of(scenes: Sequence[Scene]) -> np.ndarray:
    """The labelled pairs' classes, in the order of the evaluator's rows."""
    return np.array([label for scene in scenes for _, label in sorted(scene.labels.items())], int)


def predicted_graphs(
    probabilities: np.ndarray, graphs: Iterable[dict[Pair, int]]
) -> list[dict[Pair, int]]:
    """Each photo's labelled pairs, with the likeliest class in place of the label."""
    answers = iter(probabilities.argmax(1))
    return [{pair: next(answers) for pair in sorted(graph)} for graph in graphs]


def score(probabilities: np.ndarray, scenes: Sequence[Scene], classes: list[str]) -> dict[str, Any]:
    labels, predicted = labels_of(scenes), probabilities.argmax(1)
    graphs = predicted_graphs(probabilities, [scene.labels for scene in scenes])
    one_class = len(np.unique(labels)) == 1  # any ranking of one class would score 100
    return {
        "mAP": None if one_class else mean_average_precision(probabilities, labels),
        "accuracy": 100 * float((predicted == labels).mean()),
        "recall": dict(zip(classes, recall(predicted, labels, len(classes)))),
        "transitivity": transitivity(graphs, len(classes)),
        "pairs": len(labels),
        "photos": len(scenes),
    }
