"""Make the trained models that ship in socrel_kit/trained. docs/models.md is their card.

    python scripts/make_trained.py SAMPLE ANNOTATIONS [NAME ...]    # and print the card's table
    python scripts/make_trained.py SAMPLE ANNOTATIONS card          # only the table

SAMPLE holds some of PISC's photos in its layout, and ANNOTATIONS all of PISC's annotations. Each
model is an ordinary run at the fine level, cut down to its settings, scores and weights, and to the
hashes by which --eval knows its photos.
"""

import json
import logging
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from safetensors.torch import save_file

import data_prep
import train
from socrel_kit import models
from socrel_kit.config import configure
from socrel_kit.data.splits import shuffled
from socrel_kit.evaluation import metrics
from socrel_kit.evaluation.evaluate import evaluate
from socrel_kit.evaluation.report import with_interval
from socrel_kit.inference.groups import MIN_CONFIDENCE
from socrel_kit.models import make_loader
from socrel_kit.runs.folder import load_model
from socrel_kit.util.files import TRAINED, write_json
from socrel_kit.util.markup import Code, markdown_table

BOXES = "trgat-boxes-pisc"
RECIPES = {
    BOXES: {"model": "trgat-boxes"},  # first, because it is the prior of others
    "socrel-pisc": {"model": "socrel"},
    "socrel-pisc-large": {"model": "socrel", "clip": "ViT-L-14"},
    "consor-pisc": {"model": "consor", "box_prior": 0.5},
    "trgat-pisc": {"model": "trgat", "contrast": 0, "lr": 2.5e-4, "box_prior": 0.5},
}


def boxes_data(config, sample):
    """PISC's training split, less every photo on which a model with this prior may be scored: those
    of the other splits, of the sample, and of its reserved.txt. PISC has some photos under two ids,
    so one box in common is enough to leave a photo out. 500 of the rest are for validation."""
    data = data_prep.load(config)
    info = "annotation_image_info.json"
    ids = {row["id"] for row in data_prep.read_json(Path(sample, info))}
    ids |= set(map(int, Path(sample, "reserved.txt").read_text().split()))
    ids |= {int(Path(x.name).stem) for x in data.splits["val"] + data.splits["test"]}
    rows = data_prep.read_json(Path(config.root, info))
    scored = {tuple(box) for row in rows if row["id"] in ids for box in row["bbox"]}
    scenes = shuffled([x for x in data.splits["train"] if scored.isdisjoint(x.boxes)])
    data.splits |= {"train": scenes[500:], "val": scenes[:500]}
    return data


def make(name, sample, annotations, scratch):
    root = annotations if name == BOXES else sample
    config = configure(data="pisc", root=root, preset="laptop", **RECIPES[name])
    data = boxes_data(config, sample) if name == BOXES else None
    result = train.fit(config, scratch / name, data=data, verbose=True)
    folder = TRAINED / name
    folder.mkdir(parents=True, exist_ok=True)

    # Large matrices are stored in 16 bits, so the scores are taken again from those.
    weights = models.stored_weights(result.model)
    weights = {k: x.half() if x.numel() > 100_000 else x for k, x in weights.items()}
    save_file(weights, folder / "model.safetensors")
    models.load_weights(result.model, weights)
    scores = {
        x: evaluate(result.model, result.data, x, make_loader(config))[0] for x in ("val", "test")
    }
    write_json(folder / "metrics.json", scores)

    stored = json.loads((scratch / name / "config.json").read_bytes())
    stored["settings"]["root"] = ""
    write_json(folder / "config.json", stored)
    write_json(folder / "seen.json", json.loads((scratch / name / "seen.json").read_bytes()))


def column(name, root):
    """A model's stored test scores, and how its confidence compares with being right."""
    test = json.loads((TRAINED / name / "metrics.json").read_bytes())["test"]
    cells = {key: with_interval(test[key], test["interval"][key]) for key in ("mAP", "accuracy")}
    for relation, recall in test["recall"].items():
        cells[f"recall: {relation}"] = with_interval(recall, test["interval"]["recall"][relation])
    model, config, _ = load_model(Path(name))
    data = data_prep.load(config.replace(root=root))
    _, probabilities = evaluate(model, data, "test", make_loader(config))
    confidence = probabilities.max(1)
    right = probabilities.argmax(1) == metrics.labels_of(data.splits["test"])
    for title, some in (
        ("sure", confidence >= MIN_CONFIDENCE),
        ("unsure", confidence < MIN_CONFIDENCE),
    ):
        claimed, found = 100 * confidence[some].mean(), 100 * right[some].mean()
        cells[f"{title} pairs: claimed, right"] = f"{claimed:.0f}, {found:.0f} of {some.sum()}"
    return cells


def main(sample, annotations, *names):
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        for name in names or RECIPES:
            if name != "card":
                make(name, sample, annotations, Path(scratch))
    columns = {Code(name): column(name, sample) for name in RECIPES if name != BOXES}
    table = {"": list(next(iter(columns.values())))}
    print(markdown_table(table | {name: list(cells.values()) for name, cells in columns.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
