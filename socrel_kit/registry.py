"""Every model that can be trained, by name: the project's, and a user's own."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import socrel
from socrel_kit.errors import UserError, nearest
from socrel_kit.settings import KINDS, Config, checked, kind_of

ModelClass = TypeVar("ModelClass", bound=type[socrel.Model])


@dataclass
class Recipe:
    """A model's class, and the settings that it is trained with."""

    cls: type[socrel.Model]
    settings: dict[str, Any] = field(default_factory=dict)
    laptop: dict[str, Any] = field(default_factory=dict)  # what the laptop preset changes
    toy: dict[str, Any] = field(default_factory=dict)  # and what more, on the toy world
    named: set[str] = field(default_factory=set)  # the model settings that register was given
    plugin: dict[str, str] | None = None  # a user's class, and where it was registered

    @property
    def own(self) -> dict[str, Any]:
        """The settings that this model brought, with their defaults."""
        return {key: value for key, value in self.settings.items() if key not in KINDS}

    @property
    def kinds(self) -> dict[str, Any]:
        return KINDS | {key: kind_of(value) for key, value in self.own.items()}


MODELS: dict[str, Recipe] = {}


def recipe_of(name: str) -> Recipe:
    if name not in MODELS:
        raise UserError(
            f"unknown model {name}. {nearest(name, MODELS)} A model of your own needs --plugin."
        )
    return MODELS[name]


def check_is_like(name: str, recipe: Recipe) -> None:
    """Two settings choose another architecture, and only the classes that read them build it."""
    builders = {
        "reasoning": "socrel_kit.rivals.TRGATOrRival",
        "encoders": "socrel_kit.baselines.ConSoROrRival",
    }
    for changes in {}, recipe.laptop, recipe.toy:
        config = Config().changed(**checked(recipe.settings | changes, recipe.kinds))
        for key, builder in builders.items():
            value = getattr(config, key)
            if value != getattr(Config, key) and key not in recipe.cls.reads(config):
                raise UserError(
                    f"the model {name} has {key}={value}, but its class {recipe.cls.__name__} "
                    f"would ignore that. Subclass {builder}, or register it like another model."
                )


def register(
    name: str,
    like: str | None = None,
    laptop: dict[str, Any] | None = None,
    toy: dict[str, Any] | None = None,
    **settings: Any,
) -> Callable[[ModelClass], ModelClass]:
    """Make a class known as --model NAME. It takes the recipe and presets of the model `like`,
    with these settings changed in every preset. A setting that is new becomes the model's own."""
    caller = inspect.currentframe().f_back.f_globals  # type: ignore[union-attr]
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise UserError(f"the model name {name!r} may hold only letters, digits, - and _.")
    if name in MODELS and MODELS[name].plugin is None:
        raise UserError(f"{name} is one of the project's models. Give yours another name.")
    parent = recipe_of(like) if like else Recipe(socrel.Model)

    def inherit(changes: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in changes.items() if key not in settings}

    def add(cls: ModelClass) -> ModelClass:
        if not (isinstance(cls, type) and issubclass(cls, socrel.Model)):
            raise UserError(f"the model {name} must be a subclass of socrel.Model.")
        recipe = Recipe(cls, parent.settings | settings)
        recipe.laptop = inherit(parent.laptop) | (laptop or {})
        recipe.toy = inherit(parent.toy) | (toy or {})
        recipe.named = set(settings) & {x.name for x in fields(socrel.Settings)}
        if not issubclass(cls, parent.cls):  # it has the recipe, but not the code that reads these
            for key in inherit(parent.own):
                del recipe.settings[key]
        check_is_like(name, recipe)
        if caller.get("__package__") != __package__:
            place = Path(caller["__file__"]).name if "__file__" in caller else "a notebook"
            recipe.plugin = {"class": cls.__name__, "from": place}
        MODELS[name] = recipe
        return cls

    return add


def load_plugins(files: Iterable[str | Path]) -> None:
    """Run the files that the user named, so that they register their models."""
    for path in map(Path, files):
        if not path.is_file():
            raise UserError(f"--plugin {path}: no such file.")
        module = ModuleType(f"plugin_{path.stem}")
        module.__file__ = str(path)
        sys.modules[module.__name__] = module
        sys.path.append(str(path.absolute().parent))  # it may import its neighbours
        before = dict(MODELS)
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # never from a stale .pyc
        if all(recipe is before.get(key) for key, recipe in MODELS.items()):
            raise UserError(f"--plugin {path} registers no model. See docs/own-model.md.")
