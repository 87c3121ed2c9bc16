"""The toy world of lesson 12, as a frozen CLIP ViT-B/32 encodes it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import occasions
import torch
import torch.nn.functional as F
from comparison import Run
from torch import Tensor, nn
from torchvision.transforms.v2.functional import pil_to_tensor
from tqdm import tqdm

import socrel

CLASSES = occasions.CLASSES
PAIRS = [(0, 1), (2, 3)]  # those that stand side by side: only they have an object


@cache
def clip() -> socrel.CLIP:
    return socrel.CLIP(socrel.Settings(clip="ViT-B-32"))


@dataclass
class Split:
    features: Tensor  # with the photo on the first axis
    boxes: Tensor  # (photos, 4 people, 4)
    labels: Tensor  # (photos, 2 pairs)

    def as_run(self, logits: Tensor) -> Run:
        """logits is (photos, 2, C)."""
        photos = torch.arange(len(logits)).repeat_interleave(len(PAIRS))
        return logits.detach().flatten(0, 1), self.labels.flatten(), photos


def pair_embeddings(image: Tensor) -> Tensor:
    """(2, 512): CLIP's image embedding of each pair's half of the picture."""
    return F.normalize(clip().encode_images(list(image.chunk(2, dim=2)))[1], dim=1)


def last_layer_input(image: Tensor) -> Tensor:
    """(50, 768): the [CLS] token and the 49 patches, after 11 of CLIP's 12 layers."""
    inputs = []
    layer = clip().model.visual.transformer.resblocks[-1]
    with layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0])):
        clip().encode_images([image])
    return inputs[0]


@cache
def encode(features: Callable[[Tensor], Tensor], train: int, test: int) -> list[Split]:
    """So many training and test photos, with one of the two functions above as their features."""
    splits = []
    for scenes in occasions.world(train, test).splits.values():
        rows = []
        for scene in tqdm(scenes, "encoding", leave=False, mininterval=5):
            picture, boxes = scene.open()
            labels = torch.tensor([scene.labels[pair] for pair in PAIRS])
            rows.append((features(pil_to_tensor(picture)), torch.tensor(boxes), labels))
        splits.append(Split(*map(torch.stack, zip(*rows))))
    return splits


class LastLayer(nn.Module):
    """The last layer of CLIP's image encoder, frozen, with methods that a subclass can replace."""

    heads, width = 12, 768

    def __init__(self) -> None:
        super().__init__()
        self.frozen = copy.deepcopy(clip().model.visual.transformer.resblocks[-1])

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        """(B, 50, 768) -> the queries, keys and values, each of that shape."""
        attention = self.frozen.attn
        return F.linear(x, attention.in_proj_weight, attention.in_proj_bias).chunk(3, dim=2)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Each is (B, 12 heads, 50, 64), and so is the output."""
        return F.scaled_dot_product_attention(queries, keys, values)

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.frozen.mlp(x)

    def forward(self, x: Tensor) -> Tensor:
        projected = self.project(self.frozen.ln_1(x))
        y = self.attend(*(x.unflatten(2, (self.heads, -1)).transpose(1, 2) for x in projected))
        x = x + self.frozen.attn.out_proj(y.transpose(1, 2).flatten(2))
        return x + self.feed_forward(self.frozen.ln_2(x))


def train_layer(layer: nn.Module, train: Split, test: Split, epochs: int) -> Run:
    """Train what is not frozen in the layer, and a linear classifier of each pair's two people. A
    person is the mean of the layer's output in their box, so the objects lie outside it."""
    classifier = nn.Sequential(nn.LayerNorm(layer.width), nn.Linear(layer.width, len(CLASSES)))
    trainable = [p for p in nn.ModuleList([layer, classifier]).parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=3e-3, fused=True)
    steps = epochs * len(train.labels.split(8))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    def logits_of(split: Split, rows: Tensor | slice) -> Tensor:
        patches = layer(split.features[rows])[:, 1:]
        people = torch.stack(socrel.pool_boxes(patches, list(split.boxes[rows])))  # (B, 4, width)
        return classifier(people[:, 0::2] + people[:, 1::2])

    for _ in range(epochs):
        for rows in torch.randperm(len(train.labels)).split(8):
            loss = F.cross_entropy(logits_of(train, rows).mT, train.labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
    with torch.no_grad():
        return test.as_run(logits_of(test, slice(None)))
