"""A model's recipe, a preset and what the user typed -> the settings of one run."""

from typing import Any

from socrel_kit.devices import pick_device
from socrel_kit.errors import refuse
from socrel_kit.models import MODELS, recipe_of
from socrel_kit.settings import MACHINE, Config, checked

DATA = {"data", "level", "skip_missing"}
LOOP = {"model", "preset", "toy_photos", "seed", "amp", "batch_size", "test_size"}
ALWAYS = MACHINE | DATA | LOOP
OPTIMISER = {"optimizer", "lr", "weight_decay", "warmup", "clip_grad", "average"}
STEPS = OPTIMISER | {"epochs", "balance", "select", "settle"}


def settings_read(config: Config) -> set[str]:
    """The settings that make a difference to this run: its model's, and its loop's."""
    recipe = recipe_of(config.model)
    names = ALWAYS | recipe.cls.reads(config) | set(recipe.own) | recipe.named
    if recipe.cls.takes_steps(config):
        names |= STEPS
    if recipe.cls.views(config):
        names |= {"train_sizes", "views"}
    if recipe.cls.refit_layer(config):
        names.add("refit_epochs")
    if "backbone" in names and config.finetune:
        names.add("recompute")
    if "finetune" in names and not config.finetune:
        names.add("cache_bits")
    return names


def conflicts(config: Config) -> list[str]:
    model = recipe_of(config.model).cls
    problems = list(model.problems(config))
    if 0 < config.views < model.views(config):
        problems.append(f"each step takes {model.views(config)} views: set views to that or more.")
    if not config.train_sizes:
        problems.append("train_sizes needs at least one size.")
    if config.epochs == 0:
        problems.append("epochs must be at least 1.")
    return problems


def preset_config(model: str, data: str, preset: str) -> Config:
    """The paper's recipe for a model, then the preset's changes."""
    recipe = recipe_of(model)
    settings = {"select": "accuracy" if data == "pipa" else "mAP"}  # the dataset's usual score
    settings |= recipe.settings
    if preset == "laptop":
        settings |= recipe.laptop
        if data == "toy":
            settings |= recipe.toy
    return Config(model=model, data=data, preset=preset).changed(**checked(settings, recipe.kinds))  # type: ignore[arg-type]


def configure(model: str = "trgat", data: str = "toy", **settings: Any) -> Config:
    """A preset with the caller's changes. A change that would change nothing is refused."""
    kinds = recipe_of(model).kinds
    of_others = {key for recipe in MODELS.values() for key in recipe.own} - set(kinds)
    typed = checked({key: settings[key] for key in settings if key not in of_others}, kinds)
    if "preset" not in typed:
        on_cuda = pick_device(typed.get("device", "auto")).type == "cuda"
        typed["preset"] = "paper" if on_cuda and data != "toy" else "laptop"
    config = preset_config(model, str(data), typed["preset"]).changed(**typed)
    config.clip = config.clip.replace("/", "-")  # the papers write ViT-B/16
    read = settings_read(config)
    problems = conflicts(config)
    if unread := [key for key in settings if key not in read]:
        advice = ", or name it in @register if your class reads it" if MODELS[model].plugin else ""
        problems.append(
            f"{model}, as set here, does not read {', '.join(unread)}. Leave it out{advice}. "
            f"It reads {', '.join(sorted(read - ALWAYS)) or 'only the common settings'}."
        )
    refuse(problems)
    return config


def changes(config: Config, preset: str) -> dict[str, tuple[Any, Any]]:
    """Each setting that the run reads and has otherwise than this preset: its value, and theirs."""
    usual = preset_config(config.model, config.data, preset).flat()
    keys = settings_read(config) - MACHINE - DATA - {"preset", "seed"}
    if config.data != "toy":
        keys.remove("toy_photos")
    ours = config.flat()
    return {key: (ours[key], usual[key]) for key in ours if key in keys and ours[key] != usual[key]}


def name_of(config: Config) -> str:
    """The model, and the settings that differ from its preset."""
    words = [config.model]
    if config.preset == "paper":
        words.append("preset=paper")
    words += [f"{key}={value}" for key, (value, _) in changes(config, config.preset).items()]
    return " ".join(words)


def describe(config: Config) -> str:
    """The preset, and each way in which this run differs from the full recipe."""
    found = changes(config, "paper")
    text = ", ".join(f"{key} {ours} (full: {full})" for key, (ours, full) in found.items())
    return f"preset {config.preset}. Differences from the full recipe: {text or 'none'}"
