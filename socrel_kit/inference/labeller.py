"""A widget for JupyterLab that fills in a table's relations, one click for each pair or group.

from socrel_kit.inference.labeller import Labeller
Labeller("pairs.csv", classes=["friends", "family", "no relation"])
"""

import html
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import combinations, islice
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from socrel_kit.data.scenes import Box
from socrel_kit.data.tables import ReaderRules, photo_finder
from socrel_kit.inference.highlight import HEIGHT, draw_highlighted, read_small
from socrel_kit.inference.label_table import Key, LabelTable, Line
from socrel_kit.util.errors import UserError

WRAP = {"flex_flow": "row wrap", "align_items": "center"}


@dataclass
class Step:
    """A question: a pair, and the people who are highlighted with it."""

    key: Key
    people: set[Box]
    answered: set[Key] = field(default_factory=set)  # the pairs that it labelled
    dropped: list[Line] = field(default_factory=list)  # the rows that it deleted


class Labeller(widgets.VBox):
    """classes are by default those in the table, and root is where its photos are. A model's guess
    is never shown, because people tend to agree with one."""

    def __init__(
        self,
        table: str | Path,
        classes: Sequence[str] | None = None,
        root: str | Path | None = None,
        least_certain_first: bool = False,
    ) -> None:
        self.table = LabelTable(Path(table))
        used = [pair.relation for pair in self.table.pairs.values() if pair.relation]
        names = classes or self.table.model_classes + used
        if isinstance(names, str) or not names or not all(name.strip() for name in names):
            raise UserError('name your classes, as in Labeller(table, ["friends", "family"]).')
        self.classes = list({ReaderRules().class_key(name): name for name in names}.values())
        self.find = photo_finder([*([Path(root)] if root else []), Path(table).parent])
        # A thread decodes the next photo while this one is looked at.
        pool = ThreadPoolExecutor(1)
        self.read = lru_cache(8)(lambda path: pool.submit(read_small, path))
        self.history: list[Step] = []

        self.picture = widgets.Image(format="jpeg", layout={"height": f"{HEIGHT}px"})
        self.picture.layout.object_fit, self.picture.layout.object_position = "contain", "left"
        self.status, self.message = widgets.HTML(), widgets.HTML()
        self.answers = [self.button(x, partial(self.answer, x)) for x in self.classes]
        self.person_buttons: list[widgets.Button] = []
        self.people_row = widgets.HBox(layout=WRAP)
        self.hint = widgets.HTML("Highlighted people:")
        self.everyone = self.button("Everyone", self.select_everyone)
        self.back_button = self.button("Back", self.back, icon="arrow-left")
        self.skip_button = self.button("Skip", self.skip, icon="arrow-right")
        self.drop_button = self.button("Not a person", self.drop, icon="trash")
        self.drop_button.tooltip = "Highlight only that box, then click here to delete its rows"
        has_guesses = bool(self.table.model_classes)
        self.by_certainty = widgets.Checkbox(
            value=least_certain_first and has_guesses,
            description="Least certain first",
            disabled=not has_guesses,
            indent=False,
        )
        self.by_certainty.observe(lambda _: self.act(self.restart), "value")
        others = [self.back_button, self.skip_button, self.drop_button, self.by_certainty]
        rows = [widgets.HBox(x, layout=WRAP) for x in (self.answers, others)]
        super().__init__(
            [self.status, self.picture, rows[0], self.people_row, rows[1], self.message]
        )
        self.step: Step | None = None
        self.act(self.restart)

    def __repr__(self) -> str:
        return f"Labeller({str(self.table.path)!r})"

    def button(self, text: str, action: Callable[[], Any], icon: str = "") -> widgets.Button:
        button = widgets.Button(description=text, icon=icon, layout={"width": "auto"})
        button.layout.min_width = "3em"
        button.on_click(lambda _: self.act(action))
        return button

    def act(self, action: Callable[[], Any]) -> None:
        """Carry out a click. JupyterLab would hide an exception, so it is shown as a message."""
        self.notes: list[str] = []
        try:
            shown = self.table.pairs.get(self.step.key) if self.step else None
            if self.table.reload_if_edited():
                self.notes.append(
                    f"{self.table.path.name} was edited elsewhere, and is read again."
                )
                self.history = [x for x in self.history if not x.dropped]
                now = self.table.pairs.get(self.step.key) if self.step else None
                if self.step and not (shown and now and now.relation == shown.relation):
                    self.notes.append("That edit changed this pair, so your click was not saved.")
                    action = self.restart
            action()
        except (UserError, OSError) as error:
            self.notes.append(f"Nothing was saved: {error}")
        self.show()

    def order(self) -> list[Key]:
        pairs = self.table.pairs
        if self.by_certainty.value:
            return sorted(pairs, key=lambda key: pairs[key].confidence)
        return list(pairs)

    def unlabelled(self, start: Key | None = None) -> list[Key]:
        """In order from start, and then round to those that were skipped."""
        keys = self.order()
        n = keys.index(start) if start in self.table.pairs else 0
        return [key for key in keys[n:] + keys[:n] if not self.table.pairs[key].relation]

    def go_to_first(self, keys: list[Key]) -> None:
        self.step = Step(keys[0], set(keys[0][1])) if keys else None
        self.upcoming = keys

    def restart(self) -> None:
        """Resume at the last photo that has a label or, if so asked, at the least certain pair."""
        pairs = self.table.pairs
        labelled = [image for (image, _), pair in pairs.items() if pair.relation]
        start = next((key for key in pairs if labelled and key[0] == labelled[-1]), None)
        self.go_to_first(self.unlabelled(None if self.by_certainty.value else start))

    def skip(self) -> None:
        if step := self.step:
            self.history.append(step)
            keys = [key for key in self.unlabelled(step.key) if key != step.key]
            self.go_to_first(keys or self.unlabelled())

    def highlighted_pairs(self, step: Step) -> set[Key]:
        keys = {(step.key[0], frozenset(boxes)) for boxes in combinations(step.people, 2)}
        return {key for key in keys if key in self.table.pairs}

    def answer(self, relation: str) -> None:
        """Label the highlighted pair. In a larger group, the pairs that have a label keep it."""
        if (step := self.step) is None:
            return
        pairs, keys = self.table.pairs, self.highlighted_pairs(step)
        if len(step.people) > 2:
            keys = {key for key in keys if not pairs[key].relation or key in step.answered}
        if not keys:
            raise UserError("highlight two people, or a group that has an unlabelled pair.")
        self.table.label(keys, relation)
        step.answered |= keys
        self.notes.append(f"Saved {relation} for {len(keys)} pair{'s' * (len(keys) > 1)}.")
        self.history.append(step)
        self.go_to_first(self.unlabelled(step.key))

    def drop(self) -> None:
        if (step := self.step) is None or len(step.people) != 1:
            raise UserError("click the numbers until only that box is highlighted, then try again.")
        keys = self.unlabelled(step.key)
        dropped = self.table.drop(step.key[0], *step.people)
        self.notes.append("Deleted that box's rows. Back brings them back.")
        self.history.append(Step(step.key, set(step.key[1]), dropped=dropped))
        self.go_to_first([key for key in keys if key in self.table.pairs])

    def back(self) -> None:
        """Show the last question again, whose answer stays until another is clicked. Before the
        first question come the pairs that were labelled earlier."""
        if self.history:
            self.step = self.history.pop()
            if self.step.dropped:
                self.table.restore(self.step.dropped)
                self.step.dropped = []
            return
        keys = self.order()
        keys = keys[: keys.index(self.step.key)] if self.step else keys
        if earlier := [key for key in keys if self.table.pairs[key].relation]:
            self.step = Step(earlier[-1], set(earlier[-1][1]))

    def toggle(self, number: int) -> None:
        if self.step:
            self.step.people ^= {list(self.table.people[self.step.key[0]])[number]}

    def select_everyone(self) -> None:
        if self.step:
            self.step.people = set(self.table.people[self.step.key[0]])

    def show(self) -> None:
        pairs = self.table.pairs
        if self.step and self.step.key not in pairs:
            self.restart()
        step, relations = self.step, set()
        status = (
            f"{sum(bool(pair.relation) for pair in pairs.values())} of {len(pairs)} pairs labelled."
        )
        people = self.table.people[step.key[0]] if step else {}
        if step:
            image = step.key[0]
            step.people &= people.keys()
            names = [name for box, name in people.items() if box in step.people]
            status += f" {image}: how are {' and '.join(names) or 'they'} related?"
            relations = {pairs[key].relation for key in self.highlighted_pairs(step)}
            self.show_photo(image, people, step.people)
        else:
            status += f" All are saved in {self.table.path.name}."
        self.picture.layout.display = None if step else "none"
        for button in self.answers:
            button.button_style = "success" if relations == {button.description} else "primary"
        for button in *self.answers, self.skip_button, self.drop_button, self.everyone:
            button.disabled = step is None
        for n in range(len(self.person_buttons), len(people)):
            self.person_buttons.append(self.button("", partial(self.toggle, n)))
        for button, (box, name) in zip(self.person_buttons, people.items()):
            is_highlighted = step is not None and box in step.people
            button.description, button.icon = name, "check" if is_highlighted else ""
            button.button_style = "info" if is_highlighted else ""
        self.people_row.children = [self.hint, *self.person_buttons[: len(people)], self.everyone]
        self.status.value = html.escape(status)
        self.message.value = html.escape(" ".join(self.notes))

    def show_photo(self, image: str, people: dict[Box, str], highlighted: set[Box]) -> None:
        try:
            photo, size = self.read(self.find(image)).result()
            self.picture.value = draw_highlighted(photo, size, people, highlighted)
        except UserError as error:
            self.picture.value = b""  # never the last photo, under this one's question
            self.notes.append(str(error))
        with suppress(UserError):  # it is reported when its turn comes
            for following in islice((name for name, _ in self.upcoming if name != image), 1):
                self.read(self.find(following))
