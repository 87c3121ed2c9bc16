"""What a few labelled photos are worth, with --init and from scratch.

    python scripts/few_labels.py SAMPLE OUT [--split val] [--draws N] [MODEL [KEY=VALUE ...]]

A parent learns from half of the sample's training photos. The user's photos are drawn from the
other half, and a fifth of them go to validation unless the model is solved. Each line gives the
mean mAP over the draws, and the worst draw's difference from the baseline. With --split val, the
scores are on the validation photos and the part of that other half which no draw uses.
With --shipped, the draws come from the validation photos, on which that model was only calibrated.
"""

import argparse
import logging
import random
import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np

import data_prep
import train
from socrel_kit import models
from socrel_kit.config import configure
from socrel_kit.data.scenes import Data
from socrel_kit.data.splits import shuffled
from socrel_kit.evaluation import metrics
from socrel_kit.evaluation.evaluate import predict_logits
from socrel_kit.runs.folder import load_model
from socrel_kit.runs.parent import Parent, configure_from

TASKS = {  # the user's name for each of PISC's six classes
    "same": data_prep.PISC_CLASSES["fine"],
    "renamed": ["pals", "relatives", "partners", "colleagues", "customer and seller", "strangers"],
    "merged": ["close", "close", "close", "working", "working", "strangers"],
}


def relabelled(scenes, names):
    classes = list(dict.fromkeys(names))
    return [
        replace(x, labels={pair: classes.index(names[c]) for pair, c in x.labels.items()})
        for x in scenes
    ]


def draw(pool, count, seed, needs_every_class):
    """A class that is new cannot be learned from no example."""
    rng, classes = random.Random(seed), set(metrics.labels_of(pool))
    while True:
        scenes = rng.sample(pool, count)
        if not needs_every_class or set(metrics.labels_of(scenes)) == classes:
            return scenes


def score(model, scenes, loader):
    probabilities = model.probabilities(predict_logits(model, scenes, loader)).numpy()
    return metrics.mean_average_precision(probabilities, metrics.labels_of(scenes))


def trained_scores(config, classes, draws, scored):
    """The mAP after training on each draw. One model serves them all, since loading is slow."""
    parent = Parent(config, data_prep.load) if config.init else None
    config = parent.child_config if parent else config
    loader = models.make_loader(config)
    loader.collate.memo = {}
    model = models.build(config, classes, loader.device, models.make_cache(config))
    initial, scores = models.stored_weights(model), []
    for scenes in draws:
        n = len(scenes) // 5 if model.takes_steps(config) else 0
        data = Data(classes, {"train": scenes[n:], "val": scenes[:n] or scenes[:1]})
        models.load_weights(model, initial)
        train.train_model(model, config, data, loader, {"history": []}, lambda _: None, parent)
        scores.append(score(model, scored, loader))
    return np.array(scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sample")
    parser.add_argument("out", type=Path)
    parser.add_argument("model", nargs="?", default="socrel")
    parser.add_argument("settings", nargs="*", help="of the runs with --init")
    parser.add_argument("--split", default="test", choices=["val", "test"])
    parser.add_argument("--shipped", action="store_true", help="from the shipped model instead")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--photos", type=int, nargs="+", default=[15, 50, 150])
    parser.add_argument("--tasks", nargs="+", default=list(TASKS))
    args = parser.parse_intermixed_args()
    logging.disable(logging.WARNING)

    scratch = configure(args.model, "pisc", root=args.sample, preset="laptop")
    data = data_prep.load(scratch)
    photos = shuffled(data.splits["train"])
    first, pool = photos[: len(photos) // 2], photos[len(photos) // 2 :]
    scored = data.splits["test"]
    if args.split == "val":
        pool, scored = pool[:170], pool[170:] + data.splits["val"]
    if args.shipped:
        folder, pool = f"{args.model}-pisc", data.splits["val"]
    else:
        folder, half = args.out / args.model, replace(data, splits=data.splits | {"train": first})
        train.fit(scratch, folder, resume=True, data=half)
    parent, _, _ = load_model(Path(folder), cache=models.make_cache(scratch))
    untouched = score(parent, scored, models.make_loader(scratch))
    settings = dict(word.split("=") for word in args.settings)
    warm = configure_from(folder, "pisc", root=args.sample, **settings)

    for task in args.tasks:
        names, classes = TASKS[task], list(dict.fromkeys(TASKS[task]))
        own, test = relabelled(pool, names), relabelled(scored, names)
        draws = [
            draw(own, n, seed, task != "same") for n in args.photos for seed in range(args.draws)
        ]
        ours = trained_scores(warm, classes, draws, test)
        base = (
            untouched + 0 * ours
            if task == "same"
            else trained_scores(scratch, classes, draws, test)
        )
        for n, a, b in zip(args.photos, *(x.reshape(-1, args.draws) for x in (ours, base))):
            against = "the parent" if task == "same" else "scratch"
            print(f"{args.model} {task} {n}: {a.mean():.1f}; {against} {b.mean():.1f}; ", end="")
            print(f"worst draw {min(a - b):+.1f}", *args.settings, flush=True)


if __name__ == "__main__":
    main()
