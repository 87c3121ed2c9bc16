"""TRGAT's reasoning on the people's boxes alone, as a model and as a prior for other models.

It reads no pixels, so it can learn from all of a dataset's annotations in under a minute.
"""

import json
from collections.abc import Sequence
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

import socrel
from socrel import Batch, Graph, Output, box_sizes
from socrel_kit.data.class_names import class_indices
from socrel_kit.rivals import UNREAD, TRGATOrRival, has_edges
from socrel_kit.settings import Config
from socrel_kit.util.files import TRAINED

PRIOR = TRAINED / "trgat-boxes-pisc"
NODE_FEATURES = 13
EDGE_FEATURES = 15 + 2 * NODE_FEATURES


def node_features(boxes: Tensor, aspect_ratios: Tensor, graph: Graph) -> Tensor:
    """(P, 4), (B,) -> (P, 13). The constants bring each feature to about unit scale."""
    photo, _ = graph.person_at
    log_width, log_height = box_sizes(boxes).log().split(1, dim=1)  # each (P, 1)
    log_aspect = aspect_ratios.log()[photo, None]
    log_people = graph.is_person.sum(1).log()[photo, None]
    features = [
        4 * (boxes - 0.5),
        log_width + 1,
        log_height + 1,
        log_width - log_height + log_aspect + 0.5,  # the box's own shape: standing or sitting
        3 * log_aspect,
        2 * (log_people - 1.2),
        2 * ((boxes < 0.02) | (boxes > 0.98)),  # the sides at which the frame cuts them off
    ]
    return torch.cat(features, dim=1)


def edge_features(boxes: Tensor, nodes: Tensor, graph: Graph) -> Tensor:
    """(P, 4), (P, 13) -> (E, 41): where j stands relative to i, and the features of both."""
    j, i = boxes[graph.source], boxes[graph.target]  # each (E, 4)
    mean_size = (box_sizes(j) + box_sizes(i)) / 2  # (E, 2)
    offsets = (j - i) / mean_size.repeat(1, 2)  # (E, 4), in body sizes
    intersection = torch.minimum(j[:, 2:], i[:, 2:]) - torch.maximum(j[:, :2], i[:, :2])  # (E, 2)
    log_ratio = (box_sizes(j) / box_sizes(i)).log()  # (E, 2)
    features = [
        torch.asinh(3 * offsets),  # like a logarithm, but it keeps the sign
        (offsets.abs() + 0.05).log() + 1,
        torch.asinh(3 * intersection / mean_size),  # negative for a gap
        2 * log_ratio,
        2 * log_ratio.abs(),
        2 * (intersection.clamp(min=0) / box_sizes(j)).prod(1, keepdim=True),  # how much of j
        nodes[graph.source],
        nodes[graph.target],
    ]
    return torch.cat(features, dim=1)


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))


class TRGATBoxes(TRGATOrRival):
    """TRGAT's layers and losses, with two small MLPs in place of its backbone and Eq. 1 to 3."""

    def __init__(self, s: Any, classes: Sequence[str], zoo: socrel.Zoo | None = None) -> None:
        socrel.Model.__init__(self, s)
        self.node_mlp = mlp(NODE_FEATURES, s.dim, s.dim)
        self.edge_mlp = mlp(EDGE_FEATURES, s.dim, s.dim) if has_edges(s) else None
        self.reasoner = self.make_reasoner(s, len(classes))
        if s.contrast:
            self.mapper = mlp(s.dim, s.dim, 128)

    def forward(self, batch: Batch, explain: bool = False) -> Output:
        boxes, graph = torch.cat(batch.boxes), batch.graph
        aspect_ratios = torch.tensor(batch.aspect_ratios, dtype=boxes.dtype)
        nodes = node_features(boxes, socrel.to_device(aspect_ratios, boxes.device), graph)
        edges = torch.empty(0)
        if self.edge_mlp is not None:
            edges = self.edge_mlp(edge_features(boxes, nodes, graph))
        out = self.reasoner(self.node_mlp(nodes), edges, graph)
        projected = self.mapper(out.people) if self.settings.contrast else None
        return Output(out.logits, projected, out.attention if explain else {}, extras=out.extras)

    @classmethod
    def reads(cls, s: Any) -> set[str]:
        names = {"reasoning", "gat", "dim", "heads", "layers", "triangles", "dropout"}
        names |= {"focal_alpha", "focal_gamma", "contrast"}
        if s.contrast:
            names.add("contrast_tau")
        return names - UNREAD[s.reasoning]

    @classmethod
    def reads_pixels(cls, s: Any) -> bool:
        return False


class BoxPrior(nn.Module):
    """The trained trgat-boxes-pisc, frozen. It has learned from far more labelled pairs than a
    small set of photos holds, so adding its log-probabilities improves a model of those photos."""

    def __init__(self, classes: list[str], weight: float) -> None:
        super().__init__()
        stored = json.loads((PRIOR / "config.json").read_bytes())
        self.columns = class_indices(classes, stored["classes"], "the data", "box_prior")
        self.weight = weight
        self.net = TRGATBoxes(Config(**stored["settings"]), stored["classes"])
        self.net.load_state_dict(load_file(PRIOR / "model.safetensors"))
        self.requires_grad_(False)

    def forward(self, batch: Batch) -> Tensor:
        """(Q, C). A softmax ignores a shift, so calibrated logits serve as log-probabilities."""
        logits = self.net(batch).logits / self.net.temperature
        return self.weight * torch.stack([logits[:, c] for c in self.columns], dim=1)


def add_box_prior(model: socrel.Model, classes: list[str], weight: float) -> None:
    """The model trains by itself, and the prior joins its logits whenever it predicts."""

    def hook(model: Any, inputs: tuple, out: Output) -> None:
        if not model.training:
            out.logits = out.logits + model.box_prior(inputs[0])

    model.box_prior = BoxPrior(classes, weight)
    model.register_forward_hook(hook)
