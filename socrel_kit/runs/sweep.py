"""Planning a sweep: a model's seeds, or every row of a paper's table. Each run has a folder of its
own, so a command that is repeated goes on where it stopped. train.py does the training."""

import gc
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from socrel_kit import models
from socrel_kit.config import (
    COMMON,
    OPTIMISATION,
    configure,
    preset_config,
    run_name,
    settings_read,
)
from socrel_kit.data.scenes import Data
from socrel_kit.runs.folder import NOT_COMPARABLE, Run, open_run
from socrel_kit.runs.forecast import describe_cost, estimate_cost
from socrel_kit.runs.parent import Parent
from socrel_kit.runs.selection import select_photos
from socrel_kit.settings import Config, parse_settings
from socrel_kit.util.distributed import all_gather, print_once
from socrel_kit.util.errors import UserError, note, raise_problems
from socrel_kit.util.files import is_occupied
from socrel_kit.util.hashing import digest

Jobs = dict[Path, Config]  # each run's folder and settings


def seed_jobs(config: Config, seeds: Sequence[int], folder: Path) -> Jobs:
    return {folder / f"seed-{n}": config.replace(**parse_settings({"seed": n})) for n in seeds}


def folder_name(config: Config) -> str:
    """The same for the same recipe, so that rows and tables which share one train it once."""
    name = re.sub(r"[^\w.=-]+", "_", run_name(config).replace("()", "none"))
    name = name.replace("=_", "=").rstrip("_")
    return name if len(name) <= 100 else f"{name[:90]}_{digest(name)[:8]}"


def table_jobs(
    rows: list[dict[str, str]], settings: dict[str, Any], seeds: Sequence[int], folder: Path
) -> list[Jobs]:
    """The jobs of each row, given as its settings. The user's go to every row that reads them."""
    settings, values = parse_settings(settings), defaultdict(set)
    for config in (configure(preset="paper", **row) for row in rows):
        for key in settings_read(config) - COMMON - OPTIMISATION:
            values[key].add(getattr(config, key))
    varied = {key for row in rows for key in row} | {key for key in values if len(values[key]) > 1}
    raise_problems(
        [f"this table's rows differ in {k}, so leave it out." for k in settings if k in varied]
    )
    configs, read = [], set()
    for row in rows:
        trial = preset_config(row["model"], "toy", "laptop").replace(
            **settings | parse_settings(row)
        )
        configs.append(
            configure(**{k: settings[k] for k in settings.keys() & settings_read(trial)} | row)
        )
        read |= settings_read(trial)
    raise_problems(
        [f"no row of this table reads {k}, so leave it out." for k in settings if k not in read]
    )
    return [seed_jobs(config, seeds, folder / folder_name(config)) for config in configs]


def reusable_runs(jobs: Jobs, folder: Path, code_hashes: Mapping[str, str]) -> list[Run]:
    """The runs that the jobs' folders already hold. They must have the jobs' settings and their
    models' present code, or an edited model would report its old scores as if they were new."""
    if folder.is_file() or (folder / "config.json").exists():
        raise UserError(f"{folder} is a file or a single run. Choose another --out.")
    runs, stale = [open_run(path) for path in jobs if is_occupied(path)], []
    for run in runs:
        run.resumed_config(jobs[run.folder])
        if not run.has_comparable_code:
            note(f"{run.folder} {NOT_COMPARABLE} It is used as it is.")
        elif run.fingerprints["code"] != code_hashes[run.config.model]:
            stale.append(str(run.folder))
    if stale:
        raise UserError(
            f"the code has changed since {', '.join(stale)} began, so those scores would not be "
            "this code's. Choose another --out, or delete those runs to train them again. "
            "--compare still shows their scores."
        )
    return runs


def pending_jobs(
    jobs: Jobs, stored: list[Run], data: Data, parent: Parent | None, folder: Path
) -> Jobs:
    """The jobs that are not finished. It prints what they will cost."""
    for run in stored:
        run.check_same_data(select_photos(data, run.config, parent))
        run.check_same_parent(parent.run.weights_hash if parent else None)
    pending = {path: jobs[path] for path in jobs if not (path / "metrics.json").exists()}
    all_gather(None)  # every process looks at the folder before the first one writes
    print_once(f"{len(jobs)} runs in {folder}, of which {len(jobs) - len(pending)} are finished.")
    costs = []
    for _, seeds in groupby(pending, key=lambda path: path.parent):
        gc.collect()  # free the previous model, which has reference cycles
        config, *others = (jobs[path] for path in seeds)
        loader, cache = models.make_loader(config), models.make_cache(config)
        model = models.build(config, data.classes, loader.device, cache)
        photos = select_photos(data, config, parent)
        costs.append(estimate_cost(model, config, photos, loader, cache, 1 + len(others)))
        del model
    if costs:
        print_once(describe_cost(*costs).replace("the run,", f"the {len(pending)} runs,"))
    return pending
