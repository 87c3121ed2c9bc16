"""A toy world, drawn from a seed: people in a row, some of them holding a badge between them.

A badge's colour and sign give the relation of the two who hold it. Nothing about a person does:
clothes, height, spacing and scenery are random. People come in groups of one to three, and the two
ends of a group of three share no badge, so their relation follows only from the one between them.
"""

import math
import random
from functools import partial

from PIL import Image, ImageDraw

from socrel_kit.data.scenes import Box, Data, Pair, Scene

CLASSES = ["friends", "family", "couple", "colleagues", "no relation"]
FRIENDS, FAMILY, COUPLE, COLLEAGUES, NO_RELATION = range(5)
COARSE_CLASSES = ["intimate", "non-intimate", "no relation"]
COARSE = [0, 0, 0, 1, 2]
BADGE_COLOURS = ["#f2a900", "#1b9e55", "#e0245e", "#2563c9"]
# The badges of a group, from left to right.
GROUPS = [
    [], [], [FRIENDS], [FAMILY], [COUPLE], [COUPLE], [COLLEAGUES],
    [FRIENDS, FRIENDS], [FRIENDS, FRIENDS], [COLLEAGUES, COLLEAGUES], [COLLEAGUES, COLLEAGUES],
    [FAMILY, FAMILY], [COUPLE, FAMILY], [FAMILY, COUPLE],
]  # fmt: skip
WIDTH, HEIGHT, MAX_PEOPLE = 384, 160, 6
SKIN = ["#f8d9bd", "#e8b88f", "#c68b5c", "#96613b", "#6b4429"]
HAIR = ["#2b2118", "#5a3825", "#a5682a", "#d9b55a", "#9a9a9a"]
SHIRTS = ["#8d7bb8", "#6fa8a8", "#c9917a", "#7d8fa3", "#b59ac2", "#a3a380", "#5f6b7a"]
SCENERY = [("#dff0fb", "#d3e6c3"), ("#fdeedd", "#efdfb9"), ("#ebe9f7", "#d9d7dc")]


def toy_scene(name: str, seed: int = 0) -> Scene:
    rng = random.Random(f"{seed}/{name}")
    cues: dict[Pair, int] = {}
    implied: dict[Pair, int] = {}
    people, wanted = 0, rng.choice([2, 3, 4, 5, 6, 6])
    while people < wanted:
        group = rng.choice([group for group in GROUPS if people + len(group) < wanted])
        cues |= {(people + n, people + n + 1): label for n, label in enumerate(group)}
        if len(group) == 2:  # a friend's friend is a friend; a partner's family is family
            implied[people, people + 2] = FAMILY if COUPLE in group else group[0]
        people += len(group) + 1
    slot = WIDTH / MAX_PEOPLE
    left = rng.uniform(0, WIDTH - people * slot)
    boxes: list[Box] = []
    for person in range(people):
        x, feet = round(left + (person + 0.5) * slot + rng.uniform(-2, 2)), rng.randint(142, 152)
        boxes.append((x - 18, feet - rng.randint(92, 122), x + 18, feet))
    source = partial(draw, boxes, cues, rng.getrandbits(32))
    scene = Scene(f"{name}.png", source, boxes, annotated_size=(WIDTH, HEIGHT), cues=cues)
    scene.labels = dict.fromkeys(scene.pairs, NO_RELATION) | implied | cues
    return scene


def toy_world(photos: int = 400, seed: int = 0, level: str = "fine") -> Data:
    """This many training photos, 80 for validation and 160 for testing."""
    counts = {"train": photos, "val": 80, "test": 160}
    splits = {s: [toy_scene(f"{s}-{n:04d}", seed) for n in range(c)] for s, c in counts.items()}
    if level == "fine":
        return Data(list(CLASSES), splits)
    for scene in (scene for scenes in splits.values() for scene in scenes):
        scene.labels = {pair: COARSE[label] for pair, label in scene.labels.items()}
        scene.cues = {pair: COARSE[label] for pair, label in scene.cues.items()}
    return Data(list(COARSE_CLASSES), splits)


def badge(label: int) -> list[tuple[float, float]]:
    """The outline of a star, a house, a heart or a briefcase, within the unit circle."""
    if label == FRIENDS:
        points = [(n * math.pi / 5, 0.45 if n % 2 else 1) for n in range(10)]
        return [(radius * math.sin(t), -radius * math.cos(t)) for t, radius in points]
    if label == FAMILY:
        right = [(0.0, -0.9), (0.9, 0), (0.6, 0), (0.6, 0.7)]
    elif label == COUPLE:
        right = [(0.0, -0.35), (0.25, -0.7), (0.6, -0.7), (0.85, -0.4), (0.8, 0), (0, 0.85)]
    else:
        right = [(0.3, -0.7), (0.3, -0.4), (0.75, -0.4), (0.75, 0.55)]
    return right + [(-x, y) for x, y in reversed(right)]


def draw_person(pen: ImageDraw.ImageDraw, box: Box, hand: float, rng: random.Random) -> None:
    x1, top, x2, feet = box
    x, hips = (x1 + x2) / 2, top + 0.68 * (feet - top)
    skin, hair, shirt = rng.choice(SKIN), rng.choice(HAIR), rng.choice(SHIRTS)
    for side in (-1, 1):
        pen.rounded_rectangle((x + 12 * side - 9, hips, x + 12 * side + 9, feet), 7, "#4a4f5c")
        pen.line((x + 20 * side, top + 66, x + 30 * side, hand), shirt, 11)
        pen.circle((x + 30 * side, hand), 7, skin)
    pen.rounded_rectangle((x - 26, top, x + 26, top + rng.choice([38, 46, 64])), 24, hair)
    pen.rounded_rectangle((x - 23, top + 54, x + 23, hips + 8), 14, shirt)
    pen.circle((x, top + 33), 21, skin)
    for side in (-1, 1):
        pen.circle((x + 8 * side, top + 30), 2.5, "#222222")
    pen.arc((x - 9, top + 31, x + 9, top + 46), 20, 160, "#222222", 2)


def draw(boxes: list[Box], cues: dict[Pair, int], seed: int) -> Image.Image:
    """Drawn at twice the size and then halved, for smooth edges."""
    rng = random.Random(seed)
    sky, ground = rng.choice(SCENERY)
    picture = Image.new("RGB", (2 * WIDTH, 2 * HEIGHT), sky)
    pen = ImageDraw.Draw(picture)
    for _ in range(3):
        x, y = rng.uniform(0, 2 * WIDTH), rng.uniform(20, 80)
        pen.rounded_rectangle((x - 50, y, x + 50, y + 24), 12, "white")
        pen.circle((x - 8, y + 4), 20, "white")
    pen.rectangle((0, rng.randint(230, 260), 2 * WIDTH, 2 * HEIGHT), ground)
    big, hand = [tuple(2 * value for value in box) for box in boxes], 205
    for (a, b), label in cues.items():
        x = (big[a][2] + big[b][0]) / 2
        pen.line((big[a][2] - 6, hand, big[b][0] + 6, hand), BADGE_COLOURS[label], 8)
        pen.circle((x, hand), 23, BADGE_COLOURS[label])
        pen.polygon([(x + 16 * dx, hand + 16 * dy) for dx, dy in badge(label)], "white")
    for box in big:
        draw_person(pen, box, hand, rng)
    return picture.reduce(2)
