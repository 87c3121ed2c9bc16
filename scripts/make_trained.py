"""Make the trained models that ship in socrel_kit/trained. docs/models.md is their card.

    python scripts/make_trained.py PISC [NAME ...]    # then it prints the card's table
    python scripts/make_trained.py PISC card        # only the table

Each is an ordinary run on PISC's fine level, cut down to its settings, scores and weights, and to
the signatures by which --eval knows its photos.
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
from socrel_kit.evaluation import metrics
from socrel_kit.evaluation.evaluate import evaluate
from socrel_kit.evaluation.report import with_interval
from socrel_kit.inference.groups import MIN_CONFIDENCE
from socrel_kit.models import make_loader
from socrel_kit.runs.folder import TRAINED, load_model
from socrel_kit.util.files import write_json

RECIPES = {
    "socrel-pisc": {"model": "socrel"},
    "socrel-pisc-large": {"model": "socrel", "clip": "ViT-L-14"},
    "consor-pisc": {"model": "consor", "epochs": 6, "seed": 2},  # the best of five on validation
    "trgat-pisc": {"model": "trgat"},
}


def make(name, root, scratch):
    config = configure(data="pisc", root=root, preset="laptop", **RECIPES[name])
    result = train.fit(config, scratch / name, verbose=True)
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


def main(root, *names):
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        for name in names or RECIPES:
            if name != "card":
                make(name, root, Path(scratch))
    columns = [column(name, root) for name in RECIPES]
    print("| |", " | ".join(f"`{name}`" for name in RECIPES), "|\n" + "| --- " * 5 + "|")
    for key in columns[0]:
        print("|", key, "|", " | ".join(cells[key] for cells in columns), "|")


if __name__ == "__main__":
    main(*sys.argv[1:])
