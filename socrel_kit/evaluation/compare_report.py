"""--compare: the rows of compare.py as Markdown, LaTeX or CSV."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from socrel_kit.evaluation.compare import Row, find_baselines, read_tables
from socrel_kit.evaluation.intervals import Estimate
from socrel_kit.evaluation.metrics import METRICS
from socrel_kit.evaluation.report import number, with_interval
from socrel_kit.util.errors import UserError
from socrel_kit.util.files import atomic_write, check_may_draw, write_csv
from socrel_kit.util.markup import Block, Code, Table, to_latex, to_markdown

ONE_SEED = (
    "* With one seed, the seeds' part is unknown, so this interval is too narrow to decide by. "
    "Train with --seed 0 1 2."
)
NO_INTERVAL = (
    "A run of an earlier release stored no predictions for validation, so it has no interval "
    "there. --resume writes them."
)
CSV_HEADER = ["table", "data", "split", "model", "seeds", "metric", "score", "low", "high"]
CSV_HEADER += ["against", "difference", "difference_low", "difference_high", *METRICS]
CSV_HEADER += ["trainable", "minutes"]
# A file that --out wrote starts with this line, and no other file is replaced.
FIRST_LINES = {
    ".md": "<!-- Written by socrel -->",
    ".tex": "% Written by socrel",
    ".csv": ",".join(CSV_HEADER),
}


def cell(x: Estimate | None, signed: bool = False) -> str:
    if x is None:
        return "-"
    interval = None if math.isnan(x.low) else [x.low, x.high]
    return with_interval(x.value, interval, signed) + ("" if x.covers_seeds else " *")


def verdict(difference: Estimate | None) -> str:
    if difference is None or not difference.covers_seeds or difference.low <= 0 <= difference.high:
        return "undecided"
    return "higher" if difference.value > 0 else "lower"


def photos_name(row: Row) -> str:
    return "validation photos" if row.split == "val" else "test photos"


def footnotes(rows: Sequence[Row]) -> list[str]:
    notes = [f"In brackets: the 95% interval over {photos_name(rows[0])} and seeds."]
    if any(len(row.runs) == 1 for row in rows):
        notes.append(ONE_SEED)
    if not all(row.bootstraps for row in rows):
        notes.append(NO_INTERVAL)
    if any("folds" in row.scores[0] for row in rows):
        notes.append("A small table's scores are cross-validated, and the same for both splits.")
    return notes


def scores_table(rows: list[Row]) -> Table:
    metric = rows[0].metric
    columns: Table = {"data": [x.data for x in rows], "model": [Code(x.label) for x in rows]}
    columns[f"{metric} (95%)"] = [cell(x.estimate(metric)) for x in rows]
    columns["each seed"] = [", ".join(number(s[metric]) for s in x.scores) for x in rows]
    columns |= {key: [number(x.mean(key)) for x in rows] for key in METRICS if key != metric}
    columns["trainable, M"] = [f"{x.millions:.2f}" for x in rows]
    columns["minutes"] = [number(x.mean("minutes")) for x in rows]
    return columns


def differences_table(rows: list[Row], base: Row) -> Table:
    others = [row for row in rows if row is not base]
    columns: Table = {Code(base.label, "minus "): [Code(x.label) for x in others]}
    columns |= {key: [cell(x.minus(base, key), signed=True) for x in others] for key in METRICS}
    columns[f"{base.metric} is"] = [verdict(x.minus(base, base.metric)) for x in others]
    return columns


def blocks(tables: list[list[Row]], against: str | None) -> list[Block]:
    parts: list[Block] = []
    for rows, base in zip(tables, find_baselines(tables, against)):
        if parts:
            parts.append(
                f"On other {photos_name(rows[0])}, so not comparable with the table above:"
            )
        parts.append(scores_table(rows))
        if base:
            parts.append(differences_table(rows, base))
        elif against:
            parts.append(f"None of these is {against}.")
    return [*parts, *footnotes(sum(tables, []))]


def markdown(tables: list[list[Row]], against: str | None = None) -> str:
    return to_markdown(blocks(tables, against))


def estimate_cells(x: Estimate | None) -> list[float | None]:
    """The value and the ends of its interval, for a CSV."""
    return [None if math.isnan(y) else round(y, 3) for y in x[:3]] if x else [None] * 3


def csv_rows(tables: list[list[Row]], against: str | None) -> list[list[Any]]:
    lines: list[list[Any]] = [list(CSV_HEADER)]
    for n, (rows, base) in enumerate(zip(tables, find_baselines(tables, against)), start=1):
        metric = rows[0].metric
        for row in rows:
            cells = [n, row.data, row.split, row.label, len(row.runs), metric]
            cells += estimate_cells(row.estimate(metric))
            cells += [
                base and base.label,
                *estimate_cells(row.minus(base, metric) if base else None),
            ]
            cells += [None if (x := row.mean(key)) is None else round(x, 3) for key in METRICS]
            lines.append([*cells, row.scores[0]["parameters"], round(row.mean("minutes") or 0, 2)])
    return lines


def check_may_write(path: Path) -> None:
    if path.suffix.lower() not in FIRST_LINES:
        raise UserError(f"cannot write the table to {path}: name a .md, .csv or .tex file.")
    first_line = FIRST_LINES[path.suffix.lower()].encode()
    if path.exists() and not (path.is_file() and path.read_bytes().startswith(first_line)):
        raise UserError(f"{path} exists, and --compare did not write it. Choose another --out.")


def write_table(path: Path, tables: list[list[Row]], against: str | None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    suffix = path.suffix.lower()
    if suffix == ".csv":
        return write_csv(path, csv_rows(tables, against))
    text = (to_markdown if suffix == ".md" else to_latex)(blocks(tables, against))
    with atomic_write(path) as temporary:
        temporary.write_text(f"{FIRST_LINES[suffix]}\n\n{text}\n", "utf-8")


def compare_runs(
    folders: Iterable[Path],
    against: str | None = None,
    draw: str | None = None,
    split: str = "test",
    out: str | None = None,
) -> None:
    if draw:
        check_may_draw(Path(draw))
    if out:
        check_may_write(Path(out))
    tables = read_tables(folders, split)
    print(markdown(tables, against))
    if out:
        write_table(Path(out), tables, against)
    if draw:
        from socrel_kit.evaluation.plots import plot_comparison  # matplotlib is slow to import
        from socrel_kit.util.figures import save_figure

        save_figure(plot_comparison(tables, find_baselines(tables, against)), Path(draw))
