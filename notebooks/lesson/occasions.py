"""A toy world of ConSoR's kind: objects and places tell the relation, and the people tell nothing.

Two pairs stand side by side, and an object may lie on the floor in front of each. It decides that
pair's relation. All other pairs are colleagues in an office, and strangers anywhere else.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor
from tqdm import tqdm

import socrel
from socrel_kit.data.scenes import Box, Data, Scene
from socrel_kit.data.toy import draw_person

CLASSES = ["friends", "family", "couple", "colleagues", "commercial", "no relation"]
MEANING = {"ball": "friends", "cake": "family", "bouquet": "couple", "counter": "commercial"}
PLACES = ["office", "office", "park", "beach"]
SIZE = 224
REACH = 22  # from the middle of an object to its edge, in pixels

Pen = ImageDraw.ImageDraw


def ball(pen: Pen, x: float, y: float, colour: str) -> None:
    pen.circle((x, y), 38, "white", "#222222", 3)
    pen.regular_polygon((x, y, 14), 5, fill="#222222")
    for turn in range(5):
        angle = 2 * math.pi * turn / 5
        pen.circle((x + 29 * math.sin(angle), y + 29 * math.cos(angle)), 8, "#222222")


def cake(pen: Pen, x: float, y: float, colour: str) -> None:
    pen.ellipse((x - 44, y + 28, x + 44, y + 44), "#dddddd", "#777777")
    pen.rounded_rectangle((x - 36, y - 6, x + 36, y + 36), 6, "#7b4a2a")
    pen.rounded_rectangle((x - 36, y - 8, x + 36, y + 10), 8, "#fff3d6")
    for dx in (-22, 0, 22):
        pen.line((x + dx, y - 6, x + dx, y - 28), colour, 6)
        pen.ellipse((x + dx - 5, y - 44, x + dx + 5, y - 28), "#ffb300")


def bouquet(pen: Pen, x: float, y: float, colour: str) -> None:
    pen.polygon([(x - 30, y - 10), (x + 30, y - 10), (x, y + 44)], "#2e7d32")
    for dx, dy in (-26, -14), (26, -14), (-13, -30), (13, -30), (0, -10):
        pen.circle((x + dx, y + dy), 14, "#e0245e", "#8e0f38", 2)
        pen.circle((x + dx, y + dy), 5, "#ffd1dc")
    pen.line((x - 14, y + 22, x + 14, y + 22), colour, 7)


def counter(pen: Pen, x: float, y: float, colour: str) -> None:
    pen.rectangle((x - 40, y + 6, x + 40, y + 44), colour, "#333333", 2)
    pen.rectangle((x - 44, y, x + 44, y + 8), "#5d4037")
    pen.rectangle((x - 26, y - 22, x + 26, y), "#455a64")  # the till, with its keys and display
    for dx in (-16, -5, 6, 17):
        pen.rectangle((x + dx - 3, y - 15, x + dx + 3, y - 8), "white")
    pen.rectangle((x - 20, y - 44, x + 20, y - 24), "#102027")
    pen.text((x, y - 34), "$9", "#76ff03", anchor="mm", font_size=19)


OBJECTS: dict[str, Callable] = {"ball": ball, "cake": cake, "bouquet": bouquet, "counter": counter}


def draw_place(pen: Pen, place: str, rng: random.Random) -> None:
    side = 2 * SIZE
    horizon, x = rng.randint(215, 245), rng.uniform(70, side - 70)
    if place == "office":
        pen.rectangle((0, 0, side, side), rng.choice(["#eceff1", "#f3efe6"]))
        pen.rectangle((0, horizon, side, side), rng.choice(["#90a4ae", "#a9a29a"]))
        pen.rectangle((x - 65, 10, x + 65, 84), "white", "#607d8b", 4)  # a chart on a whiteboard
        for n in range(4):
            pen.rectangle((x - 50 + 26 * n, 62 - 13 * n, x - 32 + 26 * n, 76), "#2563c9")
        pen.rectangle((0, 170, side, 182), "#8d6e63")  # a desk, and its screens
        for left in range(rng.randint(-60, 0), side, 112):
            pen.rectangle((left, 118, left + 62, 160), "#b3e5fc", "#263238", 5)
            pen.line((left + 31, 160, left + 31, 170), "#263238", 8)
        return
    pen.rectangle((0, 0, side, side), rng.choice(["#cfe9fb", "#bfe0f7"]))
    pen.circle((x, 42), 26, "#ffe066")
    if place == "beach":
        pen.rectangle((0, 130, side, horizon), "#2f9fd6")
        pen.rectangle((0, horizon, side, side), rng.choice(["#f2dfae", "#ecd39a"]))
        return
    pen.rectangle((0, horizon, side, side), rng.choice(["#9ccc65", "#aed581"]))
    for left in range(rng.randint(-60, 0), side, 170):
        pen.rectangle((left + 42, 120, left + 62, horizon + 6), "#6d4c41")
        pen.circle((left + 52, 100), 52, "#43a047")


def draw(boxes: list[Box], place: str, objects: list[tuple[str, Box]], seed: int) -> Image.Image:
    """Drawn at twice the size and then halved, for smooth edges."""
    rng = random.Random(seed)
    picture = Image.new("RGB", (2 * SIZE, 2 * SIZE))
    pen = ImageDraw.Draw(picture)
    draw_place(pen, place, rng)
    for box in boxes:
        draw_person(pen, tuple(2 * value for value in box), 2 * box[1] + 115, rng)
    for name, (x1, y1, x2, y2) in objects:
        OBJECTS[name](pen, x1 + x2, y1 + y2, rng.choice(["#2563c9", "#f2a900", "#8e44ad"]))
    return picture.reduce(2)


class Occasion(Scene):
    """A scene that remembers what decided its labels. A model is told none of this."""

    place: str
    cue_objects: dict[tuple[int, int], tuple[str, Box]]  # by pair: a name and a box


def occasion(name: str) -> Occasion:
    rng = random.Random(name)
    place = rng.choice(PLACES)
    boxes: list[Box] = []
    objects = {}
    for pair, side in ((0, 1), 0.25), ((2, 3), 0.75):
        middle = round(side * SIZE) + rng.randint(-8, 8)
        for x in middle - 21, middle + 21:
            feet = rng.randint(136, 144)
            boxes.append((x - 18, feet - rng.randint(88, 100), x + 18, feet))
        if rng.random() < 0.9:
            x, y = middle + rng.randint(-24, 24), rng.randint(180, 200)
            objects[pair] = rng.choice(list(OBJECTS)), (x - REACH, y - REACH, x + REACH, y + REACH)
    source = partial(draw, boxes, place, list(objects.values()), rng.getrandbits(32))
    scene = Occasion(f"{name}.png", source, boxes, annotated_size=(SIZE, SIZE))
    scene.place = place
    scene.cue_objects = objects
    otherwise = "colleagues" if place == "office" else "no relation"
    for pair in scene.pairs:
        scene.labels[pair] = CLASSES.index(
            MEANING[objects[pair][0]] if pair in objects else otherwise
        )
    return scene


def world(train: int = 320, test: int = 100) -> Data:
    counts = {"train": train, "test": test}
    splits: dict[str, list[Scene]] = {}
    for split, count in counts.items():
        splits[split] = [occasion(f"{split}-{n:04d}") for n in range(count)]
    return Data(list(CLASSES), splits)


def patches_of(box: Box, side: int = 7) -> list[int]:
    """The patches that a box touches, counted row by row."""
    x1, y1, x2, y2 = (min(side - 1, max(0, int(value * side / SIZE))) for value in box)
    return [row * side + column for row in range(y1, y2 + 1) for column in range(x1, x2 + 1)]


@dataclass
class Encoded:
    """Scenes as frozen CLIP encodes them, with the photo on the first axis."""

    pixels: Tensor  # (B, 3, 224, 224)
    hidden_states: Tensor  # (B, 5, 49, 768)
    image_embedding: Tensor  # (B, 512)
    boxes: Tensor  # (B, 4 people, 4), as fractions
    labels: Tensor  # (B, 6 pairs)


def encode(clip: socrel.CLIP, scenes: list[Scene]) -> Encoded:
    rows = []
    for scene in tqdm(scenes, "encoding"):
        picture, boxes = scene.open()
        image = pil_to_tensor(picture)
        labels = torch.tensor([[scene.labels[pair] for pair in scene.pairs]])
        pixels, boxes = clip.preprocess(image), torch.tensor(boxes)[None]
        rows.append((pixels, *clip.encode_images([image]), boxes, labels))
    return Encoded(*map(torch.cat, zip(*rows)))


def on_own_object(scenes: list, attention_weights: Tensor) -> float:
    """(B, 6 pairs, 49) -> the mean fraction of a pair's attention that falls on its object."""
    shares = []
    for scene, weights in zip(scenes, attention_weights):
        for pair, (_, box) in scene.cue_objects.items():
            shares.append(weights[scene.pairs.index(pair), patches_of(box)].sum())
    return torch.stack(shares).mean().item()
