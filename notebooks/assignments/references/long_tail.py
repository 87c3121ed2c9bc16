"""Assignment 1: rare classes and calibration. handout.ipynb explains each method."""

import torch
import torch.nn.functional as F
from torch import Tensor


def class_balanced_weights(counts: Tensor, beta: float) -> Tensor:
    """counts (C,) holds each class's number of pairs -> the weights (C,).

    A class with no pairs gets 0. The others are scaled so that their mean is 1.
    """
    ### BEGIN SOLUTION
    is_present = counts > 0
    effective_number = (1 - beta**counts) / (1 - beta)
    weights = torch.where(is_present, 1 / effective_number, 0)
    return weights / weights[is_present].mean()
    ### END SOLUTION


def logit_adjusted_loss(logits: Tensor, labels: Tensor, priors: Tensor, tau: float) -> Tensor:
    """logits (Q, C), labels (Q,) and the classes' frequencies (C,) -> one number, as a tensor.

    It is the mean over the labelled pairs. A label of -1 means that the pair has none.
    """
    ### BEGIN SOLUTION
    adjusted = logits + tau * priors.log()
    return F.cross_entropy(adjusted, labels, ignore_index=-1)
    ### END SOLUTION


def expected_calibration_error(probabilities: Tensor, labels: Tensor, bins: int) -> float:
    """probabilities (Q, C) and labels (Q,) -> a number from 0 to 1. A loop over the bins is fine.

    Bin m holds the confidences that are above m / bins, and at most (m + 1) / bins.
    """
    ### BEGIN SOLUTION
    confidence, predicted = probabilities.max(dim=1)
    gaps = (predicted == labels).float() - confidence
    bin_of = (confidence * bins).ceil().long() - 1
    totals = torch.stack([gaps[bin_of == m].sum() for m in range(bins)])
    return totals.abs().sum().item() / len(labels)
    ### END SOLUTION
