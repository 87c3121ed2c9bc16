"""A CSV of pairs whose relations are being filled in. Each change is saved at once, and the lines
that it does not touch keep their text."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from socrel_kit.data.csv_rows import as_header, read_csv_rows, records
from socrel_kit.data.scenes import Box
from socrel_kit.data.tables import ReaderRules, Row, decimal_marks, match_boxes, parse_row
from socrel_kit.util.errors import UserError
from socrel_kit.util.files import atomic_write, escape_formula, read_text

RULES = ReaderRules()
Key = tuple[str, frozenset[Box]]  # a pair: its photo as typed, and its two boxes


@dataclass
class Line:
    """One row of the file."""

    text: str
    cells: list[str]
    header: list[str]  # the last one above it
    row: Row | None = None  # if it holds a pair
    is_dropped: bool = False

    def probabilities(self) -> dict[int, float]:
        """By column: the numbers from 0 to 1 that follow the column predicted."""
        found = {}
        first = (
            self.header.index("predicted") + 1 if "predicted" in self.header else len(self.cells)
        )
        for column, cell in enumerate(self.cells[first:], first):
            with suppress(ValueError):
                found[column] = float(cell.replace(",", "."))
        return {column: p for column, p in found.items() if 0 <= p <= 1}


@dataclass
class TablePair:
    relation: str = ""
    confidence: float = 1  # a model's highest probability for it
    lines: list[Line] = field(default_factory=list)  # a pair may be listed in both orders


class LabelTable:
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise UserError(f"{path}: no such table. Make one with predict.py PHOTOS --csv {path}")
        self.path = path
        self.load()

    def load(self) -> None:
        content, text = self.path.read_bytes(), read_text(self.path)
        rows, delimiter = read_csv_rows(self.path)
        if delimiter == " ":
            raise UserError(f"{self.path} has no header, so it has no relation column to fill in.")
        raw = io.StringIO(text, newline="").readlines()
        starts = dict(records(text, delimiter, self.path))  # each row's cells, by its first line
        lines: dict[str, Line] = {}
        header: list[str] = []
        titles: list[str] = []  # the header as typed
        for (start, cells), end in zip(starts.items(), [*starts, len(raw) + 1][1:]):
            if names := as_header(cells, str(self.path)):
                header, titles = names, cells
            lines[f"line {start}"] = Line("".join(raw[start - 1 : end - 1]), cells, header)
        marks = decimal_marks([named for _, named in rows], delimiter)
        for place, named in rows:
            try:
                lines[place].row = parse_row(place, named, marks, None)
            except UserError as error:
                raise UserError(f"{self.path}, {place}: {error}") from None
        self.content, self.delimiter, self.lines = content, delimiter, list(lines.values())
        columns = lines[rows[-1][0]].probabilities() if rows else {}
        self.model_classes = [RULES.unescape(titles[column]) for column in columns]
        self.find_pairs()

    def find_pairs(self) -> None:
        by_photo = defaultdict(list)
        for line in self.lines:
            if line.row and not line.is_dropped:
                by_photo[line.row.cells["image"]].append((line, line.row))
        self.pairs: dict[Key, TablePair] = {}
        self.people: dict[str, dict[Box, str]] = {}  # each person's name, by photo and box
        for image, lines in by_photo.items():
            person_of = match_boxes([row for _, row in lines], RULES.box_tolerance)
            people = self.people[image] = {}
            for line, row in lines:
                boxes = [person_of[box] for box in row.boxes]
                for box, side in zip(boxes, "ab"):
                    people.setdefault(box, row.cells.get(side) or str(len(people)))
                pair = self.pairs.setdefault((image, frozenset(boxes)), TablePair())
                pair.lines.append(line)
                pair.relation = pair.relation or RULES.unescape(row.relation)
                pair.confidence = max(line.probabilities().values(), default=1)

    def reload_if_edited(self) -> bool:
        is_edited = self.path.read_bytes() != self.content
        if is_edited:
            self.load()
        return is_edited

    def text_of(self, cells: list[str]) -> str:
        text = io.StringIO()
        csv.writer(text, delimiter=self.delimiter).writerow(cells)
        return text.getvalue()

    def save(self) -> None:
        """If this fails, the table is as it was on disk."""
        text = "".join(line.text for line in self.lines if not line.is_dropped)
        try:
            with atomic_write(self.path.resolve()) as temporary:
                temporary.write_bytes(content := text.encode("utf-8-sig"))
                temporary.chmod(self.path.stat().st_mode)
        except OSError:
            self.load()
            raise
        self.content = content

    def label(self, keys: Iterable[Key], relation: str) -> None:
        for key in keys:
            self.pairs[key].relation = relation
            for line in self.pairs[key].lines:
                assert line.row is not None
                line.row.relation = escape_formula(relation)
                line.cells += [""] * (len(line.header) - len(line.cells))
                line.cells[line.header.index("relation")] = line.row.relation
                line.text = self.text_of(line.cells)
        self.save()

    def drop(self, image: str, box: Box) -> list[Line]:
        """Delete every row that has this box. Returns them, for restore."""
        keys = [key for key in self.pairs if key[0] == image and box in key[1]]
        dropped = [line for key in keys for line in self.pairs.pop(key).lines]
        for line in dropped:
            line.is_dropped = True
        del self.people[image][box]
        self.save()
        return dropped

    def restore(self, dropped: list[Line]) -> None:
        for line in dropped:
            line.is_dropped = False
        self.save()
        self.find_pairs()
