"""How far a score would move on other photos like these, and with other seeds.

Photos: a bootstrap over whole photos, since the pairs of one photo are not independent. Each draw
gives every photo a random weight (Rubin's Bayesian bootstrap). Drawing photos instead would often
lose a rare class, and with it change what mAP averages over.

Seeds: three are too few to draw from, so their spread enters as in Welch's t-test.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from socrel_kit import metrics
from socrel_kit.scenes import Pair, Scene

DRAWS = 400

# --------------------------------------------------------------------------------------------------
# Over photos
# --------------------------------------------------------------------------------------------------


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


class Photos:
    """One model's answers on some photos, scored under each reweighting of those photos."""

    def __init__(
        self, probabilities: np.ndarray, graphs: Sequence[dict[Pair, int]], draws: int = DRAWS
    ) -> None:
        """graphs holds each photo's labels, and probabilities a row for each, by sorted pairs."""
        self.probabilities = probabilities
        self.weights = photo_weights(len(graphs), draws)
        self.photo = np.repeat(np.arange(len(graphs)), [len(graph) for graph in graphs])
        self.labels = np.array([graph[pair] for graph in graphs for pair in sorted(graph)])
        self.right = probabilities.argmax(1) == self.labels
        predicted = metrics.predicted_graphs(probabilities, graphs)
        counts = [metrics.closed_paths([graph], probabilities.shape[1]) for graph in predicted]
        self.paths, self.closed = np.array(counts).sum(2).T

    def count(self, pairs: np.ndarray) -> np.ndarray:
        """How many of these pairs, (pairs,) of booleans, each photo has."""
        return np.bincount(self.photo, pairs, self.weights.shape[1])

    def share(self, hits: np.ndarray, tries: np.ndarray) -> np.ndarray:
        return 100 * (self.weights @ hits) / (self.weights @ tries)

    def draws(self) -> dict[str, np.ndarray]:
        found = {"mAP": weighted_map(self.probabilities, self.labels, self.weights[:, self.photo])}
        found["accuracy"] = self.share(self.count(self.right), self.count(self.labels >= 0))
        if self.paths.any():
            found["transitivity"] = self.share(self.closed, self.paths)
        return found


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
    photos = Photos(probabilities, [scene.labels for scene in scenes])
    draws = photos.draws()
    pairs = photos.count(photos.labels >= 0)
    found: dict[str, Any] = {}
    for key, tries in ("mAP", pairs), ("accuracy", pairs), ("transitivity", photos.paths):
        found[key] = None
        if scores[key] is not None:
            found[key] = score_interval(scores[key], draws[key], photos.weights @ (tries > 0))
    found["recall"] = dict.fromkeys(scores["recall"])
    for c, (name, score) in enumerate(scores["recall"].items()):
        if score is not None:
            tries = photos.count(photos.labels == c)
            recalls = photos.share(photos.count(photos.right & (photos.labels == c)), tries)
            found["recall"][name] = score_interval(score, recalls, photos.weights @ (tries > 0))
    return found


# --------------------------------------------------------------------------------------------------
# Over photos and seeds
# --------------------------------------------------------------------------------------------------


@dataclass
class Seeds:
    """One score of one recipe."""

    scores: np.ndarray  # (seeds,)
    draws: np.ndarray  # (seeds, draws): each seed's score under each reweighting of the photos


@dataclass
class Estimate:
    value: float
    low: float
    high: float
    covers_seeds: bool  # false if some recipe had only one

    @property
    def holds_zero(self) -> bool:
        return self.low <= 0 <= self.high


def margin(draws: np.ndarray, recipes: Sequence[Seeds]) -> float:
    """Half of the 95% interval of a recipe's mean score, or of the difference of two.
    draws, (draws,), is that quantity under each reweighting of the photos."""
    from scipy.stats import t  # slow to import, so only when needed

    by_photos = draws.var()
    by_seeds = 0.0
    doubt = 0.0  # of by_seeds, which a few seeds only guess at
    for recipe in recipes:
        n = len(recipe.scores)
        if n == 1:
            continue
        variance = recipe.scores.var(ddof=1) / n
        by_seeds += variance
        doubt += variance**2 / (n + 1)
        # That each seed errs on other photos shows in both parts, and must count only once.
        centred = recipe.draws - recipe.draws.mean(1, keepdims=True)
        by_photos -= centred.var(0, ddof=1).mean() / n
    total = max(0, by_photos) + by_seeds
    freedom = np.inf
    if doubt > 1e-12:  # Welch's degrees of freedom of 1947, and more where the photos weigh in
        freedom = (by_seeds**2 / doubt - 2) * (total / by_seeds) ** 2
    return float(t.ppf(0.975, freedom) * total**0.5)


def difference(a: Seeds, b: Seeds) -> Estimate:
    """a - b. Both were scored on the same photos, so the luck that they share cancels."""
    value = float(a.scores.mean() - b.scores.mean())
    half = margin(a.draws.mean(0) - b.draws.mean(0), [a, b])
    return Estimate(value, value - half, value + half, min(len(a.scores), len(b.scores)) > 1)


def mean_score(recipe: Seeds, photos: int) -> Estimate:
    """The interval over photos, which respects 0 and 100, widened by what the seeds add."""
    value, draws = float(recipe.scores.mean()), recipe.draws.mean(0)
    low, high = score_interval(value, draws, photo_weights(photos, len(draws)).sum(1))
    added = max(0, margin(draws, [recipe]) ** 2 - margin(draws, []) ** 2) ** 0.5
    low = max(0, value - np.hypot(value - low, added))
    high = min(100, value + np.hypot(high - value, added))
    return Estimate(value, float(low), float(high), len(recipe.scores) > 1)
