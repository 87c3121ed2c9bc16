"""What all figures share: the classes' colours, fonts that can write their names, and saving."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from matplotlib import colormaps, font_manager
from matplotlib.figure import Figure

from socrel_kit.util.errors import note
from socrel_kit.util.files import CREATOR_TAG, atomic_write

CLASS_COLOURS = {  # those of the toy world's badges, so that all pictures agree
    "friends": "#f2a900", "family": "#1b9e55", "couple": "#e0245e", "colleagues": "#2563c9",
    "no relation": "#8a8a8a",
}  # fmt: skip


def class_colours(classes: Sequence[str]) -> list[Any]:
    spare = [*colormaps["Dark2"](range(1, 7)), *colormaps["tab20b"](range(0, 20, 2))]
    return [CLASS_COLOURS.get(name, spare[n % len(spare)]) for n, name in enumerate(classes)]


@cache
def drawable(classes: tuple[str, ...]) -> tuple[list[str], dict[str, Any]]:
    """A user's names as they can be drawn, and the text style to draw them with. It falls back on
    any installed font for a missing letter, and leaves "$5 friends" as typed."""
    fonts, missing = [], {ord(letter) for name in classes for letter in name}
    for font in sorted(font_manager.fontManager.ttflist, key=lambda x: x.name != "DejaVu Sans"):
        is_regular = font.style == "normal" and font.weight == 400  # the face that will be drawn
        if missing and is_regular and not font.name.startswith("Last Resort"):
            found = missing & font_manager.get_font(font.fname).get_charmap().keys()
            fonts += [font.name] if found else []
            missing -= found
    stand_ins = {x: f"class {n}" for n, x in enumerate(classes, 1) if missing & set(map(ord, x))}
    if stand_ins:
        key = ", ".join(f"{stand_in} is {name}" for name, stand_in in stand_ins.items())
        note(f"no installed font has these names' letters (Noto Sans does), so in pictures {key}.")
    names = [stand_ins.get(x, x if len(x) <= 30 else f"{x[:29]}…") for x in classes]
    return names, {"family": fonts, "parse_math": False, "size": 8}


def save_figure(figure: Figure, path: Path) -> None:
    """The file is tagged as ours, so that it may be replaced and is never taken for a photo."""
    path.parent.mkdir(parents=True, exist_ok=True)
    tag: Any = {"metadata": {"Creator": CREATOR_TAG}}
    if path.suffix.lower() in (".jpg", ".jpeg"):
        tag = {"pil_kwargs": {"comment": CREATOR_TAG}}
    with atomic_write(path) as temporary:
        figure.savefig(temporary, dpi=110, bbox_inches="tight", **tag)
