"""Toy scenes with the pixels taken away, for experiments on reasoning alone.

Each edge is told its pair's badge, if it has one. Each person is told which badges they hold, but
not with whom. Nobody is told where anyone stands.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import socrel
from socrel_kit.data import toy
from socrel_kit.data.scenes import Scene
from socrel_kit.settings import Config

C = len(toy.CLASSES)


@dataclass
class Crowds:
    graph: socrel.Graph
    nodes: Tensor  # (P, C): the badges that each person holds
    edges: Tensor  # (E, C): the edge's badge, one-hot, or all zeros
    labels: Tensor  # (Q,)

    @property
    def bare(self) -> Tensor:
        """(Q,): the pairs that have no badge."""
        return self.edges[self.graph.pairs].sum(1) == 0


def toy_crowd(name: str) -> Scene:
    """Two toy scenes as one, so that two groups of the same kind are common."""
    scene = toy.toy_scene(f"{name}a")
    other = toy.toy_scene(f"{name}b")
    n = len(scene.boxes)
    scene.boxes = scene.boxes + other.boxes
    scene.labels = dict.fromkeys(scene.pairs, toy.NO_RELATION) | scene.labels
    scene.labels |= {(a + n, b + n): c for (a, b), c in other.labels.items()}
    scene.cues = scene.cues | {(a + n, b + n): c for (a, b), c in other.cues.items()}
    return scene


def crowds(scenes: Sequence[Scene]) -> Crowds:
    graph = socrel.Graph([len(scene.boxes) for scene in scenes])
    cues = [scene.cues.get(pair, C) for scene in scenes for pair in scene.pairs]
    edges = torch.eye(C + 1)[cues, :C][graph.pair_of]  # no badge is a row of zeros
    nodes = socrel.sum_over_senders(edges, graph)
    labels = [scene.labels[pair] for scene in scenes for pair in scene.pairs]
    return Crowds(graph, nodes, edges, torch.tensor(labels))


def batches(name: str, count: int, size: int = 8) -> list[Crowds]:
    return [crowds([toy_crowd(f"{name}{b}/{n}") for n in range(size)]) for b in range(count)]


class Model(nn.Module):
    """socrel.Reasoner, or a rival's, fed with badges in place of pixels."""

    def __init__(self, reasoner: Callable = socrel.Reasoner, **settings: Any) -> None:
        super().__init__()
        s = Config(dim=32, heads=4).replace(**settings)
        self.node = nn.Linear(C, s.dim)
        self.edge = nn.Linear(C, s.dim)
        self.reasoner = reasoner(s, C)

    def forward(self, batch: Crowds) -> socrel.Output:
        return self.reasoner(self.node(batch.nodes), self.edge(batch.edges), batch.graph)

    @torch.no_grad()
    def dense_inputs(self, scene: Scene) -> tuple[Tensor, Tensor]:
        """The reasoner's inputs for one scene, unpacked: (1, n, D), (1, n, n, D)."""
        batch = crowds([scene])
        return self.node(batch.nodes)[None], batch.graph.dense_edges(self.edge(batch.edges))


def train(model: Model, train_batches: Sequence[Crowds], steps: int = 250) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, max(1, steps))
    for step in range(steps):
        batch = train_batches[step % len(train_batches)]
        loss = socrel.focal_loss(model(batch).logits, batch.labels, 0.5, 2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
