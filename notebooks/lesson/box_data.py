"""For the lab on real data: PISC's boxes as tensors."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

import data_prep
import lesson
import socrel
from lesson import pisc
from lesson.training import Example
from socrel_kit.boxes import edge_features, node_features
from socrel_kit.data.scenes import Data, Scene, normalise_boxes


def load() -> tuple[Data, bool]:
    """The data, and whether it is PISC's."""
    with lesson.waiting("reading PISC"):
        name, root = pisc.find(lesson.ROOT / "data" / "pisc")
        return data_prep.read(name, root or None), name == "pisc"


def examples(scenes: Sequence[Scene]) -> list[Example]:
    """Each photo's nodes (n, 13) and edges (n, n, 41), as trgat-boxes has them, and its labels."""
    by_size = defaultdict(list)
    for scene in scenes:
        by_size[len(scene.boxes)].append(scene)
    found: list[Example] = []
    for n, group in by_size.items():
        graph = socrel.Graph([n] * len(group))
        boxes = torch.tensor(np.concatenate([normalise_boxes(x.boxes, x.size) for x in group]))
        nodes = node_features(boxes, torch.tensor([x.size[0] / x.size[1] for x in group]), graph)
        edges = graph.dense_edges(edge_features(boxes, nodes, graph))
        labels = torch.tensor([[x.labels.get(pair, -1) for pair in x.pairs] for x in group])
        found += zip(zip(graph.dense_people(nodes), edges), labels)
    return found


def on_edges(pairs: Tensor, n: int) -> Tensor:
    """(B, Q, D) -> (B, n, n, D): each pair's vector on both its edges."""
    edges = pairs.new_zeros(len(pairs), n, n, pairs.shape[2])
    a, b = torch.triu_indices(n, n, offset=1)
    edges[:, a, b] = edges[:, b, a] = pairs
    return edges
