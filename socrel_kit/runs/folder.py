"""Reading a run folder, and checking that it is what the user asks for. docs/runs.md lists its
files, and writer.py writes them."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

import socrel
from socrel_kit import models
from socrel_kit.config import preset_config, run_name, settings_read
from socrel_kit.data.scenes import Data, Scene
from socrel_kit.data.tables import ReaderRules
from socrel_kit.pretrained.cache import DiskCache
from socrel_kit.runs.migrations import migrate_config, reader_rules
from socrel_kit.settings import MACHINE_SETTINGS, TYPES, Config, parse_settings
from socrel_kit.util.devices import pick_device
from socrel_kit.util.errors import UserError, note, raise_problems
from socrel_kit.util.files import TRAINED, normalise_text
from socrel_kit.util.hashing import PYTHON, code_hash, digest, module_origin

FORMAT = 5
GO_ON = "Go on with the same settings, or choose another --out."
NOT_COMPARABLE = (
    "was stored by an earlier release or Python, so an edit to its code cannot be seen."
)


@dataclass
class Run:
    """What a config.json says. Reading it needs no plugin, and executes nothing."""

    folder: Path
    config: Config
    rules: ReaderRules  # by which its data is read and split
    name: str  # the model, and the settings that differed from its preset
    classes: list[str]
    plugin: dict[str, str] | None  # the user's class that the model is, and where it came from
    users_code: dict[str, Any] | None
    fingerprints: dict[str, str]  # hashes of its data, its test split and its code
    kept_settings: list[str]  # those whose default has changed since it began

    @property
    def has_comparable_code(self) -> bool:
        return self.fingerprints.get("python") == PYTHON

    @cached_property
    def weights_hash(self) -> str:
        if not (path := self.folder / "model.safetensors").is_file():
            raise UserError(f"{path} is missing. Finish the run with --resume.")
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:12]

    def config_with(
        self, settings: dict[str, Any], free: Collection[str], advice: str = GO_ON
    ) -> Config:
        """The run's settings. Those given again must agree with them, unless they are free."""
        settings = parse_settings(settings, models.recipe_of(self.config.model).types)
        stored = self.config.as_dict()
        changed = [key for key in settings if key not in free and settings[key] != stored[key]]
        raise_problems(
            [f"{self.folder} has {k}={stored[k]}, not {settings[k]}. {advice}" for k in changed]
        )
        return self.config.replace(**settings)

    def resumed_config(self, config: Config) -> Config:
        """Only the machine's settings, and the data's place, may change."""
        keys = ["model"] if config.model != self.config.model else sorted(settings_read(config))
        default = preset_config(config.model, config.data, config.preset).as_dict()
        settings = {key: getattr(config, key) for key in keys}
        for key in self.kept_settings:  # the caller did not choose it, if it has today's default
            if settings.get(key) == default[key]:
                del settings[key]
        return self.config_with(settings, MACHINE_SETTINGS | {"data"})

    def check_same_data(self, data: Data, annotations: str | None = None) -> None:
        """annotations is the hash of those in the checkpoint, if there is one."""
        now = data_fingerprints(data)["data"]
        if self.fingerprints.get("data", now) != now or annotations not in (
            None,
            annotations_hash(data),
        ):
            raise UserError(f"the data changed since {self.folder} began. Choose another --out.")

    def check_same_parent(self, weights_hash: str | None) -> None:
        if self.fingerprints.get("parent") != weights_hash:
            raise UserError(
                f"{self.config.init} has changed since {self.folder} began from it. Choose another "
                "--out."
            )

    def check_users_code(self, model: socrel.Model) -> None:
        then, now = self.users_code, users_code(model)
        if then and (now is None or now["classes"] != then["classes"]):
            parts = ", ".join(then["classes"]) or "patched functions"
            raise UserError(
                f"{self.folder} was trained with code of yours ({parts}) that its model, "
                f"{self.config.model}, does not have now. Load that code first."
            )
        if then != now and self.has_comparable_code:
            note(f"your code for {self.config.model} has changed since {self.folder} began.")
        elif then != now:
            note(f"{self.folder} {NOT_COMPARABLE}")


def users_code(model: socrel.Model) -> dict[str, Any] | None:
    """The user's classes in a model, and a hash of the user's code in it. None if there is none."""
    classes = {type(module) for module in model.modules()}
    names = sorted(cls.__name__ for cls in classes if module_origin(cls.__module__) == "user")
    functions = code_hash(classes, only_users=True)
    return {"classes": names, "functions": functions} if functions else None


def annotations_hash(data: Data) -> str:
    """It changes if any photo's name, box, label, split or place in its split does."""
    splits = [[(x.name, x.boxes, x.labels) for x in scenes] for scenes in data.splits.values()]
    return digest((data.classes, splits))


def data_fingerprints(data: Data) -> dict[str, str]:
    """Hashes of all the data and of its scored splits: the photos' content, and the labels."""

    def content(scene: Scene) -> str:
        pairs = [
            (sorted([scene.boxes[a], scene.boxes[b]]), normalise_text(data.classes[label]))
            for (a, b), label in scene.labels.items()
        ]
        return repr((scene.name, scene.identity and scene.identity.digest, sorted(pairs)))

    splits = {name: sorted(map(content, scenes)) for name, scenes in data.splits.items()}
    return {"data": digest(splits)[:12]} | {x: digest(splits[x])[:12] for x in ("val", "test")}


def locate(run: Path) -> Path:
    """The folder of a run, or of a trained model by its name. A run of the user's comes first."""
    if len(run.parts) != 1 or not (TRAINED / run / "config.json").exists():
        return run
    if not (run / "config.json").exists():
        return TRAINED / run
    note(f"{run} is the run in the current folder, and not the trained model of that name.")
    return run


def read_run(folder: Path) -> Run:
    path, split_path = folder / "config.json", folder / "split.json"
    if not path.is_file():
        names = ", ".join(sorted(x.parent.name for x in TRAINED.glob("*/config.json")))
        raise UserError(
            f"{folder} is not a run: it has no config.json. The trained models: {names}."
        )
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise ValueError(f"its format {stored['format']} needs a newer socrel")
        stored = migrate_config(stored)
        settings = {
            k: tuple(x) if isinstance(x, list) else x for k, x in stored["settings"].items()
        }
        settings |= parse_settings({key: x for key, x in settings.items() if key in TYPES})
        config = Config().replace(**settings)
        split = json.loads(split_path.read_bytes()) if split_path.exists() else None
        rules = reader_rules(stored["reader"], config.seed, split)
        keys = "classes", "plugin", "users_code", "fingerprints", "kept_settings"
        return Run(
            folder, config, rules, stored["name"] or run_name(config), *(stored[k] for k in keys)
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} cannot be read: {error}") from None


def open_run(folder: Path) -> Run:
    """The run, once the model that it names is known to be the one that it was trained with."""
    run = read_run(locate(folder))
    model, recipe = run.config.model, models.MODELS.get(run.config.model)
    if run.plugin and not (recipe and recipe.plugin and recipe.cls.__name__ == run.plugin["class"]):
        place = run.plugin["from"]
        remedy = "Run its cell first" if place == "a notebook" else f"Pass --plugin {place}"
        raise UserError(
            f"{folder} needs the model {model}, the class {run.plugin['class']} from {place}. "
            f"{remedy}. Opening a run never executes code by itself."
        )
    run.config.extra = models.recipe_of(model).extra | run.config.extra
    return run


def load_model(
    folder: Path, device: str = "auto", cache: DiskCache | None = None
) -> tuple[socrel.Model, Config, list[str]]:
    """A run's best model, ready to predict, with its settings and classes. By default it writes
    nothing that came from a photo to the cache."""
    run = open_run(folder)
    config, path = run.config.replace(device=device), run.folder / "model.safetensors"
    try:
        weights = load_file(path)
    except (OSError, SafetensorError):
        raise UserError(f"{path} is missing or damaged. Finish the run with --resume.") from None
    cache = cache or DiskCache(config.cache_gb, keep_photos=False)
    model = models.build(config, run.classes, pick_device(device), cache)
    run.check_users_code(model)
    models.load_weights(model, weights)
    return model.eval(), config, run.classes
