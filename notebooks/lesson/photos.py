"""The example photos, with their people's boxes. The project stores no pixel of them: a saved
notebook has a sketch in each one's place, and so does a lesson that cannot fetch it."""

import random
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from PIL import Image, ImageDraw

import lesson
from socrel_kit.data.downloads import EXAMPLES, examples_folder, fetch_example
from socrel_kit.data.scenes import Box, Scene
from socrel_kit.data.toy import SHIRTS
from socrel_kit.util.errors import UserError

# Each photo's size, and the boxes of its main people as DETR found them, from left to right.
PEOPLE: dict[str, tuple[tuple[int, int], list[Box]]] = {
    "543863.jpg": ((406, 600), [(2, 44, 202, 596), (154, 222, 405, 596)]),
    "548696.jpg": ((600, 413), [(115, 258, 150, 389), (135, 274, 176, 390)]),
    "551126.jpg": ((600, 409), [
        (65, 118, 169, 396), (142, 110, 250, 381), (195, 157, 314, 368),
        (344, 81, 413, 267), (400, 100, 463, 270), (490, 96, 576, 204),
    ]),
    "552821.jpg": ((600, 406), [(335, 32, 426, 322), (389, 52, 497, 204), (396, 124, 490, 392)]),
    "LC-USF34-052351.jpg": (
        (640, 486), [(207, 58, 310, 333), (324, 95, 398, 260), (465, 88, 623, 434)],
    ),
    "LC-USW3-017248.jpg": (
        (613, 640), [(31, 103, 217, 584), (280, 199, 581, 590), (448, 152, 576, 331)],
    ),
    "Pilots.jpg": ((600, 471), [(25, 149, 285, 471), (182, 62, 388, 470), (342, 155, 551, 471)]),
    "547795.jpg": ((600, 404), [
        (117, 163, 188, 399), (201, 159, 284, 402), (313, 170, 386, 402), (376, 181, 448, 398),
        (476, 153, 558, 402),
    ]),
    "LC-USF33-011879.jpg": ((445, 640), [(100, 145, 229, 550), (103, 169, 176, 323)]),
    "LC-USF34-053254.jpg": ((640, 475), [(156, 108, 286, 461), (364, 150, 489, 458)]),
    "LC-USF34-110133.jpg": ((635, 640), [
        (55, 121, 166, 493), (58, 232, 122, 491), (122, 305, 217, 480), (193, 294, 245, 439),
        (250, 250, 314, 446), (305, 236, 364, 456), (324, 110, 458, 499),
    ]),
    "LC-USW3-015163.jpg": (
        (615, 640), [(83, 124, 224, 578), (198, 83, 356, 573), (318, 116, 520, 574)],
    ),
}  # fmt: skip
unreachable: set[str] = set()  # hosts' addresses: one failure is enough of a wait


class Photo(Scene):
    real: bool  # false if a sketch stands in for it

    def expect(self, holds: Any, claim: str) -> None:
        """What the text says of the photo need not hold for its sketch."""
        lesson.expect(holds or not self.real, claim)


def sketch(size: tuple[int, int], boxes: list[Box]) -> Image.Image:
    """A faceless figure in each box."""
    picture = Image.new("RGB", size, "#e9ecef")
    pen = ImageDraw.Draw(picture)
    shirts = random.Random(0).sample(SHIRTS, len(SHIRTS))
    for n, (x1, y1, x2, y2) in enumerate(boxes):
        head = min(0.27 * (x2 - x1), 0.2 * (y2 - y1))
        inset = 0.1 * (x2 - x1)
        colour = shirts[n % len(shirts)]
        pen.rounded_rectangle((x1 + inset, y1 + 2 * head, x2 - inset, y2), head, colour)
        pen.circle(((x1 + x2) / 2, y1 + head), head, colour)
    return picture


def file_of(name: str) -> Path | None:
    path = examples_folder() / name
    source = urlsplit(EXAMPLES[name]["url"]).netloc
    if not path.exists() and (lesson.MODE or source in unreachable):
        return None
    try:
        with lesson.waiting(f"fetching {name}"):
            return fetch_example(name)
    except UserError:
        unreachable.add(source)
        return None


def get(name: str) -> Photo:
    if name not in PEOPLE:
        print(f"{name} is not an example photo, so 552821.jpg is used. Lesson 16 takes your own.")
        print("The examples:", *PEOPLE)
        name = "552821.jpg"
    size, boxes = PEOPLE[name]
    path = file_of(name)
    photo = Photo(name, path or Path(lesson.SCRATCH.name, name), list(boxes))
    photo.real = path is not None
    if not photo.real:
        sketch(size, boxes).save(Path(lesson.SCRATCH.name, name))
        print(
            f"{name} could not be fetched, so a drawing stands in for it. The code runs, but the "
            "text describes the photo, and a model's answers for the drawing mean nothing."
        )
    return photo


def to_draw(scene: Scene) -> Image.Image:
    """What a figure shows of a scene. Every figure of an example photo comes through here."""
    picture, _ = scene.open()
    if lesson.MODE == "save" and scene.name in EXAMPLES:
        return sketch(picture.size, scene.boxes)
    return picture
