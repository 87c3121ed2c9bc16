"""Finished runs -> rows of scores, and their differences. Runs that differ only in their seed
share a row, and rows that share their test photos share a table."""

import csv
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from socrel_kit import intervals
from socrel_kit.errors import UserError, note
from socrel_kit.fingerprints import digest
from socrel_kit.intervals import DRAWS, Estimate, Seeds
from socrel_kit.runs import Run, read_run
from socrel_kit.scenes import Pair
from socrel_kit.scoreboard import markdown_table, number, with_interval
from socrel_kit.settings import KINDS, MACHINE, checked, kind_of

SCORES = ["mAP", "accuracy", "transitivity"]
ONE_SEED = (
    "* With one seed, the seeds' part is unknown, so this interval is too narrow to decide by. "
    "Train with --seed 0 1 2."
)


@dataclass
class Row:
    name: str  # the model, and the settings that differ from its preset
    data: str
    fingerprints: dict[str, str]  # of the data, the test split and the code
    runs: list[dict[str, Any]]  # each seed's test scores and cost
    stored: list[Run]
    seeds: dict[str, Seeds]  # by score, for those that every seed has
    label: str = ""  # the name, and whatever tells it from another row of that name

    def mean(self, key: str) -> float | None:
        values = [run[key] for run in self.runs if run[key] is not None]
        return float(np.mean(values)) if values else None

    @property
    def millions(self) -> float:
        """Of trainable parameters."""
        return self.runs[0]["parameters"] / 1e6

    @property
    def score(self) -> str:
        """The data's usual score."""
        is_pipa = self.stored[0].config.data == "pipa"
        return "accuracy" if is_pipa or "mAP" not in self.seeds else "mAP"

    def estimate(self, key: str) -> Estimate | None:
        if key not in self.seeds:
            return None
        return intervals.mean_score(self.seeds[key], self.runs[0]["photos"])

    def minus(self, other: "Row", key: str) -> Estimate | None:
        if key not in self.seeds or key not in other.seeds:
            return None
        return intervals.difference(self.seeds[key], other.seeds[key])


# --------------------------------------------------------------------------------------------------
# Reading
# --------------------------------------------------------------------------------------------------


def read_predictions(run: Run) -> list[list[str]]:
    with (run.folder / "predictions.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def bootstrap(run: Run, times: int) -> dict[str, np.ndarray]:
    """Each score under each reweighting of the test photos, which are ordered by name."""
    header, *rows = read_predictions(run)
    photos: dict[str, dict[Pair, list[str]]] = defaultdict(dict)
    people: dict[str, dict[str, int]] = defaultdict(dict)  # a table may give its people any ids
    for image, first, second, *answer in rows:
        a, b = sorted(people[image].setdefault(x, len(people[image])) for x in (first, second))
        photos[image][a, b] = answer
    ordered = [photos[x] for x in sorted(photos, key=lambda x: (PureWindowsPath(x).name, x))]
    graphs = [{pair: header.index(x[0], 4) - 4 for pair, x in some.items()} for some in ordered]
    probabilities = np.array([some[pair][1:] for some in ordered for pair in sorted(some)], float)
    return intervals.Photos(probabilities, graphs, times).draws()


def fingerprints_of(run: Run) -> dict[str, str]:
    """Format 1 stored none, so its data is known by its place, its photos' names and its labels."""
    if run.fingerprints:
        return run.fingerprints
    pairs = [row[:4] for row in read_predictions(run)]
    test = digest(f"{run.config.data} {run.config.root} {pairs}")[:12]
    data = digest(test + (run.folder / "seen.json").read_text())[:12]
    return {"data": data, "test": test, "code": "format 1"}


def scores_of(run: Run) -> dict[str, Any]:
    metrics = json.loads((run.folder / "metrics.json").read_bytes())["test"]
    if sum(recall is not None for recall in metrics["recall"].values()) == 1:
        metrics["mAP"] = None  # format 1 stored 100
    return metrics | json.loads((run.folder / "cost.json").read_bytes())


def row_of(stored: list[Run], times: int = DRAWS) -> Row:
    first = stored[0]
    data = f"{Path(first.config.root or first.config.data).name} {first.config.level}"
    scores = [scores_of(run) for run in stored]
    draws = [bootstrap(run, times) for run in stored]
    seeds = {}
    for key in SCORES:
        if all(x[key] is not None and key in some for x, some in zip(scores, draws)):
            seeds[key] = Seeds(
                np.array([x[key] for x in scores]), np.stack([x[key] for x in draws])
            )
    return Row(first.name, data, fingerprints_of(first), scores, stored, seeds, first.name)


def rows_of(folders: Sequence[Path], times: int = DRAWS) -> list[Row]:
    recipes: dict[str, dict[int, Run]] = defaultdict(dict)
    for run in map(read_run, folders):
        settings = run.config.flat()
        for key in (*MACHINE, "data", "seed"):
            del settings[key]
        seeds = recipes[json.dumps([settings, fingerprints_of(run)], sort_keys=True)]
        first = seeds.setdefault(run.config.seed, run)
        if first is not run:
            note(f"{run.folder} is {first.folder} again, seed and all, so it counts once.")
    rows = [row_of([seeds[n] for n in sorted(seeds)], times) for seeds in recipes.values()]
    titles = {row.fingerprints["test"]: row.data for row in rows}

    def place(row: Row) -> tuple:
        return titles[row.fingerprints["test"]], row.fingerprints["test"], row.mean("mAP") or 0

    rows.sort(key=place)
    for some in by_test_photos(rows):
        tell_apart(some)
    return rows


def compare(folder: str | Path, times: int = DRAWS) -> list[Row]:
    found = [path.parent for path in sorted(Path(folder).rglob("config.json"))]
    needed = "metrics.json", "predictions.csv"
    finished = [run for run in found if all((run / name).exists() for name in needed)]
    if not finished:
        raise UserError(f"{folder} holds no finished run.")
    return rows_of(finished, times)


def by_test_photos(rows: list[Row]) -> list[list[Row]]:
    return [list(some) for _, some in groupby(rows, lambda row: row.fingerprints["test"])]


def tell_apart(rows: list[Row]) -> None:
    several_data = len({row.fingerprints["data"] for row in rows}) > 1
    uses = Counter((row.name, row.fingerprints["data"]) for row in rows)
    for row in rows:
        if several_data:
            row.label += f" (training data {row.fingerprints['data'][:6]})"
        if uses[row.name, row.fingerprints["data"]] > 1:
            row.label += f" (code {row.fingerprints['code'][:8]})"


# --------------------------------------------------------------------------------------------------
# The row that the others are compared with
# --------------------------------------------------------------------------------------------------


def is_in(row: Row, name: str) -> bool:
    """Whether all the row's runs are in a folder of this name or path."""
    parts = Path(name).parts

    def is_below(run: Run) -> bool:
        return any(x.parts[-len(parts) :] == parts for x in [run.folder, *run.folder.parents])

    return all(map(is_below, row.stored))


def has_settings(row: Row, name: str) -> bool:
    """Whether the row is of this model, and has the settings that follow it as KEY=VALUE."""
    model, *words = name.split() or [""]
    config = row.stored[0].config
    given = dict(word.partition("=")[::2] for word in words)
    kinds = KINDS | {key: kind_of(value) for key, value in config.own.items()}
    if model != config.model or not given.keys() <= kinds.keys():
        return False
    return all(getattr(config, key) == value for key, value in checked(given, kinds).items())


def baseline(rows: list[Row], name: str) -> Row | None:
    """The one row, of those on the same test photos, that has this name, model or folder."""
    named = [row for row in rows if name in (row.label, row.name)]
    alike = [row for row in rows if has_settings(row, name)]
    in_folder = [row for row in rows if is_in(row, name)]
    plainest = [row for row in alike if row.name.count("=") == name.count("=")]
    for found in named, plainest, alike, in_folder:
        if len(found) == 1:
            return found[0]
    if several := named or alike or in_folder:
        raise UserError(f"--against {name} could mean several rows. {choices(several)}")
    return None


def choices(rows: list[Row]) -> str:
    lines = [f'"{row.label}", in {row.stored[0].folder}' for row in rows]
    return "\n  ".join(["Give one's name, or its folder:", *lines])


def with_baselines(rows: list[Row], against: str | None) -> list[tuple[list[Row], Row | None]]:
    """Each table's rows, and the one among them that --against names."""
    tables = [(some, baseline(some, against) if against else None) for some in by_test_photos(rows)]
    if against and not any(base for _, base in tables):
        raise UserError(f"--against {against} names no row. {choices(rows)}")
    return tables


# --------------------------------------------------------------------------------------------------
# Text
# --------------------------------------------------------------------------------------------------


def cell(estimate: Estimate | None, signed: bool = False) -> str:
    if estimate is None:
        return "-"
    text = with_interval(estimate.value, [estimate.low, estimate.high], signed)
    return text if estimate.covers_seeds else f"{text} *"


def scores_table(rows: list[Row]) -> str:
    score = rows[0].score
    others = [key for key in SCORES if key != score]
    lines = [["data", "model", f"{score} (95%)", "each seed", *others, "trainable, M", "minutes"]]
    for row in rows:
        cells = [row.data, f"`{row.label}`", cell(row.estimate(score))]
        cells.append(", ".join(number(run[score]) for run in row.runs))
        cells += [number(row.mean(key)) for key in others]
        cells += [f"{row.millions:.2f}", number(row.mean("minutes"))]
        lines.append(cells)
    return markdown_table(lines)


def differences_table(rows: list[Row], base: Row) -> str:
    lines = [[f"minus `{base.label}`", *SCORES, f"{base.score} is"]]
    for row in rows:
        if row is not base:
            cells = [cell(row.minus(base, key), signed=True) for key in SCORES]
            lines.append([f"`{row.label}`", *cells, verdict(row.minus(base, base.score))])
    return markdown_table(lines)


def verdict(difference: Estimate | None) -> str:
    if difference is None or not difference.covers_seeds or difference.holds_zero:
        return "undecided"
    return "higher" if difference.value > 0 else "lower"


def footnote(rows: Sequence[Row]) -> str:
    text = "In brackets: the 95% interval over test photos and seeds."
    return f"{text}\n\n\\{ONE_SEED}" if any(len(row.runs) == 1 for row in rows) else text


def markdown(rows: list[Row], against: str | None = None) -> str:
    parts: list[str] = []
    for some, base in with_baselines(rows, against):
        if parts:
            parts.append("On other test photos, so not comparable with the table above:")
        parts.append(scores_table(some))
        if base:
            parts.append(differences_table(some, base))
        elif against:
            parts.append(f"None of these is {against}.")
    return "\n\n".join([*parts, footnote(rows)])
