"""Logistic regression with L2 regularisation. Its loss is convex, so L-BFGS finds the minimum."""

from collections.abc import Callable, Iterable, Iterator, Sequence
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
    is_residual: bool = False  # the prior is a trained model, so the bias is regularised too

    def loss(self, weight: Tensor, bias: Tensor, l2: Tensor | float) -> Tensor:
        penalised = torch.cat([weight, bias[:, None]], dim=1) if self.is_residual else weight
        return regularised_loss(self.logits(weight, bias), self.labels, self.weights, penalised, l2)

    def logits(self, weight: Tensor, bias: Tensor) -> Tensor:
        scores = torch.cat([weight @ x.T for x in self.features], dim=1)  # faster than x @ weight.T
        return scores.T + bias + self.prior

    def subset(self, keep: Tensor) -> "LabelledPairs":
        masks = keep.split([len(x) for x in self.features])
        features = torch.cat([x[mask] for x, mask in zip(self.features, masks)])
        others = self.prior, self.labels, self.weights, self.photo
        prior, labels, weights, photo = (x[keep] for x in others)
        return LabelledPairs([features], prior, labels, weights, photo, self.is_residual)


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
    """The weighted mean cross-entropy of the labelled pairs, plus the L2 penalty on weight.
    l2 is a number, or one for each class, (C, 1)."""
    losses = F.cross_entropy(logits, labels, ignore_index=-1, reduction="none")
    total_weight = (weights * (labels >= 0)).sum().clamp(min=1e-9)
    return (weights * losses).sum() / total_weight + (l2 * weight.square()).sum() / 2


@torch.enable_grad()
def solve(
    pairs: LabelledPairs, l2: Tensor | float, iterations: int, start: Sequence[Tensor] | None = None
) -> tuple[Tensor, Tensor, float]:
    """The best weight (C, features) and bias (C,), and their loss. The L2 strength is divided by
    the number of photos, so that it matters less on a larger dataset."""
    classes, features = pairs.prior.shape[1], pairs.features[0].shape[1]
    start = start or (torch.zeros(classes, features), torch.zeros(classes))
    weight, bias = (x.clone().requires_grad_() for x in start)
    l2 = l2 / len(pairs.photo.unique())
    options: dict = dict(history_size=20, tolerance_change=1e-7, line_search_fn="strong_wolfe")
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=iterations, **options)

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = pairs.loss(weight, bias, l2)
        loss.backward()
        return loss

    optimizer.step(closure)
    return weight.detach(), bias.detach(), closure().item()


def cross_validate(
    pairs: LabelledPairs, strengths: Sequence[Tensor | float]
) -> Iterator[tuple[LabelledPairs, list[Sequence[Tensor]]]]:
    """For each fold of the photos: its pairs, and each L2 strength's solution on the others."""
    pairs = pairs.subset(torch.arange(len(pairs.labels)) < MAX_PAIRS)
    [x] = pairs.features
    if len(x) < x.shape[1]:
        # The solution depends only on the Gram matrix, which its narrower Cholesky factor shares.
        gram = (x @ x.T).double()
        gram.diagonal().add_(1e-3 * gram.diagonal().mean() + 1e-9)  # to stay positive definite
        pairs.features = [torch.linalg.cholesky(gram).float().contiguous()]
    for fold in range(FOLDS):
        is_held_out = pairs.photo % FOLDS == fold
        train = pairs.subset(~is_held_out)
        if len(train.labels):
            solutions: list[Sequence[Tensor]] = []
            for l2 in strengths:  # each is warm-started from the last, so few iterations suffice
                solutions.append(solve(train, l2, 20, solutions[-1] if solutions else None)[:2])
            is_known = torch.isin(pairs.labels, train.labels) | pairs.is_residual
            yield pairs.subset(is_held_out & is_known), solutions


def choose_l2(pairs: LabelledPairs, strengths: Sequence[float]) -> float:
    """The L2 strength with the lowest held-out loss."""
    strengths = sorted(strengths, reverse=True)
    if len(strengths) == 1 or len(pairs.photo.unique()) < 2 * FOLDS:
        return strengths[len(strengths) // 2]
    losses = torch.zeros(len(strengths))
    for held_out, solutions in cross_validate(pairs, strengths):
        losses += torch.stack([held_out.loss(weight, bias, l2=0) for weight, bias in solutions])
    return strengths[int(losses.argmin())]


def held_out_losses(pairs: LabelledPairs, strengths: Sequence[Tensor]) -> Tensor:
    """(strengths, photos): each photo's loss when it is held out. Those beyond MAX_PAIRS have 0."""
    losses = torch.zeros(len(strengths), int(pairs.photo.max()) + 1)
    for held_out, solutions in cross_validate(pairs, strengths):
        for row, solution in zip(losses, solutions):
            each = F.cross_entropy(held_out.logits(*solution), held_out.labels, reduction="none")
            row.index_add_(0, held_out.photo, held_out.weights * each)
    return losses
