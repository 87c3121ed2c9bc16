"""Assignment 5: other ways to adapt a frozen network. handout.ipynb explains each method."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LoRA(nn.Module):
    """The low-rank update alone. The frozen layer's output is added to it elsewhere.

    Layers, with no biases:
        down  a Linear(inputs, rank), which is A, and starts at random
        up    a Linear(rank, outputs), which is B, and whose weight starts at zero
    """

    def __init__(self, inputs: int, outputs: int, rank: int, alpha: float) -> None:
        super().__init__()
        ### BEGIN SOLUTION
        self.scale = alpha / rank
        self.down = nn.Linear(inputs, rank, bias=False)
        self.up = nn.Linear(rank, outputs, bias=False)
        nn.init.zeros_(self.up.weight)
        ### END SOLUTION

    def forward(self, x: Tensor) -> Tensor:
        """(..., inputs) -> (..., outputs)."""
        ### BEGIN SOLUTION
        return self.scale * self.up(self.down(x))
        ### END SOLUTION


def merge_lora(weight: Tensor, down: Tensor, up: Tensor, alpha: float) -> Tensor:
    """The frozen weight (outputs, inputs), A (rank, inputs) and B (outputs, rank) -> the weight of
    one linear layer that computes the frozen layer plus the update."""
    ### BEGIN SOLUTION
    return weight + alpha / len(down) * up @ down
    ### END SOLUTION


class BottleneckAdapter(nn.Module):
    """Layers: down, a Linear(dim, width); and up, a Linear(width, dim), whose weight and bias both
    start at zero."""

    def __init__(self, dim: int, width: int) -> None:
        super().__init__()
        ### BEGIN SOLUTION
        self.down = nn.Linear(dim, width)
        self.up = nn.Linear(width, dim)
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.up.bias)
        ### END SOLUTION

    def forward(self, x: Tensor) -> Tensor:
        """(..., dim) -> the same."""
        ### BEGIN SOLUTION
        return x + self.up(F.gelu(self.down(x)))
        ### END SOLUTION


def prefix_attention(
    queries: Tensor, keys: Tensor, values: Tensor, prefix_keys: Tensor, prefix_values: Tensor
) -> Tensor:
    """queries, keys and values are (B, H, n, d). The prefix's are (H, p, d), and the same for every
    photo. Returns the output (B, H, n, d)."""
    ### BEGIN SOLUTION
    B = len(queries)
    keys = torch.cat([prefix_keys.expand(B, -1, -1, -1), keys], dim=2)  # (B, H, p + n, d)
    values = torch.cat([prefix_values.expand(B, -1, -1, -1), values], dim=2)
    scores = queries @ keys.mT / math.sqrt(keys.shape[-1])
    return scores.softmax(dim=-1) @ values
    ### END SOLUTION
