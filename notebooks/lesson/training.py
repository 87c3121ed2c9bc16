"""What surrounds the student's training loop: batches, the optimizer, and predictions."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate
from tqdm import tqdm

Example = tuple[Any, Tensor]  # a model's inputs, and the labels (Q,) with -1 where there is none


def batches(examples: Sequence[Example], pairs: int) -> list[Example]:
    """Batches of about this many pairs. The photos of a batch have the same number of people, so
    that their tensors stack without padding."""
    by_size = defaultdict(list)
    # A dataset is often sorted by its source. Unshuffled, each batch would hold one kind of photo.
    for inputs, labels in random.Random(0).sample(examples, len(examples)):
        by_size[len(labels)].append((inputs, labels))
    stacked = []
    for size, group in sorted(by_size.items()):
        photos = max(1, pairs // size)
        stacked += [default_collate(group[n : n + photos]) for n in range(0, len(group), photos)]
    return stacked


def fit(
    model: nn.Module,
    train_batches: Sequence[Example],
    loss_fn: Callable,
    train_one_epoch: Callable,
    epochs: int,
    lr: float,
) -> list[float]:
    """Train with AdamW and a one-cycle schedule, and return each epoch's mean loss."""
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=0.05, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, lr, epochs * len(train_batches), pct_start=0.15, cycle_momentum=False
    )
    losses = []
    for epoch in tqdm(range(epochs), "epochs", leave=False):
        shuffled = random.Random(epoch).sample(train_batches, len(train_batches))
        losses.append(float(train_one_epoch(model, shuffled, loss_fn, optimizer, scheduler)))
    return losses


@torch.no_grad()
def predict(model: nn.Module, some_batches: Sequence[Example]) -> tuple[Tensor, Tensor, Tensor]:
    """For each labelled pair: its logits (pairs, C), its label, and the number of its photo."""
    model.eval()
    logits = torch.cat([model(*inputs).flatten(0, 1) for inputs, _ in some_batches])
    by_photo = [row for _, labels in some_batches for row in labels]
    labels = torch.cat(by_photo)
    photos = torch.cat([torch.full_like(row, n) for n, row in enumerate(by_photo)])
    return logits[labels >= 0], labels[labels >= 0], photos[labels >= 0]
