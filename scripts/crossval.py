"""Cross-validate a model's settings over the training and validation photos. Test is never read.

    python scripts/crossval.py data/pisc "" "mirror=true" "model=trgat level=fine balance=0"

Prints the mAP of the held-out predictions of four folds, at both levels unless one is named. The
model is socrel unless another is named. Each fold keeps its last epoch, and is not calibrated. At
the fine level, the same models are scored again with box_prior=0.5, which no training depends on.
"""

import logging
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import torch

import data_prep
import train
from socrel_kit import models
from socrel_kit.boxes import add_box_prior
from socrel_kit.config import configure
from socrel_kit.data.scenes import Data
from socrel_kit.evaluation import metrics
from socrel_kit.evaluation.evaluate import predict_logits
from socrel_kit.models import make_loader

FOLDS = 4


def held_out_map(config, root):
    data = data_prep.read("pisc", root, config.level, splits=["train", "val"])
    scenes = sorted(data.scenes, key=lambda x: x.name)
    config = config.replace(select="last", refit_epochs=0)
    loader, logits, with_prior, labels = make_loader(config), [], [], []
    for fold in range(FOLDS):
        rest = [scene for n, scene in enumerate(scenes) if n % FOLDS != fold]
        split = Data(data.classes, {"train": rest, "val": rest[:1]})  # val decides nothing here
        model = models.build(config, data.classes, loader.device, models.make_cache(config))
        train.train_model(model, config, split, loader, {"history": []}, lambda _: None)
        logits.append(predict_logits(model, scenes[fold::FOLDS], loader))
        labels.append(metrics.labels_of(scenes[fold::FOLDS]))
        if config.level == "fine" and not config.box_prior:
            add_box_prior(model, data.classes, 0.5)
            with_prior.append(predict_logits(model.to(loader.device), scenes[fold::FOLDS], loader))
    probabilities = [torch.cat(x).softmax(1).numpy() for x in (logits, with_prior) if x]
    return [metrics.mean_average_precision(x, np.concatenate(labels)) for x in probabilities]


def main(root, *variants):
    logging.disable(logging.WARNING)
    for variant in variants or [""]:
        settings = {"model": "socrel"} | dict(x.split("=") for x in variant.split())
        for level in [settings.pop("level")] if "level" in settings else ["coarse", "fine"]:
            scores = held_out_map(configure(data="pisc", level=level, **settings), root)
            print(level, ", with the prior ".join(f"{x:.1f}" for x in scores), end="  ")
        print(variant or "the defaults", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
