"""A folder of finished runs -> tables. Runs that differ only in their seed share a row, and rows
that share their test photos share a table."""

import csv
import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from socrel_kit import runs
from socrel_kit.errors import UserError, note
from socrel_kit.fingerprints import digest
from socrel_kit.intervals import DRAWS, photo_weights, score_interval, weighted_map
from socrel_kit.scoreboard import number
from socrel_kit.settings import MACHINE


@dataclass
class Row:
    name: str  # the model, and the settings that differ from its preset
    data: str
    fingerprints: dict[str, str]  # of the data, the test split and the code
    runs: list[dict[str, Any]]  # each seed's test scores and cost
    # The seeds' mean mAP under each reweighting of the test photos. Rows of one table share their
    # reweightings, so intervals.interval(a.draws - b.draws) is a paired test of their difference.
    draws: np.ndarray

    def mean(self, key: str) -> float | None:
        values = [run[key] for run in self.runs if run[key] is not None]
        return float(np.mean(values)) if values else None

    def interval(self) -> list[float] | None:
        score = self.mean("mAP")
        weights = photo_weights(self.runs[0]["photos"], len(self.draws))
        return None if score is None else score_interval(score, self.draws, weights.sum(1))


def read_predictions(run: runs.Run) -> list[list[str]]:
    with (run.folder / "predictions.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def bootstrap(run: runs.Run, times: int) -> np.ndarray:
    header, *rows = read_predictions(run)
    labels = np.array([header.index(row[3], 4) - 4 for row in rows])
    names, photo = np.unique([row[0] for row in rows], return_inverse=True)
    probabilities = np.array([row[4:] for row in rows], float)
    return weighted_map(probabilities, labels, photo_weights(len(names), times)[:, photo])


def fingerprints_of(run: runs.Run) -> dict[str, str]:
    """Format 1 stored none, so its data is known by its place, its photos' names and its labels."""
    if run.fingerprints:
        return run.fingerprints
    pairs = [row[:4] for row in read_predictions(run)]
    test = digest(f"{run.config.data} {run.config.root} {pairs}")[:12]
    data = digest(test + (run.folder / "seen.json").read_text())[:12]
    return {"data": data, "test": test, "code": "format 1"}


def row_of(seeds: list[runs.Run], times: int) -> Row:
    def scores(run: runs.Run) -> dict[str, Any]:
        metrics = json.loads((run.folder / "metrics.json").read_bytes())["test"]
        if sum(recall is not None for recall in metrics["recall"].values()) == 1:
            metrics["mAP"] = None  # format 1 stored 100
        return metrics | json.loads((run.folder / "cost.json").read_bytes())

    first, config = seeds[0], seeds[0].config
    data = f"{Path(config.root or config.data).name} {config.level}"
    draws = np.mean([bootstrap(run, times) for run in seeds], axis=0)
    return Row(first.name, data, fingerprints_of(first), list(map(scores, seeds)), draws)


def compare(folder: str | Path, times: int = DRAWS) -> list[Row]:
    recipes: dict[str, dict[int, runs.Run]] = defaultdict(dict)
    for path in sorted(Path(folder).rglob("config.json")):
        if not all(path.with_name(x).exists() for x in ("metrics.json", "predictions.csv")):
            continue
        run = runs.read_run(path.parent)
        settings = run.config.flat()
        for key in (*MACHINE, "data", "seed"):
            del settings[key]
        seeds = recipes[json.dumps([settings, fingerprints_of(run)], sort_keys=True)]
        first = seeds.setdefault(run.config.seed, run)
        if first is not run:
            note(f"{run.folder} is {first.folder} again, seed and all, so it counts once.")
    if not recipes:
        raise UserError(f"{folder} holds no finished run.")
    rows = [row_of([seeds[n] for n in sorted(seeds)], times) for seeds in recipes.values()]
    titles = {row.fingerprints["test"]: row.data for row in rows}

    def place(row: Row) -> tuple:
        return titles[row.fingerprints["test"]], row.fingerprints["test"], row.mean("mAP") or 0

    return sorted(rows, key=place)


def table(rows: list[Row]) -> str:
    header = ["data", "model", "mAP", "95% over photos", "each seed", "accuracy", "transitivity"]
    lines = [[*header, "trainable, M", "minutes"], ["---"] * 9]
    several_data = len({row.fingerprints["data"] for row in rows}) > 1
    uses = Counter((row.name, row.fingerprints["data"]) for row in rows)
    for row in rows:
        data, model = row.data, f"`{row.name}`"
        if several_data:
            data += f" (training data {row.fingerprints['data'][:6]})"
        if uses[row.name, row.fingerprints["data"]] > 1:
            model += f" (code {row.fingerprints['code'][:8]})"
        cells = [data, model, number(row.mean("mAP"))]
        cells.append(" to ".join(map(number, row.interval() or [])) or "-")
        cells.append(", ".join(number(run["mAP"]) for run in row.runs))
        cells += [number(row.mean("accuracy")), number(row.mean("transitivity"))]
        cells += [f"{row.runs[0]['parameters'] / 1e6:.2f}", number(row.mean("minutes"))]
        lines.append([cell.replace("|", "\\|") for cell in cells])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def markdown(rows: list[Row]) -> str:
    tables = [table(list(some)) for _, some in groupby(rows, lambda x: x.fingerprints["test"])]
    return "\n\nOn other test photos, so not comparable with the table above:\n\n".join(tables)
