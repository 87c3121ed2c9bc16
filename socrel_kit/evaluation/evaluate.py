"""Running a model over a split: its logits, its calibration and its scores; and --eval."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import socrel
from socrel_kit import models
from socrel_kit.data.class_names import class_indices
from socrel_kit.data.duplicates import MIN_COSINE, group_ids
from socrel_kit.data.loader import Loader
from socrel_kit.data.scenes import Data, Scene
from socrel_kit.evaluation import metrics, report
from socrel_kit.evaluation.intervals import photo_intervals
from socrel_kit.pretrained.cache import DiskCache
from socrel_kit.runs.folder import load_model, open_run
from socrel_kit.runs.seen import LoadData, SeenPhotos
from socrel_kit.settings import MACHINE_SETTINGS, Config
from socrel_kit.util import distributed
from socrel_kit.util.errors import UserError
from socrel_kit.util.files import check_may_draw, check_may_replace

NOT_FINITE = (
    "the loss or the model's output is not finite, so the run stopped. It keeps its last whole "
    "epoch.\nStart another with a lower learning rate: --set lr=..."
)


@dataclass
class Result:
    model: socrel.Model  # with the weights that were best on validation
    config: Config
    data: Data
    history: list[dict[str, Any]]
    metrics: dict[str, dict[str, Any]]  # by split
    probabilities: np.ndarray  # of the labelled test pairs


@torch.no_grad()
def predict_logits(model: socrel.Model, scenes: Sequence[Scene], loader: Loader) -> Tensor:
    """(labelled pairs, C), photo by photo. Several processes each take some of the batches."""
    model.eval()
    batches, world_size = loader.batched(scenes), distributed.world_size()
    ours = loader(batches[distributed.rank() :: world_size], "evaluating")
    shards = distributed.all_gather([model(x).logits[labels >= 0].cpu() for x, labels in ours])
    logits = torch.cat([shards[n % world_size][n // world_size] for n in range(len(batches))])
    if not logits.isfinite().all():
        raise UserError(NOT_FINITE)
    return logits


def fit_temperature(logits: Tensor, labels: Tensor, photos: int) -> Tensor:
    """Temperature scaling: the T at which softmax(logits / T) has the lowest cross-entropy.
    A few photos would overfit it, so |log T| is limited to 0.03 times their number."""
    limit = min(math.log(100), 0.03 * photos)
    grid = torch.linspace(-limit, limit, 401).exp()
    smoothing = 1 / (len(labels) + 2)  # without it, a perfect score would drive T towards 0
    losses = [F.cross_entropy(logits / t, labels, label_smoothing=smoothing) for t in grid]
    return grid[torch.stack(losses).argmin()]


def calibrate(model: socrel.Model, logits: Tensor, data: Data) -> dict[str, Any]:
    """Fit the model's temperature to its logits for the validation split, and score it there."""
    scenes = data.splits["val"]
    labels = torch.from_numpy(metrics.labels_of(scenes))
    model.temperature.copy_(fit_temperature(logits, labels, len(scenes)))
    return metrics.score(model.probabilities(logits).numpy(), scenes, data.classes)


def validate(model: socrel.Model, data: Data, loader: Loader) -> dict[str, Any]:
    return calibrate(model, predict_logits(model, data.splits["val"], loader), data)


def evaluate(
    model: socrel.Model, data: Data, split: str, loader: Loader
) -> tuple[dict, np.ndarray]:
    """A split's scores, and the probabilities (labelled pairs, C)."""
    probabilities = model.probabilities(predict_logits(model, data.splits[split], loader)).numpy()
    return score_split(probabilities, data, split), probabilities


def score_split(probabilities: np.ndarray, data: Data, split: str) -> dict[str, Any]:
    """The scores with their intervals, and the counts that qualify them, as in metrics.json."""
    scenes = data.splits[split]
    scores = metrics.score(probabilities, scenes, data.classes)
    groups = np.arange(len(scenes))
    if data.near_duplicates.get(split):  # as from a fixed camera, which is all one group
        scores["near_duplicates"] = len(data.near_duplicates[split])
    elif split in data.near_duplicates:
        groups = group_ids(scenes, MIN_COSINE)
        if len(set(groups)) < len(scenes):
            scores["bursts"] = groups.tolist()
    intervals = photo_intervals(probabilities, [scene.labels for scene in scenes], groups)
    scores["interval"] = metrics.by_name(intervals, data.classes)
    scores["photos_left_out"] = data.left_out.get(split, 0)
    scores["duplicates"] = len(data.duplicates.get(split, []))
    if data.seen.get(split):
        scores["photos_seen"] = data.seen[split]
    if data.folds:
        scores["folds"] = len(data.folds)
    if split == "val":
        trained = set(metrics.labels_of(data.splits["train"]))
        scores["untrained"] = [name for c, name in enumerate(data.classes) if c not in trained]
    return scores


def evaluate_run(
    name: str | Path,
    settings: dict[str, Any],
    load_data: LoadData,
    out: str | None = None,
    mistakes: int = 0,
) -> Result:
    """Score a stored run on the test photos that it has not seen. load_data is data_prep.load."""
    run = open_run(Path(name))
    source = str(settings.get("data", run.config.data))
    is_own_data = run.config.data in (source, os.path.abspath(source))
    settings = {"device": "auto", "root": run.config.root if is_own_data else ""} | settings
    free = MACHINE_SETTINGS | {"data", "skip_missing"}
    config = run.config_with(settings, free, "--eval takes that from the run.")
    old_pictures = [
        x for x in Path(out or ".").glob("mistake-*.png") if out and x.stem[8:].isdigit()
    ]
    if out and Path(out, "config.json").exists():
        raise UserError(f"{out} holds a run, whose results would be lost. Choose another --out.")
    if out:
        check_may_replace(Path(out, "report.png"), ["metrics.json", "predictions.csv"])
    for picture in old_pictures:
        check_may_draw(picture)

    data = load_data(config, run.rules if is_own_data else None, ["test"])
    asked = data.splits["test"]
    index = class_indices(data.classes, run.classes, config.data, "the run")
    for scene in asked:
        scene.labels = {pair: index[label] for pair, label in scene.labels.items()}
    new = SeenPhotos(run, load_data, config if is_own_data else None).unseen(asked)
    data.classes, data.splits, data.seen = (
        run.classes,
        {"test": new},
        {"test": len(asked) - len(new)},
    )
    if not data.scenes:
        raise UserError(f"left out all {len(asked)} photos, because {name} has already seen them.")

    model, _, _ = load_model(run.folder, config.device, DiskCache(config.cache_gb))
    test, probabilities = evaluate(model, data, "test", models.make_loader(config, progress=True))
    print(report.scores_text({"test": test}))
    if out:
        from socrel_kit.evaluation.mistakes import draw_mistakes  # matplotlib is slow to import

        report.write_results(Path(out), data, [], {"test": test}, {"test": probabilities})
        for picture in old_pictures:
            picture.unlink()
        if mistakes:
            print(f"\n{draw_mistakes(probabilities, data, mistakes, Path(out))}")
    return Result(model, config, data, [], {"test": test}, probabilities)
