"""Toy scenes with the eyesight problem taken away, for experiments on reasoning alone.

Each edge is told its pair's ribbon, if it has one. Each person is told which ribbons they hold, but
not with whom. Nobody is told where anyone stands.
"""

import random
from dataclasses import dataclass

import torch
from torch import nn

import socrel
from socrel_kit import toy


@dataclass
class Crowds:
    graph: socrel.Graph
    nodes: torch.Tensor  # (P, C): the ribbons that each person holds
    edges: torch.Tensor  # (E, C): the edge's ribbon, one-hot, or all zeros
    labels: torch.Tensor  # (Q,)

    @property
    def bare(self):
        """(Q,): the labelled pairs that have no ribbon."""
        return (self.edges[self.graph.pairs].sum(1) == 0) & (self.labels >= 0)


def toy_crowd(name, seed=0):
    """Two toy scenes as one, so that two groups of the same kind are common."""
    scene, other = toy.toy_scene(f"{name}a", seed), toy.toy_scene(f"{name}b", seed)
    n = len(scene.boxes)
    scene.boxes = scene.boxes + other.boxes
    scene.labels = dict.fromkeys(scene.pairs, toy.NO_RELATION) | scene.labels
    scene.labels |= {(a + n, b + n): c for (a, b), c in other.labels.items()}
    scene.cues = scene.cues | {(a + n, b + n): c for (a, b), c in other.cues.items()}
    return scene


def cues_of(scene):
    """Real photos have no ribbons, so 70% of their labels stand in for them."""
    if callable(scene.source):
        return scene.cues
    rng = random.Random(scene.name)
    return {pair: c for pair, c in scene.labels.items() if rng.random() < 0.7}


def crowds(scenes, classes=len(toy.CLASSES)):  # noqa: B008
    graph = socrel.Graph([len(scene.boxes) for scene in scenes])
    cues = [known.get(p, -1) for x, known in zip(scenes, map(cues_of, scenes)) for p in x.pairs]
    edges = torch.eye(classes + 1)[cues, :classes][graph.pair_of]  # -1 picks the row of zeros
    nodes = torch.zeros(len(graph.person_at[0]), classes).index_add_(0, graph.target, edges)
    labels = [scene.labels.get(pair, -1) for scene in scenes for pair in scene.pairs]
    return Crowds(graph, nodes, edges, torch.tensor(labels))


def toy_batches(name, count, size=8):
    return [crowds([toy_crowd(f"{name}{b}/{n}") for n in range(size)]) for b in range(count)]


class Mind(nn.Module):
    """socrel.Reasoner, or a rival's, fed with ribbons in place of pixels."""

    def __init__(self, classes=len(toy.CLASSES), dim=32, reasoner=socrel.Reasoner, **settings):  # noqa: B008
        super().__init__()
        self.node = nn.Linear(classes, dim)
        self.edge = nn.Linear(classes, dim)
        self.reasoner = reasoner(socrel.Settings(dim=dim, heads=4, **settings), classes)

    def forward(self, batch):
        return self.reasoner(self.node(batch.nodes), self.edge(batch.edges), batch.graph)


def practise(mind, batches, steps=250, loss=None):
    """Train with the focal loss, or with loss(logits, labels). Gives each step's loss."""
    loss = loss or (lambda logits, labels: socrel.focal_loss(logits, labels, 0.5, 2).mean())
    optimizer, losses = torch.optim.Adam(mind.parameters(), 0.01, fused=True), []
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(steps):
        batch = batches[step % len(batches)]
        known = batch.labels >= 0
        value = loss(mind(batch).logits[known], batch.labels[known])
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        schedule.step()
        losses.append(value.item())
    return losses
