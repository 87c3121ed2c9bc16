"""Pictures: attention over a photo, and a run's report.

Names come from users, so text is drawn with parse_math=False: "$5 friends" stays as typed.
"""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, font_manager, patheffects
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from socrel_kit import toy
from socrel_kit.errors import note
from socrel_kit.files import MARK, atomically

KNOWN = dict(zip(toy.CLASSES, [*toy.BADGE_COLOURS, "#8a8a8a"]))
OUTLINE = [patheffects.withStroke(linewidth=3.5, foreground="white")]


def colours(classes: Sequence[str]) -> list[Any]:
    """The toy world's colour for a class of the same name, so that pictures agree."""
    spare = [*colormaps["Dark2"](range(1, 7)), *colormaps["tab20b"](range(0, 20, 2))]
    return [KNOWN.get(name, spare[n % len(spare)]) for n, name in enumerate(classes)]


@cache
def lettering(classes: tuple[str, ...]) -> tuple[list[str], dict[str, Any]]:
    """The classes' names as they can be drawn, and the options to draw them with: the usual font,
    then any installed one that has a letter which it lacks."""
    fonts, lacking = [], {ord(letter) for name in classes for letter in name}
    installed = sorted(font_manager.fontManager.ttflist, key=lambda x: x.name != "DejaVu Sans")
    for font in installed:
        is_regular = font.style == "normal" and font.weight == 400  # the face that will be drawn
        if lacking and is_regular and not font.name.startswith("Last Resort"):
            has = lacking & font_manager.get_font(font.fname).get_charmap().keys()
            fonts += [font.name] if has else []
            lacking -= has
    names = [name if len(name) <= 30 else f"{name[:29]}…" for name in classes]
    unwritable = [n for n, name in enumerate(classes) if lacking & set(map(ord, name))]
    for n in unwritable:
        names[n] = f"class {n + 1}"
    if unwritable:
        key = ", ".join(f"{names[n]} is {classes[n]}" for n in unwritable)
        note(f"no installed font has these names' letters (Noto Sans does), so in pictures {key}.")
    return names, {"family": fonts, "parse_math": False, "size": 8}


def draw_attention(ax: Axes, photo: Image.Image, weights: np.ndarray) -> None:
    """Weights over a square grid of patches, (L,): the photo is bright where they are high."""
    ax.imshow(photo, extent=(0, photo.width, photo.height, 0))
    ax.set_axis_off()
    grid = weights.reshape(round(len(weights) ** 0.5), -1)
    shade = np.zeros((*grid.shape, 4))
    shade[..., 3] = 0.8 * (1 - (grid - grid.min()) / max(np.ptp(grid), 1e-12))
    ax.imshow(shade, extent=(0, photo.width, photo.height, 0), interpolation="bilinear")


def draw_confusion(ax: Axes, counts: np.ndarray, classes: Sequence[str]) -> None:
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts) if len(classes) <= 20 else []:
        colour = "white" if shares[row, column] > 0.5 else "black"
        ax.text(column, row, counts[row, column], c=colour, size=7, ha="center", va="center")
    names, options = lettering(tuple(classes))
    ax.set_xticks(range(len(classes)), names, rotation=40, ha="right", **options)
    ax.set_yticks(range(len(classes)), names, **options)
    ax.set(xlabel="predicted", ylabel="true", title="test pairs")


def report(
    history: list[dict[str, Any]],
    counts: np.ndarray,
    classes: Sequence[str],
    figure: Figure | None = None,
) -> Figure:
    """The loss, the validation scores and the confusion matrix; with no history, just the last."""
    figure = figure or Figure((13 if history else 6, 4.5), layout="constrained")
    *curves, last = figure.subplots(1, 3 if history else 1, squeeze=False)[0]
    for ax, keys in zip(curves, (["loss"], ["val_mAP", "val_accuracy"])):
        epochs = [row["epoch"] for row in history]
        for key in keys:
            ax.plot(epochs, [row[key] for row in history], "o-", label=key.replace("_", " "))
        for row in (row for row in history if row["phase"] == "refit"):
            ax.axvspan(row["epoch"] - 0.5, row["epoch"] + 0.5, color="0.92", label="refit")
        ax.set(xlabel="epoch", xticks=epochs[:: 1 + len(epochs) // 12])
        ax.legend()
    draw_confusion(last, counts, classes)
    return figure


def save(figure: Figure, path: Path) -> None:
    """The file is marked as ours, so that it may be replaced and is never taken for a photo."""
    path.parent.mkdir(parents=True, exist_ok=True)
    is_jpeg = path.suffix.lower() in (".jpg", ".jpeg")
    mark: Any = {"pil_kwargs": {"comment": MARK}} if is_jpeg else {"metadata": {"Creator": MARK}}
    with atomically(path) as draft:
        figure.savefig(draft, dpi=110, bbox_inches="tight", **mark)
