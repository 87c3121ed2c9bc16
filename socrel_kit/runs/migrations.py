"""Runs of formats 1 to 4: what their files mean today, and how they read their data. No other
module knows an older format."""

import csv
import random
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from socrel_kit.data.duplicates import group_duplicates
from socrel_kit.data.label_studio import Export, Result, address_of
from socrel_kit.data.scenes import Scene
from socrel_kit.data.splits import assign_groups, shuffled
from socrel_kit.data.tables import ReaderRules
from socrel_kit.util.errors import note
from socrel_kit.util.files import normalise_text
from socrel_kit.util.hashing import digest

FAMILIES = {  # in format 1 a setting named the family of models, and outranked the model's name
    "trgat": ["trgat", "gat", "gr2n", "pairwise"],
    "consor": ["consor", "consor-visual", "clip-frozen", "clip-finetune"],
    "zeroshot": ["clip-zeroshot"],
    "socrel": ["socrel"],
}


def migrate_config(stored: dict[str, Any]) -> dict[str, Any]:
    """The content of a config.json, as today's format would have it."""
    settings = stored["settings"]
    if stored["format"] == 1:
        stored |= {"name": None, "plugin": None, "users_code": None, "fingerprints": {}}
        models = FAMILIES[settings.pop("family")]
        settings["model"] = settings["model"] if settings["model"] in models else models[0]
        probe = {key: settings.pop(key) for key in ("parts", "mirror", "ridge")}
        if settings["model"] == "socrel":
            settings |= probe | {"ridge": [probe["ridge"]], "pooling": "align", "solve": False}
    if stored["format"] <= 2:
        stored |= {"reader": settings.pop("first_format", 1), "kept_settings": ["full_corpora"]}
        stored["settings"] = {
            "gat": "residual",
            "joint_width": 768,
            "full_corpora": True,
        } | settings
    if stored["format"] <= 3 and settings.get("class_last"):  # ConSoR's laptop recipe has changed
        stored["kept_settings"] += ["probe_first", "gentle_start", "max_scale", "lr", "epochs"]
    return stored


def migrate_checkpoint(stored: dict[str, Any]) -> dict[str, Any]:
    """A last.pt from before float16 training has no state for the gradient scaler."""
    return {"scaler": {}} | stored


def migrate_results(
    folder: Path, data: str, scores: dict[str, Any], fingerprints: dict[str, str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Format 1 gave one class an mAP of 100, and had no fingerprints. Its data is recognised by its
    place, its photos' names and its labels."""
    if fingerprints:
        return scores, fingerprints
    if sum(recall is not None for recall in scores["recall"].values()) == 1:
        scores["mAP"] = None
    with (folder / "predictions.csv").open(newline="", encoding="utf-8") as file:
        test = digest([data, *(row[:4] for row in csv.reader(file))])[:12]
    everything = digest(test + (folder / "seen.json").read_text())[:12]
    return scores, {"data": everything, "test": test, "code": "format 1"}


def format1_id(scene: Scene) -> str:
    return digest((Path(scene.name).name, sorted(scene.boxes)))[:12]


def migrate_seen(stored: Any, run_photos: Callable[[], list[Scene]]) -> dict[str, list[str]]:
    """Format 4 added pairs. Format 1 listed photos by name and boxes, as ids, and those that are
    still in place give their signatures."""
    if not isinstance(stored, list):
        return {"pairs": [], "ids": []} | stored
    ids = set(stored)
    found = {format1_id(x): x.identity for x in run_photos() if x.identity}
    if lost := len(ids - found.keys()):
        note(
            f"{lost} of this run's photos are no longer where it found them. It is of format 1, so "
            "it knows those only by name and boxes, and would miss a copy."
        )
    signatures = [found[key].signature for key in ids & found.keys()]
    return {"seen": signatures, "new": [], "pairs": [], "ids": stored}


def with_format1_ids(scenes: list[Scene], ids: list[str]) -> list[Scene]:
    known = set(ids)
    return [scene for scene in scenes if known and format1_id(scene) in known]


class Format4Rules(ReaderRules):
    """No table was cross-validated, and a leading apostrophe was part of a class's name."""

    version = 3
    small_table = 0

    def unescape(self, relation: str) -> str:
        return relation


class Format2Export(Export):
    """Every rectangle was a person, and a photo was any file with the address's name."""

    def people(self, results: list[Result]) -> list[Result]:
        return [x for x in results if x["type"] in ("rectangle", "rectanglelabels")]

    def photo_name(self, task: dict[str, Any]) -> str:
        address, _ = address_of(task)
        parts = address.strip("/").split("/")
        uploaded = re.sub(r"^[0-9a-f]{8}-", "", parts[-1])
        names = [address, *("/".join(parts[n:]) for n in range(len(parts)))]
        names.append(uploaded.replace("_", " "))
        return next((name for name in names if self.find(name).is_file()), uploaded)


class Format2Rules(Format4Rules):
    """A typo was a class, and only true duplicates were kept in one split."""

    version = 2
    export = Format2Export

    @staticmethod
    def find_typos(uses: Any) -> dict[str, str]:
        return {}

    def draw_split(self, scenes: list[Scene], use_cache: bool) -> dict[str, list[Scene]]:
        return assign_groups(group_duplicates(shuffled(scenes)))


class Format1Rules(Format2Rules):
    """Boxes and names counted as typed, and the model's seed drew the split and the toy world."""

    version = 1
    box_tolerance = 0.0
    allows_duplicates = True

    def class_key(self, relation: str) -> str:
        return normalise_text(relation)

    def split_column(self, rows: Sequence[dict[str, str]], path: Path) -> str | None:
        return "split" if any("split" in row for row in rows) else None

    def draw_split(self, scenes: list[Scene], use_cache: bool) -> dict[str, list[Scene]]:
        scenes = sorted(scenes, key=lambda scene: normalise_text(scene.name))
        random.Random(self.toy_seed).shuffle(scenes)
        n = max(1, round(0.15 * len(scenes)))
        return {"train": scenes[2 * n :], "val": scenes[n : 2 * n], "test": scenes[:n]}


def reader_rules(version: int, seed: int, split: dict[str, list[str]] | None) -> ReaderRules:
    if version == 1:
        return Format1Rules(split, toy_seed=seed)
    return {2: Format2Rules, 3: Format4Rules}.get(version, ReaderRules)(split)
