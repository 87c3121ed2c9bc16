"""The registry of models by name, each with its training recipe, and how one is built."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor

import socrel
from socrel_kit import baselines, boxes, probe, rivals, transfer
from socrel_kit.data.loader import BoxCollator, Collator, Loader
from socrel_kit.pretrained.cache import DiskCache
from socrel_kit.pretrained.init import init_near_identity
from socrel_kit.pretrained.zoo import CachingZoo
from socrel_kit.settings import TYPES, Config, parse_settings, type_of
from socrel_kit.util.devices import amp_dtype, pick_device, seeded
from socrel_kit.util.errors import UserError, suggest

ModelClass = TypeVar("ModelClass", bound=type[socrel.Model])
# These settings choose another architecture, which only these classes can build.
BUILDERS = {"reasoning": "rivals.TRGATOrRival", "encoders": "baselines.ConSoROrRival"}


@dataclass
class Recipe:
    """A model's class, and the settings that it is trained with."""

    cls: type[socrel.Model]
    settings: dict[str, Any] = field(default_factory=dict)
    laptop: dict[str, Any] = field(default_factory=dict)  # what the laptop preset changes
    toy: dict[str, Any] = field(default_factory=dict)  # and what more it changes on the toy world
    pipa: dict[str, Any] = field(default_factory=dict)  # what changes on PIPA, in both presets
    named: set[str] = field(default_factory=set)  # the papers' settings that register was given
    plugin: dict[str, str] | None = None  # a user's class, and where it was registered

    @property
    def extra(self) -> dict[str, Any]:
        """The settings that only this model has, with their defaults."""
        return {key: value for key, value in self.settings.items() if key not in TYPES}

    @property
    def types(self) -> dict[str, Any]:
        return TYPES | {key: type_of(value) for key, value in self.extra.items()}


MODELS: dict[str, Recipe] = {}


def recipe_of(name: str) -> Recipe:
    if name not in MODELS:
        raise UserError(f"unknown model {name}. {suggest(name, MODELS)} Yours needs --plugin.")
    return MODELS[name]


def register(
    name: str,
    like: str | None = None,
    laptop: dict[str, Any] | None = None,
    toy: dict[str, Any] | None = None,
    pipa: dict[str, Any] | None = None,
    **settings: Any,
) -> Callable[[ModelClass], ModelClass]:
    """Make a class known as --model NAME. It takes the recipe and presets of the model `like`,
    with these settings changed in every preset. A new name becomes an extra setting."""
    caller = inspect.currentframe().f_back.f_globals  # type: ignore[union-attr]
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise UserError(f"the model name {name!r} may hold only letters, digits, - and _.")
    if name in MODELS and MODELS[name].plugin is None:
        raise UserError(f"{name} is one of the project's models. Give yours another name.")
    parent = recipe_of(like) if like else Recipe(socrel.Model)

    def inherit(changes: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in changes.items() if key not in settings}

    def decorator(cls: ModelClass) -> ModelClass:
        if not (isinstance(cls, type) and issubclass(cls, socrel.Model)):
            raise UserError(f"the model {name} must be a subclass of socrel.Model.")
        recipe = Recipe(cls, parent.settings | settings)
        recipe.laptop = inherit(parent.laptop) | (laptop or {})
        recipe.toy = inherit(parent.toy) | (toy or {})
        recipe.pipa = inherit(parent.pipa) | (pipa or {})
        recipe.named = set(settings) & {x.name for x in fields(socrel.Settings)}
        if not issubclass(cls, parent.cls):  # it lacks the code that reads the parent's extras
            for key in inherit(parent.extra):
                del recipe.settings[key]
        for changes in {}, recipe.laptop, recipe.toy:
            config = Config().replace(**parse_settings(recipe.settings | changes, recipe.types))
            for key in BUILDERS.keys() - cls.reads(config):
                if getattr(config, key) != getattr(Config, key):
                    raise UserError(
                        f"{name} has {key}={getattr(config, key)}, which its class would ignore. "
                        f"Subclass socrel_kit.{BUILDERS[key]}, or register it like another model."
                    )
        if caller is not globals():
            place = Path(caller["__file__"]).name if "__file__" in caller else "a notebook"
            recipe.plugin = {"class": cls.__name__, "from": place}
        MODELS[name] = recipe
        return cls

    return decorator


def load_plugins(files: Iterable[str | Path] | None) -> None:
    """Run the files that the user named, so that they register their models."""
    for path in map(Path, files or []):
        if not path.is_file():
            raise UserError(f"--plugin {path}: no such file.")
        module = sys.modules[f"plugin_{path.stem}"] = ModuleType(f"plugin_{path.stem}")
        module.__file__ = str(path)
        sys.path.append(str(path.absolute().parent))  # it may import its neighbours
        before = dict(MODELS)
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # never from a stale .pyc
        if all(recipe is before.get(key) for key, recipe in MODELS.items()):
            raise UserError(f"--plugin {path} registers no model. See docs/own-model.md.")


def build(
    config: Config, classes: list[str], device: torch.device, cache: DiskCache | None = None
) -> socrel.Model:
    """The untrained model. Its frozen networks use the cache, unless its backbone trains."""
    cls = recipe_of(config.model).cls
    if config.finetune and "finetune" in cls.reads(config):
        cache = None
    zoo = CachingZoo(device, amp_dtype(config.amp, device), cache, config.full_corpora)
    own_classes = list(config.parent_classes) or classes
    try:
        with seeded(config.seed):
            model = cls(config, own_classes, zoo)
            if config.gentle_start:
                init_near_identity(model)
            if config.box_prior:
                boxes.add_box_prior(model, own_classes, config.box_prior)
            if config.parent_classes:
                transfer.add_head(model, len(own_classes), len(classes))
    except socrel.PromptTooLong:
        longest = max(classes, key=len)
        raise UserError(f"the class name {longest!r} is too long for CLIP's prompts.") from None
    return model.to(device)


def make_collator(config: Config) -> Collator:
    cls = recipe_of(config.model).cls
    if not cls.reads_pixels(config):
        return BoxCollator(cls.views(config), frame=config.frame)
    sizes = config.test_size, config.train_sizes
    return Collator(cls.views(config), *sizes, config.views, config.memory == "objects")


def make_loader(config: Config, progress: bool = False) -> Loader:
    device = pick_device(config.device)
    return Loader(make_collator(config), config.batch_size, config.workers, device, progress)


def make_cache(config: Config) -> DiskCache:
    """The features of augmented views that never recur are not worth storing."""
    return DiskCache(
        config.cache_gb, keep_photos=config.views > 0 or not make_collator(config).views
    )


def stored_weights(model: socrel.Model) -> dict[str, Tensor]:
    """A copy of the state dict on the CPU, less the frozen parts that can be downloaded again."""
    frozen = [n for n, x in model.named_modules() if isinstance(x, socrel.Pretrained) and x.frozen]
    skipped = tuple(f"{name}." for name in frozen if model.settings.pretrained)
    kept = {name: x for name, x in model.state_dict().items() if not name.startswith(skipped)}
    return {name: x.to("cpu", copy=True).contiguous() for name, x in kept.items()}


def load_weights(model: socrel.Model, weights: dict[str, Tensor]) -> None:
    shapes = {name: x.shape for name, x in stored_weights(model).items()}
    if shapes != {name: x.shape for name, x in weights.items()}:
        raise UserError(
            "the run's weights do not fit its model. Was config.json or its code edited?"
        )
    model.load_state_dict(weights, strict=False)


def count_trainable(model: torch.nn.Module) -> int:
    return sum(p.numel() for p in model.parameters() if p.requires_grad)


# The project's models. TRGAT's paper recipe is the settings' defaults.
# fmt: off
register(
    "trgat",
    laptop=dict(
        backbone="convnext_tiny.fb_in22k", finetune=False, train_sizes=(256, 288, 320),
        test_size=288, views=4, stride=32, channels=128, roi_size=2, map_size=16, dim=256,
        standardise_levels=True, photo_level=True, box_gaps=True, gentle_start=True, dropout=0.3,
        balance=0.5, optimizer="adamw", lr=5e-4, weight_decay=0.05, epochs=6, average=0.97,
        settle=0.85,
    ),
    toy=dict(
        backbone="resnet18.a1_in1k", train_sizes=(208, 224, 240), test_size=224, stride=8,
        channels=32, roi_size=5, dim=128, standardise_levels=False, photo_level=False,
        box_gaps=False, gentle_start=False, dropout=0.0, balance=0.0, lr=1e-3, batch_size=4,
        epochs=3, settle=0.0,
    ),
)(rivals.TRGATOrRival)
register(
    "trgat-boxes", dim=64, heads=4, contrast=0.0, optimizer="adamw", lr=3e-3, weight_decay=0.02,
    clip_grad=0.0, batch_size=96, epochs=10, balance=0.5, settle=0.85, refit_epochs=0, amp=False,
    toy=dict(batch_size=16), pipa=dict(balance=0.0),  # class weights cost accuracy, PIPA's metric
)(boxes.TRGATBoxes)
register(
    "consor", finetune=False, test_size=640, epochs=6, batch_size=32, optimizer="adamw", lr=1e-4,
    weight_decay=0.05, warmup=0.0, clip_grad=0.0,
    laptop=dict(
        batch_size=8, lr=6e-5, warmup=0.1, clip_grad=1.0, average=0.98, class_last=True,
        cache_bits=8, gentle_start=True, probe_first=True, balance=0.5, epochs=3, settle=0.85,
    ),
    toy=dict(
        clip="ViT-B-32", toy_photos=300, cache_bits=16, gentle_start=False, probe_first=False,
        lr=2e-4, balance=0.0, epochs=6, settle=0.0,
    ),
)(baselines.ConSoROrRival)
for rival in "gat", "gr2n", "pairwise":
    register(rival, like="trgat", reasoning=rival, contrast=0.0)(rivals.TRGATOrRival)
register("consor-visual", like="consor", classifier="linear")(baselines.ConSoROrRival)
# Without the global fusion, no probe on the image embedding could start it off.
register(
    "clip-frozen", like="consor-visual", side="none", interpersonal=0, contextual=0,
    global_fusion=False, probe_first=False, laptop=dict(lr=2e-4, epochs=4),
)(baselines.ConSoROrRival)
register("clip-finetune", like="clip-frozen", finetune=True)(baselines.ConSoROrRival)
register("clip-zeroshot", test_size=640, toy={"clip": "ViT-B-32"})(baselines.ZeroShot)
register("socrel", **probe.RECIPE)(probe.Socrel)
# fmt: on
