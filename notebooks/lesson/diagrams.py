"""A diagram for each model and each mechanism."""

from collections.abc import Collection, Mapping

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from lesson import plots
from lesson.plots import BLUE, CENTRED, GREEN, ON_WHITE, ORANGE

Parts = Mapping[str, tuple[float, float, str]]  # by name: column, row and caption


def chart(parts: Parts, chains: str, lit: Collection[str], title: str, height: float) -> None:
    """Boxes and arrows. chains is "a b c, d e": arrows from a to b to c, and from d to e."""
    ax = plots.panels(width=10.5, height=height)
    boxes = {}
    for name, (x, y, caption) in parts.items():
        face, ink = (BLUE, "white") if name in lit else ("#eef0f2", "#333333")
        frame = {"boxstyle": "round,pad=0.4", "fc": face, "ec": "none"}
        boxes[name] = ax.text(x, y, caption, c=ink, size=10, bbox=frame, **CENTRED)
    for chain in chains.split(", "):
        names = chain.split()
        for a, b in zip(names, names[1:]):
            ends = {"patchA": boxes[a].get_bbox_patch(), "patchB": boxes[b].get_bbox_patch()}
            arrow = {"arrowstyle": "-|>", "color": "0.45", **ends}
            ax.annotate("", parts[b][:2], parts[a][:2], arrowprops=arrow)
    xs, ys, _ = zip(*parts.values())
    ax.set(xlim=(min(xs) - 0.5, max(xs) + 0.5), ylim=(min(ys) - 0.4, max(ys) + 0.4))
    ax.set_title(title, loc="left")
    ax.set_axis_off()
    plt.show()


# --------------------------------------------------------------------------------------------------
# Whole models, with a lesson's parts lit
# --------------------------------------------------------------------------------------------------


def trgat(*lit: str) -> None:
    parts = {
        "photo": (0, 0.5, "photo\nand boxes"),
        "backbone": (1, 0.5, "CNN and\npyramid"),
        "nodes": (2, 1, "nodes\nEq. 1, 2"),
        "edges": (2, 0, "edges\nEq. 3"),
        "attention": (3, 0.5, "node and edge\nattention, Eq. 4-6"),
        "triangles": (4, 0, "triangles\nEq. 7, 8"),
        "contrast": (5, 1, "node contrast\nEq. 10, 11"),
        "classifier": (5, 0, "classifier, focal\nloss, Eq. 9"),
    }
    chains = (
        "photo backbone nodes attention contrast, backbone edges attention triangles classifier"
    )
    chart(parts, chains, lit, "TRGAT; this lesson's parts are blue", 1.9)


def consor(*lit: str) -> None:
    parts = {
        "photo": (0, 1, "photo\nand boxes"),
        "clip": (1, 1, "frozen CLIP\nimage encoder"),
        "side": (2, 1, "side adapter\nEq. 1, 2, 5"),
        "people": (3, 1, "people\nEq. 7-9"),
        "context": (4, 1, "context\nEq. 10-12"),
        "prompts": (1, 0, "words and\nsocial prompts"),
        "text": (2, 0, "frozen CLIP\ntext encoder"),
        "text_side": (3, 0, "same adapter\nEq. 3, 4, 6"),
        "contrast": (5, 0, "compare\nEq. 13, 14"),
    }
    chains = "photo clip side people context contrast, clip prompts text text_side contrast"
    chart(parts, chains, lit, "ConSoR; this lesson's parts are blue", 1.9)


def probe() -> None:
    parts = {
        "photo": (0, 0.5, "photo\nand boxes"),
        "clip": (1, 1.4, "frozen CLIP"),
        "embedding": (2, 1.8, "the image\nembedding"),
        "pool": (2, 0.9, "three layers,\npooled in boxes"),
        "geometry": (2, 0, "box\ngeometry"),
        "probe": (3, 0.6, "linear\nprobe"),
        "names": (3, 1.8, "zero-shot\nclass names"),
        "sum": (4, 1.2, "sum:\nthe logits"),
    }
    chains = (
        "photo clip pool probe sum, photo geometry probe, clip embedding names sum, embedding probe"
    )
    chart(parts, chains, ["probe"], "socrel; only the blue part is trained", 2.5)


# --------------------------------------------------------------------------------------------------
# Mechanisms
# --------------------------------------------------------------------------------------------------


def attention() -> None:
    parts = {
        "query": (0, 2, "one query\nwhat it looks for"),
        "keys": (0, 1, "m keys\nwhat it is matched with"),
        "values": (0, 0, "m values\nwhat each passes on"),
        "scores": (1, 1.5, "m scores\nquery · key"),
        "weights": (2, 1.5, "m weights\nsoftmax"),
        "sum": (3, 0, "weighted sum\nof the values"),
    }
    chains = "query scores weights sum, keys scores, values sum"
    chart(parts, chains, ["scores", "weights", "sum"], "Attention", 2.4)


def pyramid() -> None:
    parts = {"photo": (0, 1, "photo"), "out": (0, 0, "3 × 3 convolution:\nthe feature map")}
    for n, size in enumerate(["fine", "middle", "coarse"], start=1):
        parts[f"c{n}"] = n, 1, f"CNN level {n - 1}\n{size}"
        parts[f"m{n}"] = n, 0, "1 × 1 convolution" + "\n+ the coarser level" * (n < 3)
    chains = "photo c1 c2 c3 m3 m2 m1 out, c1 m1, c2 m2"
    chart(parts, chains, ["m1", "m2", "m3", "out"], "A feature pyramid", 2)


def transformer_layer() -> None:
    parts = {
        "x": (0, 1, "tokens"),
        "attention": (1, 0, "norm, then attention:\nbetween tokens"),
        "add": (2, 1, "+"),
        "mlp": (3, 0, "norm, then MLP:\neach token by itself"),
        "again": (4, 1, "+"),
        "out": (5, 1, "tokens"),
    }
    chains = "x attention add mlp again out, x add again"
    chart(parts, chains, ["attention", "mlp"], "One transformer layer", 1.9)


def clip() -> None:
    parts = {
        "photo": (0, 1, "photo"),
        "patches": (1, 1, "patches, and\na [CLS] token"),
        "vit": (2, 1, "image encoder\n12 layers"),
        "embedding": (3, 1, "[CLS]: the\nimage embedding"),
        "sentence": (0, 0, "sentence"),
        "tokens": (1, 0, "words, and\nan [EOT] token"),
        "gpt": (2, 0, "text encoder\n12 causal layers"),
        "end": (3, 0, "[EOT]: the\ntext embedding"),
        "cosine": (4, 0.5, "cosine"),
    }
    chains = "photo patches vit embedding cosine, sentence tokens gpt end cosine"
    chart(parts, chains, ["vit", "gpt"], "CLIP", 1.9)


def side_adapter() -> None:
    parts = {"photo": (-1, 1, "photo"), "start": (-1, 0, "own patch\nembedding")}
    for j in range(5):
        parts[f"c{j}"] = 2 * j, 1, f"CLIP\nlayer {3 * j}"
        parts[f"g{j}"] = 2 * j, 0, f"gate {3 * j}\nμ{'₀₁₂₃₄'[j]}"
        parts[f"s{j}"] = 2 * j + 1, 0, f"side[{j}]" if j < 4 else "patches\nout"
    fusions = ", ".join(f"c{j} g{j}" for j in range(5))
    chains = f"photo c0 c1 c2 c3 c4, photo start g0 s0 g1 s1 g2 s2 g3 s3 g4 s4, {fusions}"
    lit = [name for name in parts if name[0] in "gs"]
    chart(
        parts,
        chains,
        lit,
        "The side adapter: grey is frozen, blue learns, and nothing flows back into CLIP",
        2.1,
    )


def decoder() -> None:
    parts = {
        "i": (0, 2.4, "person i"),
        "j": (0, 1.6, "person j"),
        "pair": (1, 2, "the pair\nEq. 9"),
        "patches": (0.5, 0.2, "all the patches:\nkeys and values"),
        "attention": (2, 0.9, "cross-attention:\nthe pair is the query"),
        "add": (3, 2, "+"),
        "mlp": (4, 0.9, "MLP"),
        "again": (5, 2, "+"),
        "out": (6, 2, "the pair, with\nits context"),
    }
    chains = "i pair attention add mlp again out, j pair add again, patches attention"
    chart(parts, chains, ["attention", "mlp"], "The context decoder, Eq. 10", 2.4)


def prefix_tree() -> None:
    parts = {
        "start": (0, 1, "0: [start]"),
        "they": (1, 1, "1: they"),
        "are": (2, 1, "2: are"),
        "friends": (3, 1.6, "3: friends"),
        "end": (4, 1.6, "4: [EOT]"),
        "family": (3, 0.4, "5: family"),
        "again": (4, 0.4, "6: [EOT]"),
    }
    chains = "start they are friends end, are family again"
    chart(
        parts, chains, ["start", "they", "are"], "Two prompts as a tree; blue is computed once", 1.6
    )


def arrow(ax: Axes, ends: np.ndarray, text: str, colour: str, dashed: bool = False) -> None:
    style = {"arrowstyle": "-|>", "color": colour, "lw": 2, "shrinkA": 12, "shrinkB": 12}
    ax.annotate("", ends[1], ends[0], arrowprops=style | {"ls": "--" if dashed else "-"})
    x, y = ends.mean(0)
    ax.text(x, y, text, c=colour, size=11, bbox=ON_WHITE, zorder=4, **CENTRED)


def graph_attention() -> None:
    ax = plots.panels(width=4, height=2.8)
    at = plots.polygon(ax, "ijkm", {}, "i attends to its neighbours, and to itself")
    for n, name in enumerate("jkm", start=1):
        arrow(ax, at[[n, 0]], rf"$\alpha_{{{name}i}}$", BLUE)
    ax.text(0.22, 1.08, r"↺ $\alpha_{ii}$", c=BLUE, size=11)
    plt.show()


def nodes_and_edges() -> None:
    left, right = plots.panels(2, height=2.6)
    at = plots.polygon(left, "ijk", {}, "Eq. 4, 5: a node attends to its incoming edges")
    arrow(left, at[[1, 0]], r"$\alpha_{ji}E_{ji}$", BLUE)
    arrow(left, at[[2, 0]], r"$\alpha_{ki}E_{ki}$", BLUE)
    at = plots.polygon(right, "ijk", {}, "Eq. 6: an edge is updated from its endpoints")
    arrow(right, at[[1, 0]], r"$E_{ji}$", ORANGE, dashed=True)
    right.text(0.2, 0.95, r"$\alpha_{ji}N_i$", c=BLUE, size=11)
    right.text(-0.68, -0.56, r"$\alpha_{ij}N_j$", c=BLUE, size=11)
    plt.show()


def two_hop_paths() -> None:
    ax = plots.panels(width=7, height=3.3)
    at = plots.polygon(ax, "kjmi", {}, "Eq. 7, 8: the edge j → i attends to its two-hop paths")
    arrow(ax, at[[1, 3]], r"$E'_{ji}$", ORANGE, dashed=True)
    for n, third, colour in (0, "k", BLUE), (2, "m", GREEN):
        arrow(ax, at[[1, n]], f"$E'_{{j{third}}}$", colour)
        arrow(ax, at[[n, 3]], f"$E'_{{{third}i}}$", colour)
        text = rf"this path's weight is $\beta_{{j{third}i}}$"
        ax.text(0.25, 1.05 * at[n, 1], text, c=colour, size=10, va="center")
    ax.text(1.25, 0, "the weights add up to 1", c="0.3", size=10, va="center")
    plt.show()
