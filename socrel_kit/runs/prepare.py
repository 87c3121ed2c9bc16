"""What a model takes from the training photos before any gradient step."""

import random
from collections.abc import Sequence

import socrel
from socrel_kit import transfer
from socrel_kit.data.loader import Loader
from socrel_kit.data.scenes import Scene
from socrel_kit.pretrained.init import init_from_linear_probe
from socrel_kit.runs.parent import Parent
from socrel_kit.settings import Config
from socrel_kit.util import devices


def prepare_model(
    model: socrel.Model,
    config: Config,
    scenes: Sequence[Scene],
    classes: list[str],
    loader: Loader,
    parent: Parent | None = None,
) -> dict[str, float]:
    """Start from the parent if there is one, and otherwise call the model's own prepare().
    Returns numbers to be logged."""
    scenes = sorted(scenes, key=lambda scene: scene.name)
    random.Random(0).shuffle(scenes)
    batches = loader.batched(scenes)
    model.eval()
    with devices.seeded(config.seed, loader.device):
        if parent:
            progress = loader(batches, "preparing")
            return transfer.inherit(model, classes, parent.model, parent.classes, progress)
        if config.probe_first:
            init_from_linear_probe(model, classes, loader(batches, "linear probe"))
        with loader(batches, "preparing") as progress:
            return model.prepare(progress)
