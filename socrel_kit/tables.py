"""A user's own data: the rows of a table -> scenes. See docs/data.md."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from socrel_kit.copies import identify
from socrel_kit.errors import UserError
from socrel_kit.files import files_below, fold
from socrel_kit.label_studio import read_export
from socrel_kit.scenes import MAX_PEOPLE, SPLITS, Box, Data, Pair, Scene
from socrel_kit.sheets import BEYOND, COLUMNS, CORNERS, Finder, read_rows
from socrel_kit.splits import draw_split

SPLIT_NAMES = {
    "train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val",
    "validate": "val", "dev": "val", "test": "test", "testing": "test",
}  # fmt: skip
SPLIT_COLUMN = re.compile(r"(.*_)?(split|set|subset|partition)s?(_.*)?")
GROUPED = re.compile(r"[1-9]\d?[.,]\d{3}")  # 1,234 or 1.234: a fraction, or over a thousand?
# What spreadsheets, R, pandas and databases write where a formula failed or a value is missing.
NO_VALUE = re.compile(r"#\S*[!?/]\S*|#(nv|na|nd|nb|#+)|err:\d+|n/?a|nan|null|<na>|\\n|[-–—?]+")


@dataclass
class Row:
    place: str  # such as "line 5"
    a: Box
    b: Box
    relation: str  # empty for an unlabelled pair
    split: str | None


def decimal_marks(rows: Sequence[dict[str, str]], delimiter: str) -> set[str]:
    """The marks that this file is sure to use for fractions."""
    cells = {row[name] for row in rows for name in CORNERS}
    plain = [c for c in cells if re.fullmatch(r"-?\d*[.,]\d+", c) and not GROUPED.fullmatch(c)]
    return {
        mark for mark in ".," if any(mark in c for c in plain) or mark + delimiter in (".,", ". ")
    }


def coordinate(row: dict[str, str], name: str, marks: set[str]) -> float:
    cell = row[name]
    if GROUPED.fullmatch(cell) and cell[-4] not in marks:
        raise UserError(f"{name} is {cell}: a fraction, or thousands? Save without digit grouping.")
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        raise UserError(f"{name} is {cell!r}, which is not a number.") from None


def parse(place: str, row: dict[str, str], marks: set[str], split_column: str | None) -> Row:
    if row.get(BEYOND):
        raise UserError("more cells than the header has. Put quotes around a cell with a comma.")
    numbers = tuple(coordinate(row, name, marks) for name in CORNERS)
    if not row["image"]:
        raise UserError("the image is empty. Fill it in, or delete the row.")
    split = None
    if split_column is not None and row["relation"]:
        typed = row.get(split_column, "")
        split = SPLIT_NAMES.get(fold(typed))
        if split is None:
            raise UserError(f"the {split_column or 'split'} is {typed!r}. Use train, val or test.")
    relation = unicodedata.normalize("NFC", " ".join(row["relation"].split()))
    return Row(place, numbers[:4], numbers[4:], relation, split)


def photo_finder(folders: list[Path]) -> Finder:
    """A photo's path as typed -> its file, whatever its letter case, or one folder deeper."""

    @cache
    def index() -> dict[str, list[Path]]:
        files = defaultdict(list)
        for file in map(Path, files_below(folders[0])[0]):
            parts = file.relative_to(folders[0]).parts
            files[fold("/".join(parts))].append(file)
            files["*/" + fold("/".join(parts[1:]))].append(file)
        return files

    @cache
    def find(typed: str) -> Path:
        typed = typed.replace("\\", "/")
        found = [folder / typed for folder in folders if os.path.isfile(folder / typed)][:1]
        found = found or index().get(fold(typed)) or index().get("*/" + fold(typed), [])
        if len(found) > 1:
            raise UserError(f"{typed} could be {found[0]} or {found[1]}. Give its whole path.")
        return Path(os.path.abspath(found[0] if found else folders[0] / typed))

    return find


def apart(a: Box, b: Box) -> float:
    return max(abs(x - y) for x, y in zip(a, b))


def class_key(name: str) -> str:
    """What spellings of one class share: No relation, no_relation and no-relation; 3 and 3.0."""
    plain = fold(unicodedata.normalize("NFKC", name))  # full-width letters become usual ones
    visible = "".join(c for c in plain if unicodedata.category(c) != "Cf")
    visible = re.sub(r"(?<=\w)[.,;]$", "", visible)
    return re.sub(r"(?<=[^\W\d_])[\s_\-‐‑–]+(?=\w)|(?<=\d)\.0+$", "", visible)


class Rules:
    """How data is read and split. A stored run keeps the rules that it began with."""

    slip = 2.0  # pixels by which one person's box may differ between rows
    toy_seed = 0  # of the toy world

    def class_key(self, relation: str) -> str:
        if NO_VALUE.fullmatch(fold(relation)):
            raise UserError(
                f"{relation} is a missing value, not a relation. Fill it in, or leave it empty."
            )
        return class_key(relation)

    def split_column(self, rows: Sequence[dict[str, str]], path: Path) -> str | None:
        """The column named split or, failing that, the one that holds train, val and test."""
        columns = {name for row in rows for name in row} - {*COLUMNS, BEYOND}
        if "split" in columns:
            return "split"
        found = []
        for name in sorted(columns):
            cells = [fold(row.get(name, "")) for row in rows if row["relation"]]
            named = sum(cell in SPLIT_NAMES for cell in cells)
            numbered = all(cell.isdigit() for cell in cells) and 0 < len(set(cells)) <= 3
            if named > len(cells) / 2 or (SPLIT_COLUMN.fullmatch(name) and (named or numbered)):
                found.append(name)
        if len(found) > 1:
            raise UserError(
                f"{path}: {' and '.join(found)} both look like the split. Name one split."
            )
        return found[0] if found else None

    def draw(self, scenes: list[Scene]) -> dict[str, list[Scene]]:
        return draw_split(scenes)


def people_of(rows: list[Row], slip: float) -> dict[Box, Box]:
    """Each box in a photo's rows -> its person's box: the commonest within the slip of it."""
    if any(slip / 2 < apart(row.a, row.b) <= slip for row in rows):
        slip = 0  # a row says that two such boxes are two people, so this is a tight crowd
    people: list[Box] = []
    person_of = {}
    for box, _ in Counter(box for row in rows for box in (row.a, row.b)).most_common():
        allowed = min(slip, (box[2] - box[0]) / 4)  # distant people are only a few pixels wide
        near = (other for other in people[:MAX_PEOPLE] if apart(box, other) <= allowed)
        person_of[box] = next(near, box)
        if person_of[box] is box:
            people.append(box)
    return person_of


def class_names(spellings: Counter[str], rules: Rules) -> dict[str, str]:
    """Each class's key -> its commonest spelling, in order: alphabetical, numbers by value."""
    names: dict[str, str] = {}
    for name in sorted(spellings, key=lambda name: (-spellings[name], -name.count(" "))):
        names.setdefault(rules.class_key(name), name)

    def place(key: str) -> str:
        return key.zfill(9) if key.isdigit() else fold(names[key])

    return {key: names[key] for key in sorted(names, key=place)}


def scene_of(
    photo: Path, rows: list[Row], label_of: dict[str, int], slip: float, path: Path
) -> tuple[Scene, list[str]]:
    """One photo's rows -> its scene, and the ways in which they contradict each other."""
    scene, problems = Scene(photo.name, photo, []), []
    person_of = people_of(rows, slip)
    first_row: dict[Pair, Row] = {}
    for row in rows:
        where = f"{path}, {row.place}"
        boxes = person_of[row.a], person_of[row.b]
        if boxes[0] == boxes[1]:
            problems.append(
                f"{where}: both boxes are the same, so a person is paired with themselves."
            )
            continue
        if len(scene.boxes) > MAX_PEOPLE:  # it will be refused, so read no more of it
            break
        for box in boxes:
            if box not in scene.boxes:
                scene.boxes.append(box)
                scene.origins.append(where)
        a, b = sorted(map(scene.boxes.index, boxes))
        if not row.relation:
            continue
        first = first_row.setdefault((a, b), row)
        if scene.labels.setdefault((a, b), label_of[row.relation]) != label_of[row.relation]:
            problems.append(
                f"{where}: one pair has two labels: {row.relation} here, {first.relation} on "
                f"{first.place}. Relations have no direction, so a to b and b to a need one name."
            )
        top = next(iter(first_row.values()))
        if row.split != top.split:
            problems.append(
                f"{where}: {photo.name} is in two splits: {row.split} here, {top.split} on "
                f"{top.place}."
            )
    return scene, problems


def read_table(
    path: Path, root: Path | None = None, rules: Rules | None = None, remember: bool = True
) -> Data:
    """Without remember, nothing about the photos is written to the cache."""
    rules = rules or Rules()
    find = photo_finder([root, path.parent] if root else [path.parent])
    if path.suffix.lower() == ".json":
        (placed, problems), delimiter = read_export(path, find), ","
    else:
        lines, delimiter = read_rows(path)
        placed, problems = [(f"line {n}", cells) for n, cells in lines.items()], []
    rows = [cells for _, cells in placed]
    marks, split_column = decimal_marks(rows, delimiter), rules.split_column(rows, path)
    key_of = cache(rules.class_key)
    by_photo: dict[Path, list[Row]] = defaultdict(list)
    spellings: Counter[str] = Counter()
    for place, cells in placed:
        try:
            row = parse(place, cells, marks, split_column)
            key_of(row.relation)  # refuses a missing value
            by_photo[find(cells["image"])].append(row)
            spellings[row.relation] += 1
        except UserError as error:
            problems.append(f"{path}, {place}: {error}")
    del spellings[""]
    if not spellings and not problems:
        raise UserError(f"{path}: no pair has a relation yet. Fill some in.")

    names = class_names(spellings, rules)
    label_of = {name: list(names).index(key_of(name)) for name in spellings}
    uses = Counter(photo.name for photo in by_photo)
    scenes, splits = [], defaultdict(list)
    for photo, its_rows in by_photo.items():
        scene, contradictions = scene_of(photo, its_rows, label_of, rules.slip, path)
        if uses[photo.name] > 1:  # the same file name in two folders
            scene.name = Path(os.path.relpath(photo, root or path.parent)).as_posix()
        problems += contradictions
        if labelled := [row for row in its_rows if row.relation]:
            scenes.append(scene)
            splits[labelled[0].split].append(scene)
    if split_column is not None:
        return Data(list(names.values()), {split: splits[split] for split in SPLITS}, problems)
    identify(scenes, remember)  # so that copies stay together; a broken photo is reported later
    return Data(list(names.values()), rules.draw(scenes), problems, drawn=True)


def renumber(scenes: list[Scene], classes: list[str], known: list[str], who: str) -> None:
    """Make the scenes' labels, which count in classes, count in a run's known classes instead."""
    numbers = {class_key(name): n for n, name in enumerate(known)}
    numbers |= {fold(name): n for n, name in enumerate(known)}  # the same spelling comes first
    new = [numbers.get(fold(name), numbers.get(class_key(name), -1)) for name in classes]
    if unknown := [name for name, n in zip(classes, new) if n < 0]:
        raise UserError(f"{who} differ in their classes: the run knows {known}, but not {unknown}.")
    for scene in scenes:
        scene.labels = {pair: new[label] for pair, label in scene.labels.items()}
