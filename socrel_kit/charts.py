"""Recipes' scores and their differences as pictures: a line for each, with its interval."""

import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from socrel_kit.compare import ONE_SEED, Row
from socrel_kit.drawing import lettering
from socrel_kit.intervals import Estimate

OURS = "#1f6fb2"
THEIRS = "#d95f02"


def name_lines(ax: Axes, names: Sequence[str]) -> None:
    _, options = lettering(tuple(names))
    wrapped = [textwrap.fill(name, 44, max_lines=3, placeholder=" …") for name in names]
    ax.set_yticks(range(len(names)), wrapped, **options)
    ax.set_ylim(len(names) - 0.4, -0.6)


def draw_estimates(ax: Axes, estimates: Sequence[Estimate | None]) -> None:
    """A dashed interval leaves out the seeds."""
    for y, x in enumerate(estimates):
        if x is not None:
            ax.plot([x.low, x.high], [y, y], "-" if x.covers_seeds else "--", color=OURS, lw=2)
            ax.plot(x.value, y, "o", color=OURS, label="ours, with its 95% interval")
    ax.grid(axis="x", color="0.92")
    ax.spines[["top", "right"]].set_visible(False)


def draw_scores(ax: Axes, rows: Sequence[Row], score: str) -> None:
    draw_estimates(ax, [row.estimate(score) for row in rows])
    for y, row in enumerate(rows):
        each = [run[score] for run in row.runs]
        ax.plot(each, [y + 0.2] * len(each), "|", color="0.3", label="each seed")
    ax.set_xlabel(f"test {score} on {rows[0].data}", parse_math=False)


def draw_differences(ax: Axes, rows: Sequence[Row], base: Row, base_name: str) -> None:
    ax.axvline(0, color="0.3", lw=1)
    draw_estimates(ax, [None if row is base else row.minus(base, base.score) for row in rows])
    ax.set_xlabel(textwrap.fill(f"{base.score}, minus that of {base_name}", 50), parse_math=False)


def draw_theirs(ax: Axes, values: Sequence[float | None], label: str) -> None:
    known = [(x, y) for y, x in enumerate(values) if x is not None]
    ax.plot(*zip(*known), "D", color=THEIRS, mfc="white", mew=1.5, label=label)


def finish(figure: Figure, rows: Sequence[Row]) -> Figure:
    """One legend for all the panels."""
    entries: dict[str, Any] = {}
    for ax in figure.axes:
        handles, labels = ax.get_legend_handles_labels()
        entries |= dict(zip(labels, handles))
    title = None
    if any(len(row.runs) == 1 for row in rows):
        title = textwrap.fill(ONE_SEED.replace("*", "Dashed:"), 130)
    place: Any = "outside lower center"
    figure.legend(entries.values(), entries, loc=place, ncols=3, frameon=False, title=title)
    return figure


def comparison(
    tables: Sequence[tuple[list[Row], Row | None]], figure: Figure | None = None
) -> Figure:
    """For each set of test photos, the rows' scores, and their differences from its baseline."""
    heights = [0.9 + 0.45 * len(rows) for rows, _ in tables]
    columns = 2 if any(base for _, base in tables) else 1
    figure = figure or Figure((11, 0.6 + sum(heights)), layout="constrained")
    grid = figure.subplots(len(tables), columns, squeeze=False, sharey="row", height_ratios=heights)
    for axes, (rows, base) in zip(grid, tables):
        draw_scores(axes[0], rows, rows[0].score)
        if base:
            draw_differences(axes[1], rows, base, base.label)
        elif columns == 2:
            axes[1].set_axis_off()
        name_lines(axes[0], [row.label for row in rows])
    return finish(figure, [row for rows, _ in tables for row in rows])
