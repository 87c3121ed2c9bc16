"""Runs of formats 1 and 2: what their settings mean today, and how they read their data."""

import hashlib
import random
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from socrel_kit.files import fold
from socrel_kit.label_studio import Export, Result, address_of
from socrel_kit.scenes import Scene
from socrel_kit.splits import assign_groups, shuffled_copies
from socrel_kit.tables import Rules

# In format 1 a setting named the family of models, and could outrank the model's name.
FAMILIES = {
    "trgat": ["trgat", "gat", "gr2n", "pairwise"],
    "consor": ["consor", "consor-visual", "clip-frozen", "clip-finetune"],
    "zeroshot": ["clip-zeroshot"],
    "socrel": ["socrel"],
}


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """A config.json of any format, as today's would have it."""
    settings = stored["settings"]
    if stored["format"] == 1:
        models = FAMILIES[settings.pop("family")]
        if settings["model"] not in models:
            settings["model"] = models[0]
        probe = {key: settings.pop(key) for key in ("parts", "mirror", "ridge")}
        if settings["model"] == "socrel":
            settings |= probe | {"ridge": [probe["ridge"]], "pooling": "align", "solve": False}
    if stored["format"] <= 2:
        stored["reader"] = settings.pop("first_format", 1)
        stored["kept_settings"] = ["full_corpora"]
        settings["full_corpora"] = True
    return stored


class Format2Export(Export):
    """Every rectangle was a person, and a photo was any file with the address's name."""

    def people(self, results: list[Result]) -> list[Result]:
        return [x for x in results if x["type"] in ("rectangle", "rectanglelabels")]

    def photo_name(self, task: dict[str, Any]) -> str:
        address, _ = address_of(task)
        parts = address.strip("/").split("/")
        uploaded = re.sub(r"^[0-9a-f]{8}-", "", parts[-1])
        names = [address, *("/".join(parts[n:]) for n in range(len(parts)))]
        names += [uploaded.replace("_", " "), uploaded]
        return next((name for name in names if self.find(name).is_file()), uploaded)


class Format2Rules(Rules):
    """A typo was a class, and only exact duplicates were kept in one split."""

    version = 2
    export = Format2Export

    def find_typos(self, uses: Counter[str]) -> dict[str, str]:
        return {}

    def draw(self, scenes: list[Scene], remember: bool) -> dict[str, list[Scene]]:
        return assign_groups(shuffled_copies(scenes))


class Format1Rules(Format2Rules):
    """Boxes and names counted as typed, and the model's seed drew the split and the toy world."""

    version = 1
    slip = 0.0
    allows_copies = True

    def class_key(self, relation: str) -> str:
        return fold(relation)

    def split_column(self, rows: Sequence[dict[str, str]], path: Path) -> str | None:
        return "split" if any("split" in row for row in rows) else None

    def draw(self, scenes: list[Scene], remember: bool) -> dict[str, list[Scene]]:
        scenes = sorted(scenes, key=lambda scene: fold(scene.name))
        random.Random(self.toy_seed).shuffle(scenes)
        n = max(1, round(0.15 * len(scenes)))
        return {"train": scenes[2 * n :], "val": scenes[n : 2 * n], "test": scenes[:n]}


def rules_of(reader: int, seed: int, split: dict[str, list[str]] | None) -> Rules:
    if reader == 1:
        return Format1Rules(split, toy_seed=seed)
    return Format2Rules(split) if reader == 2 else Rules(split)


def photo_id(scene: Scene) -> str:
    """What the seen.json of format 1 knew a photo by: its name and its boxes."""
    facts = Path(scene.name).name, sorted(scene.boxes)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
