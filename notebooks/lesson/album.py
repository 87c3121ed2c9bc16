"""The tables of the lesson on your own photos, and what stands in until there are some."""

import shutil
from pathlib import Path

import torch
from torch import Tensor

import lesson
import predict
from lesson import photos
from socrel_kit.data.csv_rows import read_csv_rows
from socrel_kit.inference.archive import PAIR_COLUMNS, PredictionTable, pair_rows
from socrel_kit.inference.label_table import LabelTable
from socrel_kit.util.files import write_csv
from socrel_kit.util.hashing import digest

# Model-labelled, from the pictures and their archives' captions: one class for all of its pairs.
STARTER = {
    "543863.jpg": "family",
    "552821.jpg": "family",
    "LC-USF33-011879.jpg": "family",
    "LC-USF34-052351.jpg": "at work",
    "Pilots.jpg": "at work",
}


def write_table(folder: str, work: Path, predictor: predict.Predictor) -> Path:
    """Each folder has its own table. With none, the example photos' people are already known."""
    if folder:
        path = Path(folder).expanduser().resolve()
        table = work / f"{path.name}-{digest(str(path))[:4]}.csv"
        predict.main([str(path), "--csv", str(table), "--device", "cpu"])
        return table
    table = PredictionTable(work / "examples.csv", predictor.classes, {"photos": "examples"})
    (work / "examples").mkdir(exist_ok=True)
    for name in [*STARTER, "551126.jpg", "LC-USW3-017248.jpg"]:
        if not table.has(copy := work / "examples" / name):
            photo = photos.get(name)
            shutil.copy(photo.source, copy)
            table.add(copy, predictor(copy, photo.boxes))
    return table.path


def guesses(table: Path, classes: list[str]) -> tuple[Tensor, list[str]]:
    """The table's probabilities (pairs, C), and a name for each pair."""
    rows = [cells for _, cells in read_csv_rows(table)[0]]
    probabilities = [[float(row[name.replace(" ", "_")]) for name in classes] for row in rows]
    return torch.tensor(probabilities), [f"{x['image']}, {x['a']} and {x['b']}" for x in rows]


def yours_or_starter(table: Path) -> Path:
    labelled = {key: x.relation for key, x in LabelTable(table).pairs.items() if x.relation}
    if len({image for image, *_ in labelled}) >= 4 and len(set(labelled.values())) >= 2:
        print(f"Training on your {len(labelled)} labels.")
        return table
    print(f"You have {len(labelled)} labels so far, so the model-labelled starter table is used.")
    rows = [PAIR_COLUMNS]
    for name, relation in STARTER.items():
        photo = photos.get(name)
        for row in pair_rows(photo, str(photo.source)):
            rows.append([*row[:3], relation, *row[4:]])
    starter = Path(lesson.SCRATCH.name, "starter.csv")
    write_csv(starter, rows)
    return starter
