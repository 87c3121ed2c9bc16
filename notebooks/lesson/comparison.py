"""Confidence intervals on the differences between models, over test photos and seeds.

The assignments' handouts hold a copy of this file, so it imports nothing of the lessons.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from socrel_kit.evaluation import intervals, metrics

# For each labelled test pair: its logits (pairs, C), its label, and the number of its photo.
Run = tuple[Tensor, Tensor, Tensor]


def score(
    metric: str, probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The metric under each weighting of the pairs, (draws, pairs) -> (draws,)."""
    if metric == "mAP":
        return metrics.mean_average_precision(probabilities, labels, weights)
    is_right = probabilities.argmax(1) == labels
    groups = [labels == c for c in np.unique(labels)] if metric == "mean recall" else [labels >= 0]
    return 100 * np.mean([weights[:, x] @ is_right[x] / weights[:, x].sum(1) for x in groups], 0)


def difference_by_seed(a: intervals.Bootstrap, b: intervals.Bootstrap) -> intervals.Estimate:
    """a - b, where a seed means the same to both, such as a draw of the training set. Subtracting
    seed by seed cancels the luck of that draw."""
    gaps = intervals.Bootstrap(a.scores - b.scores, a.draws - b.draws)
    return intervals.difference(gaps, intervals.Bootstrap(0 * a.scores, 0 * a.draws))


def compare(
    runs: dict[str, list[Run]],
    contrasts: Sequence[tuple[str, str]],
    metric: str = "mAP",
    paired: bool = False,
) -> tuple[dict[str, np.ndarray], dict[str, intervals.Estimate]]:
    """runs holds each model's seeds, and metric is "mAP", "accuracy" or "mean recall". Returns each
    model's score for each seed, and an interval on the difference for each contrast."""
    bootstraps = {}
    for name, seeds in runs.items():
        _, labels, photos = seeds[0]
        draws = intervals.photo_weights(int(photos.max()) + 1, draws=200)[:, photos]
        weights = np.vstack([np.ones(len(labels)), draws])  # first the photos as they are
        scores = np.array(
            [
                score(metric, logits.softmax(1).numpy(), labels.numpy(), weights)
                for logits, *_ in seeds
            ]
        )
        bootstraps[name] = intervals.Bootstrap(scores[:, 0], scores[:, 1:])
    difference = difference_by_seed if paired else intervals.difference
    gains = {f"{a} minus {b}": difference(bootstraps[a], bootstraps[b]) for a, b in contrasts}
    return {name: x.scores for name, x in bootstraps.items()}, gains
