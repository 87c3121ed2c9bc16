"""A JSON export of Label Studio, with rectangles and relations -> the rows of a table."""

import json
import math
import re
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlparse

from socrel_kit.errors import UserError
from socrel_kit.photos import PHOTO_SUFFIXES, Size, shown_size
from socrel_kit.scenes import Box
from socrel_kit.sheets import CORNERS, Finder

Cells = dict[str, str]


def photo_names(task: dict[str, Any]) -> list[str]:
    """What the task's photo may be called here, the likeliest first. Label Studio gives an address,
    and an uploaded photo's name has eight random characters before it, and _ for each space."""
    data = task["data"]
    values = [data.get("image"), *data.values()]  # the key is whatever the project's config says
    for address in (urlparse(value) for value in values if isinstance(value, str)):
        path = parse_qs(address.query).get("d", [unquote(address.path)])[0]
        if Path(path).suffix.lower() in PHOTO_SUFFIXES:
            parts = path.strip("/").split("/")
            names = [path, *("/".join(parts[n:]) for n in range(len(parts)))]
            uploaded = re.sub(r"^[0-9a-f]{8}-", "", parts[-1])
            return [*names, uploaded.replace("_", " "), uploaded]
    raise UserError("its data names no photo.")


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


def chosen_results(task: dict[str, Any]) -> list[dict[str, Any]]:
    """Of several annotations, the one marked as ground truth. Predictions are not labels."""
    done = [x for x in task["annotations"] if x["result"] and not x.get("was_cancelled")]
    done = [x for x in done if x.get("ground_truth")] or done
    if len(done) > 1:
        raise UserError(f"it has {len(done)} annotations. Keep one, or mark one as ground truth.")
    return done[0]["result"] if done else []


def rows_of(task: dict[str, Any], find: Finder) -> list[Cells]:
    results = chosen_results(task)
    rectangles = [x for x in results if x["type"] in ("rectangle", "rectanglelabels")]
    relations = [x for x in results if x["type"] == "relation"]
    if not relations:
        return []
    names = photo_names(task)
    name = next((name for name in names if find(name).is_file()), names[-1])
    size = shown_size(find(name)) if find(name).is_file() else (1000, 1000)  # reported as missing
    boxes = {x["id"]: box_of(x["value"], size) for x in rectangles}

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
    return rows


def read_export(path: Path, find: Finder) -> tuple[list[tuple[str, Cells]], list[str]]:
    """Each row with its place, and the mistakes that were met."""
    try:
        tasks = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path}: not valid JSON ({error}). Export it again.") from None
    rows, problems = [], []
    for number, task in enumerate(tasks if isinstance(tasks, list) else [tasks], 1):
        try:
            place = f"task {task.get('id', number)}"
            rows += [(place, cells) for cells in rows_of(task, find)]
        except UserError as error:
            problems.append(f"{path}, {place}: {error}")
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{path}: item {number} is not a task of Label Studio ({error!r}). Export as JSON; "
                "JSON-MIN has no relations."
            ) from None
    return rows, problems
