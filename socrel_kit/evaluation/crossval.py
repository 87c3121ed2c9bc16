"""Cross-validation, for a table too small to spare a test split, and a trained model's score to
set beside a new one's."""

from typing import Any

import torch
from torch import Tensor

import socrel
from socrel_kit import models
from socrel_kit.data.class_names import match_classes
from socrel_kit.data.loader import Loader
from socrel_kit.data.scenes import Data
from socrel_kit.data.splits import first_photos
from socrel_kit.evaluation.evaluate import predict_logits, score_split
from socrel_kit.runs.folder import load_model, read_run
from socrel_kit.runs.parent import Parent
from socrel_kit.runs.prepare import prepare_model
from socrel_kit.runs.seen import LoadData, SeenPhotos
from socrel_kit.settings import Config
from socrel_kit.util.errors import UserError, note
from socrel_kit.util.files import DEFAULT_MODEL


def out_of_fold_logits(
    model: socrel.Model, config: Config, data: Data, loader: Loader, parent: Parent | None
) -> Tensor:
    """(labelled test pairs, C). Each photo is predicted by a model that was fitted on the other
    folds. The model ends as it began."""
    loader.collate.memo = {}  # the photos are few, and every fold reads them
    initial, scored = models.stored_weights(model), {x.name for x in data.splits["test"]}
    logits_of: dict[str, Tensor] = {}
    for fold in data.folds:
        if held_out := [scene for scene in fold if scene.name in scored]:
            rest = [scene for other in data.folds if other is not fold for scene in other]
            prepare_model(
                model, config, first_photos(rest, config.limit), data.classes, loader, parent
            )
            logits = predict_logits(model, held_out, loader)
            logits_of |= zip(
                [x.name for x in held_out], logits.split([len(x.labels) for x in held_out])
            )
            models.load_weights(model, initial)
    return torch.cat([logits_of[scene.name] for scene in data.splits["test"]])


def reference_scores(
    config: Config, data: Data, parent: Parent | None, load_data: LoadData
) -> dict[str, Any] | None:
    """The test scores of the parent or, for a small table, of the default model, choosing among
    the data's classes. None unless it knows them all, and has seen none of the photos."""
    if parent is None and not (data.folds and config.pretrained):
        return None
    run = parent.run if parent else read_run(DEFAULT_MODEL)
    columns, scenes = match_classes(data.classes, run.classes), data.splits["test"]
    if -1 in columns or not (parent or SeenPhotos(run, load_data).unseen(scenes) == scenes):
        return None
    try:
        cache = models.make_cache(config)
        model = parent.model if parent else load_model(run.folder, config.device, cache)[0]
    except UserError as error:  # its CLIP may not be downloadable here, and the run is finished
        note(f"{run.folder.name} is not scored beside this run: {error}")
        return None
    its_config = run.config.replace(device=config.device, workers=config.workers)
    logits = predict_logits(model, scenes, models.make_loader(its_config))[:, columns]
    scores = score_split(model.probabilities(logits).numpy(), data, "test")
    return {"name": run.folder.name} | scores
