"""A user's own data: the rows of a CSV or of a Label Studio export -> scenes. See docs/data.md."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from socrel_kit.data.class_names import class_key, find_typos
from socrel_kit.data.csv_rows import COLUMNS, CORNERS, SURPLUS, Cells, PhotoFinder, read_csv_rows
from socrel_kit.data.duplicates import add_embeddings, identify
from socrel_kit.data.label_studio import Export
from socrel_kit.data.scenes import MAX_PEOPLE, SPLITS, Box, Data, Pair, Scene
from socrel_kit.data.splits import draw_split
from socrel_kit.util.errors import UserError
from socrel_kit.util.files import escape_formula, files_below, normalise_text

SPLIT_NAMES = {
    "train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val",
    "validate": "val", "dev": "val", "test": "test", "testing": "test",
}  # fmt: skip
SPLIT_COLUMN = re.compile(r"(.*_)?(split|set|subset|partition)s?(_.*)?")
GROUPED = re.compile(r"[1-9]\d?[.,]\d{3}")  # 1,234 or 1.234: a fraction, or over a thousand?
# What spreadsheets, R, pandas and databases write where a formula failed or a value is missing.
NO_VALUE = re.compile(r"#\S*[!?/]\S*|#(nv|na|nd|nb|#+)|err:\d+|n/?a|nan|null|<na>|\\n|[-–—?]+")


@dataclass
class ReaderRules:
    """How data is read and split. A stored run keeps the rules and the split that it began with."""

    stored_split: dict[str, list[str]] | None = None
    toy_seed: int = 0

    version = Data.reader_version
    box_tolerance = 2.0  # pixels by which one person's box may differ between rows
    small_table = 100  # with fewer photos and no split, a table may be cross-validated
    allows_duplicates = False  # in two splits
    export = Export
    find_typos = staticmethod(find_typos)

    def class_key(self, relation: str) -> str:
        if NO_VALUE.fullmatch(normalise_text(relation)):
            raise UserError(f"{relation} is a missing value. Fill it in, or leave it empty.")
        return class_key(relation)

    def unescape(self, relation: str) -> str:
        """Without the apostrophe that stops a spreadsheet from running it as a formula."""
        return relation[1:] if escape_formula(relation[1:]) == relation else relation

    def split_column(self, rows: Sequence[Cells], path: Path) -> str | None:
        """The column named split or, failing that, the one that holds train, val and test."""
        columns = {name for row in rows for name in row} - {*COLUMNS, SURPLUS, "predicted"}
        if "split" in columns:
            return "split"
        found = []
        for name in sorted(columns):
            cells = [normalise_text(row.get(name, "")) for row in rows if row["relation"]]
            named = sum(cell in SPLIT_NAMES for cell in cells)
            numbered = all(cell.isdigit() for cell in cells) and 0 < len(set(cells)) <= 3
            if named > len(cells) / 2 or (SPLIT_COLUMN.fullmatch(name) and (named or numbered)):
                found.append(name)
        if len(found) > 1:
            raise UserError(
                f"{path}: {' and '.join(found)} both look like the split. Name it split."
            )
        return found[0] if found else None

    def draw_split(self, scenes: list[Scene], use_cache: bool) -> dict[str, list[Scene]]:
        add_embeddings(scenes, use_cache)
        return draw_split(scenes)


@dataclass
class Row:
    place: str  # such as "line 5"
    cells: Cells
    boxes: tuple[Box, Box]
    relation: str  # empty for an unlabelled pair
    split: str | None


def decimal_marks(rows: Sequence[Cells], delimiter: str) -> set[str]:
    """The marks that this file certainly uses for fractions."""
    cells = {row[name] for row in rows for name in CORNERS}
    decimals = [x for x in cells if re.fullmatch(r"-?\d*[.,]\d+", x) and not GROUPED.fullmatch(x)]
    return set("".join(decimals) + ("." if delimiter in ", " else "")) & set(".,")


def parse_number(cell: str, column: str, marks: set[str]) -> float:
    if GROUPED.fullmatch(cell) and cell[-4] not in marks:
        raise UserError(
            f"{column} is {cell}: a fraction, or thousands? Save without digit grouping."
        )
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        raise UserError(f"{column} is {cell!r}, which is not a number.") from None


def parse_row(place: str, cells: Cells, marks: set[str], split_column: str | None) -> Row:
    if cells.get(SURPLUS):
        raise UserError("more cells than the header has. Put quotes around a cell with a comma.")
    numbers = tuple(parse_number(cells[name], name, marks) for name in CORNERS)
    if not cells["image"]:
        raise UserError("the image is empty. Fill it in, or delete the row.")
    split = None
    if split_column is not None and cells["relation"]:
        typed = cells.get(split_column, "")
        if (split := SPLIT_NAMES.get(normalise_text(typed))) is None:
            raise UserError(f"the {split_column or 'split'} is {typed!r}. Use train, val or test.")
    relation = unicodedata.normalize("NFC", " ".join(cells["relation"].split()))
    return Row(place, cells, (numbers[:4], numbers[4:]), relation, split)


def photo_finder(folders: list[Path]) -> PhotoFinder:
    """A photo's path as typed -> its file, whatever its letter case, or one folder deeper."""

    @cache
    def index() -> dict[str, list[Path]]:
        files = defaultdict(list)
        for file in map(Path, files_below(folders[0])[0]):
            parts = file.relative_to(folders[0]).parts
            files[normalise_text("/".join(parts))].append(file)
            files[normalise_text("*/" + "/".join(parts[1:]))].append(file)
        return files

    @cache
    def find(typed: str) -> Path:
        typed, key = typed.replace("\\", "/"), normalise_text(typed.replace("\\", "/"))
        found = [folder / typed for folder in folders if os.path.isfile(folder / typed)][:1]
        found = found or index().get(key) or index().get(f"*/{key}", [])
        if len(found) > 1:
            raise UserError(f"{typed} could be {found[0]} or {found[1]}. Give its whole path.")
        return Path(os.path.abspath(found[0] if found else folders[0] / typed))

    return find


def match_boxes(rows: list[Row], tolerance: float) -> dict[Box, Box]:
    """Each box in a photo's rows -> its person's box: the commonest within the tolerance of it."""

    def distance(a: Box, b: Box) -> float:
        return max(abs(x - y) for x, y in zip(a, b))

    if any(tolerance / 2 < distance(*row.boxes) <= tolerance for row in rows):
        tolerance = 0  # a row says that two such boxes are two people, so this is a tight crowd
    people: list[Box] = []
    person_of = {}
    for box, _ in Counter(box for row in rows for box in row.boxes).most_common():
        allowed = min(tolerance, (box[2] - box[0]) / 4)  # distant people are only a few pixels wide
        person_of[box] = next((x for x in people[:MAX_PEOPLE] if distance(box, x) <= allowed), box)
        if person_of[box] is box:
            people.append(box)
    return person_of


def make_scene(
    photo: Path, rows: list[Row], label_of: dict[str, int], tolerance: float, path: Path
) -> tuple[Scene, list[str]]:
    """One photo's rows -> its scene, and the ways in which they contradict each other."""
    scene, problems = Scene(photo.name, photo, [], typed_name=rows[0].cells["image"]), []
    person_of = match_boxes(rows, tolerance)
    first_rows: dict[Pair, Row] = {}
    ids = set()
    for row in rows:
        where, boxes = f"{path}, {row.place}", [person_of[box] for box in row.boxes]
        if boxes[0] == boxes[1]:
            problems.append(
                f"{where}: both boxes are the same, so a person is paired with themselves."
            )
            continue
        if len(scene.boxes) > MAX_PEOPLE:  # it will be refused, so read no more of it
            break
        for box in (box for box in boxes if box not in scene.boxes):
            scene.boxes.append(box)
            scene.origins.append(where)
        a, b = map(scene.boxes.index, boxes)
        ids |= {(n, row.cells[key]) for n, key in ((a, "a"), (b, "b")) if row.cells.get(key)}
        if not row.relation:
            continue
        pair, label = (min(a, b), max(a, b)), label_of[row.relation]
        first = first_rows.setdefault(pair, row)
        scene.typed_pairs += [(a, b)] if first is row else []
        if scene.labels.setdefault(pair, label) != label:
            problems.append(
                f"{where}: one pair has two labels: {row.relation} here, {first.relation} on "
                f"{first.place}. Relations have no direction, so a to b and b to a need one name."
            )
        top = next(iter(first_rows.values()))
        if row.split != top.split:
            splits = f"{row.split} here, {top.split} on {top.place}"
            problems.append(f"{where}: {photo.name} is in two splits: {splits}.")
    if len(ids) == len(dict(ids)) == len({name for _, name in ids}) == len(scene.boxes):
        scene.typed_ids = dict(ids)  # the columns a and b give each person one id of their own
    else:
        scene.typed_pairs = []
    return scene, problems


def find_classes(rows: list[Row], rules: ReaderRules) -> tuple[list[str], dict[str, int]]:
    """The classes by their commonest spellings, alphabetically and with numbers by value; and the
    index of the class that each spelling means."""
    uses = Counter(row.relation for row in rows if row.relation)
    names: dict[str, str] = {}
    for name in sorted(uses, key=lambda name: (-uses[name], -name.count(" "))):
        names.setdefault(rules.class_key(name), name)
    keys = sorted(names, key=lambda k: k.zfill(9) if k.isdigit() else normalise_text(names[k]))
    return [names[key] for key in keys], {name: keys.index(rules.class_key(name)) for name in uses}


def read_table(
    path: Path,
    root: Path | None = None,
    rules: ReaderRules | None = None,
    use_cache: bool = True,
    only_test: bool = False,
) -> Data:
    """With only_test, a table that names no split is all test."""
    rules = rules or ReaderRules()
    find = photo_finder([root, path.parent] if root else [path.parent])
    data = Data([], {split: [] for split in SPLITS})
    if path.suffix.lower() == ".json":
        export = rules.export(path, root or path.parent, find)
        records, delimiter = export.rows, ","
        data.problems, data.unlabelled = export.problems, export.unlabelled
    else:
        records, delimiter = read_csv_rows(path)
    all_cells = [cells for _, cells in records]
    marks, split_column = decimal_marks(all_cells, delimiter), rules.split_column(all_cells, path)
    check_name = cache(rules.class_key)
    by_photo: dict[Path, list[Row]] = defaultdict(list)
    for place, cells in records:
        try:
            row = parse_row(place, cells, marks, split_column)
            row.relation = rules.unescape(row.relation)
            check_name(row.relation)
            by_photo[find(cells["image"])].append(row)
        except UserError as error:
            data.problems.append(f"{path}, {place}: {error}")

    labelled = [row for rows in by_photo.values() for row in rows if row.relation]
    if not labelled and not data.problems:
        raise UserError(f"{path}: no pair has a relation yet. Fill some in.")
    data.classes, label_of = find_classes(labelled, rules)
    typos = rules.find_typos(Counter(data.classes[label_of[row.relation]] for row in labelled))
    for row in labelled:
        if meant := typos.get(data.classes[label_of[row.relation]]):
            data.problems.append(
                f"{path}, {row.place}: {row.relation} looks like a typo of {meant}. Correct it or, "
                "if it is a class of its own, give it a name that differs more."
            )

    uses = Counter(photo.name for photo in by_photo)
    for photo, rows in by_photo.items():
        scene, contradictions = make_scene(photo, rows, label_of, rules.box_tolerance, path)
        if uses[photo.name] > 1:  # the same file name in two folders
            scene.name = Path(os.path.relpath(photo, root or path.parent)).as_posix()
        data.problems += contradictions
        if splits := [row.split or "test" for row in rows if row.relation]:
            data.splits[splits[0]].append(scene)
        else:
            data.unlabelled += 1
    if split_column is None and not only_test:
        split_scenes(data, rules, use_cache)
    return data


def split_scenes(data: Data, rules: ReaderRules, use_cache: bool) -> None:
    identify(data.scenes, use_cache)  # a broken photo is reported later
    by_name, stored = {scene.name: scene for scene in data.scenes}, rules.stored_split
    data.is_small = sum(not scene.missing for scene in data.scenes) < rules.small_table
    # A cross-validated run stores no validation photos, and draws its folds again.
    if (
        stored
        and stored["val"]
        and by_name.keys() == {x for names in stored.values() for x in names}
    ):
        data.splits = {split: [by_name[name] for name in stored[split]] for split in SPLITS}
    else:
        data.splits = rules.draw_split(data.scenes, use_cache)
    data.drawn_split = {split: [x.name for x in scenes] for split, scenes in data.splits.items()}
