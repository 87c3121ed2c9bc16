"""Plots of a run's curves and confusion matrix, and of several recipes' scores and differences."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from socrel_kit.evaluation.intervals import Estimate
from socrel_kit.util.figures import drawable


def plot_run(
    history: list[dict[str, Any]],
    confusion: np.ndarray,
    classes: Sequence[str],
    title: str = "test pairs",
) -> Figure:
    """The loss, the validation scores and the confusion matrix; with no history, just the last."""
    figure = Figure((13 if history else 6, 4.5), layout="constrained")
    *curves, matrix = figure.subplots(1, 3 if history else 1, squeeze=False)[0]
    epochs = [row["epoch"] for row in history]
    losses = dict.fromkeys(key for row in history for key in row if key.startswith("loss"))
    for ax, keys in zip(curves, (list(losses), ["val_mAP", "val_accuracy"])):
        for key in keys:
            ax.plot(epochs, [row.get(key) for row in history], "o-", label=key.replace("_", " "))
        for row in (row for row in history if row["phase"] == "refit"):
            ax.axvspan(row["epoch"] - 0.5, row["epoch"] + 0.5, color="0.92", label="refit")
        ax.set(xlabel="epoch", xticks=epochs[:: 1 + len(epochs) // 12])
        ax.legend()
    fractions = confusion / confusion.sum(1, keepdims=True).clip(min=1)
    matrix.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(confusion) if len(classes) <= 20 else []:
        colour = "white" if fractions[row, column] > 0.5 else "black"
        matrix.text(column, row, confusion[row, column], c=colour, size=7, ha="center", va="center")
    names, style = drawable(tuple(classes))
    matrix.set_xticks(range(len(classes)), names, rotation=40, ha="right", **style)
    matrix.set_yticks(range(len(classes)), names, **style)
    matrix.set(xlabel="predicted", ylabel="true", title=title)
    return figure


def plot_estimates(ax: Axes, estimates: Sequence[Estimate | None], xlabel: str) -> None:
    for y, x in enumerate(estimates):
        if x is not None:
            label = None if x.covers_seeds else "one seed, so too narrow to decide by"
            ax.plot([x.low, x.high], [y, y], "--" if label else "-", c="#1f6fb2", lw=2, label=label)
            ax.plot(x.value, y, "o", c="#1f6fb2", label="ours, with its 95% interval")
    ax.grid(axis="x", color="0.92")
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_xlabel(textwrap.fill(xlabel, 50), parse_math=False)


def plot_papers(ax: Axes, values: Sequence[float | None], label: str) -> None:
    x = np.array(values, float)  # None becomes NaN, which is not drawn
    ax.plot(x, range(len(x)), "D", c="#d95f02", mfc="white", mew=1.5, label=label)


def label_rows(ax: Axes, names: Sequence[str]) -> None:
    wrapped = [textwrap.fill(name, 44, max_lines=3, placeholder=" …") for name in names]
    ax.set_yticks(range(len(names)), wrapped, **drawable(tuple(names))[1])
    ax.set_ylim(len(names) - 0.4, -0.6)


def add_legend(figure: Any) -> Figure:
    """One legend for all the panels."""
    entries = {label: x for ax in figure.axes for x, label in zip(*ax.get_legend_handles_labels())}
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=4, frameon=False)
    return figure


def plot_rows(axes: Sequence[Axes], rows: Sequence[Any], base: Any, names: Sequence[str]) -> None:
    """The scores of compare.py's rows on the first axes, and their differences on the second."""
    metric = rows[0].metric
    plot_estimates(
        axes[0],
        [row.estimate(metric) for row in rows],
        f"{rows[0].split} {metric} on {rows[0].data}",
    )
    for y, row in enumerate(rows):
        seeds = [scores[metric] for scores in row.scores]
        axes[0].plot(seeds, [y + 0.2] * len(seeds), "|", color="0.3", label="each seed")
    label_rows(axes[0], names)
    if base:
        axes[1].axvline(0, color="0.3", lw=1)
        xlabel = f"{metric}, minus that of {names[rows.index(base)]}"
        plot_estimates(axes[1], [row.minus(base, metric) for row in rows], xlabel)
    elif len(axes) > 1:
        axes[1].set_axis_off()


def plot_comparison(tables: list[list], baselines: list, figure: Figure | None = None) -> Figure:
    heights = [0.9 + 0.45 * len(rows) for rows in tables]
    figure = figure or Figure((11, 0.6 + sum(heights)), layout="constrained")
    options: dict[str, Any] = dict(squeeze=False, sharey="row", height_ratios=heights)
    grid = figure.subplots(len(tables), 2 if any(baselines) else 1, **options)
    for axes, rows, base in zip(grid, tables, baselines):
        plot_rows(axes, rows, base, [row.label for row in rows])
    return add_legend(figure)
