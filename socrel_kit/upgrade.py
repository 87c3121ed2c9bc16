"""Runs of format 1: what their settings mean today, and how they read and split their data."""

import hashlib
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from socrel_kit.files import fold
from socrel_kit.scenes import Scene
from socrel_kit.settings import Config
from socrel_kit.tables import Rules

# A setting named the family of models, and could outrank the model's name.
FAMILIES = {
    "trgat": ["trgat", "gat", "gr2n", "pairwise"],
    "consor": ["consor", "consor-visual", "clip-frozen", "clip-finetune"],
    "zeroshot": ["clip-zeroshot"],
    "socrel": ["socrel"],
}


def upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    settings = settings | {"first_format": 1}
    models = FAMILIES[settings.pop("family")]
    if settings["model"] not in models:
        settings["model"] = models[0]
    probe = {key: settings.pop(key) for key in ("parts", "mirror", "ridge")}
    if settings["model"] == "socrel":
        settings |= probe | {"ridge": [probe["ridge"]], "pooling": "align", "solve": False}
    return settings


class FirstRules(Rules):
    """Boxes and names counted as typed, and the model's seed drew the split and the toy world."""

    slip = 0.0

    def __init__(self, seed: int) -> None:
        self.toy_seed = seed

    def class_key(self, relation: str) -> str:
        return fold(relation)

    def split_column(self, rows: Sequence[dict[str, str]], path: Path) -> str | None:
        return "split" if any("split" in row for row in rows) else None

    def draw(self, scenes: list[Scene]) -> dict[str, list[Scene]]:
        scenes = sorted(scenes, key=lambda scene: fold(scene.name))
        random.Random(self.toy_seed).shuffle(scenes)
        n = max(1, round(0.15 * len(scenes)))
        return {"train": scenes[2 * n :], "val": scenes[n : 2 * n], "test": scenes[:n]}


def rules_of(config: Config) -> Rules:
    return FirstRules(config.seed) if config.first_format == 1 else Rules()


def photo_id(scene: Scene) -> str:
    """What seen.json knew a photo by: its name and its boxes."""
    facts = Path(scene.name).name, sorted(scene.boxes)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
