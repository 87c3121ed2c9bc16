"""The photos that a user names, and the table of predictions that grows as they are read."""

import csv
import glob
import io
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from socrel_kit.data.csv_rows import CORNERS, column_name, read_csv_rows
from socrel_kit.data.downloads import EXAMPLES, fetch_example
from socrel_kit.data.photos import only_photos, photos_below
from socrel_kit.data.scenes import Scene
from socrel_kit.data.tables import SPLIT_COLUMN
from socrel_kit.inference.predictions import Prediction
from socrel_kit.util.errors import UserError, note, raise_problems
from socrel_kit.util.files import escape_formula, write_csv

PAIR_COLUMNS = ["image", "a", "b", "relation", *CORNERS]
UNSURE = "unsure"


def find_photos(names: Sequence[str | Path]) -> list[Path]:
    """Files, folders and examples' names -> each photo once. A Windows shell leaves *.jpg as it
    is, so patterns are expanded here."""
    paths: list[Path] = []
    for path in map(Path, names):
        if not path.exists() and str(path) in EXAMPLES:
            note(f"{path}: {EXAMPLES[str(path)]['credit']}")
            path = fetch_example(str(path))
        paths += [path] if path.exists() else sorted(map(Path, glob.glob(str(path)))) or [path]
    raise_problems([f"{path}: no such photo." for path in paths if not path.exists()])
    files = [str(path) for path in paths if not path.is_dir()]
    named = set(only_photos(files, Path()) if len(paths) > 1 else paths)
    photos: dict[str, Path] = {}
    for path in paths:
        for photo in photos_below(path) if path.is_dir() else named & {path}:
            photos.setdefault(os.path.abspath(photo), photo)
    if not photos:
        raise UserError("none of these files is a photo.")
    return list(photos.values())


def name_in_table(photo: Path, table: Path) -> str:
    """The path from the table's folder, which is how --data looks for a photo."""
    same_drive = photo.absolute().drive == table.absolute().drive
    name = Path(os.path.relpath(photo, table.parent) if same_drive else photo.absolute()).as_posix()
    is_plain = name[0].isalnum() or name.startswith(("../", "/"))
    return name if is_plain else f"./{name}"  # or a spreadsheet might take it for a formula


def pair_rows(scene: Scene, name: str) -> list[list[Any]]:
    """The cells of PAIR_COLUMNS. Boxes are in whole pixels, which no spreadsheet rewrites."""
    return [[name, a, b, "", *map(round, scene.boxes[a] + scene.boxes[b])] for a, b in scene.pairs]


def probability_column(name: str) -> str:
    """A class's own name, unless the reader would take that for another column."""
    key = column_name(name)
    return (
        f"p({name})" if key in (*PAIR_COLUMNS, "predicted") or SPLIT_COLUMN.fullmatch(key) else name
    )


class PredictionTable:
    """A CSV to which rows are only ever appended, so no label in it can be lost.

    A hidden log beside it names the job, and then the photos that gave no row. With that, a
    repeated command goes on where it stopped, and never mixes two models' answers.
    """

    def __init__(self, path: Path, classes: list[str], job: dict[str, Any]) -> None:
        if path.suffix.lower() != ".csv":
            raise UserError(f"cannot write the table to {path}: name a .csv file.")
        self.path, self.log = path, path.with_name(f".{path.name}.log")
        self.header = [*PAIR_COLUMNS, "predicted", *map(probability_column, classes)]
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            self.log.write_text(json.dumps(job) + "\n")
            write_csv(path, [self.header], "utf-8-sig")  # by the BOM, Excel knows that it is UTF-8
        entries = []
        with suppress(OSError, ValueError):
            for line in self.log.read_text().splitlines():
                entries.append(json.loads(line))
        if entries[:1] != [job]:
            raise UserError(
                f"{path} exists, and may hold labels. Only the command that began it can go on "
                "with it, with the same model and options. Name another with --csv."
            )
        self.check_format(whole=True)
        rows, _ = read_csv_rows(path)
        self.done = {cells["image"] for _, cells in rows} | set(entries[1:])

    def check_format(self, whole: bool = False) -> None:
        """A spreadsheet may have saved it with other columns, separators or another encoding."""
        with (
            self.path.open(encoding="utf-8-sig", newline="") as file,
            suppress(ValueError, csv.Error),
        ):
            rows = csv.reader(file)
            if next(rows, None) == list(map(escape_formula, self.header)) and (
                not whole or all(len(row) in (0, len(self.header)) for row in rows)
            ):
                return
        raise UserError(
            f"{self.path} has been saved in another format, or a row of it is incomplete, so no "
            "more can be added. It is unchanged. Name another with --csv."
        )

    def has(self, photo: Path) -> bool:
        return name_in_table(photo, self.path) in self.done

    def add(self, photo: Path, prediction: Prediction) -> None:
        """All of a photo's rows are added, or none."""
        name, text = name_in_table(photo, self.path), io.StringIO()
        rows = pair_rows(prediction.scene, name)
        if not rows:
            with self.log.open("a") as log:
                log.write(json.dumps(name) + "\n")
            return
        for row, p in zip(rows, prediction.probabilities):
            answer = UNSURE if prediction.is_unsure(p) else prediction.classes[p.argmax()]
            csv.writer(text).writerow([*row, escape_formula(answer), *(f"{x:.4f}" for x in p)])
        try:
            content = text.getvalue().encode()
        except UnicodeEncodeError:
            raise UserError(f"{name!a}: its name is not valid text. Rename it.") from None
        self.check_format()
        with self.path.open("r+b", buffering=0) as file:
            size = file.seek(-1, os.SEEK_END) + 1
            content = content if file.read(1) == b"\n" else b"\r\n" + content
            if file.write(content) < len(content):
                file.truncate(size)
                raise OSError(f"no room for {self.path}. Free some, and repeat the command.")
