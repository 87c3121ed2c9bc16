"""Assignment 6: other ways to classify with prompts. handout.ipynb explains each method."""

import torch
import torch.nn.functional as F
from torch import Tensor


def prompt_ensemble(embeddings: Tensor) -> Tensor:
    """The text embeddings (C, templates, r), not yet normalised -> (C, r), each of length 1."""
    ### BEGIN SOLUTION
    unit = F.normalize(embeddings, dim=2)
    return F.normalize(unit.mean(dim=1), dim=1)
    ### END SOLUTION


def sigmoid_loss(cosines: Tensor, labels: Tensor, scale: float, bias: float) -> Tensor:
    """Each pair's cosine with each class's prompt (Q, C), and labels (Q,) -> one number, as a
    tensor: the sum over the classes, and the mean over the pairs. It must stay finite at any scale.
    """
    ### BEGIN SOLUTION
    signs = 2 * F.one_hot(labels, cosines.shape[1]) - 1
    logits = scale * cosines + bias
    return -F.logsigmoid(signs * logits).sum(dim=1).mean()
    ### END SOLUTION


def cache_logits(
    queries: Tensor, keys: Tensor, key_labels: Tensor, classes: int, beta: float
) -> Tensor:
    """Tip-Adapter's cache model. The new pairs' embeddings (Q, r) and the labelled ones (K, r),
    not yet normalised, and the labels (K,) -> (Q, classes). A class with no key gets 0."""
    ### BEGIN SOLUTION
    cosines = F.normalize(queries, dim=1) @ F.normalize(keys, dim=1).T  # (Q, K)
    affinities = torch.exp(-beta * (1 - cosines))
    return affinities @ F.one_hot(key_labels, classes).float()
    ### END SOLUTION
