"""The mathematics of TRGAT and ConSoR: a photo and its people's boxes in, logits out.

    import torch, socrel
    classes = ["friends", "family", "no relation"]
    image = torch.randint(256, (3, 240, 320), dtype=torch.uint8)
    boxes = torch.tensor([[0.1, 0.2, 0.4, 0.9], [0.5, 0.1, 0.9, 0.9]])  # x1, y1, x2, y2 in [0, 1]
    batch = socrel.Batch([image], [boxes])
    settings = socrel.Settings(pretrained=False)  # random backbones, so nothing is downloaded
    trgat = socrel.TRGAT(settings, classes)
    consor = socrel.ConSoR(settings, classes, corpora={"scene": ["park", "office", "beach"]})
    print(trgat(batch).logits.shape)  # (1, 3): one pair of people, three classes
    print(consor(batch).logits.shape)  # (1, 3)

Both models classify the relation of every pair of people. TRGAT does it by message passing on a
graph of the people. ConSoR compares each pair with text prompts, in the embedding space of CLIP.

Contents, with each paper's own equation numbers
    0. What goes into a model, and what comes out: Settings, Graph, Batch, Output, Model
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
    K  channels of a feature map         r  width of CLIP's embeddings
    S  side of a box's crop              n  a count within one photo
    h, w  rows and columns of a map      width, dim  hidden sizes of CLIP and of the side network

People and edges are *packed*, (P, D) and (E, D), so TRGAT's wide layers multiply no padding.
Attention spreads them into *dense* tensors, (B, N, D) and (B, N, N, D), indexed [photo, from, to].
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import FeaturePyramidNetwork, roi_align

# --------------------------------------------------------------------------------------------------
# 0. What goes into a model, and what comes out
# --------------------------------------------------------------------------------------------------

CorpusName = Literal["scene", "attribute", "object", "emotion"]
Words = dict[str, list[str]]  # the words that are selected for one photo, by corpus


@dataclass
class Settings:
    """The models' hyperparameters, called s below. Each is explained where it is used. The
    defaults are the papers', and docs/papers.md says which of them the papers leave open."""

    pretrained: bool = True  # False: a random backbone, which needs no download
    finetune: bool | None = None  # None: as in the papers, where the CNN trains and CLIP is frozen
    heads: int = 8  # H
    # TRGAT
    backbone: str = "resnet101.a1_in1k"  # a timm CNN
    stride: Literal[4, 8, 16, 32] = 8  # pixels for each cell of the feature map
    channels: int = 256  # K, the paper's C_v
    roi_size: int = 7  # S, the paper's S_v
    map_size: int = 32  # side of the mask that encodes a box's position, the paper's S_s
    dim: int = 2048  # D
    layers: int = 2
    dropout: float = 0.0
    region_attention: bool = True  # suppress the background in a person's box: Eq. 1
    spatial_maps: bool = True  # add a box's position to its appearance: Eq. 2, 3
    triangles: bool = True  # Eq. 7 and 8
    focal_alpha: float = 0.5
    focal_gamma: float = 2.0
    contrast: float = 0.1  # λ, the weight of the node contrastive loss; 0 switches it off
    contrast_tau: float = 0.2  # that loss's temperature
    standardise_levels: bool = False  # not in the paper: see Backbone.pyramid
    photo_level: bool = False  # not in the paper: see Backbone.pyramid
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
    memory: Literal["patches", "objects"] = "patches"  # what the context decoder attends to
    global_fusion: bool = True  # Eq. 11 and 12
    classifier: Literal["prompts", "linear"] = "prompts"
    # The corpora from which CLIP selects the words of each photo's prompts.
    word_lists: tuple[CorpusName, ...] = ("scene", "attribute", "object", "emotion")
    class_last: bool = False  # the class sentence ends the prompt, so the classes share a prefix
    clip_scale: bool = True  # multiply Eq. 13 by CLIP's logit scale...
    max_scale: float = 100.0  # ...or by this, if that is less
    probe_first: bool = False  # not in the paper: see ConSoR.add_classifier


def to_device(x: Tensor, device: torch.device | str) -> Tensor:
    """Copy a tensor from the CPU to a device, without blocking until the device is idle."""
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
        is_edge = are_people & ~torch.eye(n, dtype=torch.bool)  # no self-loops
        photo, j, i = is_edge.nonzero(as_tuple=True)  # each (E,): the edge j -> i of this photo

        # Counting the true entries so far gives each its row in a packed tensor.
        person_row = is_person.flatten().cumsum(0).view_as(is_person) - 1  # (B, N)
        edge_row = is_edge.flatten().cumsum(0).view_as(is_edge) - 1  # (B, N, N)
        reverse = edge_row[photo, i, j]  # (E,)
        pairs = torch.arange(len(photo))[j < i]  # (Q,)
        pair_of = torch.empty_like(reverse)  # (E,)
        pair_of[pairs] = torch.arange(len(pairs))
        pair_of[reverse[pairs]] = torch.arange(len(pairs))

        self.num_people = sum(sizes)  # P
        self.is_person = to_device(is_person, device)
        self.is_edge = to_device(is_edge, device)
        # Indexing a dense tensor with these packs it: dense[person_at] is (P, ...).
        self.person_at = tuple(to_device(x, device) for x in is_person.nonzero(as_tuple=True))
        self.edge_at = tuple(to_device(x, device) for x in (photo, j, i))
        self.source = to_device(person_row[photo, j], device)  # (E,) the person j of edge j -> i
        self.target = to_device(person_row[photo, i], device)  # (E,) the person i
        self.reverse = to_device(reverse, device)  # (E,) the edge i -> j
        self.pairs = to_device(pairs, device)  # (Q,) one of the two edges of each pair
        self.pair_of = to_device(pair_of, device)  # (E,) the pair that an edge belongs to
        self.photo_of_edge = to_device(photo, device)  # (E,)
        self.photo_of_pair = to_device(photo[pairs], device)  # (Q,)

    @cached_property
    def is_triangle(self) -> Tensor:
        """(E, k): true where k is a third person for the edge j -> i."""
        photo, j, i = self.edge_at
        return self.is_edge[photo, j] & self.is_edge[photo, i]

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
    objects: list[Tensor] = field(default_factory=list)  # a detector's boxes, for one ablation
    aspect_ratios: list[float] = field(default_factory=list)  # width / height, before any resizing

    def __post_init__(self) -> None:
        self.aspect_ratios = self.aspect_ratios or [x.shape[2] / x.shape[1] for x in self.images]

    @cached_property
    def graph(self) -> Graph:
        return Graph([len(boxes) for boxes in self.boxes], self.boxes[0].device)

    def to(self, device: torch.device | str) -> "Batch":
        boxes = [to_device(x, device) for x in self.boxes]
        objects = [to_device(x, device) for x in self.objects]
        return Batch(self.images, boxes, objects, self.aspect_ratios)


@dataclass
class Output:
    """What comes out of every model."""

    logits: Tensor  # (Q, C): photo by photo, the pairs (0, 1), (0, 2), ..., (1, 2), ...
    people: Tensor | None = None  # (P, ...): node embeddings, for TRGAT's contrastive loss
    attention: dict[str, Tensor] = field(default_factory=dict)  # filled when explain=True
    words: list[Words] = field(default_factory=list)  # those selected for each photo's prompts
    weights: Tensor | None = None  # (Q,), for a loss in which some pairs count more
    features: Tensor | None = None  # (Q, Model.feature_width), for a linear probe on new classes
    extras: dict[str, Tensor] = field(default_factory=dict)  # for an auxiliary loss of your own


class Zoo:
    """The model zoo, which builds the pretrained networks. Training passes in a subclass whose
    frozen networks cache their outputs."""

    def cnn(self, s: Settings) -> "CNN":
        return CNN(s)

    def clip(self, s: Settings, frozen: bool = True) -> "CLIP":
        return CLIP(s, frozen)

    def corpora(self) -> Mapping[str, Sequence[str]]:
        raise ValueError('ConSoR needs words for its prompts: pass corpora={"scene": [...], ...}.')


class Model(nn.Module):
    """The base of every model. Its forward(batch, explain=False) returns an Output, which with
    explain=True also holds the attention weights."""

    temperature: Tensor
    feature_width = 0  # of Output.features, if it returns any

    def __init__(self, s: Settings, classes: Sequence[str] = (), zoo: Zoo | None = None) -> None:
        super().__init__()
        self.settings = s
        self.register_buffer("temperature", torch.ones(()))  # fitted on validation, to calibrate

    def probabilities(self, logits: Tensor) -> Tensor:
        return (logits / self.temperature.to(logits.device)).softmax(-1)

    def loss(self, out: Output, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        """The mean cross-entropy. labels is (Q,), with -1 for a pair that has none. A subclass may
        return a dictionary of named parts instead, which are added up and logged."""
        total = F.cross_entropy(out.logits, labels, class_weights, ignore_index=-1, reduction="sum")
        return total / (labels >= 0).sum().clamp(min=1)  # ConSoR Eq. 14

    # The rest are hooks for train.py, and no part of either paper.

    @classmethod
    def reads(cls, s: Any) -> set[str]:
        """The names of the settings that affect it, given the values of the others."""
        return set()

    @classmethod
    def problems(cls, s: Any) -> list[str]:
        """An error message for each way in which its settings contradict each other."""
        return []

    @classmethod
    def reads_pixels(cls, s: Any) -> bool:
        """If not, its batches hold no images, and it can be trained without the photos."""
        return True

    @classmethod
    def views(cls, s: Any) -> int:
        """How many augmented views of each photo a training step takes. 0: no augmentation."""
        return 0

    @classmethod
    def refit_layer(cls, s: Any) -> str | None:
        """The layer, if any, that is trained alone at the end, with a class-balanced loss."""
        return None

    @classmethod
    def takes_steps(cls, s: Any) -> bool:
        """Whether it is trained by gradient descent. If not, prepare() is all its training."""
        return True

    def prepare(self, batches: Iterable[tuple[Batch, Tensor]]) -> dict[str, float]:
        """A pass over the training set before the first step. It returns numbers to be logged."""
        return {}


# --------------------------------------------------------------------------------------------------
# 1. TRGAT: the whole model
# --------------------------------------------------------------------------------------------------


class TRGAT(Model):
    """People are nodes, their relations are edges, and each edge attends to its triangles."""

    def __init__(self, s: Settings, classes: Sequence[str], zoo: Zoo | None = None) -> None:
        super().__init__(s)
        zoo = zoo or Zoo()
        self.backbone = Backbone(s, zoo.cnn(s))
        self.region = RegionAttention(s.channels) if s.region_attention else None
        self.node_encoder = BoxEncoder(s)
        self.edge_encoder = BoxEncoder(s)
        self.gap_encoder = nn.Linear(4, s.dim) if s.box_gaps else None
        self.reasoner = self.make_reasoner(s, len(classes))
        if s.contrast:  # the contrastive loss's projection head, which the paper calls a mapper
            self.mapper = nn.Sequential(nn.Linear(s.dim, s.dim), nn.ReLU(), nn.Linear(s.dim, 128))

    def forward(self, batch: Batch, explain: bool = False) -> Output:
        maps = self.backbone(batch.images)  # B of (K, h, w)
        nodes, region_attention = self.to_nodes(maps, batch)  # (P, D): Eq. 1, 2
        edges = self.to_edges(maps, batch)  # (E, D): Eq. 3
        out = self.reasoner(nodes, edges, batch.graph)  # logits (Q, C): Eq. 4-8
        projected = self.mapper(out.people) if self.settings.contrast else None  # (P, 128)
        attention = region_attention | out.attention if explain else {}
        return Output(out.logits, projected, attention, extras=out.extras)

    def to_nodes(self, maps: list[Tensor], batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """A node starts as the features in its person's box: -> (P, D), and the attention."""
        attention = {}
        crops = roi_crops(maps, batch.boxes, self.settings.roi_size)  # (P, K, S, S)
        if self.region is not None:
            crops, attention["region"] = self.region(crops)
        return self.node_encoder(crops, torch.cat(batch.boxes)), attention

    def to_edges(self, maps: list[Tensor], batch: Batch) -> Tensor:
        """An edge starts as the features in the union box of its two people: -> (E, D)."""
        unions = [union_boxes(boxes) for boxes in batch.boxes]
        crops = roi_crops(maps, unions, self.settings.roi_size)  # (Q, K, S, S)
        pairs = self.edge_encoder(crops, torch.cat(unions))  # (Q, D)
        if self.gap_encoder is not None:  # the union box loses the pair's relative position
            pairs = pairs + self.gap_encoder(torch.cat([box_gaps(x) for x in batch.boxes]))
        return pairs[batch.graph.pair_of]  # both directions start from the same vector

    def loss(self, out: Output, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        """The mean focal loss of the labelled pairs (not -1), each times its class's weight, plus λ
        times the contrastive loss of out.people, if any.

        For that loss a batch holds two augmented views of each photo: all the first views, then
        all the second. So row p of each half of out.people is the same person.
        """
        s = self.settings
        is_labelled = labels >= 0  # (Q,)
        labels = labels.clamp(min=0)  # -1 becomes a valid class; the mask then zeroes its loss
        losses = is_labelled * focal_loss(out.logits, labels, s.focal_alpha, s.focal_gamma)  # (Q,)
        if class_weights is not None:
            losses = class_weights[labels] * losses
        relation_loss = losses.sum() / is_labelled.sum().clamp(min=1)
        if out.people is None:
            return relation_loss
        first, second = out.people.chunk(2)
        contrastive_loss = node_contrastive_loss(first, second, s.contrast_tau)
        return relation_loss + s.contrast * contrastive_loss  # TRGAT Eq. 12

    # The rest are hooks: two for a model of your own (docs/own-model.md), and Model's for train.py.

    def make_reasoner(self, s: Settings, classes: int) -> nn.Module:
        return Reasoner(s, classes, self.make_layer)

    def make_layer(self, s: Settings) -> nn.Module:
        return TRGATLayer(s)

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
        return (to_device(pixels, self.mean.device) - self.mean) / self.std


class Pretrained(nn.Module):
    """The base of the pretrained networks: TRGAT's CNN, and ConSoR's CLIP."""

    normalise: Normalise

    def __init__(self, frozen: bool) -> None:
        super().__init__()
        self.frozen = frozen

    def train(self, mode: bool = True) -> "Pretrained":
        """Stay in eval mode, or batch norm would make a photo's output depend on its batch."""
        return super().train(False)

    @property
    def device(self) -> torch.device:
        return self.normalise.mean.device


class CNN(Pretrained):
    """The paper's ResNet, or any other CNN of timm's, without its classifier."""

    def __init__(self, s: Settings) -> None:
        import timm  # slow to import, so only when it is needed

        super().__init__(frozen=s.finetune is False)
        net: Any = timm.create_model(s.backbone, pretrained=s.pretrained, features_only=True)
        self.net = net.requires_grad_(not self.frozen)
        self.widths = [x["num_chs"] for x in net.feature_info if x["reduction"] >= s.stride]
        self.normalise = Normalise(net.pretrained_cfg["mean"], net.pretrained_cfg["std"])
        self.eval()

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """(B, 3, height, width) -> its levels: feature maps, each half the size of the last."""
        levels = self.net(self.normalise(pixels).contiguous())
        return levels[-len(self.widths) :]

    def encode_images(self, images: list[Tensor]) -> list[tuple[Tensor, ...]]:
        """Photos of any shapes -> each one's levels. Photos of one shape share a forward pass,
        because padding them all to one shape would change their features."""
        same_shape = defaultdict(list)
        for index, image in enumerate(images):
            same_shape[image.shape].append(index)
        levels_of = {}
        for indices in same_shape.values():
            levels = self(torch.stack([images[index] for index in indices]))
            for row, index in enumerate(indices):
                levels_of[index] = tuple(level[row] for level in levels)
        return [levels_of[index] for index in range(len(images))]


def standardise(x: Tensor) -> Tensor:
    """Layer norm with no parameters. It tames the outliers in a pretrained network's features."""
    return F.layer_norm(x, x.shape[-1:])


class Backbone(nn.Module):
    """Each photo -> the paper's feature map F_b. A feature pyramid network (FPN) adds the CNN's
    coarse, semantic levels to its fine, high-resolution ones."""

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

    def forward(self, images: list[Tensor]) -> list[Tensor]:
        return [self.pyramid(levels) for levels in self.cnn.encode_images(images)]

    def pyramid(self, levels: Sequence[Tensor]) -> Tensor:
        """One photo's levels -> (K, h, w)."""
        if self.photo_level:  # a globally pooled level gives every box the whole photo's context
            levels = [*levels, levels[-1].mean((1, 2), keepdim=True)]
        if self.standardise_levels:  # over each cell's channels
            levels = [standardise(level.permute(1, 2, 0)).permute(2, 0, 1) for level in levels]
        named = {str(index): level[None] for index, level in enumerate(levels)}
        finest = self.fpn(named)["0"]  # (1, K, h, w)
        return finest[0]


def roi_crop(features: Tensor, boxes: Tensor, size: int) -> Tensor:
    """RoIAlign resamples each box to one size: (K, h, w) and boxes (n, 4) -> (n, K, size, size)."""
    h, w = features.shape[1:]
    x1, y1, x2, y2 = boxes.unbind(1)
    in_cells = torch.stack([x1 * w, y1 * h, x2 * w, y2 * h], dim=1)  # (n, 4)
    return roi_align(features[None].to(boxes.dtype), [in_cells], size, aligned=True)


def roi_crops(maps: list[Tensor], boxes: list[Tensor], size: int) -> Tensor:
    """The crops of every photo, packed: -> (all boxes, K, size, size)."""
    return torch.cat([roi_crop(features, rois, size) for features, rois in zip(maps, boxes)])


def pair_members(x: Tensor) -> tuple[Tensor, Tensor]:
    """The first and the second member of each pair of one photo: (n, ...) -> 2 of (pairs, ...)."""
    first, second = torch.triu_indices(len(x), len(x), offset=1, device=x.device)
    return x[first], x[second]


def union_boxes(boxes: Tensor) -> Tensor:
    """The smallest box around each pair of a photo: (n, 4) -> (pairs, 4)."""
    a, b = pair_members(boxes)
    top_left = torch.minimum(a[:, :2], b[:, :2])
    bottom_right = torch.maximum(a[:, 2:], b[:, 2:])
    return torch.cat([top_left, bottom_right], dim=1)


def box_sizes(boxes: Tensor) -> Tensor:
    """(n, 4) -> (n, 2): width and height, never quite zero."""
    return (boxes[:, 2:] - boxes[:, :2]).clamp(min=1e-3)


def box_gaps(boxes: Tensor) -> Tensor:
    """(n, 4) -> (pairs, 4): the log distance between two boxes' sides, in units of their size."""
    a, b = pair_members(boxes)
    size = box_sizes((a + b) / 2)  # (pairs, 2)
    return ((a - b).abs() / size.repeat(1, 2) + 0.05).log()


def box_maps(boxes: Tensor, size: int) -> Tensor:
    """The paper's spatial maps, (n, 4) -> (n, size, size): 1 in each cell that the box touches."""
    cells = torch.arange(size, device=boxes.device)
    x1, y1, x2, y2 = (boxes * size).split(1, dim=1)  # each (n, 1)
    columns = (cells + 1 > x1) & (cells < x2)  # (n, size)
    rows = (cells + 1 > y1) & (cells < y2)  # (n, size)
    return (rows[:, :, None] & columns[:, None, :]).to(boxes.dtype)


class RegionAttention(nn.Module):
    """The paper's RA: a spatial attention map that suppresses the background in a person's box."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        # The norm gives a box's S x S scores an initial mean of 1 and a standard deviation of 0.3.
        # Without it they soon all become negative, where a ReLU passes no gradient.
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
    """A box's appearance plus its position. One for people (Eq. 2) and one for pairs (Eq. 3)."""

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
        appearance = self.f_v(self.dropout(crops.flatten(1)))
        if not self.spatial_maps:
            return appearance
        position = self.f_s(box_maps(boxes, self.map_size).flatten(1))
        return appearance + position  # TRGAT Eq. 2, 3


# --------------------------------------------------------------------------------------------------
# 1. TRGAT: triangular reasoning. In formulas, N_i is person i's vector and E_ji that of the edge
# j -> i; σ is the leaky ReLU, and ‖ is concatenation.
# --------------------------------------------------------------------------------------------------


def kaiming_linear(inputs: int, outputs: int) -> nn.Linear:
    """Kaiming initialisation preserves the variance, which matters with no residuals."""
    layer = nn.Linear(inputs, outputs)
    nn.init.kaiming_uniform_(layer.weight)
    return layer


def masked_softmax(scores: Tensor, mask: Tensor, dim: int) -> Tensor:
    """Softmax over the entries where mask is true. Where there are none, all weights are zero."""
    scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)  # -inf would give NaN
    return scores.softmax(dim) * mask


def scale_heads(weights: Tensor, x: Tensor) -> Tensor:
    """Multi-head weighting, (E, H) and (E, D) -> (E, D): each head scales its own slice of x."""
    slices = x.unflatten(1, (weights.shape[1], -1))  # (E, H, D / H)
    return (weights[:, :, None] * slices).flatten(1)


def softmax_over_senders(scores: Tensor, graph: Graph) -> Tensor:
    """σ, then a softmax over the edges that arrive at each person: (E, H) -> (E, H)."""
    dense = graph.dense_edges(F.leaky_relu(scores))  # (B, j, i, H)
    weights = masked_softmax(dense, graph.is_edge[..., None], dim=1)  # over j
    return weights[graph.edge_at]


def sum_over_senders(messages: Tensor, graph: Graph) -> Tensor:
    """(E, D) -> (P, D): the sum of each node's incoming messages."""
    sums = messages.new_zeros(graph.num_people, messages.shape[1])
    return sums.index_add_(0, graph.target, messages)


class NodeEdgeStep(nn.Module):
    """The first half of a layer: messages pass from edges to nodes, and from nodes to edges."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.f_A = nn.Linear(2 * dim, heads)
        self.f_N = kaiming_linear(2 * dim, dim)
        self.f_E = kaiming_linear(2 * dim, dim)

    def attend(self, nodes: Tensor, edges: Tensor, graph: Graph) -> Tensor:
        """α_ji, the attention of node i to the edge from j: (P, D), (E, D) -> (E, H)."""
        scores = self.f_A(torch.cat([edges, nodes[graph.target]], dim=1))  # (E, H)
        return softmax_over_senders(scores, graph)  # TRGAT Eq. 4

    def update_nodes(self, nodes: Tensor, edges: Tensor, alpha: Tensor, graph: Graph) -> Tensor:
        """N'_i, from the edges that arrive at i: -> (P, D)."""
        messages = sum_over_senders(scale_heads(alpha, edges), graph)  # (P, D)
        return F.leaky_relu(self.f_N(torch.cat([messages, nodes], dim=1)))  # TRGAT Eq. 5

    def update_edges(self, nodes: Tensor, edges: Tensor, alpha: Tensor, graph: Graph) -> Tensor:
        """E'_ji, from the people at its two ends: -> (E, D)."""
        # Each node is weighted by its own attention to the other one. For j, that is α_ij.
        sender = scale_heads(alpha[graph.reverse], nodes[graph.source])  # (E, D): α_ij N_j
        receiver = scale_heads(alpha, nodes[graph.target])  # (E, D): α_ji N_i
        ends = sender + receiver
        return F.leaky_relu(self.f_E(torch.cat([ends, edges], dim=1)))  # TRGAT Eq. 6


def scatter_rows(x: Tensor, rows: Tensor, shape: tuple[int, ...]) -> Tensor:
    """(n, width) -> (*shape, width): zeros, with x in these rows of the flattened shape."""
    dense = x.new_zeros(math.prod(shape), x.shape[1])
    return dense.index_copy_(0, rows, x).unflatten(0, shape)


def sum_over_paths(beta: Tensor, edges: Tensor, person: Tensor, far_end: Tensor, P: int) -> Tensor:
    """For each edge, Σ_k β_k times the edge between k and one of its two people: -> (E, D).

    person, (E,), is that one's packed row, and far_end is the other one's number in the photo. All
    the edges at a person weight the same N edges, so each person and head takes one matrix product.
    """
    E, N, H = beta.shape
    heads = torch.arange(H, device=beta.device)
    rows = (person[:, None] * H + heads) * N + far_end[:, None]  # (E, H): places in (P, H, N)
    rows = rows.flatten()
    weights = scatter_rows(beta.mT.reshape(E * H, N), rows, (P, H, N))  # (P, H, far_end, k)
    slices = edges.reshape(E * H, edges.shape[1] // H)  # each head has its own slice of an edge
    values = scatter_rows(slices, rows, (P, H, N))  # (P, H, k, D / H)
    sums = weights @ values  # (P, H, far_end, D / H)
    return sums.flatten(0, 2).index_select(0, rows).view(edges.shape)


class TriangleStep(nn.Module):
    """The second half of a layer: each edge j -> i attends to the two-hop paths j -> k -> i."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.f_TRA = nn.Linear(3 * dim, heads)
        self.f_TR = kaiming_linear(3 * dim, dim)

    def attend(self, edges: Tensor, graph: Graph) -> Tensor:
        """β_jki, the attention of the edge j -> i to node k: (E, D) -> (E, k, H)."""
        # The paper scores f_TRA(E_jk ‖ E_ki ‖ E_ji). f_TRA is linear, so that is the sum of three
        # scores, one for each edge, and no vector of 3 * D need be built for every triangle.
        weight = torch.cat(self.f_TRA.weight.chunk(3, dim=1))  # (3H, D)
        as_jk, as_ki, as_ji = (edges @ weight.T).chunk(3, dim=1)  # each (E, H)
        _, j, i = graph.edge_at
        P, N = graph.num_people, graph.is_person.shape[1]
        # Each person's outgoing and incoming scores, by the number k of the edge's other end.
        outgoing = scatter_rows(as_jk, i * P + graph.source, (N, P))  # (k, P, H)
        incoming = scatter_rows(as_ki, j * P + graph.target, (N, P))  # (k, P, H)
        jk = outgoing.index_select(1, graph.source)  # (k, E, H)
        ki = incoming.index_select(1, graph.target)  # (k, E, H)
        ji = as_ji + self.f_TRA.bias  # (E, H)
        scores = F.leaky_relu(jk + ki + ji)  # (k, E, H)
        beta = masked_softmax(scores, graph.is_triangle.T[..., None], dim=0)  # TRGAT Eq. 7
        return beta.transpose(0, 1)

    def update_edges(self, edges: Tensor, beta: Tensor, graph: Graph) -> Tensor:
        """E''_ji, from the two edges of each path: -> (E, D). With two people, both sums are 0."""
        _, j, i = graph.edge_at
        jk = sum_over_paths(beta, edges, graph.source, i, graph.num_people)  # Σ_k β_jki E_jk
        ki = sum_over_paths(beta, edges, graph.target, j, graph.num_people)  # Σ_k β_jki E_ki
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
        return new_nodes, edges, {"alpha": alpha, "beta": graph.dense_edges(beta)}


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
    It is a cross-entropy that down-weights the examples which are already classified well."""
    classes = torch.arange(logits.shape[1], device=logits.device)
    one_hot = (labels[:, None] == classes).to(logits.dtype)  # (Q, C)
    # Each class is a binary problem, in which p is the probability of the correct answer.
    margin = (2 * one_hot - 1) * logits  # (Q, C): p = sigmoid(margin)
    alpha_t = alpha * one_hot + (1 - alpha) * (1 - one_hot)
    modulator = (gamma * F.logsigmoid(-margin)).exp()  # (1 - p)^γ, with a finite gradient at p = 1
    return -(alpha_t * modulator * F.logsigmoid(margin)).sum(1)  # TRGAT Eq. 9


def inverse_frequency(labels: Tensor, classes: int) -> Tensor:
    """Class weights (C,) that give each class present in labels the same total; their mean is 1
    over the pairs, and an absent class gets 0. The paper retrains its classifier with them."""
    counts = labels.bincount(minlength=classes)  # (C,)
    present = counts > 0
    return torch.where(present, len(labels) / (present.sum() * counts), 0)


def flip(image: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The horizontal flip of a photo (..., height, width) and of its boxes (n, 4), as fractions.
    It is one of the augmentations that make the two views of a photo."""
    x1, y1, x2, y2 = boxes.unbind(1)
    return image.flip(-1), torch.stack([1 - x2, y1, 1 - x1, y2], dim=1)


def node_contrastive_loss(first: Tensor, second: Tensor, tau: float) -> Tensor:
    """InfoNCE, 2 of (P, 128) -> (). A person's other view is the positive, and every other row is
    a negative."""
    z = F.normalize(torch.cat([first, second]), dim=1)  # (2P, 128)
    similarity = z @ z.T / tau  # (2P, 2P)
    diagonal = torch.eye(len(z), dtype=torch.bool, device=z.device)
    similarity = similarity.masked_fill(diagonal, -torch.inf)  # TRGAT Eq. 11, before its softmax
    positives = torch.arange(len(z), device=z.device).roll(len(first))  # (2P,)
    return F.cross_entropy(similarity, positives)  # TRGAT Eq. 10


# --------------------------------------------------------------------------------------------------
# 2. ConSoR: the whole model
# --------------------------------------------------------------------------------------------------


class ConSoR(Model):
    """Each pair is compared with one prompt for each class, written for this photo.

    1. A frozen CLIP gives the photo's hidden states at five of its layers, and its embedding.
    2. The side adapter (MSAT), a small transformer, fuses those states into its own patch tokens.
    3. In the reasoning (CIR), people attend to each other, and then each edge to the patches.
    4. A prompt names a class and the scene, objects and emotion that CLIP selects for the photo
       from the corpora. It passes through CLIP's text encoder and the same adapter.
    5. An edge's logits are its cosine similarities with its photo's prompts.
    """

    class_embeddings: Tensor

    def __init__(
        self,
        s: Settings,
        classes: Sequence[str],
        zoo: Zoo | None = None,
        corpora: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """corpora holds a list of words for some of scene, attribute, object and emotion."""
        super().__init__(s)
        zoo = zoo or Zoo()
        self.encoders = self.make_encoders(s, zoo)  # CLIP
        self.msat = self.make_adapter(s)  # MSAT
        self.cir = self.make_reasoning(s, self.encoders.r)  # CIR
        self.add_classifier(s, classes, zoo, corpora)  # self.prompts, the SocialPrompts

    def forward(self, batch: Batch, explain: bool = False) -> Output:
        pixels, hidden_states, image_embeddings = self.encode_images(batch.images)
        patches = self.msat.adapt_image(pixels, hidden_states)  # (B, L, r): Eq. 1, 2, 5
        edges, attention = self.cir(patches, image_embeddings, batch, explain)  # (E, r): Eq. 7-12
        logits, words = self.classify(edges, image_embeddings, batch)  # classify_with_prompts
        return Output(batch.graph.both_ways(logits), attention=attention, words=words)

    def encode_images(self, images: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """-> pixels (B, 3, size, size), hidden states (B, 5, L, width), and embeddings (B, r)."""
        pixels = torch.cat([self.encoders.preprocess(image) for image in images])
        hidden_states, image_embeddings = self.encoders.encode_images(images)
        return pixels, hidden_states, image_embeddings

    def classify_with_prompts(
        self, edges: Tensor, image_embeddings: Tensor, batch: Batch
    ) -> tuple[Tensor, list[Words]]:
        """(E, r), (B, r) -> logits (E, C), and the words in each photo's prompts."""
        prompts, words = self.encode_prompts(image_embeddings)  # (B, C, r): Eq. 3, 4, 6
        prompts = prompts[batch.graph.photo_of_edge]  # (E, C, r)
        return contrast_with_prompts(edges, prompts, self.logit_scale()), words  # Eq. 13

    def encode_prompts(self, image_embeddings: Tensor) -> tuple[Tensor, list[Words]]:
        """(B, r) -> the paper's T^sp (B, C, r), and the words in each photo's prompts."""
        all_words, trees = [], []
        for image_embedding in image_embeddings.cpu():
            words = self.prompts.select_words(image_embedding)
            words = truncate_words(words, self.prompts.fits)  # to CLIP's context length
            all_words.append(words)
            trees.append(self.encoders.tokenize(self.prompts.build(words)))  # one for each class
        hidden_states = self.encoders.encode_texts(trees)  # B of (5, T, width)
        prompts = self.msat.adapt_text(hidden_states, [paths for _, paths in trees])
        return prompts + self.class_embeddings, all_words  # those are 0 in the paper

    def logit_scale(self) -> Tensor | float:
        """The paper has none, but a softmax over bare cosines can never be confident."""
        if not self.settings.clip_scale:
            return 1.0
        return self.prompts.clip.logit_scale.clamp(max=self.settings.max_scale)

    # The rest chooses between the paper's parts and those of an ablation or of a model of your own
    # (docs/own-model.md), and ends with Model's hooks for train.py.

    def make_encoders(self, s: Settings, zoo: Zoo) -> "DualEncoder":
        return zoo.clip(s, frozen=not s.finetune)

    def make_adapter(self, s: Settings) -> "MSAT":
        is_as_in_paper = s.side == "shared" and s.classifier == "prompts"
        return MSAT(s, self.encoders) if is_as_in_paper else AblatedMSAT(s, self.encoders)

    def make_reasoning(self, s: Settings, r: int) -> nn.Module:
        return CIR(s, r)

    def add_classifier(
        self, s: Settings, classes: Sequence[str], zoo: Zoo, corpora: Mapping | None
    ) -> None:
        self.chooser: CLIP | None = None  # a second CLIP, only to select the prompts' words
        if s.classifier == "linear":  # the paper's ConSoR-Visual
            self.classifier = nn.Linear(self.encoders.r, len(classes))
            return
        clip = self.encoders
        if not (isinstance(clip, CLIP) and clip.frozen):  # word selection needs the original CLIP
            clip = self.chooser = zoo.clip(s)
        corpora = zoo.corpora() if corpora is None else corpora
        self.prompts = SocialPrompts(s, clip, classes, corpora)
        # With probe_first, training starts by setting these to the weights of a linear probe, so
        # that the adapter's prompts are only a correction to them.
        shape = (len(classes), self.encoders.r) if s.probe_first else ()
        self.register_buffer("class_embeddings", torch.zeros(shape), persistent=s.probe_first)

    def classify(
        self, edges: Tensor, image_embeddings: Tensor, batch: Batch
    ) -> tuple[Tensor, list[Words]]:
        if self.settings.classifier == "linear":
            return self.classifier(edges), []
        if self.chooser is not None:
            _, image_embeddings = self.chooser.encode_images(batch.images)
        return self.classify_with_prompts(edges, image_embeddings, batch)

    @classmethod
    def reads(cls, s: Any) -> set[str]:
        names = {"pretrained", "finetune", "clip", "clip_weights", "side", "classifier"}
        names |= {"interpersonal", "contextual", "global_fusion", "gentle_start", "probe_first"}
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

PrefixTree = tuple[Tensor, Tensor]  # token ids (T,), and each prompt's path: indices (C, length)


def prefix_tree(prompts: Sequence[Sequence[int]]) -> PrefixTree:
    """Store tokenised prompts as one sequence in which a shared prefix appears once. This is not
    in the paper, and only saves time.

        [7, 1, 2], [7, 1, 3], [7, 4]  ->  tokens [7, 1, 2, 3, 4]
                                          paths  [0, 1, 2], [0, 1, 3], [0, 4, 4]

    A short path is padded with its last index. CLIP's text encoder is causal, so a token's hidden
    state depends only on its prefix, and encoding the tree equals encoding each prompt.
    """
    tokens: list[int] = []
    children: dict[tuple[int, int], int] = {}  # (the parent's index, a token) -> that token's index
    longest = max(len(prompt) for prompt in prompts)
    paths = []
    for prompt in prompts:
        path = []
        index = -1  # the root, before the first token
        for token in prompt:
            if (index, token) not in children:
                children[index, token] = len(tokens)
                tokens.append(token)
            index = children[index, token]
            path.append(index)
        paths.append(path + [index] * (longest - len(path)))
    return torch.tensor(tokens), torch.tensor(paths)


def tree_mask(paths: Tensor, num_tokens: int) -> Tensor:
    """The tree's causal mask (T, T): true where the row's token may attend to the column's, which
    is itself or an earlier token on its path."""
    mask = torch.eye(num_tokens, dtype=torch.bool, device=paths.device)
    mask[paths[:, :, None], paths[:, None, :]] = True  # any two tokens of one path
    return mask.tril()  # a token is always stored after those before it on its path


def collect_hidden_states(x: Tensor, blocks: nn.ModuleList, **options: Tensor) -> Tensor:
    """A transformer's input, and its output after each quarter of its blocks: the paper's layers
    0, 3, 6, 9 and 12. (B, n, width) -> (B, 5, n, width)."""
    wanted = [quarter * len(blocks) // 4 for quarter in range(1, 5)]
    hidden_states = [x]
    for depth, block in enumerate(blocks, start=1):
        x = block(x, **options)
        if depth in wanted:
            hidden_states.append(x)
    return torch.stack(hidden_states, dim=1)


class DualEncoder(Pretrained):
    """An image encoder and a text encoder. They are CLIP's, below, except in one ablation."""

    image_size: int  # of the square input, in pixels
    patch_size: int
    image_width: int
    text_width: int
    r: int

    def encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """(B, 3, size, size) -> the patches' hidden states (B, 5, L, width), and the image
        embedding (B, r), which is the paper's V^CLIP."""
        raise NotImplementedError

    def tokenize(self, prompts: Sequence[Sequence[str]]) -> PrefixTree:
        """Prompts, each a list of sentences -> their prefix tree."""
        raise NotImplementedError

    def encode_text(self, tokens: Tensor, paths: Tensor) -> Tensor:
        """A prefix tree -> its tokens' hidden states, (1, 5, T, width)."""
        raise NotImplementedError

    def preprocess(self, image: Tensor) -> Tensor:
        """Resize the whole photo to (1, 3, size, size). A centre crop could cut people off."""
        image = to_device(image[None], self.device).to(self.normalise.mean.dtype)
        return self.normalise(F.interpolate(image, self.image_size, mode="bicubic", antialias=True))

    def encode_images(self, images: list[Tensor]) -> tuple[Tensor, Tensor]:
        """encode_image, for a list of photos of any shapes."""
        return self.encode_image(torch.cat([self.preprocess(image) for image in images]))

    def encode_texts(self, trees: list[PrefixTree]) -> list[Tensor]:
        """encode_text, for each photo's tree: -> B of (5, T, width)."""
        return [self.encode_text(tokens, paths)[0] for tokens, paths in trees]


class PromptTooLong(ValueError):
    """A class name is so long that its prompt exceeds CLIP's context length of 77 tokens."""


class CLIP(DualEncoder):
    """OpenAI's CLIP, loaded by open_clip, with forward passes that return its hidden states."""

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
        self.image_size = vit.image_size[0]
        self.patch_size = vit.patch_size[0]
        self.image_width = vit.transformer.width
        self.text_width = self.model.transformer.width
        self.r = vit.output_dim
        self.normalise = Normalise(vit.preprocess_cfg["mean"], vit.preprocess_cfg["std"])
        self.tokenizer = open_clip.tokenizer.SimpleTokenizer()
        self.word_ids = cache(self.tokenizer.encode)  # no token spans a space, so cache by word
        self.eval()

    def encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        vit = self.model.visual
        patches = vit.conv1(pixels).flatten(2).transpose(1, 2)  # (B, L, width)
        cls_token = vit.class_embedding.expand(len(pixels), 1, -1)  # (B, 1, width)
        x = torch.cat([cls_token, patches], dim=1) + vit.positional_embedding  # (B, 1 + L, width)
        hidden_states = collect_hidden_states(vit.ln_pre(x), vit.transformer.resblocks)
        image_embedding = vit.ln_post(hidden_states[:, -1, 0]) @ vit.proj  # (B, r), from [CLS]
        return hidden_states[:, :, 1:], image_embedding

    def encode_text(self, tokens: Tensor, paths: Tensor) -> Tensor:
        allowed = to_device(tree_mask(paths, len(tokens)), self.device)  # (T, T)
        position = allowed.sum(1) - 1  # (T,): a token's position in its own prompt
        x = self.model.token_embedding(to_device(tokens, self.device))  # (T, width)
        x = x + self.model.positional_embedding[position]
        attn_mask = x.new_zeros(allowed.shape).masked_fill(~allowed, -torch.inf)  # additive
        return collect_hidden_states(x[None], self.model.transformer.resblocks, attn_mask=attn_mask)

    def embed_sentences(self, sentences: Sequence[str]) -> Tensor:
        """CLIP's own text embedding of each sentence: -> (sentences, r)."""
        eot_states = []
        for start in range(0, len(sentences), 48):  # in chunks, since the mask is (T, T)
            tokens, paths = self.tokenize([[text] for text in sentences[start : start + 48]])
            last_layer = self.encode_text(tokens, paths)[0, -1]  # (T, width)
            eot_states.append(last_layer[paths[:, -1]])  # (48, width)
        return self.model.ln_final(torch.cat(eot_states)) @ self.model.text_projection

    def tokenize(self, prompts: Sequence[Sequence[str]]) -> PrefixTree:
        sot = self.tokenizer.sot_token_id
        eot = self.tokenizer.eot_token_id  # it attends to the whole prompt, and so represents it
        return prefix_tree([[sot, *self.token_ids(" ".join(p)), eot] for p in prompts])

    def token_ids(self, text: str) -> list[int]:
        return [token for word in text.split() for token in self.word_ids(word)]

    def tokens_left(self, sentences: Sequence[str]) -> int:
        """How many more tokens fit into a prompt with the longest of these sentences."""
        longest = max(len(self.token_ids(sentence)) for sentence in sentences)
        left = self.model.context_length - 2 - longest  # 2 for the start and end tokens
        if left < 0:
            raise PromptTooLong
        return left

    @property
    def logit_scale(self) -> Tensor:
        """The inverse temperature that CLIP learned, by which it multiplies its cosines: 100."""
        return self.model.logit_scale.exp()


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
    """The paper's MSA: one pre-norm transformer layer, self-attention and then an MLP."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(dim)
        self.mlp = feed_forward(dim)
        self.qkv = nn.Linear(dim, 3 * dim)
        self.out = nn.Linear(dim, dim)

    def forward(self, x: Tensor, attn_mask: Tensor | None = None) -> Tensor:
        """(B, n, dim) -> the same. attn_mask, (B, n, n) or (B, 1, n), is true where allowed."""
        B, n, dim = x.shape
        q, k, v = self.qkv(self.norm(x)).split(dim, dim=2)  # each (B, n, dim)
        q = q.view(B, n, self.heads, -1).transpose(1, 2)  # (B, H, n, dim / H)
        k = k.view(B, n, self.heads, -1).transpose(1, 2)
        v = v.view(B, n, self.heads, -1).transpose(1, 2)
        if attn_mask is not None:
            attn_mask = attn_mask[:, None]  # the same for every head
        y = F.scaled_dot_product_attention(q, k, v, attn_mask)  # (B, H, n, dim / H)
        x = x + self.out(y.transpose(1, 2).reshape(B, n, dim))
        return x + self.mlp(x)


def side_network(s: Settings) -> nn.ModuleList:
    return nn.ModuleList(SelfAttention(s.side_dim, s.side_heads) for _ in range(4))


class Gate(nn.Module):
    """The paper's gated fusion: it mixes a hidden state of CLIP into one of the side network."""

    def __init__(self, clip_width: int, dim: int, tau: float) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.zeros(()))
        self.tau = tau
        self.project = nn.Linear(clip_width, dim)  # not in the paper, but the widths differ

    def forward(self, side: Tensor, clip: Tensor) -> Tensor:
        """The side network's state (B, n, dim), and CLIP's (B, n, clip_width) -> (B, n, dim)."""
        clip = self.project(standardise(clip))  # (B, n, dim)
        mu = self.mu()
        return mu * side + (1 - mu) * clip  # ConSoR Eq. 1, 3

    def mu(self) -> Tensor:
        """μ, the side network's weight in the mix: a number between 0 and 1."""
        return torch.sigmoid(self.alpha / self.tau)  # ConSoR Eq. 2, 4


class Branch(nn.Module):
    """The image branch or the text branch of the adapter. It alternates gates and side layers:

        gate 0, layer, gate 3, layer, gate 6, layer, gate 9, layer, gate 12

    Gate n mixes in CLIP's layer n. The layers are passed in, so that image and text can share them.
    """

    def __init__(self, s: Settings, width: int, r: int, fusion: Sequence[int]) -> None:
        super().__init__()
        self.gates = nn.ModuleDict({str(n): Gate(width, s.side_dim, s.gate_tau) for n in fusion})
        # MSAT applies this projection itself, because text needs it only at the [EOT] token.
        self.out = nn.Sequential(nn.LayerNorm(s.side_dim), nn.Linear(s.side_dim, r))

    def forward(
        self, x: Tensor, clip: Tensor, side: nn.ModuleList, attn_mask: Tensor | None = None
    ) -> Tensor:
        """Input tokens (B, n, dim), and CLIP's hidden states (B, 5, n, width) -> (B, n, dim)."""
        for j in range(5):
            if j > 0:
                x = side[j - 1](x, attn_mask)  # ConSoR Eq. 5, 6
            clip_layer = str(3 * j)
            if clip_layer in self.gates:
                x = self.gates[clip_layer](x, clip[:, j])
        return x


def stack_trees(hidden_states: list[Tensor], paths: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Pad B of (5, T, width) to (B, 5, T, width), and find each prompt's [EOT]: (B, C, 1)."""
    longest = max(x.shape[1] for x in hidden_states)
    _, _, width = hidden_states[0].shape
    # In memory the layer comes first, so that each gate reads a contiguous tensor.
    padded = hidden_states[0].new_zeros(5, len(hidden_states), longest, width).transpose(0, 1)
    for photo, x in enumerate(hidden_states):
        padded[photo, :, : x.shape[1]] = x
    eot_index = torch.stack([path[:, -1:] for path in paths])
    return padded, to_device(eot_index, padded.device)


class MSAT(nn.Module):
    """The paper's adapter: one side network, through which both the photo and its prompts pass."""

    def __init__(self, s: Settings, encoders: DualEncoder) -> None:
        super().__init__()
        self.side = side_network(s)
        self.add_image_branch(s, encoders)
        self.add_text_branch(s, encoders)

    def add_image_branch(self, s: Settings, encoders: DualEncoder) -> None:
        patches = (encoders.image_size // encoders.patch_size) ** 2  # L
        self.patch = nn.Conv2d(3, s.side_dim, encoders.patch_size, stride=encoders.patch_size)
        self.position = nn.Parameter(0.02 * torch.randn(patches, s.side_dim))
        self.image = Branch(s, encoders.image_width, encoders.r, s.fusion)

    def add_text_branch(self, s: Settings, encoders: DualEncoder) -> None:
        fusion = [n for n in s.fusion if n > 0]  # its input is CLIP's layer 0, which needs no gate
        self.word = nn.Linear(encoders.text_width, s.side_dim)
        self.text = Branch(s, encoders.text_width, encoders.r, fusion)

    def adapt_image(self, pixels: Tensor, hidden_states: Tensor) -> Tensor:
        """(B, 3, size, size), and CLIP's (B, 5, L, width) -> the paper's V^SN (B, L, r)."""
        x = self.patch(pixels).flatten(2).transpose(1, 2) + self.position  # (B, L, dim)
        x = self.image(x, hidden_states, self.side)
        return self.image.out(x)

    def adapt_text(self, hidden_states: list[Tensor], paths: list[Tensor]) -> Tensor:
        """Each photo's prefix tree, (5, T, width) and (C, length) -> T^sp (B, C, r)."""
        clip, eot_index = stack_trees(hidden_states, paths)
        attn_mask = torch.stack([tree_mask(path, clip.shape[2]) for path in paths])  # (B, T, T)
        x = self.word(standardise(clip[:, 0]))  # (B, T, dim)
        x = self.text(x, clip, self.text_layers(), to_device(attn_mask, clip.device))
        return self.text.out(x.take_along_dim(eot_index, dim=1))

    def text_layers(self) -> nn.ModuleList:
        return self.side  # the same as the image's, which is the paper's point


# --------------------------------------------------------------------------------------------------
# 2. ConSoR: contextual interpersonal reasoning (CIR)
# --------------------------------------------------------------------------------------------------


def pool_boxes(patches: Tensor, boxes: list[Tensor]) -> list[Tensor]:
    """The mean feature in each box: (B, L, r) and B of (n, 4) -> B of (n, r)."""
    rows = math.isqrt(patches.shape[1])
    maps = patches.transpose(1, 2).unflatten(2, (rows, rows))  # (B, r, h, w)
    return [roi_crop(m, rois, 1).flatten(1) for m, rois in zip(maps, boxes)]  # ConSoR Eq. 7


class ContextDecoder(nn.Module):
    """The paper's contextual reasoning: cross-attention from each edge to the photo's patches."""

    def __init__(self, r: int, heads: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(r)
        self.mlp = feed_forward(r)
        self.attention = nn.MultiheadAttention(r, heads, batch_first=True)

    def forward(
        self, edges: Tensor, memory: Tensor, padding: Tensor | None, graph: Graph, explain: bool
    ) -> tuple[Tensor, Tensor | None]:
        """(E, r), (B, L, r) -> (E, r) and, on request, each edge's attention weights (E, L).
        The memory gives the keys and values. padding, (B, L), masks out some of it."""
        n = graph.is_person.shape[1]
        queries = graph.dense_edges(self.norm(edges)).flatten(1, 2)  # (B, N * N, r)
        context, weights = self.attention(queries, memory, memory, padding, need_weights=explain)
        edges = edges + context.unflatten(1, (n, n))[graph.edge_at]  # (E, r)
        edges = edges + self.mlp(edges)  # ConSoR Eq. 10
        if not explain:
            return edges, None
        return edges, weights.unflatten(1, (n, n))[graph.edge_at]


class GlobalFusion(nn.Module):
    """The paper's global context fusion: a gate for each channel mixes an edge with CLIP's
    embedding of its photo."""

    def __init__(self, r: int) -> None:
        super().__init__()
        self.W_u = nn.Linear(r, r)
        self.W_clip = nn.Linear(r, r, bias=False)

    def forward(self, edges: Tensor, image_embedding: Tensor) -> Tensor:
        """(E, r), (E, r) -> (E, r)."""
        z = torch.sigmoid(self.W_u(edges) + self.W_clip(image_embedding))  # ConSoR Eq. 11
        return z * edges + (1 - z) * image_embedding  # ConSoR Eq. 12


class CIR(nn.Module):
    """The paper's reasoning: people attend to each other, and then each pair to the photo."""

    def __init__(self, s: Settings, r: int) -> None:
        super().__init__()
        layers = [SelfAttention(r, s.heads) for _ in range(s.interpersonal)]
        self.interpersonal = nn.ModuleList(layers)
        self.join = nn.Linear(2 * r, r)  # Eq. 9 is 2r wide, and Eq. 12 needs r
        self.contextual = nn.ModuleList(ContextDecoder(r, s.heads) for _ in range(s.contextual))
        self.fusion = GlobalFusion(r) if s.global_fusion else None

    def forward(
        self, patches: Tensor, image_embedding: Tensor, batch: Batch, explain: bool = False
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """V^SN (B, L, r), V^CLIP (B, r) -> the paper's U (E, r), and the decoder's attention."""
        graph = batch.graph
        people = torch.cat(pool_boxes(patches, batch.boxes))  # (P, r)
        edges = self.to_edges(people, graph)  # (E, r)
        memory, padding = self.decoder_memory(patches, batch)  # the patches themselves
        attention = {}
        for layer in self.contextual:
            edges, weights = layer(edges, memory, padding, graph, explain)
            if explain:
                attention["context"] = graph.both_ways(weights)  # (Q, L), of the last layer
        if self.fusion is not None:
            edges = self.fusion(edges, image_embedding[graph.photo_of_edge])
        return edges, attention

    def to_edges(self, people: Tensor, graph: Graph) -> Tensor:
        """Self-attention among each photo's people, who are then paired: (P, r) -> (E, r)."""
        dense = graph.dense_people(people)  # (B, N, r)
        for layer in self.interpersonal:
            dense = layer(dense, graph.is_person[:, None])  # ConSoR Eq. 8
        people = dense[graph.person_at]  # (P, r)
        edges = torch.cat([people[graph.source], people[graph.target]], dim=1)  # ConSoR Eq. 9
        return self.join(edges)

    def decoder_memory(self, patches: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Only the ablation ConSoR-ObjDet has objects, which it attends to in place of patches."""
        if not batch.objects:
            return patches, None
        objects = pad_sequence(pool_boxes(patches, batch.objects), batch_first=True)
        boxes = pad_sequence(batch.objects, batch_first=True, padding_value=-1)
        return objects, boxes[:, :, 0] < 0  # the padding mask is (B, most objects)


# --------------------------------------------------------------------------------------------------
# 2. ConSoR: social prompts, and the classifier that compares each edge with them
# --------------------------------------------------------------------------------------------------

# A whole prompt: "In this photo, the social relation of this person pair is family. The photo is
# taken in yard, patio. This scene attribute of the image are eating, sunny. There are grill, plate
# in the photo. This emotion in this photo is joy."
CLASS_SENTENCE = "In this photo, the social relation of this person pair is {}."
# For each corpus: how many words to keep, the sentence that ranks them (the paper's Table II),
# and the one that goes into the prompt (Section III-C). The grammar is the paper's own.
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


def top_words(
    image_embedding: Tensor, embeddings: Tensor, words: Sequence[str], k: int
) -> list[str]:
    """The k words whose embeddings (n, r) are most similar to the photo's (r,), best first."""
    best = cosine(image_embedding, embeddings).topk(min(k, len(words))).indices
    return [words[index] for index in best.tolist()]


def context_sentences(words: Mapping[str, Sequence[str]]) -> str:
    """The part of a prompt that describes the photo: a sentence for each corpus's words."""
    sentences = []
    for corpus, selected in words.items():
        _, _, template = TEMPLATES[corpus]
        sentences.append(template.format(", ".join(selected)))
    return " ".join(sentences)


def truncate_words(words: Words, fits: Callable[[str], bool]) -> Words:
    """Until their sentences fit, drop the last word of the longest list (ties go to the
    later list). Every list keeps at least one word, and the argument is not modified."""
    words = {corpus: list(selected) for corpus, selected in words.items()}
    while not fits(context_sentences(words)):
        longest = max(reversed(words.values()), key=len, default=[])
        if len(longest) <= 1:
            raise PromptTooLong
        longest.pop()
    return words


class SocialPrompts:
    """The paper's prompts: for each class, its sentence and the words that CLIP selects for the
    photo. They nearly always exceed CLIP's 77 tokens, so truncate_words shortens them."""

    def __init__(
        self, s: Settings, clip: CLIP, classes: Sequence[str], corpora: Mapping[str, Sequence[str]]
    ) -> None:
        if not corpora.keys() <= TEMPLATES.keys():
            raise ValueError(f"a corpus must be named one of {', '.join(TEMPLATES)}.")
        self.clip = clip
        self.class_last = s.class_last
        self.corpora: dict[str, Sequence[str]] = {
            name: corpora[name] for name in TEMPLATES if name in s.word_lists and corpora.get(name)
        }
        self.class_sentences = [CLASS_SENTENCE.format(name) for name in classes]
        self.max_context_tokens = clip.tokens_left(self.class_sentences)
        longest_words = {}  # so that it fails now, and not on some photo that selects long words
        for corpus, words in self.corpora.items():
            longest_words[corpus] = [max(words, key=lambda word: len(clip.token_ids(word)))]
        if not self.fits(context_sentences(longest_words)):
            raise PromptTooLong

    @cached_property
    def embeddings(self) -> dict[str, Tensor]:
        """For each corpus, (words, r): CLIP's embedding of each word in its ranking sentence."""
        embeddings = {}
        for corpus, words in self.corpora.items():
            _, template, _ = TEMPLATES[corpus]
            sentences = [template.format(word) for word in words]
            embeddings[corpus] = self.clip.embed_sentences(sentences).cpu()
        return embeddings

    def select_words(self, image_embedding: Tensor) -> Words:
        """The paper's zero-shot selection for one photo: (r,) -> the best words of each corpus."""
        selected = {}
        for corpus, words in self.corpora.items():
            k, _, _ = TEMPLATES[corpus]
            selected[corpus] = top_words(image_embedding, self.embeddings[corpus], words, k)
        return selected

    def fits(self, context: str) -> bool:
        return len(self.clip.token_ids(context)) <= self.max_context_tokens

    def build(self, words: Words) -> list[list[str]]:
        """One prompt for each class, as its two parts."""
        context = context_sentences(words)
        if self.class_last:
            return [[context, sentence] for sentence in self.class_sentences]
        return [[sentence, context] for sentence in self.class_sentences]


def contrast_with_prompts(edges: Tensor, prompts: Tensor, scale: Tensor | float) -> Tensor:
    """Each edge's feature (E, r) against its photo's prompts (E, C, r) -> logits (E, C).
    Their cross-entropy, Eq. 14, is Model.loss."""
    return scale * cosine(edges[:, None], prompts)  # ConSoR Eq. 13, with a scale


# --------------------------------------------------------------------------------------------------
# 2. ConSoR: the adapters of its ablations, which the paper's own model does not use
# --------------------------------------------------------------------------------------------------


def adapts_image(s: Settings) -> bool:
    return s.side in ("shared", "separate", "image")


def adapts_text(s: Settings) -> bool:
    return s.side in ("shared", "separate", "text") and s.classifier == "prompts"


def plain_projection(width: int, r: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, r))


class AblatedMSAT(MSAT):
    """A side network for each branch, or a linear map of CLIP's last layer in place of a branch."""

    def __init__(self, s: Settings, encoders: DualEncoder) -> None:
        nn.Module.__init__(self)
        if adapts_image(s) or adapts_text(s):
            self.side = side_network(s)
        if adapts_text(s) and s.side == "separate":
            self.text_side = side_network(s)
        if adapts_image(s):
            self.add_image_branch(s, encoders)
        else:
            self.plain_image = plain_projection(encoders.image_width, encoders.r)
        if adapts_text(s):
            self.add_text_branch(s, encoders)
        elif s.classifier == "prompts":
            self.plain_text = plain_projection(encoders.text_width, encoders.r)

    def adapt_image(self, pixels: Tensor, hidden_states: Tensor) -> Tensor:
        if hasattr(self, "plain_image"):
            return self.plain_image(hidden_states[:, -1])
        return super().adapt_image(pixels, hidden_states)

    def adapt_text(self, hidden_states: list[Tensor], paths: list[Tensor]) -> Tensor:
        if hasattr(self, "plain_text"):
            clip, eot_index = stack_trees(hidden_states, paths)
            return self.plain_text(clip[:, -1].take_along_dim(eot_index, dim=1))
        return super().adapt_text(hidden_states, paths)

    def text_layers(self) -> nn.ModuleList:
        return getattr(self, "text_side", self.side)
