"""Assignment 3: other ways to use triangles. handout.ipynb explains each method."""

import math

import torch
from torch import Tensor, nn


def top_k_softmax(scores: Tensor, mask: Tensor, k: int) -> Tensor:
    """scores and a boolean mask, both (..., n) -> the weights (..., n), along the last axis.

    The softmax is over the k highest scores where mask is True, or over all of those if they are
    fewer. The others get 0, as does a row with no True. k may exceed n. Break ties as you like.
    """
    ### BEGIN SOLUTION
    scores = scores.masked_fill(~mask, -1e9)
    values, places = scores.topk(min(k, scores.shape[-1]), dim=-1)
    weights = torch.zeros_like(scores).scatter(-1, places, values.softmax(dim=-1))
    return weights * mask
    ### END SOLUTION


class TriangleMultiplication(nn.Module):
    """AlphaFold's triangular multiplicative update, using outgoing edges.

    Layers:
        norm, out_norm                                 each a LayerNorm(dim)
        left, left_gate, right, right_gate, out, gate  each a Linear(dim, dim)
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        ### BEGIN SOLUTION
        self.norm, self.out_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.left, self.left_gate = nn.Linear(dim, dim), nn.Linear(dim, dim)
        self.right, self.right_gate = nn.Linear(dim, dim), nn.Linear(dim, dim)
        self.out, self.gate = nn.Linear(dim, dim), nn.Linear(dim, dim)
        ### END SOLUTION

    def forward(self, edges: Tensor, is_edge: Tensor) -> Tensor:
        """edges (B, n, n, dim) and is_edge (B, n, n), indexed [photo, j, i] -> the update, of the
        edges' shape. Where is_edge is False, an edge adds nothing to any sum, and its update is 0.
        """
        ### BEGIN SOLUTION
        z, mask = self.norm(edges), is_edge[..., None]
        a = torch.sigmoid(self.left_gate(z)) * self.left(z) * mask
        b = torch.sigmoid(self.right_gate(z)) * self.right(z) * mask
        sums = torch.einsum("bjkd,bikd->bjid", a, b)
        return torch.sigmoid(self.gate(z)) * self.out(self.out_norm(sums)) * mask
        ### END SOLUTION


class EdgeAttention(nn.Module):
    """The Edge Transformer's triangular attention, with one head.

    Layers: query, key, first_value, second_value and out, each a Linear(dim, dim).
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        ### BEGIN SOLUTION
        self.query, self.key = nn.Linear(dim, dim), nn.Linear(dim, dim)
        self.first_value, self.second_value = nn.Linear(dim, dim), nn.Linear(dim, dim)
        self.out = nn.Linear(dim, dim)
        ### END SOLUTION

    def forward(self, edges: Tensor, is_edge: Tensor) -> Tensor:
        """edges (B, n, n, dim) and is_edge (B, n, n), indexed [photo, j, i] -> the update, of the
        edges' shape, and 0 where is_edge is False. A path j -> k -> i takes part only if both its
        hops are edges. If there is no such path, the sum is 0.
        """
        ### BEGIN SOLUTION
        scores = torch.einsum("bjkd,bkid->bjik", self.query(edges), self.key(edges))
        scores = scores / math.sqrt(edges.shape[-1])
        is_path = is_edge[:, :, None] & is_edge.mT[:, None]  # (B, j, i, k)
        weights = scores.masked_fill(~is_path, -1e9).softmax(dim=3) * is_path
        first, second = self.first_value(edges), self.second_value(edges)
        sums = torch.einsum("bjik,bjkd,bkid->bjid", weights, first, second)
        return self.out(sums) * is_edge[..., None]
        ### END SOLUTION
