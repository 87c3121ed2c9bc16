"""A photo's predicted relations: as data, and as text that leads with the groups."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from socrel_kit.errors import UserError
from socrel_kit.files import check_may_draw
from socrel_kit.groups import SURE, Group, find_groups
from socrel_kit.palette import colour_name
from socrel_kit.scenes import Box, Pair, Scene

if TYPE_CHECKING:
    from matplotlib.figure import Figure

INCOMPLETE = "the detector is unsure of this photo, and has probably missed people"


def percent(probability: float) -> str:
    return f"{min(probability, 0.99):.0%}"  # no guess should read as certain


@dataclass
class Prediction:
    scene: Scene
    classes: list[str]
    probabilities: np.ndarray  # (pairs, C), in the order of scene.pairs
    words: dict[str, list[str]] = field(default_factory=dict)  # of ConSoR's prompts
    attention: np.ndarray | None = None  # (pairs, L): where ConSoR's decoder looked
    left_out: list[Box] = field(default_factory=list)  # people who were found, but are minor
    incomplete: bool = False  # the detector has probably missed some people

    @cached_property
    def groups(self) -> list[Group]:
        return find_groups(self.probabilities, len(self.scene.boxes), self.classes)

    @property
    def alone(self) -> list[int]:
        grouped = {person for group in self.groups for person in group.people}
        return [person for person in range(len(self.scene.boxes)) if person not in grouped]

    def as_dict(self) -> dict[str, Any]:
        def answer(label: int, p: np.ndarray) -> dict[str, Any]:
            chances = dict(zip(self.classes, p.tolist()))
            return {"relation": self.classes[label], "probabilities": chances}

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

    def verdict(self, group: Group, names: list[str]) -> str:
        p = group.probabilities
        if not group.doubtful:
            return f"{names[group.label]}, {percent(p[group.label])}"
        other = f"{names[group.runner_up]}, {percent(p[group.runner_up])}"
        return f"unsure: {names[group.label]}, {percent(p[group.label])}, or {other}"

    def verdicts_of_pairs(self, pairs: dict[Pair, np.ndarray], names: list[str]) -> str:
        """The surest few of the pairs that go against what was said of their groups."""
        surest = sorted(pairs.items(), key=lambda item: -item[1].max())
        texts = []
        for (a, b), p in surest[:3]:
            doubt = "" if p.max() >= SURE else "perhaps "
            texts.append(f"{a} and {b} {doubt}{names[p.argmax()]}, {percent(p.max())}")
        if len(surest) > 3:
            texts.append(f"and {len(surest) - 3} more")
        return f"but {'; '.join(texts)}" if texts else ""

    def between_groups(self, names: list[str]) -> list[str]:
        """What is said of the pairs that share no group: a line for all, and one of exceptions."""
        inside = {pair for group in self.groups for pair in combinations(group.people, 2)}
        across = {x: p for x, p in zip(self.scene.pairs, self.probabilities) if x not in inside}
        if not across:
            return []
        mean = np.mean(list(across.values()), axis=0)
        doubt = "" if mean.max() >= SURE else "unsure: "
        lines = [
            f"all other pairs: {doubt}{names[mean.argmax()]}, {percent(mean.max())} on average"
        ]
        if others := {pair: p for pair, p in across.items() if p.argmax() != mean.argmax()}:
            lines.append(f"  {self.verdicts_of_pairs(others, names)}")
        return lines

    def looked_at(self, pair: int) -> str:
        """The patch that a pair attended to most, as shares of the photo."""
        assert self.attention is not None
        side = round(self.attention.shape[1] ** 0.5)
        row, column = divmod(int(self.attention[pair].argmax()), side)
        return f"looked most at {(column + 0.5) / side:.0%} across, {(row + 0.5) / side:.0%} down"

    def pair_lines(self) -> list[str]:
        lines = []
        for number, ((a, b), p) in enumerate(zip(self.scene.pairs, self.probabilities)):
            ranked = ", ".join(f"{self.classes[c]} {p[c]:.1%}" for c in np.argsort(-p))
            lines.append(f"  {a} and {b}: {self.classes[p.argmax()]}  ({ranked})")
            if self.attention is not None:
                lines.append(f"    {self.looked_at(number)}")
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
            lines.append(f"  {badges(group.people)}: {self.verdict(group, self.classes)}")
            if group.exceptions:
                lines.append(f"    {self.verdicts_of_pairs(group.exceptions, self.classes)}")
        if self.alone:
            lines.append(f"  with nobody: {badges(self.alone)}")
        lines += [f"  {line}" for line in self.between_groups(self.classes)]
        lines.append("")
        for person, box in enumerate(self.scene.boxes):
            lines.append(f"  person {person}: box {','.join(f'{x:g}' for x in box)}")
        if pairs or count <= 3:
            lines += self.pair_lines()
        else:
            lines.append(f"  --pairs lists all {len(self.probabilities)} pairs")
        lines += [f"  {name} words: {', '.join(words)}" for name, words in self.words.items()]
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.text()

    def draw(self, path: str | Path | None = None) -> "Figure":
        """The numbered photo over a row for each group and, for ConSoR, where it looked."""
        from socrel_kit import drawing, portraits  # slow to import, and needed only here

        if path:
            check_drawing(Path(path), self.scene)
        names, lettering = drawing.lettering(tuple(self.classes))
        colours = drawing.colours(self.classes)
        cards = [
            portraits.Card(
                x.people,
                self.verdict(x, names),
                self.verdicts_of_pairs(x.exceptions, names),
                colours[x.label],
                x.doubtful,
            )
            for x in self.groups
        ]
        if self.alone:
            cards.append(
                portraits.Card(self.alone, "with nobody" if self.scene.pairs else "only one person")
            )
        notes = self.between_groups(names)
        if self.left_out:
            notes.append(f"{len(self.left_out)} more left out as too small (thin dotted boxes)")
        if self.incomplete:
            notes.append(INCOMPLETE)
        if self.words:
            notes.append(f"prompt words: {'; '.join(', '.join(x) for x in self.words.values())}")
        looks = {}
        if self.attention is not None:
            for n in np.argsort(-self.probabilities.max(1))[:3]:
                a, b = self.scene.pairs[n]
                looks[f"{a} and {b}: {names[self.probabilities[n].argmax()]}"] = self.attention[n]
        figure = portraits.numbered(self.scene, cards, self.left_out, notes, looks, lettering)
        if path:
            drawing.save(figure, Path(path))
        return figure


def check_drawing(path: Path, scene: Scene) -> None:
    if isinstance(scene.source, Path) and path.resolve() == scene.source.resolve():
        raise UserError(f"{path} is the photo itself. Draw to another file.")
    check_may_draw(path)
