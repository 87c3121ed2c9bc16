"""Assignment 4: other contrastive losses. handout.ipynb explains each method."""

import torch
import torch.nn.functional as F
from torch import Tensor


def decoupled_contrastive_loss(first: Tensor, second: Tensor, tau: float) -> Tensor:
    """first and second are (n, d), with n of at least 2: row p of each is the same person, in the
    two views. Returns the mean over all 2n rows, as a tensor."""
    ### BEGIN SOLUTION
    z = F.normalize(torch.cat([first, second]), dim=1)
    scores = z @ z.T / tau  # (2n, 2n)
    is_self = torch.eye(len(z), dtype=torch.bool)
    is_positive = is_self.roll(len(first), dims=1)
    negatives = scores.masked_fill(is_self | is_positive, -torch.inf)
    return (negatives.logsumexp(dim=1) - scores[is_positive]).mean()
    ### END SOLUTION


def supervised_contrastive_loss(embeddings: Tensor, labels: Tensor, tau: float) -> Tensor:
    """embeddings (n, d) and their classes (n,) -> one number, as a tensor.

    It is the mean over the rows that have a positive, and there is at least one such row. A row
    that is alone in its class is still a negative for the others.
    """
    ### BEGIN SOLUTION
    z = F.normalize(embeddings, dim=1)
    is_self = torch.eye(len(z), dtype=torch.bool)
    log_p = (z @ z.T / tau).masked_fill(is_self, -1e9).log_softmax(dim=1)
    is_positive = (labels[:, None] == labels) & ~is_self
    positives = is_positive.sum(dim=1)
    losses = -(log_p * is_positive).sum(dim=1) / positives.clamp(min=1)
    return losses[positives > 0].mean()
    ### END SOLUTION


def barlow_twins_loss(first: Tensor, second: Tensor, weight: float) -> Tensor:
    """first and second are (n, d), as above, and weight is λ. Returns one number, as a tensor.

    To standardise a channel, subtract its mean over the n rows, and divide by the root of its
    variance plus 1e-5. That variance divides by n, and not by n - 1.
    """
    ### BEGIN SOLUTION
    views = torch.stack([first, second])  # (2, n, d)
    centred = views - views.mean(dim=1, keepdim=True)
    a, b = centred / (centred.var(dim=1, correction=0, keepdim=True) + 1e-5).sqrt()
    correlations = a.T @ b / len(a)  # (d, d)
    is_diagonal = torch.eye(len(correlations), dtype=torch.bool)
    invariance = (1 - correlations[is_diagonal]).square().sum()
    redundancy = correlations[~is_diagonal].square().sum()
    return invariance + weight * redundancy
    ### END SOLUTION
