"""--table: a paper's table, from papers.toml, beside our runs, as Markdown, CSV and a plot."""

import tomllib
from pathlib import Path
from typing import Any

from socrel_kit.evaluation.compare import Row, read_results
from socrel_kit.evaluation.compare_report import cell, estimate_cells, footnotes, verdict
from socrel_kit.evaluation.intervals import Estimate
from socrel_kit.evaluation.report import number
from socrel_kit.runs.sweep import Jobs, table_jobs
from socrel_kit.util.errors import UserError
from socrel_kit.util.files import atomic_write, check_may_replace, write_csv
from socrel_kit.util.markup import Code, Table, markdown_table, to_markdown

TABLES = tomllib.loads(Path(__file__).with_name("papers.toml").read_text("utf-8"))


def plan_table(
    name: str, settings: dict[str, Any], seeds: list[int] | None, out: str | None
) -> tuple[list[Jobs], Path]:
    """The jobs of each row of a table, and their folder."""
    if name not in TABLES:
        raise UserError(f"there is no table {name}. Choose from {', '.join(TABLES)}.")
    data, level = Path(settings.get("data", "toy")).stem, settings.get("level", "fine")
    folder = Path(out or f"runs/tables-{data}-{level}")
    check_may_replace(folder / f"{name}.png", [f"{name}.md", f"{name}.csv"])
    recipes = [f"model={row['recipe']}".split() for row in TABLES[name]["rows"]]
    rows = [dict(word.split("=") for word in recipe) for recipe in recipes]
    return table_jobs(rows, settings, seeds or [settings.get("seed", 0)], folder), folder


class PaperReport:
    def __init__(self, name: str, folders: list[Jobs]) -> None:
        """folders holds the finished runs of each row."""
        self.name, self.table = name, TABLES[name]
        rows = {x: Row(list(map(read_results, x))) for x in set(map(tuple, folders))}
        self.rows = [rows[tuple(x)] for x in folders]  # rows of one recipe are the same object
        self.titles = [row["title"] for row in self.table["rows"]]
        base = self.titles.index(self.table["against"])
        self.base = self.rows[base]
        self.estimates = [row.estimate(self.base.metric) for row in self.rows]
        self.differences = [row.minus(self.base, self.base.metric) for row in self.rows]
        self.their_parameters = [row.get("parameters") for row in self.table["rows"]]
        config = self.base.config
        for data, level in (config.data, config.level), ("pisc", config.level), ("pisc", "fine"):
            self.theirs = [row.get(data, {}).get(level) for row in self.table["rows"]]
            self.their_metric = (
                f"{'mAP' if data == 'pisc' else 'accuracy'} on {data.upper()} {level}"
            )
            if any(self.theirs):  # the paper's column that is nearest to our data
                break
        self.their_differences = [
            x and self.theirs[base] and x - self.theirs[base] for x in self.theirs
        ]
        self.their_differences[base] = None

    def markdown(self) -> str:
        columns: Table = {
            "row": self.titles,
            f"our {self.base.metric}": list(map(cell, self.estimates)),
        }
        columns[f"minus {self.table['against']}"] = [cell(x, True) for x in self.differences]
        columns["ours is"] = [verdict(x) if x else "-" for x in self.differences]
        remarks = [to_markdown(footnotes(self.rows)), self.table.get("remark")]
        if any(self.theirs):
            columns[f"the paper's {self.their_metric}"] = list(map(number, self.theirs))
            columns["the paper's difference"] = [number(x, True) for x in self.their_differences]
            remarks.append(
                f"The paper's figures are its own, {self.their_metric}. Ours can be held against "
                "them only with the paper preset, on the whole of that dataset."
            )
        columns["our trainable, M"] = [f"{row.millions:.2f}" for row in self.rows]
        if any(self.their_parameters):
            columns["the paper's trainable, M"] = list(map(number, self.their_parameters))
        columns["our minutes"] = [number(row.mean("minutes")) for row in self.rows]
        columns["recipe"] = [Code(row.name) for row in self.rows]
        for title, row in zip(self.titles, self.rows):
            if len({run.fingerprints["code"] for run in row.runs}) > 1:
                remarks.append(f"The code changed between the seeds of {title}.")
        seeds = ", ".join(str(run.config.seed) for run in self.base.runs)
        ours = (
            f"Ours are test scores on {self.base.data}, with the {self.base.config.preset} preset."
        )
        parts = [f"# {self.table['title']}", f"{ours} Seeds: {seeds}.", markdown_table(columns)]
        return "\n\n".join(filter(None, parts + remarks))

    def csv(self) -> list[list[Any]]:
        header = ["row", "recipe", "data", "seeds", "score", "ours", "low", "high"]
        header += ["difference", "difference_low", "difference_high", "intervals_cover_seeds"]
        header += ["paper", "paper_score", "trainable", "paper_trainable_millions", "minutes"]
        lines: list[list[Any]] = [header]
        for n, row in enumerate(self.rows):
            cells = [self.titles[n], row.name, row.data, len(row.runs), self.base.metric]
            for estimate in self.estimates[n], self.differences[n]:
                cells += estimate_cells(estimate)
            cells += [len(row.runs) > 1, self.theirs[n], self.theirs[n] and self.their_metric]
            cells += [row.scores[0]["parameters"], self.their_parameters[n]]
            lines.append([*cells, round(row.mean("minutes") or 0, 2)])
        return lines

    def write(self, folder: Path) -> str:
        """Returns the Markdown."""
        from socrel_kit.evaluation import plots  # matplotlib is slow to import
        from socrel_kit.util.figures import Figure, save_figure

        figure = Figure((11, 1.8 + 0.45 * len(self.rows)), layout="constrained")
        axes = figure.subplots(1, 3 if any(self.their_parameters) else 2, sharey=True)
        plots.plot_rows(axes, self.rows, self.base, self.titles)
        if any(self.their_parameters):
            millions = [Estimate(x.millions, x.millions, x.millions, True) for x in self.rows]
            plots.plot_estimates(axes[2], millions, "trainable parameters, in millions")
        for ax, values in zip(axes, [self.theirs, self.their_differences, self.their_parameters]):
            if any(self.theirs):
                plots.plot_papers(ax, values, f"the paper's ({self.their_metric})")
        figure.suptitle(self.table["title"])
        save_figure(plots.add_legend(figure), folder / f"{self.name}.png")  # it marks the others
        write_csv(folder / f"{self.name}.csv", self.csv())
        text = self.markdown()
        with atomic_write(folder / f"{self.name}.md") as temporary:
            temporary.write_text(f"{text}\n\n![The same, drawn]({self.name}.png)\n", "utf-8")
        return f"{text}\n\nsaved as {folder / self.name}.md, .csv and .png"
