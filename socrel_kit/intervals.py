"""How far a score would move on other photos like these: a bootstrap over whole photos, since the
pairs of one photo are not independent.

Each draw gives every photo a random weight (Rubin's Bayesian bootstrap). Drawing photos instead
would often lose a rare class, and with it change what mAP averages over.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from socrel_kit import metrics
from socrel_kit.scenes import Scene

DRAWS = 400


def photo_weights(photos: int, draws: int = DRAWS) -> np.ndarray:
    """(draws, photos). Always the same, so that two models' draws can be subtracted."""
    return np.random.default_rng(0).exponential(size=(draws, photos))


def weighted_map(probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """mAP under each weighting of the pairs: weights (draws, pairs) -> (draws,)."""
    each = []
    for c in np.unique(labels):
        order = np.argsort(-probabilities[:, c])
        is_last_of_tie = np.diff(probabilities[order, c], append=-1) != 0
        passed = weights[:, order].cumsum(1)[:, is_last_of_tie]  # at each threshold
        found = (weights * (labels == c))[:, order].cumsum(1)[:, is_last_of_tie]
        each.append((np.diff(found, prepend=0) * found / passed).sum(1) / found[:, -1])
    return 100 * np.mean(each, axis=0)


def interval(draws: np.ndarray) -> tuple[float, float]:
    """The middle 95%."""
    low, high = np.percentile(draws, [2.5, 97.5])
    return float(low), float(high)


def score_interval(score: float, draws: np.ndarray, evidence: np.ndarray) -> list[float]:
    """A bootstrap of three right answers would be sure of 100%. So half a photo that is all right,
    and half a photo that is all wrong, join those that count, whose weight is evidence (draws,).
    For photos of one pair this is Jeffreys's interval."""
    right, wrong = np.random.default_rng(1).gamma(0.5, size=(2, len(draws)))
    low, high = interval((draws * evidence + 100 * right) / (evidence + right + wrong))
    return [min(low, score), max(high, score)]


def intervals(
    scores: dict[str, Any], probabilities: np.ndarray, scenes: Sequence[Scene]
) -> dict[str, Any]:
    """[low, high] for each of metrics.score's scores, or None where there is no score."""
    weights = photo_weights(len(scenes))
    photo = np.repeat(np.arange(len(scenes)), [len(scene.labels) for scene in scenes])
    labels = metrics.labels_of(scenes)
    right = probabilities.argmax(1) == labels

    def of_share(score: float | None, hits: np.ndarray, tries: np.ndarray) -> list[float] | None:
        if score is None:
            return None
        draws = 100 * (weights @ hits) / (weights @ tries)
        return score_interval(score, draws, weights @ (tries > 0))

    def by_photo(counted: np.ndarray) -> np.ndarray:
        return np.bincount(photo, counted, len(scenes))

    classes = len(scores["recall"])
    graphs = metrics.predicted_graphs(probabilities, scenes)
    paths, closed = np.array([metrics.closed_paths([x], classes) for x in graphs]).sum(2).T
    found: dict[str, Any] = {"mAP": None}
    if scores["mAP"] is not None:
        draws = weighted_map(probabilities, labels, weights[:, photo])
        found["mAP"] = score_interval(scores["mAP"], draws, weights.sum(1))
    found["accuracy"] = of_share(scores["accuracy"], by_photo(right), by_photo(labels >= 0))
    found["transitivity"] = of_share(scores["transitivity"], closed, paths)
    found["recall"] = {
        name: of_share(score, by_photo(right & (labels == c)), by_photo(labels == c))
        for c, (name, score) in enumerate(scores["recall"].items())
    }
    return found
