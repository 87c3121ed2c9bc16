"""Writing a run folder as training goes on, and picking up its checkpoint."""

import os
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

import socrel
from socrel_kit.config import configure, run_name
from socrel_kit.data.duplicates import identify
from socrel_kit.data.scenes import Data
from socrel_kit.models import count_trainable, recipe_of
from socrel_kit.runs.folder import FORMAT, annotations_hash, data_fingerprints, open_run, users_code
from socrel_kit.runs.migrations import migrate_checkpoint
from socrel_kit.runs.parent import Parent, canonical_name, configure_from
from socrel_kit.runs.seen import LoadData, check_prior_has_no_leak, seen_record
from socrel_kit.settings import MACHINE_SETTINGS, Config
from socrel_kit.util import distributed
from socrel_kit.util.errors import UserError
from socrel_kit.util.files import atomic_write, is_occupied, write_csv, write_json
from socrel_kit.util.hashing import PYTHON, digest

PACKAGES = ["torch", "torchvision", "timm", "open_clip_torch", "numpy", "pillow"]


def default_folder(model: str, data: str, resume: bool) -> Path:
    """runs/<model>-<data>, then ...-2, ...-3: the first free one or, to resume, the one before."""
    name = f"{model}-{Path(data).stem}"
    free = next(
        n for n in count(1) if not is_occupied(Path("runs", f"{name}-{n}" if n > 1 else name))
    )
    number = free - 1 if resume else free
    return Path("runs", f"{name}-{number}" if number > 1 else name)


def new_config(settings: dict[str, Any]) -> Config:
    return configure_from(**settings) if settings.get("init") else configure(**settings)


def resolve_run(settings: dict[str, Any], out: str | None, resume: bool) -> tuple[Config, Path]:
    """The command line's settings and folder. On resuming, the run has those that are not given."""
    model, data = settings.get("model", "trgat"), settings.get("data", "toy")
    if settings.get("init"):
        model = open_run(Path(settings["init"])).config.model
        settings = settings | {"init": canonical_name(settings["init"])}
    folder = Path(out or default_folder(model, data, resume))
    if resume and (folder / "config.json").exists():
        free = MACHINE_SETTINGS | ({"data"} if os.path.isfile(data) else set())  # a table may move
        return open_run(folder).config_with(settings, free), folder
    if resume and any(folder.glob("**/seed-*/config.json")):
        raise UserError(f"{folder} holds several runs. Repeat the command that began them.")
    return new_config(settings), folder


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


class RunWriter:
    """It writes nothing without a folder, or in any but the first of several processes."""

    def __init__(
        self, out: str | Path | None, config: Config, resume: bool, load_data: LoadData
    ) -> None:
        self.start_time = time.perf_counter()
        self.folder = Path(out) if out else None
        self.resumed = None
        if self.folder and resume and (self.folder / "config.json").exists():
            self.resumed = open_run(self.folder)
        self.check_is_free()
        self.config = self.resumed.resumed_config(config) if self.resumed else config
        self.rules = self.resumed.rules if self.resumed else None
        self.parent = Parent(self.config, load_data) if self.config.init else None
        if self.parent:
            self.config = self.parent.child_config
            if self.resumed:
                self.resumed.check_same_parent(self.parent.run.weights_hash)

    def check_is_free(self) -> None:
        if self.folder and not self.resumed and is_occupied(self.folder):
            raise UserError(
                f"{self.folder} exists. Pass --resume to go on, or choose another --out."
            )

    def begin(self, model: socrel.Model, data: Data, code: str) -> dict[str, Any]:
        """Write what the run is. Returns its last checkpoint, or an empty one."""
        if self.config.box_prior:
            check_prior_has_no_leak(data)
        self.parameters = count_trainable(model)
        self.annotations = annotations_hash(data)
        if self.folder:
            identify(data.scenes, self.config.cache_gb > 0)  # the caller's own data may not be yet
        checkpoint = self.load_checkpoint(model, data) or {"history": [], "best": {}, "seconds": 0}
        self.start_time -= checkpoint["seconds"]
        distributed.all_gather(None)  # every process reads the folder before the first one writes
        if distributed.rank() > 0:
            self.folder = None
        if self.folder:
            self.check_is_free()  # again, since another run may have begun in the meantime
            with writing(self.folder):
                self.folder.mkdir(parents=True, exist_ok=True)
                write_json(self.folder / "config.json", self.describe(model, data, code))
                if data.drawn_split:
                    write_json(self.folder / "split.json", data.drawn_split)
                inherited = self.parent.seen.record if self.parent else {}
                write_json(
                    self.folder / "seen.json", seen_record(data, model, self.config, inherited)
                )
        return checkpoint

    def describe(self, model: socrel.Model, data: Data, code: str) -> dict[str, Any]:
        c, resumed = self.config, self.resumed
        if resumed and resumed.fingerprints.get("code") != code:  # it is now the work of both codes
            code = digest([resumed.fingerprints.get("code"), code])[:12]
        python = PYTHON if resumed is None or resumed.has_comparable_code else ""
        settings = c.as_dict()  # with absolute paths, so that --eval works from any folder
        if c.data not in ("toy", "pisc", "pipa"):
            settings["data"] = os.path.abspath(c.data)
        if c.root or c.data in ("pisc", "pipa"):
            settings["root"] = os.path.abspath(os.path.expanduser(c.root or f"data/{c.data}"))
        fingerprints = data_fingerprints(data) | {"code": code, "python": python}
        if self.parent:
            fingerprints["parent"] = self.parent.run.weights_hash
        return {
            "format": FORMAT,
            "name": resumed.name if resumed else run_name(c),
            "classes": data.classes,
            "settings": settings,
            "plugin": recipe_of(c.model).plugin,
            "users_code": users_code(model),
            "fingerprints": fingerprints,
            "reader": data.reader_version,
            "kept_settings": resumed.kept_settings if resumed else [],
            "packages": {name: version(name) for name in PACKAGES},
        }

    def load_checkpoint(self, model: socrel.Model, data: Data) -> dict[str, Any] | None:
        """None for a new run, and for one that stopped during its first epoch."""
        if self.resumed is None:
            return None
        path, checkpoint = self.resumed.folder / "last.pt", None
        for temporary in path.parent.glob(".????????-*"):  # left by a write that was killed
            temporary.unlink(missing_ok=True)
        try:
            checkpoint = migrate_checkpoint(torch.load(path, map_location="cpu", weights_only=True))
        except FileNotFoundError:
            if path.with_name("model.safetensors").exists():
                raise UserError(
                    f"{path} is gone, so it cannot resume. Choose another --out."
                ) from None
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError):
            raise UserError(f"{path} is damaged, or holds more than tensors and numbers.") from None
        self.resumed.check_users_code(model)
        self.resumed.check_same_data(data, checkpoint["data"] if checkpoint else None)
        return checkpoint

    def save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """last.pt alone decides where a run resumes, and the other files are derived from it."""
        if self.folder is None:
            return
        checkpoint |= {"data": self.annotations, "seconds": time.perf_counter() - self.start_time}
        path = self.folder / "last.pt"
        with writing(self.folder), atomic_write(path) as temporary, temporary.open("wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())  # it must be on the disk before it replaces the last one
        self.save_best(checkpoint["best"], checkpoint["history"])

    def save_best(self, weights: dict[str, torch.Tensor], history: list[dict[str, Any]]) -> None:
        assert self.folder is not None
        with writing(self.folder):
            with atomic_write(self.folder / "model.safetensors") as temporary:
                save_file(weights, temporary)
            keys = list(dict.fromkeys(key for row in history for key in row))
            rows = [[row.get(key) for key in keys] for row in history]
            write_csv(self.folder / "history.csv", [keys, *rows])
            minutes = (time.perf_counter() - self.start_time) / 60
            write_json(
                self.folder / "cost.json", {"parameters": self.parameters, "minutes": minutes}
            )
