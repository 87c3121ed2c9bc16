"""A photo's predicted relations: as data, and as text that leads with the groups."""

import io
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from socrel_kit.data.scenes import Box, Pair, Scene
from socrel_kit.inference.colours import colour_name
from socrel_kit.inference.groups import MIN_CONFIDENCE, Group, find_groups
from socrel_kit.util.errors import UserError
from socrel_kit.util.files import check_may_draw

if TYPE_CHECKING:
    from matplotlib.figure import Figure

INCOMPLETE = "the detector is unsure of this photo, and has probably missed people"


def percent(probability: float) -> str:
    return f"{min(probability, 0.99):.0%}"  # no guess should read as certain


@dataclass(repr=False)
class Prediction:
    scene: Scene
    classes: list[str]
    probabilities: np.ndarray  # (pairs, C), in the order of scene.pairs
    words: dict[str, list[str]] = field(default_factory=dict)  # of ConSoR's prompts
    attention: np.ndarray | None = None  # (pairs, L): the attention of ConSoR's decoder
    left_out: list[Box] = field(default_factory=list)  # people who were found, but are too small
    incomplete: bool = False  # the detector has probably missed some people
    threshold: float = MIN_CONFIDENCE  # below this probability, an answer is called unsure

    def is_unsure(self, p: np.ndarray) -> bool:
        return bool(p.max() < self.threshold)

    @cached_property
    def groups(self) -> list[Group]:
        return find_groups(self.probabilities, len(self.scene.boxes), self.classes, self.threshold)

    @property
    def alone(self) -> list[int]:
        grouped = {person for group in self.groups for person in group.people}
        return [person for person in range(len(self.scene.boxes)) if person not in grouped]

    def as_dict(self) -> dict[str, Any]:
        def answer(label: int, p: np.ndarray) -> dict[str, Any]:
            by_class = dict(zip(self.classes, p.tolist()))
            unsure = bool(p[label] < self.threshold)
            return {"relation": self.classes[label], "probabilities": by_class, "unsure": unsure}

        pairs = zip(self.scene.pairs, self.probabilities)
        found: dict[str, Any] = {
            "boxes": [list(box) for box in self.scene.boxes],
            "pairs": [{"a": a, "b": b} | answer(p.argmax(), p) for (a, b), p in pairs],
            "groups": [
                {"people": x.people} | answer(x.label, x.probabilities) for x in self.groups
            ],
            "left_out": [list(box) for box in self.left_out],
        }
        if self.incomplete:
            found["incomplete"] = True
        return found | {"words": self.words} if self.words else found

    def group_text(self, group: Group, names: list[str]) -> str:
        p = group.probabilities
        if not group.unsure:
            return f"{names[group.label]}, {percent(p[group.label])}"
        other = f"{names[group.runner_up]}, {percent(p[group.runner_up])}"
        return f"unsure: {names[group.label]}, {percent(p[group.label])}, or {other}"

    def exceptions_text(self, pairs: dict[Pair, np.ndarray], names: list[str]) -> str:
        """The most confident few of the pairs whose class is not that of their group."""
        most_confident = sorted(pairs.items(), key=lambda item: -item[1].max())
        texts = []
        for (a, b), p in most_confident[:3]:
            prefix = "perhaps " if self.is_unsure(p) else ""
            texts.append(f"{a} and {b} {prefix}{names[p.argmax()]}, {percent(p.max())}")
        if len(most_confident) > 3:
            texts.append(f"and {len(most_confident) - 3} more")
        return f"but {'; '.join(texts)}" if texts else ""

    def other_pairs_lines(self, names: list[str]) -> list[str]:
        """What is said of the pairs that share no group: a line for all, and one of exceptions."""
        inside = {pair for group in self.groups for pair in combinations(group.people, 2)}
        across = {x: p for x, p in zip(self.scene.pairs, self.probabilities) if x not in inside}
        if not across:
            return []
        mean = np.mean(list(across.values()), axis=0)
        prefix = "unsure: " if self.is_unsure(mean) else ""
        lines = [
            f"all other pairs: {prefix}{names[mean.argmax()]}, {percent(mean.max())} on average"
        ]
        if others := {pair: p for pair, p in across.items() if p.argmax() != mean.argmax()}:
            lines.append(f"  {self.exceptions_text(others, names)}")
        return lines

    def attention_text(self, pair: int) -> str:
        """The patch that a pair attended to most, as fractions of the photo."""
        assert self.attention is not None
        side = round(self.attention.shape[1] ** 0.5)
        row, column = divmod(int(self.attention[pair].argmax()), side)
        across, down = (column + 0.5) / side, (row + 0.5) / side
        return f"attended most to the patch {across:.0%} across, {down:.0%} down"

    def pair_lines(self) -> list[str]:
        lines = []
        for number, ((a, b), p) in enumerate(zip(self.scene.pairs, self.probabilities)):
            ranked = ", ".join(f"{self.classes[c]} {p[c]:.1%}" for c in np.argsort(-p))
            prefix = "perhaps " if self.is_unsure(p) else ""
            lines.append(f"  {a} and {b}: {prefix}{self.classes[p.argmax()]}  ({ranked})")
            if self.attention is not None:
                lines.append(f"    {self.attention_text(number)}")
        return lines

    def text(self, pairs: bool = False) -> str:
        """The groups, the people and, if asked for or if there are only a few, every pair."""

        def badges(people: list[int]) -> str:
            return ", ".join(f"[{person} {colour_name(person)}]" for person in people)

        count = len(self.scene.boxes)
        people = f"{count} {'person' if count == 1 else 'people'}"
        lines = [f"{self.scene.name}: {'at least ' if self.incomplete else ''}{people}"]
        if count == 0:
            return f"{self.scene.name}: the detector found nobody. If it missed people, use --box."
        if self.left_out:
            lines[0] += f" ({len(self.left_out)} more left out as too small; --everyone keeps them)"
        if self.incomplete:
            lines.append(f"  {INCOMPLETE}; crop it, or use --box")
        elif count == 1:
            lines[0] += ". A relation needs two, so there is none to tell."
        if count == 1:
            return "\n".join(lines)
        for group in self.groups:
            lines.append(f"  {badges(group.people)}: {self.group_text(group, self.classes)}")
            if group.exceptions:
                lines.append(f"    {self.exceptions_text(group.exceptions, self.classes)}")
        if self.alone:
            lines.append(f"  with nobody: {badges(self.alone)}")
        lines += [f"  {line}" for line in self.other_pairs_lines(self.classes)]
        lines.append("")
        for person, box in enumerate(self.scene.boxes):
            lines.append(f"  person {person}: box {','.join(f'{x:g}' for x in box)}")
        if pairs or count <= 3:
            lines += self.pair_lines()
        else:
            lines.append(f"  --pairs lists all {len(self.probabilities)} pairs")
        lines += [f"  {name} words: {', '.join(words)}" for name, words in self.words.items()]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.text()

    def _repr_png_(self) -> bytes:
        """A notebook shows this picture."""
        content = io.BytesIO()
        self.draw().savefig(content, format="png", dpi=80, bbox_inches="tight", facecolor="white")
        return content.getvalue()

    def draw(self, path: str | Path | None = None) -> "Figure":
        """The numbered photo over a row for each group and, for ConSoR, its attention."""
        from socrel_kit.inference.draw import Card, draw_people  # matplotlib is slow to import
        from socrel_kit.util.figures import class_colours, drawable, save_figure

        if path:
            check_drawing(Path(path), self.scene.source)
        (names, style), colours = drawable(tuple(self.classes)), class_colours(self.classes)
        cards = []
        for x in self.groups:
            texts = self.group_text(x, names), self.exceptions_text(x.exceptions, names)
            cards.append(Card(x.people, *texts, colours[x.label], x.unsure))
        if self.alone:
            cards.append(Card(self.alone, "with nobody" if self.scene.pairs else "only one person"))
        notes = self.other_pairs_lines(names)
        if self.left_out:
            notes.append(f"{len(self.left_out)} more left out as too small (thin dotted boxes)")
        if self.incomplete:
            notes.append(INCOMPLETE)
        if self.words:
            notes.append(f"prompt words: {'; '.join(', '.join(x) for x in self.words.values())}")
        attention = {}
        if self.attention is not None:
            for n in np.argsort(-self.probabilities.max(1))[:3]:
                a, b = self.scene.pairs[n]
                relation = names[self.probabilities[n].argmax()]
                attention[f"{a} and {b}: {relation}"] = self.attention[n]
        figure = draw_people(self.scene, cards, self.left_out, notes, attention, style)
        if path:
            save_figure(figure, Path(path))
        return figure


def check_drawing(path: Path, photo: object) -> None:
    if isinstance(photo, Path) and path.resolve() == photo.resolve():
        raise UserError(f"{path} is the photo itself. Draw to another file.")
    check_may_draw(path)
