"""--init: the trained model that a run starts from, and the settings that the run takes from it."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import socrel
from socrel_kit import models
from socrel_kit.config import COMMON, OPTIMISATION, configure_inheriting, settings_read
from socrel_kit.data.class_names import match_classes
from socrel_kit.runs.folder import load_model, locate, open_run
from socrel_kit.runs.seen import LoadData, SeenPhotos
from socrel_kit.settings import MACHINE_SETTINGS, Config
from socrel_kit.util.errors import UserError, raise_problems
from socrel_kit.util.files import TRAINED

# These settings describe a run's data and its machine, so they are not inherited.
NOT_INHERITED = MACHINE_SETTINGS | {"data", "level", "skip_missing", "toy_photos", "limit", "seed"}
NOT_INHERITED |= {"model", "init", "parent_classes"}
# These only steer the training. Any other change would alter what the parent's weights mean.
MAY_CHANGE = (COMMON | OPTIMISATION | NOT_INHERITED) - {"model", "box_prior"}
MAY_CHANGE |= {"init_decay", "refit_epochs", "train_sizes", "views", "recompute", "cache_bits"}
MAY_CHANGE |= {"dropout", "focal_alpha", "focal_gamma", "contrast_tau", "finetune"}


def canonical_name(name: str | Path) -> str:
    """A trained model's name, or the absolute path of a run."""
    folder = locate(Path(name))
    return folder.name if folder.parent == TRAINED else os.path.abspath(folder)


def configure_from(init: str | Path, data: str = "toy", **settings: Any) -> Config:
    """The settings of a trained model or run, with the caller's changes, for a run that starts
    from its weights."""
    name = canonical_name(init)
    parent = open_run(TRAINED / name).config  # an absolute name replaces TRAINED
    if (model := settings.pop("model", parent.model)) != parent.model:
        raise UserError(f"{init} is a {parent.model} model, not {model}. Leave out --model.")
    inherited = {key: getattr(parent, key) for key in settings_read(parent) - NOT_INHERITED}
    settings = {"preset": parent.preset, "init": name} | settings
    return configure_inheriting(inherited, model, data, settings)


class Parent:
    """The run that config.init names."""

    def __init__(self, config: Config, load_data: LoadData) -> None:
        name = canonical_name(config.init)
        self.run = open_run(TRAINED / name)
        self.name = self.run.folder.name
        self.classes = self.run.classes
        self.seen = SeenPhotos(self.run, load_data)
        theirs = self.run.config
        fixed = ["model"] if config.model != theirs.model else settings_read(theirs) - MAY_CHANGE
        raise_problems(
            [
                f"{self.name} has {key}={getattr(theirs, key)}, and its weights depend on that. "
                f"With --init, leave {key} as it is."
                for key in sorted(fixed)
                if getattr(config, key) != getattr(theirs, key)
            ]
        )
        root_classes = theirs.parent_classes or tuple(self.classes)
        self.child_config = config.replace(init=name, parent_classes=root_classes)

    @cached_property
    def model(self) -> socrel.Model:
        config = self.child_config
        return load_model(self.run.folder, config.device, models.make_cache(config))[0]

    def describe(self, classes: list[str]) -> str:
        matches = match_classes(classes, self.classes)
        groups = {
            "Carried over": [name for name, n in zip(classes, matches) if n >= 0],
            "Learned from your labels": [name for name, n in zip(classes, matches) if n < 0],
            "Not in your data, and so dropped": [
                name for n, name in enumerate(self.classes) if n not in matches
            ],
        }
        parts = [f"{title}: {', '.join(names)}." for title, names in groups.items() if names]
        return " ".join([f"starting from {self.name}.", *parts])
