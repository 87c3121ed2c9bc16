"""A table's text, as spreadsheets and people write it -> rows of named cells."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from socrel_kit.util.errors import UserError
from socrel_kit.util.files import normalise_text, read_text

CORNERS = [f"{person}_{corner}" for person in "ab" for corner in ("x1", "y1", "x2", "y2")]
COLUMNS = ["image", *CORNERS, "relation"]
SURPLUS = "beyond the header"  # the key of a row's surplus cells; no column's name has a space
NUMBER = re.compile(r"[\s\"]*[-\N{MINUS SIGN}]?[\d.,]+[\s\"]*")

Cells = dict[str, str]  # by column
Rows = list[tuple[str, Cells]]  # each with its place, such as "line 5"
PhotoFinder = Callable[[str], Path]  # a photo's path as typed -> its file


def has_boxes(cells: list[str]) -> bool:
    return sum(bool(NUMBER.fullmatch(cell)) for cell in cells) >= len(CORNERS)


def records(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line and its cells. A quoted cell may span lines, but not swallow rows."""
    lines = io.StringIO(text, newline="").readlines()
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    start = 0
    open_quote = 'a quotation mark (") opens a cell and is never closed. Close it, or delete it.'
    try:
        for cells in reader:
            first, *more = lines[start : reader.line_num]
            swallowed = sum(has_boxes(line.split(delimiter)) for line in more)
            if swallowed and swallowed + has_boxes(first.split(delimiter)) > has_boxes(cells):
                raise UserError(f"{path}, line {start + 1}: {open_quote}")
            yield start + 1, cells
            start = reader.line_num
    except csv.Error as error:  # the cell grew past the csv module's limit
        raise UserError(f"{path}, line {start + 1}: {open_quote} ({error})") from None


def column_name(title: str) -> str:
    return re.sub("[ -]", "_", normalise_text(title))


def as_header(cells: list[str], where: str) -> list[str] | None:
    """The columns' names, or None if this row is no header."""
    header = [column_name(cell) for cell in cells]
    if len(set(header) & set(COLUMNS)) < 3:
        return None
    wrong = [f"no column {name}" for name in COLUMNS if name not in header]
    wrong += [f"two columns {name}" for name in [*COLUMNS, "split"] if header.count(name) > 1]
    if wrong:
        raise UserError(
            f"{where}: {', '.join(wrong)}. The header needs {','.join(COLUMNS)} and may have split."
        )
    return header


def rows_below_header(text: str, delimiter: str, path: Path) -> Rows | None:
    """The rows below the header, or None if this delimiter shows no header."""
    header, rows, above = None, [], []
    for line, row in records(text, delimiter, path):
        if names := as_header(row, f"{path}, line {line}"):
            header = names  # it may come again, and in another order, where two files were joined
        elif header:
            cells = dict(zip(header, [cell.strip() for cell in row] + [""] * len(header)))
            if any(cells[name] for name in COLUMNS):
                rows.append(
                    (f"line {line}", cells | {SURPLUS: "".join(row[len(header) :]).strip()})
                )
        elif has_boxes(row):  # anything else above the header is a title
            above.append(line)
    if header and above:
        raise UserError(f"{path}, line {above[0]}: a row above the header. Move the header up.")
    return rows if header else None


def read_csv_rows(path: Path) -> tuple[Rows, str]:
    """The rows of a CSV or of a headerless pair list, and the delimiter that was found."""
    text = read_text(path)
    for delimiter in ",;\t":
        if (rows := rows_below_header(text, delimiter, path)) is not None:
            return rows, delimiter
    lines = {n: line.strip() for n, line in enumerate(text.splitlines(), 1) if line.strip()}
    first_lines = [line[:999] for line in list(lines.values())[:5]]
    if any(re.fullmatch(r".+(\s+-?[\d.]+){8}\s+\S+", line) for line in first_lines):
        cells = {n: line.rsplit(maxsplit=9) + [""] * 9 for n, line in lines.items()}
        return [(f"line {n}", dict(zip(COLUMNS, row))) for n, row in cells.items()], " "
    raise UserError(
        f"{path}: found no header. The file must be UTF-8 text with the columns "
        f"{','.join(COLUMNS)},\nor with lines of the form: photo x1 y1 x2 y2 x1 y1 x2 y2 label"
    )
