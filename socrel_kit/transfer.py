"""Transfer learning: a trained model, the parent, gets a new head for a user's classes.

The model keeps its parent's classes and weights. The head is a linear map from those classes'
logits to the user's, plus a linear probe if the model offers features for one. A class of the same
name starts as a copy of the parent's logit, and any other class is learned from the labels.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import socrel
from socrel import Batch, Output
from socrel_kit.data.class_names import match_classes
from socrel_kit.util import logistic

# The L2 strengths towards the parent to choose from.
STRENGTHS = (1000.0, 30.0, 3.0)


class TransferHead(nn.Module):
    temperature: Tensor

    def __init__(self, parent_classes: int, classes: int, feature_width: int) -> None:
        super().__init__()
        # Its inputs are the logits and then the features. It starts by passing the logits on.
        self.weight = nn.Parameter(torch.eye(classes, parent_classes + feature_width))
        self.bias = nn.Parameter(torch.zeros(classes))
        self.register_buffer("temperature", torch.ones(()))  # the parent's calibration

    def forward(self, out: Output) -> Tensor:
        x = out.logits if out.features is None else torch.cat([out.logits, out.features], dim=1)
        logits = F.linear(x, self.weight, self.bias)  # (Q, C)
        return logits if self.training else logits / self.temperature


def add_head(model: socrel.Model, parent_classes: int, classes: int) -> None:
    def hook(model: Any, inputs: tuple, out: Output) -> None:
        out.logits = model.transfer_head(out)

    model.transfer_head = TransferHead(parent_classes, classes, model.feature_width)
    model.register_forward_hook(hook)


def class_given_parents(p: Tensor, labels: Tensor, weights: Tensor, same_name: Tensor) -> Tensor:
    """P(the user's class | the parent's class), (C, n), by expectation-maximisation. p, (pairs, n),
    holds the parent's probabilities, and same_name, (C, n), counts as one example of each match."""
    one_hot = F.one_hot(labels, len(same_name)) * weights[:, None]  # (pairs, C)
    conditional = torch.ones_like(same_name)
    for _ in range(10):
        posterior = F.normalize(conditional[labels] * p, p=1, dim=1)  # of the parent's class
        conditional = F.normalize(one_hot.T @ posterior + same_name + 0.02, p=1, dim=0)
    return conditional


def solve_residual(
    pairs: logistic.LabelledPairs, is_new: Tensor, new_l2: float
) -> tuple[Tensor, Tensor, float]:
    """A correction to the logits in pairs.prior. A few photos would mostly add noise, so the L2
    strength is lowered only while held-out photos gain by more than two standard errors. For a
    class that is new, it is at most new_l2."""
    strengths = [torch.where(is_new, min(l2, new_l2), l2)[:, None] for l2 in STRENGTHS]
    chosen = 0
    if len(pairs.photo.unique()) >= 2 * logistic.FOLDS:
        losses = logistic.held_out_losses(pairs, strengths)  # (strengths, photos)
        for weaker in range(1, len(strengths)):
            gains = losses[chosen] - losses[weaker]
            if gains.mean() > 2 * gains.std() / len(gains) ** 0.5:
                chosen = weaker
    return logistic.solve(pairs, strengths[chosen], iterations=200)


@torch.no_grad()
def inherit(
    model: Any,
    classes: list[str],
    parent: Any,
    parent_classes: list[str],
    batches: Iterable[tuple[Batch, Tensor]],
) -> dict[str, float]:
    """Copy the parent's weights into the model, and fit the model's head to the training pairs."""
    weights = {k: x for k, x in parent.state_dict().items() if not k.startswith("transfer_head.")}
    model.load_state_dict(weights | {"temperature": torch.ones(())}, strict=False)

    def outputs(batch: Batch) -> Tensor:
        out = parent(batch)
        logits = out.logits / parent.temperature
        return logits if out.features is None else torch.cat([logits, out.features], dim=1)

    chunks, labels, pair_weights, photo = logistic.collect_pairs(batches, outputs)
    residual = partial(
        logistic.LabelledPairs, labels=labels, weights=pair_weights, photo=photo, is_residual=True
    )
    n = len(parent_classes)
    logits = torch.cat([x[:, :n] for x in chunks])  # (pairs, n)

    # First, each class as a mixture of the parent's. A new one starts from those that the parent
    # predicts for its examples.
    matches = torch.tensor(match_classes(classes, parent_classes))
    same_name = (matches[:, None] == torch.arange(n)).float()  # (C, n)
    is_new = matches < 0
    conditional = class_given_parents(logits.softmax(1), labels, pair_weights, same_name)
    mix = torch.where(is_new[:, None], F.normalize(conditional, p=1, dim=1), same_name)  # (C, n)
    bias = is_new * conditional.sum(1).log()
    centring = torch.eye(n) - 1 / n  # a shift of all the logits means nothing
    pairs = residual([logits @ centring], logits @ mix.T + bias)
    correction, more_bias, loss = solve_residual(pairs, is_new, new_l2=30.0)
    mix, bias = mix + correction @ centring, bias + more_bias

    # Then, what the features add to that.
    probe = torch.zeros(len(classes), model.feature_width)
    if model.feature_width:
        features = [x[:, n:] for x in chunks]
        pairs = residual(features, logits @ mix.T + bias)
        probe, more_bias, loss = solve_residual(pairs, is_new, new_l2=3.0)
        bias = bias + more_bias

    # The parent may have a head of its own, and two linear maps in a row are one.
    before = getattr(parent, "transfer_head", None) or TransferHead(n, n, model.feature_width)
    temperature = float(parent.temperature * before.temperature)
    head, logits_width = model.transfer_head, before.weight.shape[1] - model.feature_width
    head.weight.copy_(mix @ before.weight.cpu() + temperature * F.pad(probe, (logits_width, 0)))
    head.bias.copy_(mix @ before.bias.cpu() + temperature * bias)
    head.temperature.fill_(temperature)
    return {"loss": loss}
