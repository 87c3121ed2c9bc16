"""Assignment 2: attention scores. handout.ipynb explains each method."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class GATv2Scores(nn.Module):
    """Head h reads the h-th slice of dim / heads channels. The LeakyReLU's slope is 0.2.

    Layers:
        W  a Linear(2 * dim, dim)
        a  an nn.Parameter of shape (heads, dim // heads), which starts small and random
    """

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        ### BEGIN SOLUTION
        self.W = nn.Linear(2 * dim, dim)
        self.a = nn.Parameter(0.1 * torch.randn(heads, dim // heads))
        ### END SOLUTION

    def forward(self, edges: Tensor, receivers: Tensor) -> Tensor:
        """Each edge E_ji (E, dim) and its receiver N_i (E, dim) -> the scores (E, heads)."""
        ### BEGIN SOLUTION
        hidden = F.leaky_relu(self.W(torch.cat([edges, receivers], dim=1)), 0.2)
        return (hidden.unflatten(1, self.a.shape) * self.a).sum(dim=2)
        ### END SOLUTION


class DotProductScores(nn.Module):
    """Head h reads the h-th slice of dim / heads channels.

    Layers: query and key, each a Linear(dim, dim).
    """

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        ### BEGIN SOLUTION
        self.heads = heads
        self.query = nn.Linear(dim, dim)
        self.key = nn.Linear(dim, dim)
        ### END SOLUTION

    def forward(self, edges: Tensor, receivers: Tensor) -> Tensor:
        """Each edge E_ji (E, dim) and its receiver N_i (E, dim) -> the scores (E, heads)."""
        ### BEGIN SOLUTION
        products = self.query(receivers) * self.key(edges)
        slices = products.unflatten(1, (self.heads, -1))  # (E, heads, d)
        return slices.sum(dim=2) / math.sqrt(slices.shape[2])
        ### END SOLUTION


def sparsemax(scores: Tensor, mask: Tensor) -> Tensor:
    """scores and a boolean mask, both (..., n) -> the weights (..., n), along the last axis.

    Only entries where mask is True take part. The others get 0, as does a row with no True.
    """
    ### BEGIN SOLUTION
    z = scores.masked_fill(~mask, -1e9)
    ranked = z.sort(dim=-1, descending=True).values
    sums = ranked.cumsum(dim=-1)
    ranks = torch.arange(1, z.shape[-1] + 1)
    support = (1 + ranks * ranked > sums).sum(dim=-1, keepdim=True).clamp(min=1)
    threshold = (sums.gather(-1, support - 1) - 1) / support
    return (z - threshold).clamp(min=0) * mask
    ### END SOLUTION
