"""The few kinds of picture that the lessons draw."""

import re
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.patches import FancyArrowPatch, Rectangle
from matplotlib.patheffects import withStroke
from torchvision.transforms.v2.functional import to_pil_image

import lesson
from lesson import photos
from socrel_kit.data.downloads import EXAMPLES
from socrel_kit.data.scenes import Pair, Scene
from socrel_kit.evaluation.intervals import Estimate
from socrel_kit.evaluation.plots import add_legend, label_rows, plot_estimates, plot_papers
from socrel_kit.inference.draw import draw_badge, draw_heatmap, outline_style
from socrel_kit.inference.predictions import percent
from socrel_kit.util.figures import class_colours

BLUE, ORANGE, GREEN, GREY = "#2563c9", "#e8710a", "#1b9e55", "#9aa0a6"
CENTRED: dict[str, Any] = {"ha": "center", "va": "center"}
OUTLINE = [withStroke(linewidth=3.5, foreground="white")]
ON_WHITE = {"fc": "white", "ec": "none", "pad": 1}
plt.rcParams.update(
    {
        "figure.dpi": 88,
        "figure.constrained_layout.use": True,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlesize": 11,
        "axes.prop_cycle": plt.cycler(color=[BLUE, ORANGE, GREEN, "#e0245e", "#7d5ba6", GREY]),
        "legend.frameon": False,
    }
)


def panels(
    columns: int = 1,
    rows: int = 1,
    width: float = 9,
    height: float = 2.8,
    always_list: bool = False,
    **more: Any,
) -> Any:
    axes = plt.subplots(rows, columns, figsize=(width, height), squeeze=False, **more)[1].ravel()
    return axes if always_list or len(axes) > 1 else axes[0]


def show() -> None:
    """Show the figure, without any panel that stayed empty."""
    for ax in plt.gcf().axes:
        ax.set_visible(ax.has_data())
    plt.show()


# --------------------------------------------------------------------------------------------------
# Numbers
# --------------------------------------------------------------------------------------------------


def image(ax: Axes, pixels: Any, title: str = "") -> None:
    """A tensor (3, height, width), without axes."""
    ax.imshow(torch.as_tensor(pixels).detach().permute(1, 2, 0), interpolation="nearest")
    ax.set(title=title, xticks=[], yticks=[], frame_on=False)


def pca_colours(features: torch.Tensor) -> torch.Tensor:
    """(K, h, w) -> (3, h, w): the three directions in which the features vary most, as RGB."""
    flat = features.detach().flatten(1).T.float()
    parts = torch.linalg.svd(flat - flat.mean(0), full_matrices=False).U[:, :3]
    return (0.5 + parts / (4 * parts.std(0))).clamp(0, 1).T.unflatten(1, features.shape[1:])


def matrix(
    ax: Axes,
    values: Any,
    title: str = "",
    rows: str = "",
    columns: str = "",
    numbers: bool = True,
    **more: Any,
) -> None:
    """Shaded cells, with their numbers if those fit."""
    values = torch.as_tensor(values).detach().float().numpy()
    fits = numbers and values.shape[1] <= 8 and len(values) <= 24
    style = {"cmap": "Blues", "interpolation": "nearest", "aspect": "auto" if fits else "equal"}
    shades = ax.imshow(values, **style | more)
    ax.set(title=title, xlabel=columns, ylabel=rows)
    ax.locator_params(integer=True, min_n_ticks=1)
    if fits:
        ax.set(xticks=range(values.shape[1]), yticks=range(len(values)))
        digits = next((d for d in (0, 1) if np.allclose(values, values.round(d), atol=1e-6)), 2)
        for (row, column), value in np.ndenumerate(values):
            colour = "white" if shades.norm(value) > 0.6 else "black"
            ax.text(column, row, f"{value:z.{digits}f}", c=colour, size=10, **CENTRED)


def bars(
    ax: Axes, values: Mapping[str, Any], title: str = "", label: str = "{:.0f}", colours: Any = BLUE
) -> None:
    """Horizontal bars, from the top down."""
    lengths = [float("nan") if value is None else float(value) for value in values.values()]
    ax.bar_label(ax.barh(list(values), lengths, color=colours), fmt=label, padding=3, size=10)
    ax.set(title=title, xmargin=0.25)
    ax.invert_yaxis()


def polygon(
    ax: Axes, names: Sequence[str], edges: Mapping[Pair, tuple[str, Any]], title: str = ""
) -> np.ndarray:
    """People on a circle. edges gives a pair's text and colour; an orange one is dashed."""
    angles = np.pi / 2 + 2 * np.pi * np.arange(len(names)) / len(names)
    at = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    for pair, (text, colour) in edges.items():
        ends = at[list(pair)]
        ax.plot(*ends.T, color=colour, lw=2, ls="--" if colour is ORANGE else "-")
        if text:
            x, y = ends.mean(0)
            ax.text(x, y, text, c=colour, size=10, bbox=ON_WHITE, **CENTRED)
    for name, (x, y) in zip(names, at):
        if name.isdigit():
            draw_badge(ax, int(name), x, y)
        else:
            ax.text(x, y, name, c="w", bbox={"boxstyle": "circle", "fc": "#222222"}, **CENTRED)
    ax.set(title=title, aspect="equal", xlim=(-1.3, 1.3), ylim=(at[:, 1].min() - 0.3, 1.3))
    ax.set_axis_off()
    return at


# --------------------------------------------------------------------------------------------------
# Scenes
# --------------------------------------------------------------------------------------------------


def people(
    ax: Axes, scene: Scene, title: str = "", only: Sequence[int] | None = None
) -> np.ndarray:
    """The picture, with a number and a box for each person. Gives all the boxes, in pixels."""
    picture = photos.to_draw(scene)
    boxes = scene.open()[1] * np.tile(picture.size, 2)
    ax.imshow(picture, extent=(0, picture.width, picture.height, 0))
    for person in range(len(boxes)) if only is None else only:
        x1, y1, x2, y2 = boxes[person]
        style = outline_style(person, 1.2)
        ax.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, zorder=3, **style))
        draw_badge(ax, person, (x1 + x2) / 2, y1 - 0.03 * picture.height, size=9)
    if lesson.MODE == "save" and scene.name in EXAMPLES:
        note = "(a sketch: run the cell)"
        ax.text(0.5, -0.01, note, transform=ax.transAxes, ha="center", va="top", size=9, c="0.4")
    ax.set_title(title, parse_math=False)
    ax.set_axis_off()
    return boxes


def view(ax: Axes, pixels: torch.Tensor, boxes: torch.Tensor, title: str) -> None:
    """A batch's image, (3, height, width), with its boxes as fractions."""
    picture = to_pil_image(pixels)
    corners = [tuple(box) for box in (boxes * torch.tensor(2 * picture.size)).tolist()]
    people(ax, Scene(title, lambda: picture, corners), title)


def relations(
    ax: Axes, scene: Scene, classes: Sequence[str], answers: Any = None, title: str = ""
) -> None:
    """A scene over a named bracket for each related pair: its label, or one of these answers."""
    boxes = people(ax, scene, title)
    shown = scene.labels if answers is None else dict(zip(scene.pairs, answers.tolist()))
    middles = (boxes[:, 0] + boxes[:, 2]) / 2
    _, width, bottom, _ = ax.images[0].get_extent()
    step = 0.06 * max(width, 1.3 * bottom)
    related = [pair for pair, c in shown.items() if classes[c] != "no relation"]
    reached: list[float] = []  # how far to the right each row of brackets is taken
    for pair in sorted(related, key=lambda pair: (pair[1] - pair[0], pair)):
        left, right = sorted(middles[list(pair)])
        row = next((n for n, x in enumerate(reached) if x <= left), len(reached))
        reached[row : row + 1] = [right]
        y = bottom + step * (row + 1)
        xs = [left + 1, left + 1, right - 1, right - 1]
        ax.plot(xs, [y - 0.7 * step, y, y, y - 0.7 * step], c="0.25", lw=1)
        ax.text((left + right) / 2, y, classes[shown[pair]], size=10, bbox=ON_WHITE, **CENTRED)
    ax.set_ylim(bottom + step * (max(2, len(reached)) + 0.6), 0)
    ax.set_anchor("N")


def answers(scene: Scene, classes: Sequence[str], probabilities: Any, title: str = "") -> None:
    """A photo beside its graph, whose edges are each pair's likeliest relation."""
    left, right = panels(2, height=3.4, width_ratios=[1.3, 1])
    people(left, scene, scene.name)
    colours, edges = class_colours(classes), {}
    few = len(scene.boxes) <= 3
    for pair, p in zip(combinations(range(len(scene.boxes)), 2), np.asarray(probabilities)):
        best = int(p.argmax())
        if few or classes[best] != "no relation":
            edges[pair] = f"{classes[best]}\n{percent(p[best])}" if few else "", colours[best]
    polygon(right, [str(n) for n in range(len(scene.boxes))], edges, title)
    if not few:
        for c in np.unique(np.asarray(probabilities).argmax(1)):
            if classes[c] != "no relation":
                right.plot([], [], c=colours[c], lw=2, label=classes[c])
        right.legend(loc="center left", bbox_to_anchor=(1, 0.5), title="no line:\nno relation")
    plt.show()


def attention(
    ax: Axes, scene: Scene, weights: Any, title: str = "", only: Sequence[int] = ()
) -> None:
    """Weights over a square grid of patches, (L,), as a heatmap in which yellow is high."""
    people(ax, scene, title, only)
    draw_heatmap(ax, torch.as_tensor(weights).detach().numpy())


def two_hop_paths(ax: Axes, scene: Scene, j: int, i: int, beta: Any, title: str = "") -> None:
    """The edge j -> i, dashed, and its two-hop path through each k, as thick as beta[k]."""
    boxes = people(ax, scene, title)
    x1, y1, x2, y2 = boxes.T
    at = np.stack([(x1 + x2) / 2, 0.65 * y1 + 0.35 * y2], axis=1)  # above the toy world's badges

    def arrow(a: int, b: int, bend: float, **style: Any) -> None:
        bend *= np.sign(at[b, 0] - at[a, 0])
        curve = {"connectionstyle": f"arc3,rad={bend}", "arrowstyle": "-|>", "mutation_scale": 12}
        ax.add_patch(FancyArrowPatch(at[a], at[b], zorder=4, **curve, **style))

    arrow(j, i, 0.75, color=ORANGE, lw=2, ls="--", path_effects=OUTLINE)
    for k in set(range(len(boxes))) - {i, j}:
        weight = float(beta[k])
        for a, b in (j, k), (k, i):
            width = 0.5 + 6 * weight
            outline = [withStroke(linewidth=width + 2, foreground="white")]  # for dark photos
            if weight >= 0.01:
                arrow(a, b, -0.25, color=BLUE, lw=width, path_effects=outline)
        x, y = at[k, 0], boxes[k, 3]
        ax.text(x, y, f"{weight:.2f}", size=10, bbox=ON_WHITE, zorder=6, **CENTRED)


def graph_on_photo(scene: Scene, classes: Sequence[str], probabilities: np.ndarray) -> None:
    """A line between each two people who are related, named if there are only a few."""
    ax = panels(width=7.5, height=5.2)
    boxes = people(ax, scene)
    at = (boxes[:, :2] + boxes[:, 2:]) / 2
    colours = class_colours(classes)
    lines = {}
    for pair, p in zip(scene.pairs, probabilities):
        best = int(p.argmax())
        if classes[best] == "no relation":
            continue
        ends = at[list(pair)]
        # Bowed, so that the lines of people who stand in a row do not hide each other.
        middle = ends.mean(0) + [0, 0.25 * abs(ends[1, 0] - ends[0, 0])]
        t = np.linspace(0, 1, 21)[:, None]
        curve = (1 - t) ** 2 * ends[0] + 2 * t * (1 - t) * middle + t**2 * ends[1]
        style = {"c": colours[best], "lw": 3, "path_effects": OUTLINE, "zorder": 4}
        [lines[classes[best]]] = ax.plot(*curve.T, "o-", markevery=[0, 20], **style)
        if len(boxes) <= 4:
            ax.text(*curve[10], f"{percent(p[best])}", size=10, bbox=ON_WHITE, zorder=5, **CENTRED)
    if lines:
        ax.legend(lines.values(), lines, loc="upper left", bbox_to_anchor=(1, 1))
    plt.show()


def differences(estimates: Mapping[str, Estimate]) -> None:
    ax = panels(width=8, height=1.1 + 0.35 * len(estimates))
    ax.axvline(0, color="0.3", lw=1)
    plot_estimates(ax, list(estimates.values()), "difference in mAP, with its 95% interval")
    label_rows(ax, list(estimates))
    plt.show()


def claims(rows: Sequence[Mapping[str, str]]) -> None:
    """Rows of docs/results.md's table of claims, whose cells read "+1.0 (-2.0 to +4.0)"."""
    axes = panels(2, width=10.5, height=1.2 + 0.3 * len(rows), sharey=True)
    for n, (ax, level) in enumerate(zip(axes, ["coarse", "fine"])):
        estimates, theirs = [], []
        for row in rows:
            value, low, high = map(float, re.findall(r"[-+][\d.]+", row[level]))
            estimates.append(Estimate(value, low, high, covers_seeds="*" not in row[level]))
            papers = re.findall(r"[-+][\d.]+", row["the papers'"])
            theirs.append(float(papers[n]) if papers else None)
        ax.axvline(0, color="0.3", lw=1)
        plot_estimates(ax, estimates, f"difference in points, {level} level")
        plot_papers(ax, theirs, "the papers', on all of PISC")
    label_rows(axes[0], [row["claim"] for row in rows])
    add_legend(axes[0].figure)
    plt.show()
