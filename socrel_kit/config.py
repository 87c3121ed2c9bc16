"""A model's recipe, a preset and what the user typed -> the settings of one run."""

from pathlib import Path
from typing import Any

from socrel_kit.models import MODELS, recipe_of
from socrel_kit.settings import MACHINE_SETTINGS, Config, parse_settings
from socrel_kit.util.devices import pick_device
from socrel_kit.util.errors import raise_problems

UNNAMED = MACHINE_SETTINGS | {"data", "level", "skip_missing", "preset", "seed"}  # in a run's name
COMMON = UNNAMED | {"model", "toy_photos", "amp", "batch_size", "test_size", "box_prior"}
COMMON |= {"limit", "init"}
OPTIMISATION = {"optimizer", "lr", "weight_decay", "warmup", "clip_grad", "average"}
OPTIMISATION |= {"epochs", "balance", "select", "settle"}


def settings_read(config: Config) -> set[str]:
    """The settings that make a difference to this run: its model's, and its training loop's."""
    recipe = recipe_of(config.model)
    names = COMMON | recipe.cls.reads(config) | set(recipe.extra) | recipe.named
    if recipe.cls.takes_steps(config):
        names |= OPTIMISATION | ({"init_decay"} if config.init else set())
    if not recipe.cls.reads_pixels(config):
        names = names - {"test_size", "box_prior"} | {"frame"}
    elif recipe.cls.views(config):
        names |= {"train_sizes", "views"}
    if recipe.cls.refit_layer(config):
        names.add("refit_epochs")
    if "backbone" in names and config.finetune:
        names.add("recompute")
    if "finetune" in names and not config.finetune:
        names.add("cache_bits")
    return names


def preset_config(model: str, data: str, preset: Any) -> Config:
    """The paper's recipe for a model, then the preset's changes."""
    recipe = recipe_of(model)
    settings = {"select": "accuracy" if data == "pipa" else "mAP"}
    if data not in ("toy", "pisc"):  # only those two are annotated with their photos' sizes
        settings["frame"] = "group"
    settings |= recipe.settings | (recipe.pipa if data == "pipa" else {})
    if preset == "laptop":
        settings |= recipe.laptop | (recipe.toy if data == "toy" else {})
    return Config(model=model, data=data, preset=preset).replace(
        **parse_settings(settings, recipe.types)
    )


def configure(model: str = "trgat", data: str = "toy", **settings: Any) -> Config:
    """A preset with the caller's changes. A setting that the model would not read is refused."""
    return configure_inheriting({}, model, data, settings)


def configure_inheriting(
    inherited: dict[str, Any], model: str, data: str, settings: dict[str, Any]
) -> Config:
    """configure, with a parent's settings between the preset and the caller's."""
    recipe = recipe_of(model)
    of_other_models = {key for other in MODELS.values() for key in other.extra} - set(recipe.types)
    given = {key: settings[key] for key in settings if key not in of_other_models}
    given = parse_settings(given, recipe.types)
    if "preset" not in given:
        on_cuda = pick_device(given.get("device", "auto")).type == "cuda"
        given["preset"] = "paper" if on_cuda and data != "toy" else "laptop"
    config = preset_config(model, str(data), given["preset"]).replace(**inherited | given)
    config.clip = config.clip.replace("/", "-")  # the papers write ViT-B/16

    problems, read = list(recipe.cls.problems(config)), settings_read(config)
    if 0 < config.views < (needed := recipe.cls.views(config)):
        problems.append(f"each step takes {needed} views: set views to that or more.")
    if not config.train_sizes:
        problems.append("train_sizes needs at least one size.")
    if config.epochs == 0:
        problems.append("epochs must be at least 1.")
    if unread := [key for key in settings if key not in read]:
        advice = ", or name it in @register if your class reads it" if recipe.plugin else ""
        problems.append(
            f"{model}, as set here, does not read {', '.join(unread)}. Leave it out{advice}. "
            f"It reads {', '.join(sorted(read - COMMON)) or 'only the common settings'}."
        )
    raise_problems(problems)
    return config


def differences(config: Config, preset: str) -> list[tuple[str, Any, Any]]:
    """Each setting that the run reads and that differs from a preset's, with both values."""
    default = preset_config(config.model, config.data, preset).as_dict()
    keys = settings_read(config) - UNNAMED - (set() if config.data == "toy" else {"toy_photos"})
    return [
        (k, x, default[k]) for k, x in config.as_dict().items() if k in keys and x != default[k]
    ]


def run_name(config: Config) -> str:
    """The model, and the settings that differ from its preset."""
    words = [config.model, *(["preset=paper"] if config.preset == "paper" else [])]
    config = config.replace(init=Path(config.init).name)
    return " ".join(words + [f"{key}={x}" for key, x, _ in differences(config, config.preset)])


def describe(config: Config) -> str:
    changed = differences(config.replace(init="", limit=0), "paper")
    text = ", ".join(f"{key} {x} (full: {full})" for key, x, full in changed)
    return (
        f"{config.model} on {config.data} ({config.level}), preset {config.preset}. "
        f"Differences from the full recipe: {text or 'none'}"
    )
