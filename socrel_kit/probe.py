"""socrel, the project's own model: a linear classifier on frozen CLIP and on where people stand.
On little data, a deeper head only overfits.

It is also the worked example of adding a whole model (docs/own-model.md): one registered class,
with settings of its own, cached features, a loss and a preparing pass.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import socrel
from socrel import Batch, Output
from socrel_kit.logistic import Rows, choose_ridge, ridge_loss, solve
from socrel_kit.registry import register

# The parts of a pair's features, in order, and how loudly each speaks.
VOLUMES = {"people": 1.4, "heads": 1.4, "difference": 1, "photo": 2, "geometry": 0.9, "names": 0.2}


def pair_geometry(boxes: Tensor) -> Tensor:
    """Where each pair stands, the same in either order: (n, 4) -> (pairs, 17)."""

    def size_of(x: Tensor) -> Tensor:  # (pairs, 2): width and height
        return (x[:, 2:] - x[:, :2]).clamp(min=1e-3)

    a, b = socrel.both_of(boxes)
    size = (size_of(a) + size_of(b)) / 2
    parts = [
        (a + b)[:, 1::2] / 2,  # how high their tops and bottoms are
        (a - b).abs(),  # how far apart their four sides are...
        socrel.box_gaps(boxes),  # ...and the same in body sizes
        2 * size / size_of(socrel.union_boxes(boxes)) - 1,  # the overlap, negative for a gap
        (size_of(a) / size_of(b)).log().abs(),
        size.log(),
        torch.full_like(a[:, :1], math.log(len(boxes))),  # a crowd holds more strangers
    ]
    return torch.cat(parts, dim=1)


def area_weights(boxes: Tensor, side: int) -> Tensor:
    """(n, 4) -> (n, side * side): the share of each box that lies in each patch."""
    starts = torch.arange(side, device=boxes.device)
    x1, y1, x2, y2 = (boxes * side).split(1, dim=1)  # each (n, 1)
    columns = (torch.minimum(x2, starts + 1) - torch.maximum(x1, starts)).clamp(min=0)  # (n, side)
    rows = (torch.minimum(y2, starts + 1) - torch.maximum(y1, starts)).clamp(min=0)
    areas = (rows[:, :, None] * columns[:, None, :]).flatten(1)
    return areas / areas.sum(1, keepdim=True).clamp(min=1e-9)


# fmt: off
@register(
    "socrel",
    test_size=640, epochs=10, toy={"clip": "ViT-B-32"},
    # Its own settings
    parts=tuple(VOLUMES), mirror=False, pooling="area", solve=True,
    ridge=(10.0, 3.0, 1.0, 0.3, 0.1),
    # For solve=false, which learns by steps as the other models do
    optimizer="adamw", lr=0.05, weight_decay=0.0, warmup=0.0, clip_grad=0.0, average=0.97,
    select="last",
)
# fmt: on
class Socrel(socrel.Model):
    settings: Any
    mean: Tensor
    scale: Tensor
    photos: Tensor

    def __init__(self, s: Any, classes: Sequence[str], zoo: Any) -> None:
        super().__init__(s)
        self.clip = zoo.clip(s)
        self.sentences = [f"a photo of {name} people." for name in classes]
        self.clip.room_beside(self.sentences)
        pooled = 3 * self.clip.image_width
        widths = [pooled, pooled, pooled, self.clip.r, 17, len(classes)]
        scales = []
        for (part, volume), width in zip(VOLUMES.items(), widths):
            if part != "names":
                volume /= math.sqrt(width)  # or a wide part would shout down a narrow one
            scales.append(torch.full([width], volume if part in s.parts else 0.0))
        self.register_buffer("scale", torch.cat(scales))
        self.register_buffer("mean", torch.zeros_like(self.scale))
        self.register_buffer("photos", torch.ones(()))
        self.probe = nn.Linear(sum(widths[:-1]), len(classes))
        nn.init.zeros_(self.probe.weight)

    @cached_property
    def names(self) -> Tensor:
        return self.clip.embed(self.sentences)  # (C, r)

    def pool(self, layers: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """A photo's five layers (5, L, width) -> its people and their heads, each (n, 3 width)."""
        layers = socrel.standardise(layers[2:])  # (3, L, width): CLIP's layers 6, 9 and 12
        patches = layers.transpose(0, 1).flatten(1)  # (L, 3 width)
        x1, y1, x2, y2 = boxes.unbind(1)
        heads = torch.stack([x1, y1, x2, y1 + 0.35 * (y2 - y1)], dim=1)
        regions = torch.cat([boxes, heads])  # (2n, 4)
        if self.settings.pooling == "area":
            pooled = area_weights(regions, math.isqrt(len(patches))) @ patches
        else:
            [pooled] = socrel.pool_boxes(patches[None], [regions])
        return pooled[: len(boxes)], pooled[len(boxes) :]

    def see(self, photos: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, ...]]:
        """Each photo and its boxes -> its people, their heads, and CLIP's summary (r,)."""
        pixels = torch.cat([self.clip.pixels(image) for image, _ in photos])
        layers, summaries = self.clip.see(pixels)
        answers: list[tuple[Tensor, ...]] = []
        for (_, boxes), its_layers, summary in zip(photos, layers, summaries):
            people, heads = self.pool(its_layers, socrel.send(boxes, layers.device))
            answers.append((people, heads, F.normalize(summary, dim=0)))
        return answers

    def describe(self, seen: Sequence[Tensor], boxes: Tensor) -> Tensor:
        """One photo -> a row of features for each pair, in the order of the parts."""
        people, heads, summary = seen
        a, b = socrel.both_of(people)
        head_a, head_b = socrel.both_of(heads)
        photo = summary.expand(len(a), -1)
        likeness = socrel.cosine(summary, self.names)  # (C,)
        names = (likeness - likeness.mean()).expand(len(a), -1)
        parts = [a + b, head_a + head_b, (a - b).abs(), photo, pair_geometry(boxes), names]
        return torch.cat(parts, dim=1)

    def features(self, batch: Batch) -> Tensor:
        """(Q, all the parts' widths). What see gives is small, so it is what the cache keeps."""
        boxes = torch.cat(batch.boxes).cpu().split([len(some) for some in batch.boxes])
        photos = list(zip(batch.images, boxes))
        seen = self.clip.recall(self.see, photos)
        if self.settings.mirror:
            mirrored = self.clip.recall(self.see, [socrel.flip(*x) for x in photos])
            seen = [[(x + y) / 2 for x, y in zip(*both)] for both in zip(seen, mirrored)]
        return torch.cat([self.describe(x, some) for x, some in zip(seen, batch.boxes)])

    def pair_weights(self, graph: socrel.Graph) -> Tensor:
        """(Q,). The pairs of one photo repeat each other, so each counts for less in a crowd."""
        edges = graph.is_edge.sum((1, 2))  # (B,)
        return edges[graph.photo_of_pair].rsqrt()

    def forward(self, batch: Batch, explain: bool = False) -> Output:
        x = (self.features(batch) - self.mean) * self.scale
        learned, prior = x.split(self.probe.in_features, dim=1)  # the names are a fixed prior
        return Output(self.probe(learned) + prior, weights=self.pair_weights(batch.graph))

    def loss(self, out: Output, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        assert out.weights is not None
        weights = out.weights if class_weights is None else out.weights * class_weights[labels]
        penalty = min(self.settings.ridge) / self.photos
        return ridge_loss(out.logits, labels, weights, self.probe.weight, penalty)

    @torch.no_grad()
    def prepare(self, batches: Iterable[tuple[Batch, Tensor]]) -> dict[str, float]:
        """Standardise each feature over the training pairs, and solve for the best weights."""
        blocks, labels, weights, photo = [], [], [], []
        photos = 0
        for batch, its_labels in batches:
            known = its_labels.cpu() >= 0
            blocks.append(self.features(batch).cpu()[known])
            labels.append(its_labels.cpu()[known])
            weights.append(self.pair_weights(batch.graph).cpu()[known])
            photo.append(photos + batch.graph.photo_of_pair.cpu()[known])
            photos += len(batch.images)

        pairs = sum(len(x) for x in blocks)
        mean = torch.stack([x.sum(0) for x in blocks]).sum(0) / pairs
        squares = torch.stack([(x - mean).square().sum(0) for x in blocks]).sum(0)
        spread = (squares / pairs).sqrt()
        scale = torch.where(spread > 1e-5, self.scale.cpu() / spread, 0)  # a constant says nothing
        self.mean.copy_(mean)
        self.scale.copy_(scale)
        self.photos.fill_(photos)
        if not self.settings.solve:
            return {}

        for x in blocks:  # in place and never joined: all of PISC's rows are 1.6 GB
            x.sub_(mean).mul_(scale)
        width = self.probe.in_features
        prior = torch.cat([x[:, width:] for x in blocks])
        learned = [x[:, :width] for x in blocks]
        rows = Rows(learned, prior, torch.cat(labels), torch.cat(weights), torch.cat(photo))
        ridge = choose_ridge(rows, self.settings.ridge)
        weight, bias, loss = solve(rows, ridge, iterations=100 * self.settings.epochs)
        self.probe.weight.copy_(weight)
        self.probe.bias.copy_(bias)
        return {"loss": loss, "ridge": ridge}

    @classmethod
    def reads(cls, s: Any) -> set[str]:
        return {"pretrained", "clip", "clip_weights", "epochs"}

    @classmethod
    def problems(cls, s: Any) -> list[str]:
        problems = []
        if not set(s.parts) <= set(VOLUMES):
            problems.append(f"parts: choose from {', '.join(VOLUMES)}.")
        if s.pooling not in ("area", "align"):
            problems.append("pooling: choose from area, align.")
        if not s.ridge or min(s.ridge) < 0:
            problems.append("ridge needs a number, 0 or more, or several to choose from.")
        elif len(s.ridge) > 1 and not s.solve:
            problems.append("solve=false needs one ridge, such as ridge=1.5.")
        return problems

    @classmethod
    def takes_steps(cls, s: Any) -> bool:
        return not s.solve
