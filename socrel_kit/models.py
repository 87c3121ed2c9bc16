"""A configuration -> a model on its device, and the part of it that a run has to store."""

from functools import partial

import torch
from torch import Tensor

import socrel
from socrel_kit import probe, recipes  # noqa: F401 (they register the project's models)
from socrel_kit.cache import Cache
from socrel_kit.devices import low_precision, seeded
from socrel_kit.errors import UserError
from socrel_kit.gentle import start_gently
from socrel_kit.registry import MODELS as MODELS
from socrel_kit.registry import recipe_of as recipe_of
from socrel_kit.registry import register as register
from socrel_kit.settings import Config
from socrel_kit.words import word_lists
from socrel_kit.zoo import Zoo


def build(
    config: Config, classes: list[str], device: torch.device, cache: Cache | None = None
) -> socrel.Model:
    """The untrained model. Its frozen networks use the cache, unless its backbone trains."""
    cls = recipe_of(config.model).cls
    if config.finetune and "finetune" in cls.reads(config):
        cache = None
    corpora = partial(word_lists, config.full_corpora)
    zoo = Zoo(device, low_precision(config.amp, device), cache, corpora)
    try:
        with seeded(config.seed, torch.device("cpu")):
            model = cls(config, classes, zoo)
    except socrel.PromptTooLong:
        raise UserError(
            f"the class name {max(classes, key=len)!r} is too long for CLIP's 77-token prompts. "
            "Shorten it."
        ) from None
    if config.gentle_start:
        start_gently(model)
    return model.to(device)


def own_weights(model: socrel.Model) -> dict[str, Tensor]:
    """The model's state, less the frozen pretrained parts, which the configuration names."""
    named = []
    for name, part in model.named_modules():
        if isinstance(part, socrel.Pretrained) and part.frozen and model.settings.pretrained:
            named.append(f"{name}.")
    return {k: x for k, x in model.state_dict().items() if not k.startswith(tuple(named))}


def snapshot(model: socrel.Model) -> dict[str, Tensor]:
    return {k: x.to("cpu", copy=True).contiguous() for k, x in own_weights(model).items()}


def restore(model: socrel.Model, weights: dict[str, Tensor]) -> None:
    shapes = {name: x.shape for name, x in own_weights(model).items()}
    if shapes != {name: x.shape for name, x in weights.items()}:
        raise UserError(
            "the run's weights do not fit its model. Was config.json, or the model's code, edited?"
        )
    model.load_state_dict(weights, strict=False)


def trainable(model: socrel.Model) -> int:
    return sum(p.numel() for p in model.parameters() if p.requires_grad)
