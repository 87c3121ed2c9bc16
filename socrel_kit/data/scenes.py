"""The records that every reader returns, and how their boxes are checked."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from socrel_kit.data.photos import MAX_PIXELS, Size, read_photo

SPLITS = ("train", "val", "test")
MAX_PEOPLE = 128

Box = tuple[float, ...]  # x1, y1, x2, y2
Pair = tuple[int, int]  # two people, counted from 0


class Identity(NamedTuple):
    """What a photo is recognised by, whatever its name. duplicates.py computes it."""

    digest: str  # a hash of the file's bytes
    signature: str  # a perceptual hash, which hardly changes when the photo is saved again
    size: Size  # as a viewer shows it


@dataclass
class Scene:
    """A photo, its people, and the labels of some of their pairs."""

    name: str
    source: Path | Callable[[], Image.Image]  # a file, or a function that draws the picture
    boxes: list[Box]  # in pixels
    labels: dict[Pair, int] = field(default_factory=dict)  # the lower person first
    annotated_size: Size | None = None  # that the boxes refer to; None: the photo as shown
    origins: list[str] = field(default_factory=list)  # the file and line that gave each box
    heads: list[Box] = field(default_factory=list)  # PIPA's, from which its boxes are estimated
    cues: dict[Pair, int] = field(default_factory=dict)  # the toy world's labels that are drawn
    objects: list[Box] = field(default_factory=list)  # detected, as fractions; ConSoR-ObjDet only
    identity: Identity | None = None  # None until identified, or if the photo cannot be read
    embedding: np.ndarray | None = None  # by which near-duplicates are found
    decoded: tuple[Image.Image, Size] | None = None  # read_photo's result, to decode only once
    # How the user's table names the photo, its people and its labelled pairs, for predictions.csv.
    typed_name: str = ""
    typed_ids: dict[int, str] = field(default_factory=dict)
    typed_pairs: list[Pair] = field(default_factory=list)

    @property
    def missing(self) -> bool:
        return isinstance(self.source, Path) and not os.path.isfile(self.source)

    @property
    def pairs(self) -> list[Pair]:
        """Every pair, labelled or not, in the order of a model's logits."""
        return list(combinations(range(len(self.boxes)), 2))

    @cached_property
    def size(self) -> Size:
        """The width and height that the boxes refer to."""
        known = self.decoded[1] if self.decoded else self.identity and self.identity.size
        return self.annotated_size or known or self.open()[0].size

    def id_of(self, person: int) -> str:
        return self.typed_ids.get(person, str(person))

    def open(self, min_edge: int = MAX_PIXELS) -> tuple[Image.Image, np.ndarray]:
        """The RGB photo, perhaps reduced as far as min_edge, and its (N, 4) boxes as fractions."""
        if self.decoded and min(self.decoded[0].size) >= min(min_edge, *self.decoded[1]):
            photo, size = self.decoded
        elif isinstance(self.source, Path):
            photo, size = read_photo(self.source, self.annotated_size, min_edge)
        else:
            photo = self.source()
            size = photo.size
        return photo, normalise_boxes(self.boxes, self.annotated_size or size)


@dataclass
class Data:
    classes: list[str]
    splits: dict[str, list[Scene]]
    problems: list[str] = field(default_factory=list)  # the mistakes that the reader found
    drawn_split: dict[str, list[str]] | None = None  # the photos' names, if the file has no split
    reader_version: int = 4  # of the rules by which it was read
    is_small: bool = False  # its split was drawn, from so few photos that a test score says little
    folds: list[list[Scene]] = field(default_factory=list)  # if it is cross-validated
    seen: dict[str, int] = field(default_factory=dict)  # photos not scored since a model knows them
    unlabelled: int = 0  # photos that are not used, because none of their pairs has a label
    left_out: dict[str, int] = field(default_factory=dict)  # missing photos skipped, by split
    duplicates: dict[str, list[Scene]] = field(default_factory=dict)  # of an earlier split's photos
    near_duplicates: dict[str, list[Scene]] = field(default_factory=dict)  # likewise

    @property
    def scenes(self) -> list[Scene]:
        return [scene for split in self.splits.values() for scene in split]


def normalise_boxes(boxes: Sequence[Box], size: Size) -> np.ndarray:
    """Boxes in pixels -> (N, 4) as fractions of a photo of this size, clipped to it."""
    fractions = np.array(boxes, dtype=float).reshape(-1, 4) / np.tile(size, 2)
    return fractions.clip(0, 1).astype(np.float32)


def box_problem(box: Box, size: Size | None) -> str | None:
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
    origins = scene.origins or [scene.name] * len(scene.boxes)
    if len(scene.boxes) > MAX_PEOPLE:
        return [f"{origins[0]}: {len(scene.boxes)} people in one photo; the limit is {MAX_PEOPLE}."]
    if scene.heads or scene.annotated_size:  # a published dataset's boxes are used as they are
        return []
    problems = [(origin, box_problem(box, size)) for origin, box in zip(origins, scene.boxes)]
    return [f"{origin}: {problem}" for origin, problem in problems if problem]
