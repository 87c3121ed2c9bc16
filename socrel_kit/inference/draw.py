"""Drawing a photo with its people numbered, over a card for each group.

Badges stand in a row above the photo, so they cover no face and never each other; a line leads from
each to its box. The cards show the people themselves, so there are no arcs to trace.
Positions are in inches from the top left.
"""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image, ImageOps

from socrel_kit.data.scenes import Box, Scene, normalise_boxes
from socrel_kit.inference.colours import fill_colour, text_colour

PIXELS = 800  # of the photo's short edge, if it has so many
WIDTH = 8.0
BADGE = 0.34  # room for one
CROP = 0.72, 0.96  # a person on a card: width and height
PER_LINE = 10  # people in a line of a card


@dataclass
class Card:
    people: list[int]
    title: str
    remark: str = ""
    colour: Any = "#8a8a8a"
    unsure: bool = False


def outline_style(person: int, width: float) -> dict[str, Any]:
    edge = patheffects.withStroke(linewidth=width + 0.9, foreground=text_colour(person))
    return {"color": fill_colour(person), "lw": width, "path_effects": [edge]}


def draw_badge(ax: Axes, person: int, x: float, y: float, size: float = 11, name: str = "") -> None:
    disc = {"boxstyle": "circle,pad=0.25", "fc": fill_colour(person), "ec": "#222222"}
    style: dict[str, Any] = {"ha": "center", "va": "center", "weight": "bold", "zorder": 5}
    name = name or str(person)
    size *= 0.8 if len(name) > 1 else 1
    ax.text(x, y, name, c=text_colour(person), size=size, bbox=disc, parse_math=False, **style)


def spread_out(wanted: np.ndarray, gap: float) -> np.ndarray:
    """Places near the wanted ones and in their order, at least gap apart, within the width."""
    order = wanted.argsort(kind="stable")
    steps = gap * np.arange(len(wanted))
    closed_up = wanted[order] - steps  # apart enough wherever this never falls
    pushed_right = np.maximum.accumulate(closed_up)
    pushed_left = np.minimum.accumulate(closed_up[::-1])[::-1]
    middle = ((pushed_right + pushed_left) / 2).clip(gap / 2, WIDTH + gap / 2 - gap * len(wanted))
    places = np.empty_like(wanted)
    places[order] = middle + steps
    return places


def draw_photo(
    ax: Axes, photo: Image.Image, people: Mapping[int, str], boxes: np.ndarray, minor: np.ndarray
) -> float:
    """These people's boxes, and the minor ones, are fractions. Returns the y below the photo."""
    scale = min(WIDTH / photo.width, 7 / photo.height)
    width, height = scale * photo.width, scale * photo.height
    left, top = (WIDTH - width) / 2, BADGE + 0.12
    ax.imshow(photo, extent=(left, left + width, top + height, top))
    size, corner = np.array([width, height] * 2), np.array([left, top] * 2)
    for x1, y1, x2, y2 in corner + minor * size:
        ax.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, ec="white", ls=":", lw=1))
    boxes = corner + boxes * size
    heads = (boxes[:, 0] + boxes[:, 2]) / 2
    gap = min(BADGE, WIDTH / max(1, len(boxes)))
    for person, x, (x1, y1, x2, y2) in zip(people, spread_out(heads, gap), boxes):
        ax.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, **outline_style(person, 2)))
        foot = np.clip(x, 0.8 * x1 + 0.2 * x2, 0.2 * x1 + 0.8 * x2)  # below its own badge
        line = [x, foot, foot], [BADGE / 2, top, y1]
        ax.plot(*line, marker="v", markevery=[2], ms=5, **outline_style(person, 1.6))
        draw_badge(ax, person, x, BADGE / 2, 11 * gap / BADGE, people[person])
    return top + height + 0.12


def head_crop(photo: Image.Image, box: np.ndarray) -> Image.Image:
    """The top of a box, where the face tends to be, in the shape of a card's place for it."""
    x1, y1, x2, y2 = box * np.tile(photo.size, 2)
    bottom = min(y2, y1 + (x2 - x1) * CROP[1] / CROP[0])
    crop = photo.crop((int(x1), int(y1), max(int(x1) + 1, int(x2)), max(int(y1) + 1, int(bottom))))
    return ImageOps.pad(crop, (96, 128), color="#dddddd")


def draw_card(
    ax: Axes,
    card: Card,
    scene: Scene,
    photo: Image.Image,
    boxes: np.ndarray,
    top: float,
    style: dict,
) -> float:
    """The frame is dashed if the answer is unsure. Returns the y below the card."""
    y = top + 0.08
    ax.text(0.14, y, card.title, style | {"size": 12, "weight": "bold"}, va="top")
    y += 0.26
    for line in textwrap.wrap(card.remark, 110):
        ax.text(0.14, y, line, style | {"size": 9}, va="top")
        y += 0.19
    width, height = CROP
    for n, person in enumerate(card.people):
        row, column = divmod(n, PER_LINE)
        x1, y1 = 0.14 + column * (width + 0.06), y + row * (height + 0.06)
        ax.imshow(head_crop(photo, boxes[person]), extent=(x1, x1 + width, y1 + height, y1))
        ax.add_patch(Rectangle((x1, y1), width, height, fill=False, **outline_style(person, 2)))
        draw_badge(ax, person, x1 + 0.13, y1 + height - 0.13, 9, scene.id_of(person))
    bottom = y + math.ceil(len(card.people) / PER_LINE) * (height + 0.06) + 0.04
    frame: dict[str, Any] = {"ec": card.colour, "lw": 2, "ls": "--" if card.unsure else "-"}
    ax.add_patch(Rectangle((0.02, top), WIDTH - 0.04, bottom - top, fill=False, **frame))
    return bottom + 0.1


def draw_heatmap(ax: Axes, weights: np.ndarray) -> None:
    """Weights that sum to 1 over a square grid of patches (L,), on the axes' photo. Yellow is at
    least eight times an even share, so that even attention does not seem to single anyone out."""
    grid = weights.reshape(math.isqrt(len(weights)), -1)
    top = max(weights.max(), 8 / len(weights))
    norm = PowerNorm(0.5, vmin=0, vmax=top)  # the root, or one peak would hide all the rest
    ax.imshow(grid, extent=ax.images[0].get_extent(), cmap="inferno", norm=norm, alpha=0.5)


def draw_people(
    scene: Scene,
    cards: Sequence[Card] = (),
    left_out: Sequence[Box] = (),
    notes: Sequence[str] = (),
    attention: Mapping[str, np.ndarray] | None = None,
    style: dict[str, Any] | None = None,
    only: Sequence[int] | None = None,
) -> Figure:
    """attention holds attention over the patches, by its caption. only names the people to mark."""
    photo, boxes = scene.open(min_edge=PIXELS)
    style = style or {}
    figure = Figure()
    figure.set_layout_engine("none")  # whatever the notebook has set, since we place everything
    ax = figure.add_axes((0, 0, 1, 1))
    people = list(only or range(len(boxes)))
    minor = normalise_boxes(left_out, scene.size)
    y = draw_photo(ax, photo, {n: scene.id_of(n) for n in people}, boxes[people], minor)
    for card in cards:
        y = draw_card(ax, card, scene, photo, boxes, y, style)
    for line in (line for note in notes for line in textwrap.wrap(note, 110)):
        ax.text(0.04, y, line, style | {"size": 9}, va="top")
        y += 0.2
    for n, (caption, weights) in enumerate((attention or {}).items()):
        inset = ax.inset_axes(
            (n * WIDTH / 3, y + 0.25, WIDTH / 3 - 0.1, 1.8), transform=ax.transData
        )
        inset.imshow(photo)
        draw_heatmap(inset, weights)
        inset.set_axis_off()
        inset.set_title(f"attention for {caption}", **style)
    y += 2.1 if attention else 0
    ax.set(xlim=(0, WIDTH), ylim=(y, 0))
    ax.set_axis_off()
    figure.set_size_inches(WIDTH, y)
    return figure
