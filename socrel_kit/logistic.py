"""Logistic regression with a ridge penalty. Its loss has one minimum, so it can be solved for."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

FOLDS = 4
MOST_PAIRS = 4000  # to cross-validate on; the best ridge hardly depends on the number of photos


@dataclass
class Rows:
    """Labelled pairs, photo by photo."""

    blocks: list[Tensor]  # of (some pairs, features)
    prior: Tensor  # (pairs, C), added to the logits
    labels: Tensor  # (pairs,)
    weights: Tensor  # (pairs,)
    photo: Tensor  # (pairs,): the number of each pair's photo

    def logits(self, weight: Tensor, bias: Tensor) -> Tensor:
        scores = torch.cat([weight @ x.T for x in self.blocks], dim=1)  # faster this way round
        return scores.T + bias + self.prior

    def only(self, keep: Tensor) -> "Rows":
        masks = keep.split([len(x) for x in self.blocks])
        block = torch.cat([x[mask] for x, mask in zip(self.blocks, masks)])
        rest = self.prior, self.labels, self.weights, self.photo
        return Rows([block], *(x[keep] for x in rest))


def ridge_loss(
    logits: Tensor, labels: Tensor, weights: Tensor, weight: Tensor, penalty: Tensor | float
) -> Tensor:
    """The weighted mean cross-entropy of the labelled pairs, and a pull towards small weights."""
    each = F.cross_entropy(logits, labels, ignore_index=-1, reduction="none")
    counted = (weights * (labels >= 0)).sum().clamp(min=1e-9)
    return (weights * each).sum() / counted + penalty * weight.square().sum() / 2


@torch.enable_grad()
def solve(
    rows: Rows, ridge: float, iterations: int, start: Sequence[Tensor] | None = None
) -> tuple[Tensor, Tensor, float]:
    """The best weight (C, features) and bias (C,), by L-BFGS, and their loss.
    The penalty is ridge / photos, so that more photos can outvote it."""
    classes, features = rows.prior.shape[1], rows.blocks[0].shape[1]
    start = start or (torch.zeros(classes, features), torch.zeros(classes))
    weight, bias = (x.clone().requires_grad_() for x in start)
    penalty = ridge / len(rows.photo.unique())
    optimizer = torch.optim.LBFGS(
        [weight, bias],
        max_iter=iterations,
        history_size=20,
        tolerance_change=1e-7,
        line_search_fn="strong_wolfe",
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = ridge_loss(rows.logits(weight, bias), rows.labels, rows.weights, weight, penalty)
        value.backward()
        return value

    optimizer.step(loss)
    return weight.detach(), bias.detach(), loss().item()


def choose_ridge(rows: Rows, ridges: Sequence[float]) -> float:
    """The ridge under which held-out photos' labels are likeliest, by cross-validation."""
    ridges = sorted(ridges, reverse=True)
    if len(ridges) == 1 or len(rows.photo.unique()) < 2 * FOLDS:
        return ridges[len(ridges) // 2]
    rows = rows.only(torch.arange(len(rows.labels)) < MOST_PAIRS)
    [x] = rows.blocks
    if len(x) < x.shape[1]:
        # The answer depends only on the rows' dot products, and these narrower rows have the same.
        products = (x @ x.T).double()
        products.diagonal().add_(1e-3 * products.diagonal().mean() + 1e-9)  # against rounding
        rows.blocks = [torch.linalg.cholesky(products).float().contiguous()]
    losses = torch.zeros(len(ridges))
    for fold in range(FOLDS):
        held_out = rows.photo % FOLDS == fold
        learn = rows.only(~held_out)
        exam = rows.only(held_out & torch.isin(rows.labels, learn.labels))
        start = None
        for n, ridge in enumerate(ridges if len(learn.labels) else []):
            weight, bias, _ = solve(learn, ridge, 20, start)
            start = weight, bias  # the next answer is near this one, so a few iterations do
            losses[n] += ridge_loss(exam.logits(weight, bias), exam.labels, exam.weights, weight, 0)
    return ridges[int(losses.argmin())]
