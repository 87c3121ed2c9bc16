"""The record that every reader returns, and how its boxes are checked."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

import numpy as np
from PIL import Image

from socrel_kit.photos import MAX_PIXELS, Size, read_photo

SPLITS = ("train", "val", "test")
MAX_PEOPLE = 128

Box = tuple[float, ...]  # x1, y1, x2, y2
Pair = tuple[int, int]  # two people, counted from 0, the lower first


@dataclass
class Identity:
    """What a photo is known by, whatever its name. copies.py works it out."""

    digest: str  # of the file's bytes
    signature: str  # of its picture: nearly the same when it is saved again
    size: Size  # as a viewer shows it


@dataclass
class Typed:
    """A table's own names for a photo and its people, which its results must repeat."""

    image: str
    ids: dict[int, str] = field(default_factory=dict)  # from the columns a and b, by person
    pairs: list[Pair] = field(default_factory=list)  # the labelled ones, in the table's order


@dataclass
class Scene:
    """A photo, its people, and the labels of some of their pairs."""

    name: str
    source: Path | Callable[[], Image.Image]  # a file, or a function that draws the picture
    boxes: list[Box]  # in pixels
    labels: dict[Pair, int] = field(default_factory=dict)
    frame: Size | None = None  # the size that the boxes refer to; None: the photo as shown
    origins: list[str] = field(default_factory=list)  # the file and line that gave each box
    heads: list[Box] = field(default_factory=list)  # PIPA's, from which its boxes are guessed
    cues: dict[Pair, int] = field(default_factory=dict)  # toy world: the labels that are drawn
    objects: list[Box] = field(default_factory=list)  # detected, as fractions; ConSoR-ObjDet only
    identity: Identity | None = None  # None until identified, or if the photo cannot be read
    embedding: np.ndarray | None = None  # by which near-duplicates are found
    typed: Typed | None = None  # how a table of the user's names it
    kept: tuple[Image.Image, Size] | None = None  # what read_photo gave, to decode only once

    @property
    def missing(self) -> bool:
        return isinstance(self.source, Path) and not os.path.isfile(self.source)

    @property
    def pairs(self) -> list[Pair]:
        """Every pair, labelled or not, in the order of a model's logits."""
        return list(combinations(range(len(self.boxes)), 2))

    def id_of(self, person: int) -> str:
        return self.typed.ids.get(person, str(person)) if self.typed else str(person)

    def open(self, at_least: int = MAX_PIXELS) -> tuple[Image.Image, np.ndarray]:
        """The RGB photo and its (N, 4) boxes as fractions of it."""
        if self.kept and (self.kept[0].size == self.kept[1] or min(self.kept[0].size) >= at_least):
            photo, shown = self.kept
        elif isinstance(self.source, Path):
            photo, shown = read_photo(self.source, self.frame, at_least)
        else:
            photo = self.source()
            shown = photo.size
        return photo, fractions(self.boxes, self.frame or shown)


def fractions(boxes: Sequence[Box], size: Size) -> np.ndarray:
    """Boxes in pixels -> (N, 4) as fractions of a photo of this size, clipped to it."""
    shares = np.array(boxes, dtype=float).reshape(-1, 4) / np.tile(size, 2)
    return shares.clip(0, 1).astype(np.float32)


@dataclass
class Data:
    classes: list[str]
    splits: dict[str, list[Scene]]
    problems: list[str] = field(default_factory=list)  # the mistakes that the reader met
    left_out: dict[str, int] = field(default_factory=dict)  # missing photos skipped, by split
    drawn: dict[str, list[str]] | None = None  # each split's photos, if the file names no split
    reader: int = 3  # the version of the rules by which it was read
    unlabelled: int = 0  # photos that are not used, because none of their pairs has a label
    near_duplicates: dict[str, int] = field(default_factory=dict)  # of an earlier split's photos
    copies: dict[str, list[Scene]] = field(default_factory=dict)  # of an earlier split's photos

    @property
    def scenes(self) -> list[Scene]:
        return [scene for split in self.splits.values() for scene in split]


def box_problem(box: Box, size: Size | None = None) -> str | None:
    """Why this cannot be a person's box in a photo of this size. A little overhang is fine."""
    x1, y1, x2, y2 = box
    text = "box " + ",".join(f"{value:g}" for value in box)
    if not (np.isfinite(box).all() and x1 < x2 and y1 < y2):
        return f"{text} is empty or inverted. Give the corners x1,y1,x2,y2, not a width and height."
    if max(box) <= 1.5:
        return f"{text} looks like fractions from 0 to 1. Give pixels."
    if size is None:
        return None
    width, height = size
    inside = max(min(x2, width) - max(x1, 0), 0) * max(min(y2, height) - max(y1, 0), 0)
    if inside < (x2 - x1) * (y2 - y1) / 3 or x2 > 1.3 * width or y2 > 1.3 * height:
        return (
            f"{text} lies far outside the {width} x {height} photo. "
            "If this is a smaller copy, use the photo that the boxes were drawn on."
        )
    return None


def scene_problems(scene: Scene, size: Size | None) -> list[str]:
    """Everything that is wrong with a scene's boxes, in a photo of this size if that is known."""
    problems = []
    where = scene.origins or [scene.name] * len(scene.boxes)
    if len(scene.boxes) > MAX_PEOPLE:
        return [f"{where[0]}: {len(scene.boxes)} people in one photo; the limit is {MAX_PEOPLE}."]
    if size and scene.heads:  # PIPA was annotated at up to 1024 pixels; Flickr's next size is 1600
        outside = [at for at, (x, y, *_) in zip(where, scene.heads) if x >= size[0] or y >= size[1]]
        if outside or max(size) >= 1600:
            problems.append(
                f"{(outside or where)[0]}: the head boxes do not fit {scene.source}, which is "
                f"{size[0]} x {size[1]}. Get the photo at PIPA's size (Flickr's 1024), or remove "
                "it and pass --skip-missing."
            )
    if not scene.heads and not scene.frame:
        found = [(at, box_problem(box, size)) for at, box in zip(where, scene.boxes)]
        problems += [f"{at}: {problem}" for at, problem in found if problem]
    return problems


def percent_problems(scenes: list[Scene], name: str) -> list[str]:
    """Boxes in percent would pass as small ones in the top left corner of every photo."""
    sizes = [max(scene.identity.size) for scene in scenes if scene.identity and not scene.frame]
    if not sizes or np.median(sizes) <= 125:
        return []
    if any(max(box) > 101 for scene in scenes for box in scene.boxes):
        return []
    return [
        f"{name}: no box passes 100, though the photos are larger. These look like percent: give "
        "pixels, by multiplying each x by its photo's width / 100 and each y by its height / 100."
    ]
