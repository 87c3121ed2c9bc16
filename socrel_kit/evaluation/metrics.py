"""The metrics, in percent. Each labelled, unordered pair counts once."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from socrel_kit.data.scenes import Pair, Scene

Labels = dict[Pair, int]  # of one photo
METRICS = ["mAP", "accuracy", "transitivity"]  # beside the recall of each class


def mean_average_precision(
    probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
) -> Any:
    """(pairs, C), (pairs,) -> the mean average precision of the classes that occur. Tied pairs pass
    a threshold together. Given weights (..., pairs), there is a result for each weighting."""
    weights = np.ones(len(labels)) if weights is None else weights
    precisions = []
    for c in np.unique(labels):
        order = np.argsort(-probabilities[:, c])
        is_threshold = np.diff(probabilities[order, c], append=-1) != 0
        predicted = weights[..., order].cumsum(-1)[..., is_threshold]
        correct = (weights * (labels == c))[..., order].cumsum(-1)[..., is_threshold]
        precisions.append(
            (np.diff(correct, prepend=0) * correct / predicted).sum(-1) / correct[..., -1]
        )
    return 100 * np.mean(precisions, axis=0)


def closed_paths(graphs: Iterable[Labels], classes: int) -> tuple[np.ndarray, np.ndarray]:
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


def labels_of(scenes: Sequence[Scene]) -> np.ndarray:
    """The labelled pairs' classes, in the order of the evaluator's rows."""
    return np.array([label for scene in scenes for _, label in sorted(scene.labels.items())], int)


def weighted_metrics(
    probabilities: np.ndarray, graphs: Sequence[Labels], weights: np.ndarray
) -> dict[str | int, tuple[np.ndarray, np.ndarray]]:
    """Each metric under each weighting of the photos (draws, photos), and the photos that count.
    A class's recall has its index for a key, and a metric with nothing to count is left out."""
    classes = probabilities.shape[1]
    photo = np.repeat(np.arange(len(graphs)), [len(graph) for graph in graphs])  # of each pair
    labels = np.array([graph[pair] for graph in graphs for pair in sorted(graph)])
    predicted = probabilities.argmax(1)
    answers = iter(predicted)
    predicted_graphs = [{pair: next(answers) for pair in sorted(graph)} for graph in graphs]
    paths, closed = np.array([closed_paths([x], classes) for x in predicted_graphs]).sum(2).T

    def per_photo(pairs: np.ndarray) -> np.ndarray:
        return np.bincount(photo, pairs, len(graphs))

    # All but mAP are ratios: each photo's hits, and its total.
    ratios: dict[str | int, tuple] = {"transitivity": (closed, paths)}
    ratios["accuracy"] = per_photo(predicted == labels), np.bincount(photo, minlength=len(graphs))
    for c in range(classes):
        ratios[c] = per_photo((labels == c) & (predicted == c)), per_photo(labels == c)
    results = {}
    for key, (hits, total) in ratios.items():
        if total.any():
            results[key] = 100 * (weights @ hits) / (weights @ total), total > 0
    if len(np.unique(labels)) > 1:  # any ranking of a single class would score 100
        values = mean_average_precision(probabilities, labels, weights[:, photo])
        results["mAP"] = values, results["accuracy"][1]
    return results


def by_name(values: dict[str | int, Any], classes: list[str]) -> dict[str, Any]:
    recall = {name: values.get(c) for c, name in enumerate(classes)}
    return {key: values.get(key) for key in METRICS} | {"recall": recall}


def score(probabilities: np.ndarray, scenes: Sequence[Scene], classes: list[str]) -> dict[str, Any]:
    results = weighted_metrics(probabilities, [x.labels for x in scenes], np.ones((1, len(scenes))))
    scores = by_name({key: float(values[0]) for key, (values, _) in results.items()}, classes)
    return scores | {"pairs": len(probabilities), "photos": len(scenes)}
