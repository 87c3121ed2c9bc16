"""socrel, the project's own model: a linear probe on frozen CLIP and on the boxes' geometry. On
little data, a deeper head only overfits.

It is also the worked example of a whole model (docs/own-model.md): one class with extra settings,
cached features, a loss and a preparing pass. models.py registers it with RECIPE.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import socrel
from socrel import Batch, Output, box_sizes
from socrel_kit.pretrained.corpora import zero_shot_prompts
from socrel_kit.util import logistic

# The parts of a pair's features, in order, and the scale of each after standardisation.
FEATURE_WEIGHTS = dict(people=1.4, heads=1.4, difference=1, photo=2, geometry=0.9, names=0.2)
RECIPE: dict[str, Any] = dict(
    test_size=640, epochs=10, toy={"clip": "ViT-B-32"},
    # Its extra settings. ridge holds the L2 strengths to choose from.
    parts=tuple(FEATURE_WEIGHTS), mirror=False, pooling="area", solve=True,
    ridge=(10.0, 3.0, 1.0, 0.3, 0.1),
    # For solve=false, which trains by gradient descent as the other models do.
    optimizer="adamw", lr=0.05, weight_decay=0.0, warmup=0.0, clip_grad=0.0, average=0.97,
    select="last",
)  # fmt: skip


def pair_geometry(boxes: Tensor) -> Tensor:
    """Where each pair stands, the same in either order: (n, 4) -> (pairs, 17)."""
    a, b = socrel.pair_members(boxes)
    size = (box_sizes(a) + box_sizes(b)) / 2
    parts = [
        (a + b)[:, 1::2] / 2,  # how high their tops and bottoms are
        (a - b).abs(),  # how far apart their four sides are...
        socrel.box_gaps(boxes),  # ...and the same in body sizes
        2 * size / box_sizes(socrel.union_boxes(boxes)) - 1,  # the overlap, negative for a gap
        (box_sizes(a) / box_sizes(b)).log().abs(),
        size.log(),
        torch.full_like(a[:, :1], math.log(len(boxes))),  # a crowd holds more strangers
    ]
    return torch.cat(parts, dim=1)


def area_weights(boxes: Tensor, side: int) -> Tensor:
    """(n, 4) -> (n, side * side): the fraction of each box that lies in each patch."""
    starts = torch.arange(side, device=boxes.device)
    x1, y1, x2, y2 = (boxes * side).split(1, dim=1)  # each (n, 1)
    columns = (torch.minimum(x2, starts + 1) - torch.maximum(x1, starts)).clamp(min=0)  # (n, side)
    rows = (torch.minimum(y2, starts + 1) - torch.maximum(y1, starts)).clamp(min=0)
    areas = (rows[:, :, None] * columns[:, None, :]).flatten(1)
    return areas / areas.sum(1, keepdim=True).clamp(min=1e-9)


class Socrel(socrel.Model):
    settings: Any
    mean: Tensor
    scale: Tensor
    photos: Tensor

    def __init__(self, s: Any, classes: Sequence[str], zoo: Any) -> None:
        super().__init__(s)
        self.clip = zoo.clip(s)
        self.sentences = zero_shot_prompts(classes)
        self.clip.tokens_left(self.sentences)  # raises if a class name is too long
        pooled = 3 * self.clip.image_width
        widths = [pooled, pooled, pooled, self.clip.r, 17, len(classes)]
        scales = []
        for (part, weight), width in zip(FEATURE_WEIGHTS.items(), widths):
            if part != "names":
                weight /= math.sqrt(width)  # so that a wide part does not dominate a narrow one
            scales.append(torch.full([width], weight if part in s.parts else 0.0))
        self.register_buffer("scale", torch.cat(scales))
        self.register_buffer("mean", torch.zeros_like(self.scale))
        self.register_buffer("photos", torch.ones(()))
        self.feature_width = sum(widths[:-1])
        self.probe = nn.Linear(self.feature_width, len(classes))
        nn.init.zeros_(self.probe.weight)

    def forward(self, batch: Batch, explain: bool = False) -> Output:
        x = (self.features(batch) - self.mean) * self.scale
        learned, prior = x.split(self.feature_width, dim=1)  # the names are a fixed prior
        weights = logistic.pair_weights(batch.graph)
        return Output(self.probe(learned) + prior, weights=weights, features=learned)

    def features(self, batch: Batch) -> Tensor:
        """(Q, all the parts' widths). Only the pooled features are cached, since they are small."""
        boxes = torch.cat(batch.boxes).cpu().split([len(x) for x in batch.boxes])
        photos = list(zip(batch.images, boxes))
        pooled = self.clip.feature_cache(self.encode_people, photos)
        if self.settings.mirror:
            flipped = self.clip.feature_cache(self.encode_people, [socrel.flip(*x) for x in photos])
            pooled = [[(x + y) / 2 for x, y in zip(*both)] for both in zip(pooled, flipped)]
        rows = []
        for (people, heads, image_embedding), its_boxes in zip(pooled, batch.boxes):
            (a, b), (head_a, head_b) = socrel.pair_members(people), socrel.pair_members(heads)
            photo = image_embedding.expand(len(a), -1)
            similarity = socrel.cosine(image_embedding, self.class_embeddings)  # (C,)
            names = (similarity - similarity.mean()).expand(len(a), -1)
            parts = [a + b, head_a + head_b, (a - b).abs(), photo, pair_geometry(its_boxes), names]
            rows.append(torch.cat(parts, dim=1))
        return torch.cat(rows)

    def encode_people(self, photos: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, ...]]:
        """A photo and its boxes -> its people and their heads (n, 3 width), and its embedding."""
        pixels = torch.cat([self.clip.preprocess(image) for image, _ in photos])
        outputs: list[tuple[Tensor, ...]] = []
        for (_, boxes), hidden_states, embedding in zip(photos, *self.clip.encode_image(pixels)):
            layers = socrel.standardise(hidden_states[2:])  # (3, L, width): CLIP's layers 6, 9, 12
            patches = layers.transpose(0, 1).flatten(1)  # (L, 3 width)
            boxes = socrel.to_device(boxes, patches.device)
            x1, y1, x2, y2 = boxes.unbind(1)
            regions = torch.cat([boxes, torch.stack([x1, y1, x2, y1 + 0.35 * (y2 - y1)], dim=1)])
            if self.settings.pooling == "area":
                pooled = area_weights(regions, math.isqrt(len(patches))) @ patches
            else:
                [pooled] = socrel.pool_boxes(patches[None], [regions])
            outputs.append((*pooled.chunk(2), F.normalize(embedding, dim=0)))
        return outputs

    @cached_property
    def class_embeddings(self) -> Tensor:
        return self.clip.embed_sentences(self.sentences)  # (C, r)

    def loss(self, out: Output, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        assert out.weights is not None
        weights = out.weights if class_weights is None else out.weights * class_weights[labels]
        l2 = min(self.settings.ridge) / self.photos
        return logistic.regularised_loss(out.logits, labels, weights, self.probe.weight, l2)

    @torch.no_grad()
    def prepare(self, batches: Iterable[tuple[Batch, Tensor]]) -> dict[str, float]:
        """Standardise each feature over the training pairs, and solve for the best weights."""
        chunks, labels, weights, photo = logistic.collect_pairs(batches, self.features)
        pairs = sum(len(x) for x in chunks)
        mean = torch.stack([x.sum(0) for x in chunks]).sum(0) / pairs
        std = (torch.stack([(x - mean).square().sum(0) for x in chunks]).sum(0) / pairs).sqrt()
        scale = self.scale.cpu() * logistic.inverse_std(std)
        self.mean.copy_(mean)
        self.scale.copy_(scale)
        self.photos.fill_(len(photo.unique()))
        if not self.settings.solve:
            return {}

        for x in chunks:  # in place and never concatenated, since all of PISC's rows are 1.6 GB
            x.sub_(mean).mul_(scale)
        learned, prior = zip(*(x.split(self.feature_width, dim=1) for x in chunks))
        labelled = logistic.LabelledPairs(list(learned), torch.cat(prior), labels, weights, photo)
        l2 = logistic.choose_l2(labelled, self.settings.ridge)
        weight, bias, loss = logistic.solve(labelled, l2, iterations=100 * self.settings.epochs)
        self.probe.weight.copy_(weight)
        self.probe.bias.copy_(bias)
        return {"loss": loss, "ridge": l2}

    @classmethod
    def reads(cls, s: Any) -> set[str]:
        return {"pretrained", "clip", "clip_weights", "epochs"}

    @classmethod
    def problems(cls, s: Any) -> list[str]:
        problems = []
        if not set(s.parts) <= set(FEATURE_WEIGHTS):
            problems.append(f"parts: choose from {', '.join(FEATURE_WEIGHTS)}.")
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
