"""A JSON export of Label Studio, with rectangles and relations -> the rows of a table."""

import json
import math
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlparse

from socrel_kit.data.csv_rows import CORNERS, Cells, PhotoFinder, Rows
from socrel_kit.data.photos import PHOTO_SUFFIXES, Size, open_photo, upright_size
from socrel_kit.data.scenes import Box
from socrel_kit.util.errors import UserError
from socrel_kit.util.files import files_below, normalise_text

Result = dict[str, Any]  # a rectangle, its label, or a relation
UPLOADED = re.compile(r"(?:.*/)?(?:upload/\d+/(?:[0-9a-f]{8}-)?|[0-9a-f]{8}-)([^/]+)")
PERSON_LABELS = {
    "person", "people", "human", "face", "man", "woman", "male", "female",
    "adult", "child", "kid", "baby", "boy", "girl",
}  # fmt: skip


def address_of(task: dict[str, Any]) -> tuple[str, bool]:
    """The path in the address of a task's photo, and whether that is on another machine."""
    data = task["data"]
    values = [data.get("image"), *data.values()]  # the key is whatever the project's config says
    for address in (urlparse(value) for value in values if isinstance(value, str)):
        local = parse_qs(address.query).get("d")
        path = (local[0] if local else unquote(address.path)).replace("\\", "/")
        if Path(path).suffix.lower() in PHOTO_SUFFIXES:
            return path, bool(address.netloc) and not local
    raise UserError("its data names no photo.")


def upload_name(name: str) -> str:
    """An uploaded file's name gets _ for each space, and loses its other punctuation."""
    return re.sub(r"[^-\w.]", "", normalise_text(name).replace(" ", "_"))


def box_of(value: dict[str, float], size: Size) -> Box:
    """x, y, width and height are in percent, and a rectangle turns clockwise about (x, y)."""
    width, height = size
    x, y = value["x"] * width / 100, value["y"] * height / 100
    across, down = value["width"] * width / 100, value["height"] * height / 100
    angle = math.radians(value.get("rotation") or 0)
    corners = [(a, d) for a in (0, across) for d in (0, down)]
    xs = [x + a * math.cos(angle) - d * math.sin(angle) for a, d in corners]
    ys = [y + a * math.sin(angle) + d * math.cos(angle) for a, d in corners]
    return min(xs), min(ys), max(xs), max(ys)


def chosen_results(task: dict[str, Any]) -> list[Result]:
    """Of several annotations, the one marked as ground truth. Predictions are not labels."""
    done = [x for x in task["annotations"] if x["result"] and not x.get("was_cancelled")]
    done = [x for x in done if x.get("ground_truth")] or done
    if len(done) > 1:
        raise UserError(f"it has {len(done)} annotations. Keep one, or mark one as ground truth.")
    return done[0]["result"] if done else []


def rectangle_labels(results: list[Result]) -> dict[str, str]:
    """The label of each rectangle that has one, by the rectangle's id."""
    labelled = [x for x in results if x["type"] in ("rectanglelabels", "labels")]
    return {
        x["id"]: normalise_text(name) for x in labelled for name in x["value"].get(x["type"], [])
    }


def related_ids(results: list[Result]) -> set[str]:
    return {x[end] for x in results if x["type"] == "relation" for end in ("from_id", "to_id")}


class Export:
    """Reading one gives its rows, each with its place, and the mistakes that were met."""

    def __init__(self, path: Path, folder: Path, find: PhotoFinder) -> None:
        self.find = find
        self.folder = Path(os.path.abspath(folder))
        self.files = defaultdict(list)
        for file in map(Path, files_below(self.folder)[0]):
            self.files[upload_name(file.name)].append(file)
        self.address_of_file: dict[Path, str] = {}
        self.labels: set[str] = set()
        self.related_labels: set[str] = set()
        self.rows: Rows = []
        self.problems: list[str] = []
        self.unlabelled = 0  # tasks that have no relation

        try:
            tasks = json.loads(path.read_bytes())
        except ValueError as error:
            raise UserError(f"{path}: not valid JSON ({error}). Export it again.") from None
        for step in self.collect_labels, self.add_rows:
            self.problems = []
            for number, task in enumerate(tasks if isinstance(tasks, list) else [tasks], 1):
                try:
                    place = f"task {task.get('id', number)}"
                    step(task, place)
                except UserError as error:
                    self.problems.append(f"{path}, {place}: {error}")
                except (KeyError, TypeError, AttributeError) as error:
                    raise UserError(
                        f"{path}: item {number} is not a task of Label Studio ({error!r}). Export "
                        "as JSON; JSON-MIN has no relations."
                    ) from None

    def collect_labels(self, task: dict[str, Any], place: str) -> None:
        results = chosen_results(task)
        labels = rectangle_labels(results)
        self.labels.update(labels.values())
        self.related_labels.update(labels[x] for x in related_ids(results) & labels.keys())

    def people(self, results: list[Result]) -> list[Result]:
        """A project may call its people anything, such as Guest, but only people have relations."""
        person_labels = PERSON_LABELS
        if "person" not in self.labels:
            person_labels = PERSON_LABELS | self.related_labels
        labels = rectangle_labels(results)
        others = {x: name for x, name in labels.items() if name not in person_labels}
        for x in related_ids(results) & others.keys():
            raise UserError(
                f"a relation joins a rectangle labelled {others[x]}. Label it Person if it is "
                "one, and otherwise delete the relation."
            )
        rectangles = [x for x in results if x["type"] in ("rectangle", "rectanglelabels")]
        return [x for x in rectangles if x["id"] not in others]

    def photo_name(self, task: dict[str, Any]) -> str:
        """The path of the task's photo from the folder, or the address's own if it is not there."""
        address, is_remote = address_of(task)
        upload = UPLOADED.fullmatch(address)
        name = upload[1] if upload else Path(address).name
        files = self.files[upload_name(name)]
        if not upload:
            wanted = normalise_text(address).strip("/").split("/")[::-1]

            def shared_parts(file: Path) -> int:
                return len(
                    os.path.commonprefix([wanted, [normalise_text(x) for x in file.parts[::-1]]])
                )

            # A local file must be in a folder of the same name. A download may have been moved.
            least = 1 if is_remote else min(2, len(wanted))
            best = max([least, *map(shared_parts, files)])
            files = [file for file in files if shared_parts(file) == best]
        if not files:
            return name if upload else address
        if len(files) > 1:
            raise UserError(f"{address} is ambiguous: it could be {files[0]} or {files[1]}.")
        first = self.address_of_file.setdefault(files[0], address)
        if first != address and bool(upload) == bool(UPLOADED.fullmatch(first)):
            raise UserError(
                f"{address} is ambiguous: both it and {first} would be {files[0]}. Give each "
                "photo a name of its own, here and in the export."
            )
        return files[0].relative_to(self.folder).as_posix()

    def add_rows(self, task: dict[str, Any], place: str) -> None:
        results = chosen_results(task)
        relations = [x for x in results if x["type"] == "relation"]
        if not relations:
            self.unlabelled += 1
            return
        name = self.photo_name(task)
        file = self.find(name)
        size = 1000, 1000  # if the photo is missing, which is reported later
        if file.is_file():
            with open_photo(file) as photo:
                size = upright_size(photo)
        boxes = {x["id"]: box_of(x["value"], size) for x in self.people(results)}

        def row(a: str, b: str, relation: str) -> Cells:
            if a not in boxes or b not in boxes:
                raise UserError("a relation joins something that is not a rectangle.")
            corners = dict(zip(CORNERS, (f"{x:.2f}" for x in boxes[a] + boxes[b])))
            split = {"split": str(task["data"]["split"])} if "split" in task["data"] else {}
            return {"image": name, "relation": relation} | corners | split

        first, *others = list(boxes) or [""]
        rows = [row(first, other, "") for other in others]  # so that everyone is in the graph
        for x in relations:
            rows += [row(x["from_id"], x["to_id"], label) for label in x.get("labels") or [""]]
        self.rows += [(place, cells) for cells in rows]
