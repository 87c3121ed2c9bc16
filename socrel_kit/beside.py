"""A table's finished runs beside the paper's own figures: as Markdown, as CSV and as a picture."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from socrel_kit import charts, compare, drawing, runs
from socrel_kit.compare import Row
from socrel_kit.files import atomically, check_may_replace, write_csv
from socrel_kit.intervals import Estimate
from socrel_kit.papers import TABLES, Table
from socrel_kit.scoreboard import markdown_table, number


@dataclass
class Report:
    table: Table
    rows: list[Row]  # one for each of the table's lines; lines of one recipe have the same row

    def __post_init__(self) -> None:
        self.base_at = [line.title for line in self.table.lines].index(self.table.against)
        self.base = self.rows[self.base_at]
        self.config = self.base.stored[0].config
        self.score = self.base.score
        self.column = self.table.column(self.config.data, self.config.level)
        self.counts_parameters = any(line.parameters for line in self.table.lines)

    @property
    def theirs(self) -> list[float | None]:
        return [line.score(*self.column) if self.column else None for line in self.table.lines]

    @property
    def their_differences(self) -> list[float | None]:
        base = self.theirs[self.base_at]
        differences = [None if x is None or base is None else x - base for x in self.theirs]
        differences[self.base_at] = None
        return differences

    @property
    def their_score(self) -> str:
        data, level = self.column or ("pisc", "fine")
        return f"{'mAP' if data == 'pisc' else 'accuracy'} on {data.upper()} {level}"

    def difference(self, row: Row) -> Estimate | None:
        return None if row is self.base else row.minus(self.base, self.score)

    def cautions(self) -> list[str]:
        lines = [self.table.remark] if self.table.remark else []
        if self.column:
            lines.append(
                f"The paper's figures are its own, {self.their_score}. Ours can be held against "
                "them only with the paper preset, on the whole of that dataset."
            )
        for line, row in zip(self.table.lines, self.rows):
            if len({run.fingerprints["code"] for run in row.stored}) > 1:
                lines.append(f"The code changed between the seeds of {line.title}.")
        return lines

    def markdown(self) -> str:
        lines = self.table.lines
        differences = [self.difference(row) for row in self.rows]
        columns = {"row": [line.title for line in lines]}
        columns[f"our {self.score}"] = [compare.cell(row.estimate(self.score)) for row in self.rows]
        columns[f"minus {self.table.against}"] = [compare.cell(x, True) for x in differences]
        columns["ours is"] = [compare.verdict(x) if x else "-" for x in differences]
        if self.column:
            columns[f"the paper's {self.their_score}"] = [number(x) for x in self.theirs]
            columns["the paper's difference"] = [number(x, True) for x in self.their_differences]
        columns["our trainable, M"] = [f"{row.millions:.2f}" for row in self.rows]
        if self.counts_parameters:
            columns["the paper's trainable, M"] = [number(line.parameters) for line in lines]
        columns["our minutes"] = [number(row.mean("minutes")) for row in self.rows]
        columns["recipe"] = [f"`{row.name}`" for row in self.rows]
        seeds = ", ".join(str(run.config.seed) for run in self.base.stored)
        parts = [
            f"# {self.table.title}",
            f"Ours are test scores on {self.base.data}, with the {self.config.preset} preset. "
            f"Seeds: {seeds}.",
            markdown_table([list(columns), *zip(*columns.values())]),
            compare.footnote(self.rows),
        ]
        return "\n\n".join(parts + self.cautions())

    def csv(self) -> list[list[Any]]:
        def three(x: Estimate | None) -> list[float | None]:
            return [round(value, 3) for value in (x.value, x.low, x.high)] if x else [None] * 3

        header = ["row", "recipe", "data", "seeds", "score", "ours", "low", "high"]
        header += ["difference", "difference_low", "difference_high", "intervals_cover_seeds"]
        header += ["paper", "paper_score", "trainable", "paper_trainable_millions", "minutes"]
        lines: list[list[Any]] = [header]
        for line, row, theirs in zip(self.table.lines, self.rows, self.theirs):
            cells = [line.title, row.name, row.data, len(row.runs), self.score]
            cells += [*three(row.estimate(self.score)), *three(self.difference(row))]
            cells += [len(row.runs) > 1, theirs, None if theirs is None else self.their_score]
            cells += [
                row.runs[0]["parameters"],
                line.parameters,
                round(row.mean("minutes") or 0, 2),
            ]
            lines.append(cells)
        return lines

    def figure(self) -> Figure:
        figure = Figure((11, 1.8 + 0.45 * len(self.rows)), layout="constrained")
        axes = figure.subplots(1, 3 if self.counts_parameters else 2, sharey=True)
        charts.draw_scores(axes[0], self.rows, self.score)
        charts.draw_differences(axes[1], self.rows, self.base, self.table.against)
        label = f"the paper's ({self.their_score})"
        if self.column:
            charts.draw_theirs(axes[0], self.theirs, label)
            charts.draw_theirs(axes[1], self.their_differences, label)
        if self.counts_parameters:
            millions = [row.millions for row in self.rows]
            charts.draw_estimates(axes[2], [Estimate(x, x, x, True) for x in millions])
            charts.draw_theirs(axes[2], [line.parameters for line in self.table.lines], label)
            axes[2].set_xlabel("trainable parameters, in millions")
        charts.name_lines(axes[0], [line.title for line in self.table.lines])
        figure.suptitle(self.table.title)
        return charts.finish(figure, self.rows)


def check_may_write(name: str, folder: Path) -> None:
    check_may_replace(folder / f"{name}.png", [f"{name}.md", f"{name}.csv"])


def write(name: str, seeds: Sequence[Sequence[Path]], folder: Path) -> str:
    """seeds holds each row's run folders. Gives the Markdown."""
    distinct = dict.fromkeys(map(tuple, seeds))
    rows = {some: compare.row_of([runs.read_run(x) for x in some]) for some in distinct}
    report = Report(TABLES[name], [rows[tuple(some)] for some in seeds])
    drawing.save(report.figure(), folder / f"{name}.png")  # first: it marks the others as ours
    write_csv(folder / f"{name}.csv", report.csv())
    text = report.markdown()
    with atomically(folder / f"{name}.md") as draft:
        draft.write_text(f"{text}\n\n![The same, drawn]({name}.png)\n", "utf-8")
    return text
