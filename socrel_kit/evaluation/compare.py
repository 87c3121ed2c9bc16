"""Finished runs -> rows of scores, and their differences. Runs that differ only in their
seed share a row, and rows that share their test photos share a table."""

import csv
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath

import numpy as np

from socrel_kit.evaluation import intervals
from socrel_kit.evaluation.intervals import Bootstrap, Estimate
from socrel_kit.evaluation.metrics import METRICS, weighted_metrics
from socrel_kit.evaluation.report import PREDICTIONS
from socrel_kit.runs.folder import Run, read_run
from socrel_kit.runs.migrations import migrate_results
from socrel_kit.settings import MACHINE_SETTINGS, TYPES, parse_settings, type_of
from socrel_kit.util.errors import UserError, note


def read_results(folder: Path, split: str = "test") -> tuple[Run, dict]:
    """A finished run, and its scores on one split, with its cost."""
    run, scores = read_run(folder), json.loads((folder / "metrics.json").read_bytes())[split]
    data = f"{run.config.data} {run.config.root}"
    scores, run.fingerprints = migrate_results(folder, data, scores, run.fingerprints)
    return run, scores | json.loads((folder / "cost.json").read_bytes())


def bootstrap(path: Path, bursts: list[int] | None) -> dict:
    """The metrics of a run's predictions under each weighting of the photos. A photo's weights go
    by its name. Earlier releases stored no predictions for validation, and so give none."""
    if not path.exists():
        return {}
    with path.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    photos: dict[str, dict] = defaultdict(dict)
    people: dict[str, dict[str, int]] = defaultdict(dict)  # a table may give its people any ids
    for image, first, second, label, *p in rows:
        a, b = sorted(people[image].setdefault(x, len(people[image])) for x in (first, second))
        photos[image][a, b] = header.index(label, 4) - 4, p
    graphs = [{pair: label for pair, (label, _) in x.items()} for x in photos.values()]
    probabilities = np.array([x[pair][1] for x in photos.values() for pair in sorted(x)], float)
    rank = np.lexsort([list(photos), [PureWindowsPath(x).name for x in photos]]).argsort()
    weights = intervals.photo_weights(len(photos))[:, rank[bursts] if bursts else rank]
    return weighted_metrics(probabilities, graphs, weights)


class Row:
    """The seeds of one recipe."""

    def __init__(self, results: Sequence[tuple[Run, dict]], split: str = "test") -> None:
        self.split = split
        self.runs = [run for run, _ in results]
        self.scores = [scores for _, scores in results]
        self.config = self.runs[0].config
        self.fingerprints = self.runs[0].fingerprints
        self.name = self.label = self.runs[0].name  # the label tells rows of one name apart
        self.data = f"{Path(self.config.root or self.config.data).name} {self.config.level}"
        self.millions = self.scores[0]["parameters"] / 1e6  # of trainable parameters
        draws = [bootstrap(run.folder / PREDICTIONS[split], x.get("bursts")) for run, x in results]
        self.bootstraps = {
            key: Bootstrap(
                np.array([x[key] for x in self.scores]), np.stack([x[key][0] for x in draws])
            )
            for key in METRICS
            if all(key in x for x in draws)
        }
        has_map = self.config.data != "pipa" and all(x["mAP"] is not None for x in self.scores)
        self.metric = "mAP" if has_map else "accuracy"  # the dataset's usual one

    def mean(self, key: str) -> float | None:
        values = [scores[key] for scores in self.scores if scores[key] is not None]
        return float(np.mean(values)) if values else None

    def estimate(self, key: str) -> Estimate:
        if key not in self.bootstraps:
            return Estimate(self.mean(key) or 0, math.nan, math.nan, True)
        independent = len(set(self.scores[0].get("bursts", []))) or self.scores[0]["photos"]
        return intervals.mean_score(self.bootstraps[key], independent)

    def minus(self, other: "Row", key: str) -> Estimate | None:
        if self is other or key not in self.bootstraps or key not in other.bootstraps:
            return None
        return intervals.difference(self.bootstraps[key], other.bootstraps[key])

    def has_settings(self, name: str) -> bool:
        """Whether it is of this model, and has the settings that follow as KEY=VALUE."""
        model, *words = name.split() or [""]
        given = dict(word.partition("=")[::2] for word in words)
        types = TYPES | {key: type_of(value) for key, value in self.config.extra.items()}
        if model != self.config.model or not given.keys() <= types.keys():
            return False
        return parse_settings(given, types).items() <= self.config.as_dict().items()

    def is_in(self, folder: str) -> bool:
        """Whether all its runs are in a folder of this name or path."""
        return all(
            f"/{Path(folder).as_posix()}/".replace("//", "/") in f"/{x.folder.as_posix()}/"
            for x in self.runs
        )


def read_tables(folders: Iterable[Path], split: str = "test") -> list[list[Row]]:
    """The rows for each set of scored photos, from the lowest mAP to the highest."""
    recipes: dict[str, dict[int, tuple[Run, dict]]] = defaultdict(dict)
    for run, scores in (read_results(folder, split) for folder in folders):
        ignored = MACHINE_SETTINGS | {"data", "seed"}
        settings = {key: x for key, x in run.config.as_dict().items() if key not in ignored}
        seeds = recipes[json.dumps([settings, run.fingerprints], sort_keys=True)]
        first, _ = seeds.setdefault(run.config.seed, (run, scores))
        if first is not run:
            note(f"{run.folder} is {first.folder} again, seed and all, so it counts once.")
    tables = defaultdict(list)
    for seeds in recipes.values():
        row = Row([seeds[n] for n in sorted(seeds)], split)
        tables[row.fingerprints.get(split, row.fingerprints["data"])].append(row)
    for rows in tables.values():
        rows.sort(key=lambda row: row.mean("mAP") or 0)
        uses = Counter((row.name, row.fingerprints["data"]) for row in rows)
        for row in rows:
            # The name already says where a limit is the difference.
            same_limit = [x for x in rows if x.config.limit == row.config.limit]
            if len({x.fingerprints["data"] for x in same_limit}) > 1:
                row.label += f" (training data {row.fingerprints['data'][:6]})"
            if uses[row.name, row.fingerprints["data"]] > 1:
                row.label += f" (code {row.fingerprints['code'][:8]})"
    return sorted(tables.values(), key=lambda rows: rows[0].data)


def finished_runs(folder: str | Path) -> list[Path]:
    runs = [path.parent for path in sorted(Path(folder).rglob("config.json"))]
    runs = [x for x in runs if (x / "metrics.json").exists() and (x / "predictions.csv").exists()]
    if not runs:
        raise UserError(f"{folder} holds no finished run.")
    return runs


def find_row(rows: list[Row], name: str) -> Row | None:
    """The one row of a table that has this name, these settings or this folder."""
    named = [row for row in rows if name in (row.label, row.name)]
    matching = [row for row in rows if row.has_settings(name)]
    exact = [row for row in matching if row.name.count("=") == name.count("=")]
    in_folder = [row for row in rows if row.is_in(name)]
    for candidates in named, exact, matching, in_folder:
        if len(candidates) == 1:
            return candidates[0]
    if several := named or matching or in_folder:
        raise UserError(f"--against {name} could mean several rows. {choices(several)}")
    return None


def choices(rows: list[Row]) -> str:
    lines = [f'"{row.label}", in {row.runs[0].folder}' for row in rows]
    return "\n  ".join(["Give one's name, or its folder:", *lines])


def find_baselines(tables: list[list[Row]], against: str | None) -> list[Row | None]:
    baselines = [find_row(rows, against) if against else None for rows in tables]
    if against and not any(baselines):
        raise UserError(f"--against {against} names no row. {choices(sum(tables, []))}")
    return baselines
