"""Confidence intervals: how far a score would move on other photos, and with other seeds.

Photos: a bootstrap over whole photos, since the pairs of one photo are not independent, and nor are
the photos of one burst. A draw gives them random weights (Rubin's Bayesian bootstrap). Resampling
instead would often lose a rare class, and with it change what mAP averages over.

Seeds: three are too few to resample, so their variance enters as in Welch's t-test.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from socrel_kit.evaluation.metrics import Labels, weighted_metrics

DRAWS = 400


class Bootstrap(NamedTuple):
    """One metric of one recipe."""

    scores: np.ndarray  # (seeds,)
    draws: np.ndarray  # (seeds, draws): each seed's score under each weighting of the photos


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    covers_seeds: bool  # false if some recipe had only one


def photo_weights(photos: int, draws: int = DRAWS) -> np.ndarray:
    """(draws, photos). Always the same, so that two models' draws can be subtracted."""
    return np.random.default_rng(0).exponential(size=(draws, photos))


def smoothed_interval(score: float, draws: np.ndarray, evidence: np.ndarray) -> list[float]:
    """The middle 95%. A bootstrap of three right answers would be sure of 100%, so half a photo
    that is all right and half a photo that is all wrong join the real ones, whose total weight is
    evidence (draws,). For photos of one pair this is Jeffreys's interval."""
    right, wrong = np.random.default_rng(1).gamma(0.5, size=(2, len(draws)))
    smoothed = (draws * evidence + 100 * right) / (evidence + right + wrong)
    low, high = np.percentile(smoothed, [2.5, 97.5]).tolist()
    return [min(low, score), max(high, score)]


def photo_intervals(
    probabilities: np.ndarray, graphs: Sequence[Labels], groups: np.ndarray
) -> dict:
    """[low, high] for each metric. groups (photos,) holds the first photo of each one's burst."""
    weights = photo_weights(len(graphs))
    results = weighted_metrics(
        probabilities, graphs, np.vstack([np.ones(len(graphs)), weights[:, groups]])
    )
    return {
        key: smoothed_interval(float(x[0]), x[1:], weights[:, np.unique(groups[counted])].sum(1))
        for key, (x, counted) in results.items()
    }


def margin(draws: np.ndarray, recipes: Sequence[Bootstrap]) -> float:
    """Half of the 95% interval of a recipe's mean score, or of the difference of two.
    draws, (draws,), is that quantity under each weighting of the photos."""
    from scipy.stats import t  # slow to import, so only when needed

    photo_variance, seed_variance, welch_sum = draws.var(), 0.0, 0.0
    for scores, its_draws in (recipe for recipe in recipes if len(recipe.scores) > 1):
        variance = scores.var(ddof=1) / len(scores)
        seed_variance += variance
        welch_sum += variance**2 / (len(scores) + 1)
        # The interaction of seeds and photos is in both variances, and must count only once.
        centred = its_draws - its_draws.mean(1, keepdims=True)
        photo_variance -= centred.var(0, ddof=1).mean() / len(scores)
    total, degrees = max(0, photo_variance) + seed_variance, np.inf
    if welch_sum > 1e-12:  # Welch's degrees of freedom of 1947, raised where the photos dominate
        degrees = (seed_variance**2 / welch_sum - 2) * (total / seed_variance) ** 2
    return float(t.ppf(0.975, degrees) * total**0.5)


def difference(a: Bootstrap, b: Bootstrap) -> Estimate:
    """a - b, paired: both were scored on the same photos, so the noise that they share cancels."""
    value = float(a.scores.mean() - b.scores.mean())
    half = margin(a.draws.mean(0) - b.draws.mean(0), [a, b])
    return Estimate(value, value - half, value + half, min(len(a.scores), len(b.scores)) > 1)


def mean_score(recipe: Bootstrap, photos: int) -> Estimate:
    """The interval over photos, which stays within 0 and 100, widened by what the seeds add."""
    value, draws = float(recipe.scores.mean()), recipe.draws.mean(0)
    low, high = smoothed_interval(value, draws, photo_weights(photos, len(draws)).sum(1))
    added = max(0, margin(draws, [recipe]) ** 2 - margin(draws, []) ** 2) ** 0.5
    low = max(0, value - np.hypot(value - low, added))
    high = min(100, value + np.hypot(high - value, added))
    return Estimate(value, float(low), float(high), len(recipe.scores) > 1)
