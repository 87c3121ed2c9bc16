"""The mathematics of TRGAT and ConSoR: tensors in, tensors out.

Given a photo and a box around each person, both give every pair a score for each class of relation:
friends, family, and so on. TRGAT passes messages on a graph of the people. ConSoR compares each
pair with text, by way of CLIP, a pretrained model that maps photos and sentences into one space.

Contents, with each paper's own equation numbers
    0. What goes into a model, and what comes out: Settings, Batch, Graph, Output, Model
    1. TRGAT (Guo et al., 2023)
       the whole model, pixels to a graph (Eq. 1-3), triangles (Eq. 4-8), losses (Eq. 9-12)
    2. ConSoR (Wu et al., 2024)
       the whole model, CLIP, side adapter (Eq. 1-6), reasoning (Eq. 7-12), prompts (Eq. 13, 14)

Shapes
    B  photos in the batch               D  width of a node or an edge
    N  people in its largest group       H  attention heads
    P  people in all its photos          C  classes
    E  directed edges in all its photos  L  patches of a photo
    Q  unordered pairs, E / 2            T  tokens of a photo's prompts
    K  channels of a feature map         r  width of CLIP's joint space
    S  side of a box's crop              n  a count within one photo
    h, w  rows and columns of a map      width  of CLIP's inner layers; dim, of the side network's

People and edges are *packed*, (P, D) and (E, D), so TRGAT's wide layers multiply no padding.
Attention spreads them into *dense* tensors, (B, N, D) and (B, N, N, D), indexed [photo, from, to].
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Literal, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import FeaturePyramidNetwork, roi_align

# --------------------------------------------------------------------------------------------------
# 0. What goes into a model, and what comes out
# --------------------------------------------------------------------------------------------------

WordList = Literal["scene", "attribute", "object", "emotion"]


@dataclass
class Settings:
    """What defines a model. Skim it: each setting is explained where it is used. The defaults are
    the papers', and docs/papers.md says which are guesses."""

    pretrained: bool = True  # False: a random backbone, which needs no download
    finetune: bool = True  # the backbone trains too, as TRGAT's; ConSoR's recipe makes it False
    heads: int = 8  # H
    # TRGAT
    backbone: str = "resnet101.a1_in1k"  # a timm CNN
    stride: Literal[4, 8, 16, 32] = 8  # pixels for each cell of the feature map
    channels: int = 256  # K, the paper's C_v
    roi_size: int = 7  # S, the paper's S_v
    map_size: int = 32  # side of the grid on which a box's place is drawn, the paper's S_s
    dim: int = 2048  # D
    layers: int = 2
    dropout: float = 0.0
    region_attention: bool = True  # turn down the background in a person's box: Eq. 1
    spatial_maps: bool = True  # add where a box is to what is in it: Eq. 2, 3
    triangles: bool = True  # Eq. 7 and 8
    focal_alpha: float = 0.5
    focal_gamma: float = 2.0
    contrast: float = 0.1  # λ, the weight of the node contrastive loss; 0 switches it off
    contrast_tau: float = 0.2
    standardise_levels: bool = False  # not in the paper: see Backbone.pyramid
    photo_level: bool = False  # likewise
    box_gaps: bool = False  # not in the paper: see TRGAT.to_edges
    # ConSoR
    clip: str = "ViT-B-16"  # an open_clip architecture...
    clip_weights: str = "openai"  # ...and the tag of its weights
    # Which of image and text go through a side network, and whether it is the same one.
    side: Literal["shared", "separate", "image", "text", "none"] = "shared"
    side_dim: int = 192
    side_heads: int = 6
    fusion: tuple[Literal[0, 3, 6, 9, 12], ...] = (0, 3, 6, 9, 12)  # CLIP's layers with a gate
    gate_tau: float = 0.1
    interpersonal: int = 1  # layers of Eq. 8, the paper's N_I
    contextual: int = 1  # layers of Eq. 10, the paper's N_C
    memory: Literal["patches", "objects"] = "patches"  # what the context decoder looks at
    global_fusion: bool = True  # Eq. 11 and 12
    classifier: Literal["prompts", "linear"] = "prompts"
    word_lists: tuple[WordList, ...] = ("scene", "attribute", "object", "emotion")
    class_last: bool = False  # the class sentence ends the prompt, so all classes share the rest
    clip_scale: bool = True  # multiply Eq. 13 by CLIP's logit scale...
    max_scale: float = 100.0  # ...or by this, if that is less


def send(x: Tensor, device: torch.device | str) -> Tensor:
    """Copy a tensor from the CPU to a device, without waiting for the device to be idle."""
    return x.to(device, non_blocking=True)


class Graph:
    """The complete directed graph of each photo in a batch, as masks and indices.

    An edge always runs from j to i. For photos of 3 and 2 people, packed as 0, 1, 2 and 3, 4:
        edge      0 1 2 3 4 5   6 7
        source    0 0 1 1 2 2   3 4
        target    1 2 0 2 0 1   4 3
        reverse   2 4 0 5 1 3   7 6
        pair_of   0 1 0 2 1 2   3 3     and pairs is the edges 0, 1, 3, 6
    """

    def __init__(self, sizes: Sequence[int], device: torch.device | str = "cpu") -> None:
        n = max(sizes)
        is_person = torch.arange(n) < torch.tensor(sizes)[:, None]  # (B, N)
        are_people = is_person[:, :, None] & is_person[:, None, :]  # (B, N, N)
        is_edge = are_people & ~torch.eye(n, dtype=torch.bool)  # nobody is joined to themselves
        photo, j, i = is_edge.nonzero(as_tuple=True)  # each (E,): the edge j -> i of this photo

        # Counting the true entries so far gives each its row in a packed tensor.
        person_row = is_person.flatten().cumsum(0).view_as(is_person) - 1  # (B, N)
        edge_row = is_edge.flatten().cumsum(0).view_as(is_edge) - 1  # (B, N, N)
        reverse = edge_row[photo, i, j]  # (E,)
        pairs = torch.arange(len(photo))[j < i]  # (Q,)
        pair_of = torch.empty_like(reverse)  # (E,)
        pair_of[pairs] = torch.arange(len(pairs))
        pair_of[reverse[pairs]] = torch.arange(len(pairs))

        self.is_person = send(is_person, device)
        self.is_edge = send(is_edge, device)
        # dense[person_at] and dense[edge_at] are packed.
        self.person_at = tuple(send(x, device) for x in is_person.nonzero(as_tuple=True))
        self.edge_at = tuple(send(x, device) for x in (photo, j, i))
        self.source = send(person_row[photo, j], device)  # (E,) the person j of the edge j -> i
        self.target = send(person_row[photo, i], device)  # (E,) the person i
        self.reverse = send(reverse, device)  # (E,) the edge i -> j
        self.pairs = send(pairs, device)  # (Q,) one of the two edges of each pair
        self.pair_of = send(pair_of, device)  # (E,) the pair that an edge belongs to
        self.photo_of_edge = send(photo, device)  # (E,)
        self.photo_of_pair = send(photo[pairs], device)  # (Q,)

    @cached_property
    def is_triangle(self) -> Tensor:
        """(B, j, i, k): true where k is a third person for the edge j -> i."""
        ji = self.is_edge[:, :, :, None]
        jk = self.is_edge[:, :, None, :]
        ik = self.is_edge[:, None, :, :]
        return ji & jk & ik

    def dense_people(self, x: Tensor) -> Tensor:
        """(P, ...) -> (B, N, ...), with zeros for padding."""
        dense = x.new_zeros(self.is_person.shape + x.shape[1:])
        dense[self.person_at] = x
        return dense

    def dense_edges(self, x: Tensor) -> Tensor:
        """(E, ...) -> (B, N, N, ...), with zeros for padding and on the diagonal."""
        dense = x.new_zeros(self.is_edge.shape + x.shape[1:])
        dense[self.edge_at] = x
        return dense

    def both_ways(self, x: Tensor) -> Tensor:
        """(E, ...) -> (Q, ...): the mean of a pair's two edges, so that order cannot matter."""
        return (x[self.pairs] + x[self.reverse[self.pairs]]) / 2


@dataclass
class Batch:
    """What goes into every model. Labels are not in it, so no prediction can depend on them."""

    images: list[Tensor]  # B of (3, height, width), uint8, on the CPU until a backbone takes them
    boxes: list[Tensor]  # B of (n, 4): x1, y1, x2, y2 of each person, as fractions of the photo
    objects: list[Tensor] = field(default_factory=list)  # likewise, of a detector; or none

    @cached_property
    def graph(self) -> Graph:
        return Graph([len(boxes) for boxes in self.boxes], self.boxes[0].device)

    def to(self, device: torch.device | str) -> "Batch":
        boxes = [send(x, device) for x in self.boxes]
        objects = [send(x, device) for x in self.objects]
        return Batch(self.images, boxes, objects)


@dataclass
class Output:
    """What comes out of every model."""

    logits: Tensor  # (Q, C): photo by photo, the pairs (0, 1), (0, 2), ..., (1, 2), ...
    people: Tensor | None = None  # a row for each person, for TRGAT's node contrastive loss
    attention: dict[str, Tensor] = field(default_factory=dict)  # filled when explain=True
    words: list[dict[str, list[str]]] = field(default_factory=list)  # of ConSoR's prompts
    weights: Tensor | None = None  # (Q,), for a loss in which some pairs count more


class Zoo(Protocol):
    """Where a model gets what others made. socrel_kit.models.build passes one in."""

    def cnn(self, s: Settings) -> "CNN": ...
    def clip(self, s: Settings, frozen: bool = True) -> "CLIP": ...
    def word_lists(self) -> Mapping[str, Sequence[str]]: ...


class Model(nn.Module):
    """The base of every model. forward(batch, explain=False) gives an Output."""

    temperature: Tensor

    def __init__(self, s: Settings, classes: Sequence[str] = (), zoo: Zoo | None = None) -> None:
        super().__init__()
        self.settings = s
        self.register_buffer("temperature", torch.ones(()))  # calibrates; fitted on validation

    def probabilities(self, logits: Tensor) -> Tensor:
        return (logits / self.temperature.to(logits.device)).softmax(-1)

    def loss(self, out: Output, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        """The mean cross-entropy. labels is (Q,), with -1 for a pair that has none."""
        total = F.cross_entropy(out.logits, labels, class_weights, ignore_index=-1, reduction="sum")
        return total / (labels >= 0).sum().clamp(min=1)  # ConSoR Eq. 14

    # What a model tells the training loop about itself. Skip these on a first reading.

    @classmethod
    def reads(cls, s: Any) -> set[str]:
        """The names of the settings that affect it, given the values of the others."""
        return set()

    @classmethod
    def problems(cls, s: Any) -> list[str]:
        """The ways in which its settings contradict each other."""
        return []

    @classmethod
    def views(cls, s: Any) -> int:
        """How many randomly altered views of each photo a step takes. 0: the photo as it is."""
        return 0

    @classmethod
    def refit_layer(cls, s: Any) -> str | None:
        """The layer, if any, that trains on by itself at the end, with the classes reweighted."""
        return None

    @classmethod
    def takes_steps(cls, s: Any) -> bool:
        """Whether it learns by steps of gradient descent."""
        return True

    def prepare(self, batches: Iterable[tuple[Batch, Tensor]]) -> dict[str, float]:
        """A pass over the training photos before any step. What it gives goes into the history."""
        return {}


# --------------------------------------------------------------------------------------------------
# 1. TRGAT: the whole model
# --------------------------------------------------------------------------------------------------


class TRGAT(Model):
    """People are nodes, their relations are edges, and each edge reasons over its triangles."""

    def forward(self, batch: Batch, explain: bool = False) -> Output:
        maps = self.backbone(batch.images)  # B of (K, h, w)
        nodes, edges, attention = self.to_graph(maps, batch)  # (P, D), (E, D): Eq. 1-3
        out = self.reasoner(nodes, edges, batch.graph)  # logits (Q, C): Eq. 4-8
        result = Output(out.logits)
        if self.settings.contrast:
            result.people = self.mapper(out.people)  # (P, 128), for Eq. 10 and 11
        if explain:
            result.attention = attention | out.attention
        return result

    def __init__(self, s: Settings, classes: Sequence[str], zoo: Zoo) -> None:
        super().__init__(s)
        self.backbone = Backbone(s, zoo.cnn(s))
        if s.region_attention:
            self.region = RegionAttention(s.channels)
        self.node_encoder = BoxEncoder(s)
        self.edge_encoder = BoxEncoder(s)
        if s.box_gaps:
            self.gap_encoder = nn.Linear(4, s.dim)
        self.reasoner = self.make_reasoner(s, len(classes))
        if s.contrast:
            self.mapper = nn.Sequential(nn.Linear(s.dim, s.dim), nn.ReLU(), nn.Linear(s.dim, 128))

    def make_reasoner(self, s: Settings, classes: int) -> nn.Module:
        return Reasoner(s, classes, self.make_layer)

    def make_layer(self, s: Settings) -> nn.Module:
        """Override this to try a layer of your own: docs/own-model.md."""
        return TRGATLayer(s)

    def to_graph(self, maps: list[Tensor], batch: Batch) -> tuple[Tensor, Tensor, dict]:
        """Feature maps -> nodes (P, D), edges (E, D) and the region attention."""
        attention = {}
        people = crop_all(maps, batch.boxes, self.settings.roi_size)  # (P, K, S, S)
        if self.settings.region_attention:
            people, attention["region"] = self.region(people)
        nodes = self.node_encoder(people, torch.cat(batch.boxes))  # (P, D)
        return nodes, self.to_edges(maps, batch), attention

    def to_edges(self, maps: list[Tensor], batch: Batch) -> Tensor:
        """An edge begins as what is in the box around both of its people: -> (E, D)."""
        unions = [union_boxes(boxes) for boxes in batch.boxes]
        crops = crop_all(maps, unions, self.settings.roi_size)  # (Q, K, S, S)
        pairs = self.edge_encoder(crops, torch.cat(unions))  # (Q, D)
        if self.settings.box_gaps:  # the union box alone hides whether the two stand side by side
            pairs = pairs + self.gap_encoder(torch.cat([box_gaps(x) for x in batch.boxes]))
        return pairs[batch.graph.pair_of]  # the same in both directions

    def loss(self, out: Output, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        """The mean focal loss of the labelled pairs (not -1), each times its class's weight, plus λ
        times the contrastive loss of out.people, if any.

        For that loss a batch holds each photo twice, altered in two ways: all the first views, then
        all the second. So row p of each half of out.people is the same person.
        """
        s = self.settings
        known = labels >= 0  # (Q,)
        labels = labels.clamp(min=0)  # any class will do where the loss is then zeroed
        each = known * focal_loss(out.logits, labels, s.focal_alpha, s.focal_gamma)  # (Q,)
        if class_weights is not None:
            each = class_weights[labels] * each
        relation = each.sum() / known.sum().clamp(min=1)
        if out.people is None:
            return relation
        first, second = out.people.chunk(2)
        contrast = node_contrastive_loss(first, second, s.contrast_tau)
        return relation + s.contrast * contrast  # TRGAT Eq. 12

    @classmethod
    def reads(cls, s: Any) -> set[str]:
        names = {"pretrained", "finetune", "backbone", "stride", "channels", "roi_size", "dropout"}
        names |= {"region_attention", "spatial_maps", "dim", "heads", "layers", "triangles"}
        names |= {"focal_alpha", "focal_gamma", "contrast"}
        names |= {"standardise_levels", "photo_level", "box_gaps", "gentle_start"}
        if s.spatial_maps:
            names.add("map_size")
        if s.contrast:
            names.add("contrast_tau")
        return names

    @classmethod
    def problems(cls, s: Any) -> list[str]:
        if "heads" in cls.reads(s) and s.dim % s.heads != 0:
            return [f"dim={s.dim} must be a multiple of heads={s.heads}."]
        return []

    @classmethod
    def views(cls, s: Any) -> int:
        return 2 if s.contrast else 1

    @classmethod
    def refit_layer(cls, s: Any) -> str | None:
        return "reasoner.classifier"


# --------------------------------------------------------------------------------------------------
# 1. TRGAT: from pixels to a graph
# --------------------------------------------------------------------------------------------------


class Normalise(nn.Module):
    """Pixels from 0 to 255 -> the range that a backbone was trained on."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(std).view(3, 1, 1), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return (send(pixels, self.mean.device) - self.mean) / self.std


class Pretrained(nn.Module):
    """The base of the networks that someone else trained: TRGAT's CNN, and ConSoR's CLIP.

    In both, see() takes pixels stacked in one tensor, and look() a list of photos of any shapes.
    Training wraps look() to avoid doing the same work twice.
    """

    normalise: Normalise

    def __init__(self, frozen: bool) -> None:
        super().__init__()
        self.frozen = frozen

    def train(self, mode: bool = True) -> "Pretrained":
        """It stays in eval mode: batch norm in training mode would tie a photo to its batch."""
        return super().train(False)

    @property
    def device(self) -> torch.device:
        return self.normalise.mean.device


class CNN(Pretrained):
    """The paper's ResNet, or any other CNN of timm's, without its classifier."""

    def __init__(self, s: Settings) -> None:
        import timm  # slow to import, so only when it is needed

        super().__init__(frozen=not s.finetune)
        net: Any = timm.create_model(s.backbone, pretrained=s.pretrained, features_only=True)
        self.net = net.requires_grad_(s.finetune)
        self.widths = [x["num_chs"] for x in net.feature_info if x["reduction"] >= s.stride]
        self.normalise = Normalise(net.pretrained_cfg["mean"], net.pretrained_cfg["std"])
        self.eval()

    def see(self, pixels: Tensor) -> list[Tensor]:
        """Photos of one shape, stacked -> their levels: feature maps, each half the last's size."""
        levels = self.net(self.normalise(pixels).contiguous())
        return levels[-len(self.widths) :]

    def look(self, images: list[Tensor]) -> list[tuple[Tensor, ...]]:
        """Photos of any shapes -> each one's levels. Padding to one shape would change them."""
        same_shape = defaultdict(list)
        for number, image in enumerate(images):
            same_shape[image.shape].append(number)
        found = {}
        for numbers in same_shape.values():
            levels = self.see(torch.stack([images[number] for number in numbers]))
            for row, number in enumerate(numbers):
                found[number] = tuple(level[row] for level in levels)
        return [found[number] for number in range(len(images))]


def standardise(x: Tensor) -> Tensor:
    """Mean 0 and variance 1 along the last axis. A pretrained network has a few huge values."""
    return F.layer_norm(x, x.shape[-1:])


class Backbone(nn.Module):
    """Each photo -> the paper's feature map F_b. A feature pyramid network (FPN) adds the CNN's
    coarse levels, which know what is there, to its fine ones, which know where."""

    def __init__(self, s: Settings, cnn: CNN) -> None:
        super().__init__()
        self.cnn = cnn
        self.standardise_levels = s.standardise_levels
        self.photo_level = s.photo_level
        widths = list(cnn.widths)
        if s.photo_level:
            widths.append(widths[-1])
        self.fpn: Any = FeaturePyramidNetwork(widths, s.channels)
        for level in range(1, len(widths)):
            self.fpn.layer_blocks[level] = nn.Identity()  # no output is needed at these levels

    def pyramid(self, levels: Sequence[Tensor]) -> Tensor:
        """One photo's levels -> (K, h, w)."""
        if self.photo_level:  # a coarsest level of one cell tells every box the occasion
            levels = [*levels, levels[-1].mean((1, 2), keepdim=True)]
        if self.standardise_levels:  # over each cell's channels
            levels = [standardise(level.permute(1, 2, 0)).permute(2, 0, 1) for level in levels]
        named = {str(number): level[None] for number, level in enumerate(levels)}
        finest = self.fpn(named)["0"]  # (1, K, h, w)
        return finest[0]

    def forward(self, images: list[Tensor]) -> list[Tensor]:
        return [self.pyramid(levels) for levels in self.cnn.look(images)]


def crop(features: Tensor, boxes: Tensor, size: int) -> Tensor:
    """RoIAlign resamples each box to one size: (K, h, w) and boxes (n, 4) -> (n, K, size, size)."""
    h, w = features.shape[1:]
    x1, y1, x2, y2 = boxes.unbind(1)
    in_cells = torch.stack([x1 * w, y1 * h, x2 * w, y2 * h], dim=1)  # (n, 4)
    return roi_align(features[None].to(boxes.dtype), [in_cells], size, aligned=True)


def crop_all(maps: list[Tensor], boxes: list[Tensor], size: int) -> Tensor:
    """The crops of every photo, packed: -> (all boxes, K, size, size)."""
    return torch.cat([crop(features, some, size) for features, some in zip(maps, boxes)])


def both_of(x: Tensor) -> tuple[Tensor, Tensor]:
    """The first and the second member of each pair of one photo: (n, ...) -> 2 of (pairs, ...)."""
    first, second = torch.triu_indices(len(x), len(x), offset=1, device=x.device)
    return x[first], x[second]


def union_boxes(boxes: Tensor) -> Tensor:
    """The smallest box around each pair of a photo: (n, 4) -> (pairs, 4)."""
    a, b = both_of(boxes)
    top_left = torch.minimum(a[:, :2], b[:, :2])
    bottom_right = torch.maximum(a[:, 2:], b[:, 2:])
    return torch.cat([top_left, bottom_right], dim=1)


def box_gaps(boxes: Tensor) -> Tensor:
    """(n, 4) -> (pairs, 4): how far apart two boxes' sides are, in body sizes, as a logarithm."""
    a, b = both_of(boxes)
    middle = (a + b) / 2
    size = (middle[:, 2:] - middle[:, :2]).clamp(min=1e-3)  # (pairs, 2): width and height
    return ((a - b).abs() / size.repeat(1, 2) + 0.05).log()


def box_maps(boxes: Tensor, size: int) -> Tensor:
    """The paper's spatial maps, (n, 4) -> (n, size, size): 1 in each cell that the box touches."""
    cells = torch.arange(size, device=boxes.device)
    x1, y1, x2, y2 = (boxes * size).split(1, dim=1)  # each (n, 1)
    columns = (cells + 1 > x1) & (cells < x2)  # (n, size)
    rows = (cells + 1 > y1) & (cells < y2)  # (n, size)
    return (rows[:, :, None] & columns[:, None, :]).to(boxes.dtype)


class RegionAttention(nn.Module):
    """The paper's RA: it turns down the background in a person's box."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        # The norm gives a box's S x S scores a mean of 1 and a spread of 0.3, at first. Without
        # it they soon all sink below 0, where a ReLU passes no gradient.
        norm = nn.GroupNorm(1, 1)
        nn.init.constant_(norm.weight, 0.3)
        nn.init.ones_(norm.bias)
        self.RA = nn.Sequential(
            nn.Conv2d(channels, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 1, 1),
            norm,
        )

    def forward(self, people: Tensor) -> tuple[Tensor, Tensor]:
        """(P, K, S, S) -> the same, weighted, and the weights (P, S, S)."""
        weights = F.relu(self.RA(people))  # (P, 1, S, S)
        return people * weights, weights[:, 0]  # TRGAT Eq. 1


class BoxEncoder(nn.Module):
    """What is in a box, plus where it is. One for people (Eq. 2) and one for pairs (Eq. 3)."""

    def __init__(self, s: Settings) -> None:
        super().__init__()
        self.spatial_maps = s.spatial_maps
        self.map_size = s.map_size
        self.dropout = nn.Dropout(s.dropout)
        self.f_v = nn.Linear(s.channels * s.roi_size**2, s.dim)
        if s.spatial_maps:
            self.f_s = nn.Linear(s.map_size**2, s.dim)

    def forward(self, crops: Tensor, boxes: Tensor) -> Tensor:
        """(boxes, K, S, S), (boxes, 4) -> (boxes, D)."""
        what = self.f_v(self.dropout(crops.flatten(1)))
        if not self.spatial_maps:
            return what
        where = self.f_s(box_maps(boxes, self.map_size).flatten(1))
        return what + where  # TRGAT Eq. 2, 3


# --------------------------------------------------------------------------------------------------
# 1. TRGAT: triangular reasoning. In formulas, N_i is person i's vector and E_ji that of the edge
# j -> i; σ is the leaky ReLU, and ‖ is torch.cat.
# --------------------------------------------------------------------------------------------------


def transform(inputs: int, outputs: int) -> nn.Linear:
    """A linear layer that keeps the signal's size through a leaky ReLU; TRGAT has no residuals."""
    layer = nn.Linear(inputs, outputs)
    nn.init.kaiming_uniform_(layer.weight)
    return layer


def masked_softmax(scores: Tensor, mask: Tensor, dim: int) -> Tensor:
    """Softmax over the entries where mask is true. Where there are none, all weights are zero."""
    scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)  # -inf would give NaN
    return scores.softmax(dim) * mask


def weigh(weights: Tensor, x: Tensor) -> Tensor:
    """Multi-head weighting, (E, H) and (E, D) -> (E, D): each head scales its own slice of x."""
    slices = x.unflatten(1, (weights.shape[1], -1))  # (E, H, D / H)
    return (weights[:, :, None] * slices).flatten(1)


def softmax_over_senders(scores: Tensor, graph: Graph) -> Tensor:
    """σ, then a softmax over the edges that arrive at each person: (E, H) -> (E, H)."""
    dense = graph.dense_edges(F.leaky_relu(scores))  # (B, j, i, H)
    weights = masked_softmax(dense, graph.is_edge[..., None], dim=1)  # over j
    return weights[graph.edge_at]


def sum_over_senders(messages: Tensor, graph: Graph) -> Tensor:
    """(E, D) -> (P, D): each person's incoming messages, added up."""
    people = len(graph.person_at[0])
    inbox = messages.new_zeros(people, messages.shape[1])
    return inbox.index_add_(0, graph.target, messages)


class NodeEdgeStep(nn.Module):
    """The first half of a layer: people listen to their edges, and edges to their two people."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.f_A = nn.Linear(2 * dim, heads)
        self.f_N = transform(2 * dim, dim)
        self.f_E = transform(2 * dim, dim)

    def attend(self, nodes: Tensor, edges: Tensor, graph: Graph) -> Tensor:
        """α_ji, how much person i listens to the edge from j: (P, D), (E, D) -> (E, H)."""
        scores = self.f_A(torch.cat([edges, nodes[graph.target]], dim=1))  # (E, H)
        return softmax_over_senders(scores, graph)  # TRGAT Eq. 4

    def update_nodes(self, nodes: Tensor, edges: Tensor, alpha: Tensor, graph: Graph) -> Tensor:
        """N'_i, from the edges that arrive at i: -> (P, D)."""
        heard = sum_over_senders(weigh(alpha, edges), graph)  # (P, D)
        return F.leaky_relu(self.f_N(torch.cat([heard, nodes], dim=1)))  # TRGAT Eq. 5

    def update_edges(self, nodes: Tensor, edges: Tensor, alpha: Tensor, graph: Graph) -> Tensor:
        """E'_ji, from the people at its two ends: -> (E, D)."""
        # Each end counts as much as that person listens to the other. For j, that is α_ij.
        sender = weigh(alpha[graph.reverse], nodes[graph.source])  # (E, D): α_ij N_j
        receiver = weigh(alpha, nodes[graph.target])  # (E, D): α_ji N_i
        ends = sender + receiver
        return F.leaky_relu(self.f_E(torch.cat([ends, edges], dim=1)))  # TRGAT Eq. 6


class TriangleStep(nn.Module):
    """The second half of a layer: each edge j -> i listens to the detours j -> k -> i."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.f_TRA = nn.Linear(3 * dim, heads)
        self.f_TR = transform(3 * dim, dim)

    def attend(self, edges: Tensor, graph: Graph) -> Tensor:
        """β_jki, how much the edge j -> i listens to person k: (E, D) -> (B, j, i, k, H)."""
        # The paper scores f_TRA(E_jk ‖ E_ki ‖ E_ji). f_TRA is linear, so that is the sum of three
        # scores, one for each edge, and no vector of 3 * D need be built for every triangle.
        w_jk, w_ki, w_ji = self.f_TRA.weight.chunk(3, dim=1)  # each (H, D)
        jk = graph.dense_edges(edges @ w_jk.T)  # (B, j, k, H)
        ki = graph.dense_edges(edges @ w_ki.T)  # (B, k, i, H)
        ji = graph.dense_edges(edges @ w_ji.T)  # (B, j, i, H)
        jk = jk[:, :, None, :]  # (B, j, 1, k, H)
        ki = ki.transpose(1, 2)[:, None, :, :]  # (B, 1, i, k, H)
        ji = ji[:, :, :, None]  # (B, j, i, 1, H)
        scores = jk + ki + ji + self.f_TRA.bias  # (B, j, i, k, H)
        mask = graph.is_triangle[..., None]
        return masked_softmax(F.leaky_relu(scores), mask, dim=3)  # TRGAT Eq. 7

    def update_edges(self, edges: Tensor, beta: Tensor, graph: Graph) -> Tensor:
        """E''_ji, from the two legs of each detour: -> (E, D). Two people have no detour."""
        heads = beta.shape[-1]
        dense = graph.dense_edges(edges.unflatten(1, (heads, -1)))  # (B, N, N, H, D / H)
        jk = torch.einsum("bjikh,bjkhd->bjihd", beta, dense)  # Σ_k β_jki E_jk
        ki = torch.einsum("bjikh,bkihd->bjihd", beta, dense)  # Σ_k β_jki E_ki
        jk = jk[graph.edge_at].flatten(1)  # (E, D)
        ki = ki[graph.edge_at].flatten(1)  # (E, D)
        return F.leaky_relu(self.f_TR(torch.cat([jk, ki, edges], dim=1)))  # TRGAT Eq. 8


class TRGATLayer(nn.Module):
    """One layer of the triangular reasoning graph attention network: Eq. 4 to 8, in order."""

    def __init__(self, s: Settings) -> None:
        super().__init__()
        self.step = NodeEdgeStep(s.dim, s.heads)
        self.triangle = TriangleStep(s.dim, s.heads) if s.triangles else None

    def forward(self, nodes: Tensor, edges: Tensor, graph: Graph) -> tuple[Tensor, Tensor, dict]:
        """(P, D), (E, D) -> the same, updated, and the attention weights by name."""
        alpha = self.step.attend(nodes, edges, graph)
        new_nodes = self.step.update_nodes(nodes, edges, alpha, graph)
        edges = self.step.update_edges(nodes, edges, alpha, graph)  # Eq. 6 reads the old nodes
        if self.triangle is None:
            return new_nodes, edges, {"alpha": alpha}
        beta = self.triangle.attend(edges, graph)
        edges = self.triangle.update_edges(edges, beta, graph)
        return new_nodes, edges, {"alpha": alpha, "beta": beta}


class Reasoner(nn.Module):
    """The paper's stack of layers, and its linear classifier on each pair's edges."""

    def __init__(
        self, s: Settings, classes: int, make_layer: Callable[[Settings], nn.Module] = TRGATLayer
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(make_layer(s) for _ in range(s.layers))
        self.dropout = nn.Dropout(s.dropout)
        self.classifier = nn.Linear(s.dim, classes)

    def forward(self, nodes: Tensor, edges: Tensor, graph: Graph) -> Output:
        attention = {}
        for number, layer in enumerate(self.layers):
            nodes, edges, weights = layer(nodes, edges, graph)
            for name, value in weights.items():
                attention[f"{name}{number}"] = value  # alpha0, beta0, alpha1, ...
        pairs = graph.both_ways(edges)  # (Q, D)
        logits = self.classifier(self.dropout(pairs))  # (Q, C)
        return Output(logits, nodes, attention)


# --------------------------------------------------------------------------------------------------
# 1. TRGAT: the losses, which TRGAT.loss adds up
# --------------------------------------------------------------------------------------------------


def focal_loss(logits: Tensor, labels: Tensor, alpha: float, gamma: float) -> Tensor:
    """Each pair's binary focal losses, summed over the classes: (Q, C), (Q,) -> (Q,).
    It is a cross-entropy in which answers that are already right count for less."""
    classes = torch.arange(logits.shape[1], device=logits.device)
    is_class = (labels[:, None] == classes).to(logits.dtype)  # (Q, C), one-hot
    # Each class is a question, "is it this one?". p is the probability of the right answer.
    right = (2 * is_class - 1) * logits  # (Q, C): p = sigmoid(right)
    balance = alpha * is_class + (1 - alpha) * (1 - is_class)
    focus = (gamma * F.logsigmoid(-right)).exp()  # (1 - p)^γ, with a finite gradient at p = 1
    return -(balance * focus * F.logsigmoid(right)).sum(1)  # TRGAT Eq. 9


def inverse_frequency(labels: Tensor, classes: int) -> Tensor:
    """Class weights (C,) that give each class present in labels the same total; their mean is 1
    over the pairs, and an absent class gets 0. The refit passes them to TRGAT.loss."""
    counts = labels.bincount(minlength=classes)  # (C,)
    present = counts > 0
    return torch.where(present, len(labels) / (present.sum() * counts), 0)


def flip(image: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The mirror image of a photo (..., height, width) and of its boxes (n, 4), as fractions.
    It is one of the changes with which the loader makes two views of a photo."""
    x1, y1, x2, y2 = boxes.unbind(1)
    return image.flip(-1), torch.stack([1 - x2, y1, 1 - x1, y2], dim=1)


def node_contrastive_loss(first: Tensor, second: Tensor, tau: float) -> Tensor:
    """Each person must pick out their own other view among everyone: 2 of (P, 128) -> ()."""
    z = F.normalize(torch.cat([first, second]), dim=1)  # (2P, 128)
    similarity = z @ z.T / tau  # (2P, 2P)
    itself = torch.eye(len(z), dtype=torch.bool, device=z.device)
    similarity = similarity.masked_fill(itself, -torch.inf)  # TRGAT Eq. 11, before its softmax
    twin = torch.arange(len(z), device=z.device).roll(
        len(first)
    )  # (2P,): the row of each row's other view
    return F.cross_entropy(similarity, twin)  # TRGAT Eq. 10


# --------------------------------------------------------------------------------------------------
# 2. ConSoR: the whole model
# --------------------------------------------------------------------------------------------------


class ConSoR(Model):
    """Each pair is compared with one prompt for each class, written for this photo.

    1. A frozen CLIP gives the photo's patches at five of its layers, and one summary vector.
    2. The side adapter (MSAT), a small transformer, mixes those layers into its own patches.
    3. In the reasoning (CIR), people attend to each other, and then each edge to the patches.
    4. A prompt names a class and the scene, objects and mood that CLIP finds in the photo. It
       passes through CLIP and the same adapter.
    5. An edge's logits are its cosines with its photo's prompts.
    """

    def forward(self, batch: Batch, explain: bool = False) -> Output:
        graph = batch.graph
        pixels, layers, summaries = self.look(self.encoders, batch.images)
        patches = self.msat.see(pixels, layers)  # (B, L, r): Eq. 1, 2, 5
        edges, attention = self.cir(patches, summaries, batch, explain)  # (E, r): Eq. 7-12
        if self.settings.classifier == "linear":  # the paper's ConSoR-Visual
            return Output(graph.both_ways(self.classifier(edges)), attention=attention)
        if self.chooser is not None:  # only in ablations
            _, summaries = self.chooser.look(batch.images)
        prompts, words = self.read_prompts(summaries)  # (B, C, r): Eq. 3, 4, 6
        logits = contrast_with_prompts(edges, prompts[graph.photo_of_edge], self.scale())  # Eq. 13
        return Output(graph.both_ways(logits), attention=attention, words=words)

    def __init__(self, s: Settings, classes: Sequence[str], zoo: Zoo) -> None:
        super().__init__(s)
        self.encoders = self.make_encoders(s, zoo)
        self.msat = MSAT(s, self.encoders)
        self.cir = self.make_reasoning(s, self.encoders.r)
        self.chooser: CLIP | None = None
        if s.classifier == "linear":
            self.classifier = nn.Linear(self.encoders.r, len(classes))
        elif isinstance(self.encoders, CLIP) and self.encoders.frozen:
            self.prompts = SocialPrompts(s, self.encoders, classes, zoo.word_lists())
        else:  # an ablation changed the encoders, but an untouched CLIP still chooses the words
            self.chooser = zoo.clip(s)
            self.prompts = SocialPrompts(s, self.chooser, classes, zoo.word_lists())

    def make_encoders(self, s: Settings, zoo: Zoo) -> "Encoders":
        return zoo.clip(s, frozen=not s.finetune)

    def make_reasoning(self, s: Settings, r: int) -> nn.Module:
        """Override this to try reasoning of your own: docs/own-model.md."""
        return CIR(s, r)

    def scale(self) -> Tensor | float:
        """The paper has none, but cosines alone lie too close together for a confident answer."""
        if not self.settings.clip_scale:
            return 1.0
        return self.prompts.clip.scale.clamp(max=self.settings.max_scale)

    def look(self, encoders: "Encoders", images: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """-> pixels (B, 3, size, size), five layers (B, 5, L, width), and summaries (B, r)."""
        pixels = torch.cat([encoders.pixels(image) for image in images])
        layers, summaries = encoders.look(images)
        return pixels, layers, summaries

    def read_prompts(self, summaries: Tensor) -> tuple[Tensor, list[dict[str, list[str]]]]:
        """Summaries (B, r) -> the paper's T^sp (B, C, r), and the words in each photo's prompts.

        For each photo: pick its words, trim them to fit CLIP, write C prompts, and merge their
        shared beginnings into a tree. CLIP and the side network then read the trees.
        """
        words, trees = [], []
        for summary in summaries.cpu():
            chosen = fit_words(self.prompts.choose(summary), self.prompts.fits)
            words.append(chosen)
            trees.append(self.encoders.tokenize(self.prompts.write(chosen)))
        layers = self.encoders.read_all(trees)  # B of (5, T, width)
        return self.msat.read(layers, [paths for _, paths in trees]), words

    @classmethod
    def reads(cls, s: Any) -> set[str]:
        names = {"pretrained", "finetune", "clip", "clip_weights", "side", "classifier"}
        names |= {"interpersonal", "contextual", "global_fusion", "gentle_start"}
        if adapts_image(s) or adapts_text(s):
            names |= {"side_dim", "side_heads", "fusion", "gate_tau"}
        if s.interpersonal or s.contextual:
            names.add("heads")
        if s.contextual:
            names.add("memory")
        if s.classifier == "prompts":
            names |= {"word_lists", "full_corpora", "class_last", "clip_scale"}
            if s.clip_scale:
                names.add("max_scale")
        return names

    @classmethod
    def problems(cls, s: Any) -> list[str]:
        if s.side_dim % s.side_heads != 0:
            return [f"side_dim={s.side_dim} must be a multiple of side_heads={s.side_heads}."]
        return []


# --------------------------------------------------------------------------------------------------
# 2. ConSoR: CLIP
# --------------------------------------------------------------------------------------------------

Tree = tuple[Tensor, Tensor]  # tokens (T,), and each prompt's indices into them (prompts, steps)


def prefix_tree(prompts: Sequence[Sequence[int]]) -> Tree:
    """Lay prompts out as one sequence in which a shared beginning appears once. This is not in the
    paper, and only saves time.

        [7, 1, 2], [7, 1, 3], [7, 4]  ->  tokens [7, 1, 2, 3, 4]
                                          paths  [0, 1, 2], [0, 1, 3], [0, 4, 4]

    A short path repeats its last step. In CLIP a token sees only those before it, so reading the
    tree gives what reading each prompt would.
    """
    tokens: list[int] = []
    places: dict[tuple[int, int], int] = {}  # (the previous token's place, token) -> place
    longest = max(len(prompt) for prompt in prompts)
    paths = []
    for prompt in prompts:
        path = []
        place = -1  # before the first token
        for token in prompt:
            if (place, token) not in places:
                places[place, token] = len(tokens)
                tokens.append(token)
            place = places[place, token]
            path.append(place)
        paths.append(path + [place] * (longest - len(path)))
    return torch.tensor(tokens), torch.tensor(paths)


def tree_mask(paths: Tensor, tokens: int) -> Tensor:
    """(T, T): true where the row's token may see the column's: itself, or earlier on its path."""
    sees = torch.eye(tokens, dtype=torch.bool, device=paths.device)
    sees[paths[:, :, None], paths[:, None, :]] = True  # any two tokens of one path
    return sees.tril()  # a token is always stored after those before it on its path


def five_layers(x: Tensor, blocks: nn.ModuleList, **options: Tensor) -> Tensor:
    """A tower's input, and its output after each quarter: the paper's layers 0, 3, 6, 9, 12.
    (B, n, width) -> (B, 5, n, width)."""
    wanted = [quarter * len(blocks) // 4 for quarter in range(1, 5)]
    states = [x]
    for number, block in enumerate(blocks, start=1):
        x = block(x, **options)
        if number in wanted:
            states.append(x)
    return torch.stack(states, dim=1)


class Encoders(Pretrained):
    """The paper's two encoders: an image tower that sees, and a text tower that reads. They are
    CLIP's, except in one ablation."""

    size: int  # of the square photo, in pixels
    patch: int  # of a patch, in pixels
    image_width: int
    text_width: int
    r: int

    def see(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """(B, 3, size, size) -> the patches at five layers (B, 5, L, width), and the photo's
        summary (B, r), the paper's V^CLIP."""
        raise NotImplementedError

    def tokenize(self, prompts: Sequence[Sequence[str]]) -> Tree:
        """Prompts, each a list of sentences -> their prefix tree."""
        raise NotImplementedError

    def read(self, tokens: Tensor, paths: Tensor) -> Tensor:
        """A prefix tree -> its tokens at five layers, (1, 5, T, width)."""
        raise NotImplementedError

    def pixels(self, image: Tensor) -> Tensor:
        """The whole photo, squeezed to (1, 3, size, size). A crop would misplace the boxes."""
        image = send(image[None], self.device).to(self.normalise.mean.dtype)
        return self.normalise(F.interpolate(image, self.size, mode="bicubic", antialias=True))

    def look(self, images: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Like see(), but from photos of any shapes."""
        return self.see(torch.cat([self.pixels(image) for image in images]))

    def read_all(self, trees: list[Tree]) -> list[Tensor]:
        """Like read(), but for each photo's tree: -> B of (5, T, width)."""
        return [self.read(tokens, paths)[0] for tokens, paths in trees]


class PromptTooLong(ValueError):
    """A class name leaves no room in CLIP's 77 tokens."""


class CLIP(Encoders):
    """OpenAI's CLIP, loaded by open_clip, and opened up so that its inner layers can be read."""

    def __init__(self, s: Settings, frozen: bool = True) -> None:
        import open_clip  # slow to import, so only when it is needed

        super().__init__(frozen)
        trained_with = open_clip.get_pretrained_cfg(s.clip, s.clip_weights)
        self.model = open_clip.create_model(
            s.clip,
            s.clip_weights if s.pretrained else None,
            force_quick_gelu=trained_with.get("quick_gelu", False),  # OpenAI's activation
        )
        self.model.requires_grad_(not frozen)
        self.model.logit_scale.requires_grad_(False)
        vit = self.model.visual
        self.size = vit.image_size[0]
        self.patch = vit.patch_size[0]
        self.image_width = vit.transformer.width
        self.text_width = self.model.transformer.width
        self.r = vit.output_dim
        self.normalise = Normalise(vit.preprocess_cfg["mean"], vit.preprocess_cfg["std"])
        self.tokenizer = open_clip.tokenizer.SimpleTokenizer()
        self.encode_word = cache(self.tokenizer.encode)  # no token spans a space
        self.eval()

    @property
    def scale(self) -> Tensor:
        """What CLIP learned to multiply its cosines by: 100."""
        return self.model.logit_scale.exp()

    def see(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        vit = self.model.visual
        patches = vit.conv1(pixels).flatten(2).transpose(1, 2)  # (B, L, width)
        summary = vit.class_embedding.expand(len(pixels), 1, -1)  # a learned extra token
        x = torch.cat([summary, patches], dim=1) + vit.positional_embedding  # (B, 1 + L, width)
        layers = five_layers(vit.ln_pre(x), vit.transformer.resblocks)  # (B, 5, 1 + L, width)
        summary = vit.ln_post(layers[:, -1, 0]) @ vit.proj  # (B, r)
        return layers[:, :, 1:], summary

    def encode(self, text: str) -> list[int]:
        return [token for word in text.split() for token in self.encode_word(word)]

    def room_beside(self, sentences: Sequence[str]) -> int:
        """How many more tokens fit into a prompt with the longest of these sentences."""
        longest = max(len(self.encode(sentence)) for sentence in sentences)
        room = self.model.context_length - 2 - longest  # 2: the start and end tokens
        if room < 0:
            raise PromptTooLong
        return room

    def tokenize(self, prompts: Sequence[Sequence[str]]) -> Tree:
        start = self.tokenizer.sot_token_id
        end = self.tokenizer.eot_token_id  # [EOT] sees the whole prompt, and so stands for it
        return prefix_tree([[start, *self.encode(" ".join(p)), end] for p in prompts])

    def read(self, tokens: Tensor, paths: Tensor) -> Tensor:
        sees = send(tree_mask(paths, len(tokens)), self.device)  # (T, T)
        position = sees.sum(1) - 1  # (T,): a token's place in its own prompt
        x = self.model.token_embedding(send(tokens, self.device))  # (T, width)
        x = x + self.model.positional_embedding[position]
        mask = x.new_zeros(sees.shape).masked_fill(~sees, -torch.inf)  # added to the scores
        return five_layers(x[None], self.model.transformer.resblocks, attn_mask=mask)

    def embed(self, sentences: Sequence[str]) -> Tensor:
        """CLIP's own embedding of each sentence: -> (sentences, r)."""
        ends = []
        for start in range(0, len(sentences), 48):  # a tree's mask grows as its square
            tokens, paths = self.tokenize([[text] for text in sentences[start : start + 48]])
            layers = self.read(tokens, paths)[0]  # (5, T, width)
            ends.append(layers[-1, paths[:, -1]])  # (48, width): each [EOT], at the last layer
        return self.model.ln_final(torch.cat(ends)) @ self.model.text_projection


# --------------------------------------------------------------------------------------------------
# 2. ConSoR: multi-modal side adapter tuning (MSAT)
# --------------------------------------------------------------------------------------------------


def feed_forward(dim: int) -> nn.Sequential:
    return nn.Sequential(
        nn.LayerNorm(dim),
        nn.Linear(dim, 4 * dim),
        nn.GELU(),
        nn.Linear(4 * dim, dim),
    )


class SelfAttention(nn.Module):
    """The paper's MSA: one transformer layer, with its norms first."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(dim)
        self.mlp = feed_forward(dim)
        self.qkv = nn.Linear(dim, 3 * dim)
        self.out = nn.Linear(dim, dim)

    def forward(self, x: Tensor, sees: Tensor | None = None) -> Tensor:
        """(B, n, dim) -> the same. sees, (B, n, n) or (B, 1, n), is true where a token may look."""
        B, n, dim = x.shape
        q, k, v = self.qkv(self.norm(x)).split(dim, dim=2)  # each (B, n, dim)
        q = q.view(B, n, self.heads, -1).transpose(1, 2)  # (B, H, n, dim / H)
        k = k.view(B, n, self.heads, -1).transpose(1, 2)
        v = v.view(B, n, self.heads, -1).transpose(1, 2)
        if sees is not None:
            sees = sees[:, None]  # the same for every head
        heard = F.scaled_dot_product_attention(q, k, v, sees)  # (B, H, n, dim / H)
        heard = heard.transpose(1, 2).reshape(B, n, dim)
        x = x + self.out(heard)
        return x + self.mlp(x)


def side_network(s: Settings) -> nn.ModuleList:
    return nn.ModuleList(SelfAttention(s.side_dim, s.side_heads) for _ in range(4))


class Gate(nn.Module):
    """The paper's gated fusion: it mixes a layer of CLIP into a state of the side network."""

    def __init__(self, clip_width: int, dim: int, tau: float) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.zeros(()))
        self.tau = tau
        self.project = nn.Linear(clip_width, dim)  # the paper is silent, but the widths differ

    def share(self) -> Tensor:
        """μ, the side network's share of the mix: a number between 0 and 1."""
        return torch.sigmoid(self.alpha / self.tau)  # ConSoR Eq. 2, 4

    def forward(self, side: Tensor, clip: Tensor) -> Tensor:
        """(B, n, dim), and CLIP's (B, n, clip_width) to standardise and project -> (B, n, dim)."""
        clip = self.project(standardise(clip))  # (B, n, dim)
        mu = self.share()
        return mu * side + (1 - mu) * clip  # ConSoR Eq. 1, 3


class Branch(nn.Module):
    """The pass of images, or of text, through the side network, like a ladder beside CLIP:

        gate 0, layer, gate 3, layer, gate 6, layer, gate 9, layer, gate 12

    Gate n mixes in CLIP's layer n. The layers are passed in, so that image and text can share them.
    """

    def __init__(self, s: Settings, width: int, r: int, fusion: Sequence[int]) -> None:
        super().__init__()
        self.gates = nn.ModuleDict({str(n): Gate(width, s.side_dim, s.gate_tau) for n in fusion})
        # MSAT applies this itself, because text needs it only at [EOT].
        self.out = nn.Sequential(nn.LayerNorm(s.side_dim), nn.Linear(s.side_dim, r))

    def forward(
        self, x: Tensor, clip: Tensor, side: nn.ModuleList, sees: Tensor | None = None
    ) -> Tensor:
        """The first state (B, n, dim), and CLIP's five layers (B, 5, n, width) -> the last."""
        for j in range(5):
            if j > 0:
                x = side[j - 1](x, sees)  # ConSoR Eq. 5, 6
            clip_layer = str(3 * j)
            if clip_layer in self.gates:
                x = self.gates[clip_layer](x, clip[:, j])
        return x


def adapts_image(s: Settings) -> bool:
    return s.side in ("shared", "separate", "image")


def adapts_text(s: Settings) -> bool:
    return s.side in ("shared", "separate", "text") and s.classifier == "prompts"


def plain_projection(width: int, r: int) -> nn.Sequential:
    """What an ablation has in place of a side network: a linear map of CLIP's last layer."""
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, r))


class MSAT(nn.Module):
    """The paper's adapter: one side network, through which both the photo and its prompts pass."""

    def __init__(self, s: Settings, encoders: Encoders) -> None:
        super().__init__()
        self.adapts_image = adapts_image(s)
        self.adapts_text = adapts_text(s)
        self.separate = s.side == "separate" and self.adapts_text
        if self.adapts_image or self.adapts_text:
            self.side = side_network(s)
        if self.separate:
            self.text_side = side_network(s)

        if self.adapts_image:
            patches = (encoders.size // encoders.patch) ** 2  # L
            self.patch = nn.Conv2d(3, s.side_dim, encoders.patch, stride=encoders.patch)
            self.position = nn.Parameter(0.02 * torch.randn(patches, s.side_dim))
            self.image = Branch(s, encoders.image_width, encoders.r, s.fusion)
        else:
            self.plain_image = plain_projection(encoders.image_width, encoders.r)

        if self.adapts_text:
            fusion = [n for n in s.fusion if n > 0]  # text starts from layer 0, so needs no gate
            self.word = nn.Linear(encoders.text_width, s.side_dim)
            self.text = Branch(s, encoders.text_width, encoders.r, fusion)
        elif s.classifier == "prompts":
            self.plain_text = plain_projection(encoders.text_width, encoders.r)

    def see(self, pixels: Tensor, clip: Tensor) -> Tensor:
        """(B, 3, size, size), CLIP's layers (B, 5, L, width) -> the paper's V^SN (B, L, r)."""
        if not self.adapts_image:
            return self.plain_image(clip[:, -1])
        x = self.patch(pixels).flatten(2).transpose(1, 2) + self.position  # (B, L, dim)
        x = self.image(x, clip, self.side)
        return self.image.out(x)

    def read(self, clip: list[Tensor], paths: list[Tensor]) -> Tensor:
        """Each photo's prefix tree, (5, T, width) and (C, steps) -> T^sp (B, C, r)."""
        tokens = max(x.shape[1] for x in clip)  # T
        padded = [F.pad(x, (0, 0, 0, tokens - x.shape[1])) for x in clip]
        layers = torch.stack(padded)  # (B, 5, T, width)
        ends = torch.stack([path[:, -1:] for path in paths])  # (B, C, 1): where each [EOT] is
        ends = send(ends, layers.device)
        if not self.adapts_text:
            return self.plain_text(layers[:, -1].take_along_dim(ends, dim=1))
        sees = torch.stack([tree_mask(path, tokens) for path in paths])  # (B, T, T), as in CLIP
        side = self.text_side if self.separate else self.side
        x = self.word(standardise(layers[:, 0]))  # (B, T, dim)
        x = self.text(x, layers, side, send(sees, layers.device))
        return self.text.out(x.take_along_dim(ends, dim=1))


# --------------------------------------------------------------------------------------------------
# 2. ConSoR: contextual interpersonal reasoning (CIR)
# --------------------------------------------------------------------------------------------------


def pool_boxes(patches: Tensor, boxes: list[Tensor]) -> list[Tensor]:
    """The mean feature in each box: (B, L, r) and B of (n, 4) -> B of (n, r)."""
    rows = math.isqrt(patches.shape[1])
    maps = patches.transpose(1, 2).unflatten(2, (rows, rows))  # (B, r, h, w)
    return [crop(m, some, 1).flatten(1) for m, some in zip(maps, boxes)]  # ConSoR Eq. 7


class ContextDecoder(nn.Module):
    """The paper's contextual reasoning: each edge looks over the photo, but not at other edges."""

    def __init__(self, r: int, heads: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(r)
        self.mlp = feed_forward(r)
        self.attention = nn.MultiheadAttention(r, heads, batch_first=True)

    def forward(
        self, edges: Tensor, memory: Tensor, padding: Tensor | None, graph: Graph, explain: bool
    ) -> tuple[Tensor, Tensor | None]:
        """(E, r), (B, L, r) -> (E, r) and, on request, where each edge looked (E, L).
        The memory gives the keys and values. padding, (B, L), is true where it holds nothing."""
        n = graph.is_person.shape[1]
        queries = graph.dense_edges(self.norm(edges)).flatten(1, 2)  # (B, N * N, r)
        seen, weights = self.attention(queries, memory, memory, padding, need_weights=explain)
        seen = seen.unflatten(1, (n, n))[graph.edge_at]  # (E, r)
        edges = edges + seen
        edges = edges + self.mlp(edges)  # ConSoR Eq. 10
        if not explain:
            return edges, None
        return edges, weights.unflatten(1, (n, n))[graph.edge_at]


class GlobalFusion(nn.Module):
    """The paper's global context fusion: each channel of an edge chooses between itself and CLIP's
    summary of the photo."""

    def __init__(self, r: int) -> None:
        super().__init__()
        self.W_u = nn.Linear(r, r)
        self.W_clip = nn.Linear(r, r, bias=False)

    def forward(self, edges: Tensor, summary: Tensor) -> Tensor:
        """(E, r), (E, r) -> (E, r)."""
        z = torch.sigmoid(self.W_u(edges) + self.W_clip(summary))  # ConSoR Eq. 11
        return z * edges + (1 - z) * summary  # ConSoR Eq. 12


class CIR(nn.Module):
    """The paper's reasoning: people look at each other, and then each pair at the photo."""

    def __init__(self, s: Settings, r: int) -> None:
        super().__init__()
        layers = [SelfAttention(r, s.heads) for _ in range(s.interpersonal)]
        self.interpersonal = nn.ModuleList(layers)
        self.join = nn.Linear(2 * r, r)  # Eq. 9 is 2r wide, and Eq. 12 needs r
        self.contextual = nn.ModuleList(ContextDecoder(r, s.heads) for _ in range(s.contextual))
        self.fusion = GlobalFusion(r) if s.global_fusion else None

    def relate(self, people: Tensor, graph: Graph) -> Tensor:
        """People attend to those in their own photo; then edges are made: (P, r) -> (E, r)."""
        dense = graph.dense_people(people)  # (B, N, r)
        for layer in self.interpersonal:
            dense = layer(dense, graph.is_person[:, None])  # ConSoR Eq. 8
        people = dense[graph.person_at]  # (P, r)
        edges = torch.cat([people[graph.source], people[graph.target]], dim=1)  # ConSoR Eq. 9
        return self.join(edges)

    def forward(
        self, patches: Tensor, summary: Tensor, batch: Batch, explain: bool = False
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """V^SN (B, L, r), V^CLIP (B, r) -> the paper's U (E, r), and the decoder's attention."""
        graph = batch.graph
        people = torch.cat(pool_boxes(patches, batch.boxes))  # (P, r)
        edges = self.relate(people, graph)  # (E, r)
        memory = patches
        padding = None
        if batch.objects:  # the paper's ConSoR-ObjDet looks at detected objects, not at patches
            memory = pad_sequence(pool_boxes(patches, batch.objects), batch_first=True)
            corners = pad_sequence(batch.objects, batch_first=True, padding_value=-1)
            padding = corners[:, :, 0] < 0  # (B, most objects)
        attention = {}
        for layer in self.contextual:
            edges, looked = layer(edges, memory, padding, graph, explain)
            if explain:
                attention["context"] = graph.both_ways(looked)  # (Q, L), of the last layer
        if self.fusion is not None:
            edges = self.fusion(edges, summary[graph.photo_of_edge])
        return edges, attention


# --------------------------------------------------------------------------------------------------
# 2. ConSoR: social prompts, and the classifier that compares each edge with them
# --------------------------------------------------------------------------------------------------

# A whole prompt: "In this photo, the social relation of this person pair is family. The photo is
# taken in yard, patio. This scene attribute of the image are eating, sunny. There are grill, plate
# in the photo. This emotion in this photo is joy."
CLASS_SENTENCE = "In this photo, the social relation of this person pair is {}."
# For each word list: how many words to keep, the sentence that ranks them (the paper's Table II),
# and the one that goes into the prompt (Section III-C). The wording is the method's, slips and all.
TEMPLATES = {
    "scene": (5, "The photo is taken in {}.", "The photo is taken in {}."),
    "attribute": (
        5,
        "The scene attribute of the image is {}.",
        "This scene attribute of the image are {}.",
    ),
    "object": (5, "There are {} in the photo.", "There are {} in the photo."),
    "emotion": (1, "The emotion in this photo is {}.", "This emotion in this photo is {}."),
}


def cosine(a: Tensor, b: Tensor) -> Tensor:
    """The cosine of the angle between vectors on the last axis, with broadcasting."""
    a = F.normalize(a, dim=-1)
    b = F.normalize(b.to(a.dtype), dim=-1)
    return (a * b).sum(-1)


def top_words(summary: Tensor, embeddings: Tensor, words: Sequence[str], keep: int) -> list[str]:
    """The words whose embeddings (n, r) point most nearly as the photo's (r,) does, best first."""
    best = cosine(summary, embeddings).topk(keep).indices
    return [words[n] for n in best.tolist()]


def describe(words: Mapping[str, Sequence[str]]) -> str:
    """A photo's context: a sentence for each list's chosen words."""
    sentences = []
    for name, some in words.items():
        _, _, template = TEMPLATES[name]
        sentences.append(template.format(", ".join(some)))
    return " ".join(sentences)


def fit_words(words: dict[str, list[str]], fits: Callable[[str], bool]) -> dict[str, list[str]]:
    """Until fits(describe(words)), drop the last word of the longest list (of equals, the later
    list). Every list keeps at least one word, and the argument is left as it was."""
    words = {name: list(some) for name, some in words.items()}
    while not fits(describe(words)):
        longest = max(reversed(words.values()), key=len, default=[])
        if len(longest) <= 1:
            raise PromptTooLong
        longest.pop()
    return words


class SocialPrompts:
    """The paper's prompts: for each class, its sentence and the words that CLIP picks for the
    photo. They nearly always exceed CLIP's 77 tokens, so fit_words shortens them."""

    def __init__(
        self, s: Settings, clip: CLIP, classes: Sequence[str], words: Mapping[str, Sequence[str]]
    ) -> None:
        self.clip = clip
        self.class_last = s.class_last
        self.words: dict[str, Sequence[str]] = {k: words[k] for k in TEMPLATES if k in s.word_lists}
        self.sentences = [CLASS_SENTENCE.format(name) for name in classes]
        self.room = clip.room_beside(self.sentences)
        worst = {}  # fail now, and not on the first photo that happens to pick long words
        for name, some in self.words.items():
            worst[name] = [max(some, key=lambda word: len(clip.encode(word)))]
        if not self.fits(describe(worst)):
            raise PromptTooLong

    @cached_property
    def embeddings(self) -> dict[str, Tensor]:
        """For each list, (words, r): CLIP's embedding of each word in its ranking sentence."""
        found = {}
        for name, words in self.words.items():
            _, template, _ = TEMPLATES[name]
            found[name] = self.clip.embed([template.format(word) for word in words]).cpu()
        return found

    def fits(self, context: str) -> bool:
        return len(self.clip.encode(context)) <= self.room

    def choose(self, summary: Tensor) -> dict[str, list[str]]:
        """The paper's zero-shot selection for one photo: (r,) -> the best words of each list."""
        chosen = {}
        for name, words in self.words.items():
            keep, _, _ = TEMPLATES[name]
            chosen[name] = top_words(summary, self.embeddings[name], words, keep)
        return chosen

    def write(self, words: dict[str, list[str]]) -> list[list[str]]:
        """One prompt for each class."""
        context = describe(words)
        if self.class_last:
            return [[context, sentence] for sentence in self.sentences]
        return [[sentence, context] for sentence in self.sentences]


def contrast_with_prompts(edges: Tensor, prompts: Tensor, scale: Tensor | float) -> Tensor:
    """Each edge's feature (E, r) against its photo's prompts (E, C, r) -> logits (E, C).
    Their cross-entropy, Eq. 14, is Model.loss."""
    return scale * cosine(edges[:, None], prompts)  # ConSoR Eq. 13, with a scale
