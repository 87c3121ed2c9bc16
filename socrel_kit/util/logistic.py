"""Logistic regression with L2 regularisation. Its loss is convex, so L-BFGS finds the minimum."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from socrel import Batch, Graph

FOLDS = 4
MAX_PAIRS = 4000  # to cross-validate on; the best L2 strength hardly depends on the dataset's size


@dataclass
class LabelledPairs:
    """The training set of a linear classifier, photo by photo."""

    features: list[Tensor]  # in chunks of (some pairs, features), since a copy of all is large
    prior: Tensor  # (pairs, C), added to the logits
    labels: Tensor  # (pairs,)
    weights: Tensor  # (pairs,)
    photo: Tensor  # (pairs,): the index of each pair's photo

    def loss(self, weight: Tensor, bias: Tensor, l2: float) -> Tensor:
        scores = torch.cat([weight @ x.T for x in self.features], dim=1)  # faster than x @ weight.T
        return regularised_loss(scores.T + bias + self.prior, self.labels, self.weights, weight, l2)

    def subset(self, keep: Tensor) -> "LabelledPairs":
        masks = keep.split([len(x) for x in self.features])
        features = torch.cat([x[mask] for x, mask in zip(self.features, masks)])
        others = self.prior, self.labels, self.weights, self.photo
        return LabelledPairs([features], *(x[keep] for x in others))


def pair_weights(graph: Graph) -> Tensor:
    """(Q,). The pairs of one photo are correlated, so each counts for less in a crowd."""
    return graph.is_edge.sum((1, 2))[graph.photo_of_pair].rsqrt()


def collect_pairs(
    batches: Iterable[tuple[Batch, Tensor]], features: Callable[[Batch], Tensor]
) -> tuple[list[Tensor], Tensor, Tensor, Tensor]:
    """The labelled pairs' features, in a chunk for each batch, and their labels, weights and
    photos, as LabelledPairs takes them."""
    columns, photos = [], 0
    for batch, labels in batches:
        photo = photos + batch.graph.photo_of_pair
        values = features(batch), labels, pair_weights(batch.graph), photo
        columns.append([x.cpu()[labels.cpu() >= 0] for x in values])
        photos += len(batch.boxes)
    chunks, *others = zip(*columns)
    labels, weights, photo = map(torch.cat, others)
    return list(chunks), labels, weights, photo


def inverse_std(std: Tensor) -> Tensor:
    """What standardises each feature. A constant one is dropped."""
    return torch.where(std > 1e-5, 1 / std, 0)


def regularised_loss(
    logits: Tensor, labels: Tensor, weights: Tensor, weight: Tensor, l2: Tensor | float
) -> Tensor:
    """The weighted mean cross-entropy of the labelled pairs, plus the L2 penalty on weight."""
    losses = F.cross_entropy(logits, labels, ignore_index=-1, reduction="none")
    total_weight = (weights * (labels >= 0)).sum().clamp(min=1e-9)
    return (weights * losses).sum() / total_weight + l2 * weight.square().sum() / 2


@torch.enable_grad()
def solve(
    pairs: LabelledPairs, l2: float, iterations: int, start: Sequence[Tensor] | None = None
) -> tuple[Tensor, Tensor, float]:
    """The best weight (C, features) and bias (C,), and their loss. The L2 strength is divided by
    the number of photos, so that it matters less on a larger dataset."""
    classes, features = pairs.prior.shape[1], pairs.features[0].shape[1]
    start = start or (torch.zeros(classes, features), torch.zeros(classes))
    weight, bias = (x.clone().requires_grad_() for x in start)
    l2 /= len(pairs.photo.unique())
    options: dict = dict(history_size=20, tolerance_change=1e-7, line_search_fn="strong_wolfe")
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=iterations, **options)

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = pairs.loss(weight, bias, l2)
        loss.backward()
        return loss

    optimizer.step(closure)
    return weight.detach(), bias.detach(), closure().item()


def choose_l2(pairs: LabelledPairs, strengths: Sequence[float]) -> float:
    """The L2 strength with the lowest held-out loss, by cross-validation over photos."""
    strengths = sorted(strengths, reverse=True)
    if len(strengths) == 1 or len(pairs.photo.unique()) < 2 * FOLDS:
        return strengths[len(strengths) // 2]
    pairs = pairs.subset(torch.arange(len(pairs.labels)) < MAX_PAIRS)
    [x] = pairs.features
    if len(x) < x.shape[1]:
        # The solution depends only on the Gram matrix, which its narrower Cholesky factor shares.
        gram = (x @ x.T).double()
        gram.diagonal().add_(1e-3 * gram.diagonal().mean() + 1e-9)  # to stay positive definite
        pairs.features = [torch.linalg.cholesky(gram).float().contiguous()]
    losses = torch.zeros(len(strengths))
    for fold in range(FOLDS):
        is_held_out = pairs.photo % FOLDS == fold
        train = pairs.subset(~is_held_out)
        held_out = pairs.subset(is_held_out & torch.isin(pairs.labels, train.labels))
        start = None
        for n, l2 in enumerate(strengths if len(train.labels) else []):
            start = solve(train, l2, 20, start)[:2]  # warm-started, so a few iterations suffice
            losses[n] += held_out.loss(*start, l2=0)
    return strengths[int(losses.argmin())]
