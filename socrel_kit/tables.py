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
from socrel_kit.label_studio import Export
from socrel_kit.near_duplicates import add_embeddings
from socrel_kit.scenes import MAX_PEOPLE, SPLITS, Box, Data, Pair, Scene, Typed
from socrel_kit.sheets import BEYOND, COLUMNS, CORNERS, Finder, read_rows
from socrel_kit.spelling import class_key, find_typos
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
    image: str  # as typed
    ids: tuple[str, str]  # the cells a and b, which may be empty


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
    ids = row.get("a", ""), row.get("b", "")
    return Row(place, numbers[:4], numbers[4:], relation, split, row["image"], ids)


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


@dataclass
class Rules:
    """How data is read and split. A stored run keeps the rules and the split that it began with."""

    stored_split: dict[str, list[str]] | None = None
    toy_seed: int = 0  # of the toy world

    version = 3
    slip = 2.0  # pixels by which one person's box may differ between rows
    allows_copies = False  # in two splits
    export = Export

    def find_typos(self, uses: Counter[str]) -> dict[str, str]:
        return find_typos(uses)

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

    def draw(self, scenes: list[Scene], remember: bool) -> dict[str, list[Scene]]:
        add_embeddings(scenes, remember)
        return draw_split(scenes)

    def split(self, scenes: list[Scene], remember: bool) -> dict[str, list[Scene]]:
        identify(scenes, remember)  # a broken photo is reported later
        by_name, stored = {scene.name: scene for scene in scenes}, self.stored_split
        if stored and by_name.keys() == {name for names in stored.values() for name in names}:
            return {split: [by_name[name] for name in stored[split]] for split in SPLITS}
        return self.draw(scenes, remember)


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
    scene.typed = as_typed(rows, scene, person_of)
    return scene, problems


def as_typed(rows: list[Row], scene: Scene, person_of: dict[Box, Box]) -> Typed:
    """The columns a and b count only if they give each person one id of their own."""
    number = {box: n for n, box in enumerate(scene.boxes)}
    pairs = [(number.get(person_of[x.a], -1), number.get(person_of[x.b], -1)) for x in rows]
    ids = {link for row, pair in zip(rows, pairs) for link in zip(pair, row.ids) if link[1]}
    if not len(ids) == len(dict(ids)) == len({name for _, name in ids}) == len(number):
        return Typed(rows[0].image, {}, sorted(scene.labels))
    labelled: dict[frozenset[int], Pair] = {}
    for row, pair in zip(rows, pairs):
        if row.relation:
            labelled.setdefault(frozenset(pair), pair)
    return Typed(rows[0].image, dict(ids), list(labelled.values()))


def typo_problems(
    by_photo: dict[Path, list[Row]], class_of: dict[str, str], rules: Rules, path: Path
) -> list[str]:
    rows = [row for some in by_photo.values() for row in some if row.relation]
    typos = rules.find_typos(Counter(class_of[row.relation] for row in rows))
    return [
        f"{path}, {row.place}: {row.relation} looks like a typo of {meant}. Correct it or, if it "
        "is a class of its own, give it a name that differs more."
        for row in rows
        if (meant := typos.get(class_of[row.relation]))
    ]


def read_table(
    path: Path,
    root: Path | None = None,
    rules: Rules | None = None,
    remember: bool = True,
    only_test: bool = False,
) -> Data:
    """Without remember, nothing about the photos is written to the cache. With only_test, a table
    that names no split is all test."""
    rules = rules or Rules()
    find = photo_finder([root, path.parent] if root else [path.parent])
    if path.suffix.lower() == ".json":
        export = rules.export(path, root or path.parent, find)
        placed, problems, unlabelled, delimiter = (
            export.rows,
            export.problems,
            export.unlabelled,
            ",",
        )
    else:
        lines, delimiter = read_rows(path)
        placed, problems, unlabelled = [(f"line {n}", x) for n, x in lines.items()], [], 0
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
    problems += typo_problems(by_photo, {x: names[key_of(x)] for x in spellings}, rules, path)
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
    data = Data(list(names.values()), {split: splits[split] for split in SPLITS}, problems)
    data.unlabelled = unlabelled + len(by_photo) - len(scenes)
    if split_column is None and only_test:
        data.splits["test"] = scenes
    elif split_column is None:
        data.splits = rules.split(scenes, remember)
        data.drawn = {split: [x.name for x in some] for split, some in data.splits.items()}
    return data


def renumber(scenes: list[Scene], classes: list[str], known: list[str], who: str) -> None:
    """Make the scenes' labels, which count in classes, count in a run's known classes instead."""
    numbers = {class_key(name): n for n, name in enumerate(known)}
    numbers |= {fold(name): n for n, name in enumerate(known)}  # the same spelling comes first
    new = [numbers.get(fold(name), numbers.get(class_key(name), -1)) for name in classes]
    if unknown := [name for name, n in zip(classes, new) if n < 0]:
        raise UserError(f"{who} differ in their classes: the run knows {known}, but not {unknown}.")
    for scene in scenes:
        scene.labels = {pair: new[label] for pair, label in scene.labels.items()}
