"""The run folder: choosing it, writing it and reading it back. docs/runs.md lists its files."""

import json
import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

import socrel
from socrel_kit import models, seen
from socrel_kit.cache import Cache
from socrel_kit.config import name_of, settings_read
from socrel_kit.devices import pick_device
from socrel_kit.errors import UserError, note, refuse
from socrel_kit.files import atomically, fold, is_taken, write_csv, write_json
from socrel_kit.fingerprints import PYTHON, digest, users_code
from socrel_kit.scenes import Data, Scene, Typed
from socrel_kit.settings import KINDS, MACHINE, Config, checked
from socrel_kit.tables import Rules
from socrel_kit.upgrade import rules_of, upgraded

FORMAT = 3
TRAINED = Path(__file__).with_name("trained")
NOT_COMPARABLE = (
    "was stored by an earlier release or under another Python, so an edit to its code since then "
    "cannot be detected."
)
PACKAGES = ["torch", "torchvision", "timm", "open_clip_torch", "numpy", "pillow", "scikit-learn"]

# --------------------------------------------------------------------------------------------------
# Reading
# --------------------------------------------------------------------------------------------------


@dataclass
class Run:
    """What a config.json says. Reading it needs no plugin, and executes nothing."""

    folder: Path
    config: Config
    classes: list[str]
    name: str  # the model, and the settings that differed from its preset
    plugin: dict[str, str] | None  # the user's class that the model is, and where it came from
    users_code: dict[str, Any] | None
    fingerprints: dict[str, str]  # of its data, its test split and its code; none in format 1
    rules: Rules  # by which its data is read and split
    kept_settings: list[str]  # those whose default has changed since it began

    @property
    def has_comparable_code(self) -> bool:
        """An earlier release, or another Python, hashed the same code differently."""
        return self.fingerprints.get("python") == PYTHON


def locate(run: Path) -> Path:
    """The folder of a run, or of a trained model by its name. A run of the user's comes first."""
    if len(run.parts) != 1 or not (TRAINED / run / "config.json").exists():
        return run
    if not (run / "config.json").exists():
        return TRAINED / run
    note(f"{run} is the run in the current folder, and not the trained model of that name.")
    return run


def read_run(folder: Path) -> Run:
    """A setting added since the run was stored takes its default."""
    path = folder / "config.json"
    if not path.is_file():
        names = ", ".join(sorted(x.parent.name for x in TRAINED.glob("*/config.json")))
        raise UserError(
            f"{folder} is not a run: it has no config.json. train.py makes runs, and the trained "
            f"models are {names}."
        )
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise ValueError(f"its format {stored['format']} needs a newer socrel")
        stored = upgraded(stored)
        settings = stored["settings"]
        common = checked({key: value for key, value in settings.items() if key in KINDS})
        others = {k: tuple(x) if isinstance(x, list) else x for k, x in settings.items()}
        config = Config().changed(**others | common)
        name = stored.get("name") or name_of(config)
        origin = stored.get("plugin"), stored.get("users_code"), stored.get("fingerprints", {})
        split = None
        if (folder / "split.json").exists():
            split = json.loads((folder / "split.json").read_bytes())
        rules = rules_of(stored["reader"], config.seed, split)
        classes = list(stored["classes"])
        return Run(folder, config, classes, name, *origin, rules, stored["kept_settings"])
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
    run.config.own = models.recipe_of(model).own | run.config.own
    return run


def check_same_code(run: Run, model: socrel.Model) -> None:
    if not run.fingerprints:  # format 1 did not record it
        return
    then, now = run.users_code, users_code(model)
    if then and (now is None or now["classes"] != then["classes"]):
        parts = ", ".join(then["classes"]) or "patched functions"
        raise UserError(
            f"{run.folder} was trained with code of yours ({parts}) that its model, "
            f"{run.config.model}, does not have now. Load that code first."
        )
    if then != now and run.has_comparable_code:
        note(f"your code for {run.config.model} has changed since {run.folder} began.")
    elif now and not run.has_comparable_code:
        note(f"{run.folder} {NOT_COMPARABLE}")


def check_same_settings(run: Run, config: Config) -> None:
    """A run goes on only with the settings that it began with, but for the machine's."""
    stored, asked = run.config.flat(), config.flat()
    keys = sorted(settings_read(config) - MACHINE - {"data", *run.kept_settings})
    advice = "Go on with the same settings, or choose another --out."
    changed = [key for key in keys if stored.get(key) != asked[key]]
    refuse([f"{run.folder} has {k}={stored.get(k)}, not {asked[k]}. {advice}" for k in changed])


def check_same_data(run: Run, data: Data) -> None:
    now = data_fingerprints(data)["data"]
    if run.fingerprints.get("data", now) != now:
        raise data_changed(run)


def data_changed(run: Run) -> UserError:
    return UserError(f"the data changed since {run.folder} began. Start a run with another --out.")


def load_model(
    folder: Path, device: str = "auto", keep_photos: bool = True, cache_gb: float | None = None
) -> tuple[socrel.Model, Config, list[str]]:
    """A run's best model, ready to predict, with its settings and classes."""
    run = open_run(folder)
    path = run.folder / "model.safetensors"
    config = run.config.changed(device=device)
    try:
        weights = load_file(path)
    except (OSError, SafetensorError):
        raise UserError(f"{path} is missing or damaged. Finish the run with --resume.") from None
    cache = Cache(config.cache_gb if cache_gb is None else cache_gb, keep_photos)
    model = models.build(config, run.classes, pick_device(device), cache)
    check_same_code(run, model)
    models.restore(model, weights)
    return model.eval(), config, run.classes


def load_progress(run: Run, data: Data) -> dict[str, Any] | None:
    """The state after the last whole epoch, or None if the run stopped during its first."""
    check_same_data(run, data)
    path = run.folder / "last.pt"
    for draft in run.folder.glob(".????????-*"):  # left by a write that was killed
        draft.unlink(missing_ok=True)
    if not path.exists():
        if (run.folder / "model.safetensors").exists():
            raise UserError(f"{path} is gone, so the run cannot resume. Choose another --out.")
        return None
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError):
        raise UserError(f"{path} is damaged, or holds more than tensors and numbers.") from None
    if state["data"] != annotations(data):
        raise data_changed(run)
    return state


# --------------------------------------------------------------------------------------------------
# Writing
# --------------------------------------------------------------------------------------------------


def default_folder(model: str, data: str, resume: bool) -> Path:
    """runs/<model>-<data>, then ...-2, ...-3: the first free one or, to resume, the last."""
    name = f"{model}-{Path(data).stem}"
    folders = (Path("runs", name if n == 1 else f"{name}-{n}") for n in count(1))
    last = next(folders)
    while is_taken(last):
        following = next(folders)
        if resume and not is_taken(following):
            break
        last = following
    return last


def claim(folder: Path) -> None:
    if is_taken(folder):
        raise UserError(f"{folder} exists. Pass --resume to continue it, or choose another --out.")


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Each file is replaced only by a whole one, so a full disk loses at most an epoch."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:  # as torch and safetensors report it
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise UserError(
            f"could not write to {folder} ({cause}). If there is no room on the disk, free some, "
            "then pass --resume to go on from the last whole epoch."
        ) from None


def annotations(data: Data) -> str:
    """Changes if any photo's name, box, label, split or place in its split does."""
    content = [[(x.name, x.boxes, x.labels) for x in scenes] for scenes in data.splits.values()]
    return digest(repr((data.classes, content)))


def data_fingerprints(data: Data) -> dict[str, str]:
    """Of all the data, and of its test split: the photos' content, and each labelled pair."""

    def facts(scene: Scene) -> str:
        pairs = [
            (sorted([scene.boxes[a], scene.boxes[b]]), fold(data.classes[label]))
            for (a, b), label in scene.labels.items()
        ]
        return repr((scene.name, scene.identity and scene.identity.digest, sorted(pairs)))

    splits = {name: sorted(map(facts, scenes)) for name, scenes in data.splits.items()}
    return {"data": digest(repr(splits))[:12], "test": digest(repr(splits["test"]))[:12]}


def begin(
    folder: Path, config: Config, data: Data, model: socrel.Model, code: str, resumed: Run | None
) -> None:
    """Write what a run is. Resumed under other code, it is from then on the work of both."""
    if resumed is None:
        claim(folder)  # again: another run may have begun while this one read its data
    elif resumed.fingerprints.get("code") != code:
        code = digest(f"{resumed.fingerprints.get('code')} {code}")[:12]
    python = PYTHON if resumed is None or resumed.has_comparable_code else ""
    settings = config.flat()  # with absolute paths, so that --eval works from any folder
    if config.data in ("pisc", "pipa"):
        settings["root"] = config.root or f"data/{config.data}"
    elif config.data != "toy":
        settings["data"] = os.path.abspath(config.data)
    if settings["root"]:
        settings["root"] = os.path.abspath(os.path.expanduser(settings["root"]))
    content = {
        "format": FORMAT,
        "name": resumed.name if resumed else name_of(config),
        "classes": data.classes,
        "settings": settings,
        "plugin": models.recipe_of(config.model).plugin,
        "users_code": users_code(model),
        "fingerprints": data_fingerprints(data) | {"code": code, "python": python},
        "reader": data.reader,
        "kept_settings": resumed.kept_settings if resumed else [],
        "packages": {name: version(name) for name in PACKAGES},
    }
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / "config.json", content)
        if data.drawn:
            write_json(folder / "split.json", data.drawn)
        write_json(folder / "seen.json", seen.record(data))


def save_state(folder: Path, state: dict[str, Any]) -> None:
    """last.pt alone decides where a run resumes; the other files are views of it."""
    with writing(folder), atomically(folder / "last.pt") as draft, draft.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())  # on the disk before it replaces the last good state


def save_best(folder: Path, weights: dict[str, torch.Tensor], history: list[dict]) -> None:
    with writing(folder):
        with atomically(folder / "model.safetensors") as draft:
            save_file(weights, draft)
        rows = [[row.get(key) for key in history[0]] for row in history]
        write_csv(folder / "history.csv", [list(history[0]), *rows])


def write_predictions(
    folder: Path, probabilities: np.ndarray, scenes: Sequence[Scene], classes: list[str]
) -> None:
    """A table's own names for its photos and people are kept, so that the two can be joined."""
    rows: list[list[Any]] = [["image", "a", "b", "label", *classes]]
    answers = iter(probabilities)
    for scene in scenes:
        answer_of = dict(zip(sorted(scene.labels), answers))
        typed = scene.typed or Typed(scene.name, {}, sorted(scene.labels))
        for a, b in typed.pairs:
            pair = min(a, b), max(a, b)
            label = classes[scene.labels[pair]]
            rows.append([typed.image, scene.id_of(a), scene.id_of(b), label, *answer_of[pair]])
    write_csv(folder / "predictions.csv", rows)
