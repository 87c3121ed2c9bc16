"""Several runs from one command: a model's seeds, or every row of a paper's table. Each has a
folder of its own, so a command that is repeated goes on where it stopped."""

import gc
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from socrel_kit import devices, processes, runs
from socrel_kit.config import ALWAYS, STEPS, configure, name_of, preset_config, settings_read
from socrel_kit.copies import identify
from socrel_kit.errors import UserError, note, refuse
from socrel_kit.files import is_taken
from socrel_kit.fingerprints import digest
from socrel_kit.forecast import expected_cost
from socrel_kit.papers import Line, Table
from socrel_kit.registry import recipe_of
from socrel_kit.scenes import Data
from socrel_kit.settings import Config, checked
from socrel_kit.tables import Rules


@dataclass
class Job:
    config: Config
    folder: Path

    @property
    def finished(self) -> bool:
        return (self.folder / "metrics.json").exists()


def seed_jobs(config: Config, seeds: Sequence[int], folder: Path) -> list[Job]:
    typed = dict.fromkeys(checked({"seed": seed})["seed"] for seed in seeds)
    return [Job(config.changed(seed=seed), folder / f"seed-{seed}") for seed in typed]


def folder_name(config: Config) -> str:
    """The same for the same recipe, so that rows and tables which share one train it once."""
    name = re.sub(r"[^\w.=-]+", "_", name_of(config).replace("()", "none")).replace("=_", "=")
    name = name.rstrip("_")
    return name if len(name) <= 100 else f"{name[:90]}_{digest(name)[:8]}"


def varied(table: Table) -> set[str]:
    """The settings that tell a table's rows apart. How long or fast they learn does not."""
    values: dict[str, set[str]] = {}
    for line in table.lines:
        config = configure(line.model, preset="paper", **line.settings)
        for key in settings_read(config) - ALWAYS - STEPS:
            values.setdefault(key, set()).add(repr(getattr(config, key)))
    stated = {key for line in table.lines for key in line.settings}
    return {"model"} | stated | {key for key in values if len(values[key]) > 1}


def read_by(line: Line, settings: dict[str, Any]) -> dict[str, Any]:
    """Those of the user's settings that this row reads."""
    own = checked(line.settings, recipe_of(line.model).kinds)
    config = preset_config(line.model, "toy", "laptop").changed(**settings | own)
    return {key: value for key, value in settings.items() if key in settings_read(config)}


def table_jobs(
    table: Table, settings: dict[str, Any], seeds: Sequence[int], folder: Path
) -> list[list[Job]]:
    """For each row, a job for each seed. The user's settings go to every row that reads them."""
    settings = checked(settings)
    fixed = sorted(varied(table) & settings.keys())
    refuse([f"the rows of this table differ in {key}, so leave it out." for key in fixed])
    shares = [read_by(line, settings) for line in table.lines]
    unread = [key for key in settings if not any(key in share for share in shares)]
    refuse([f"no row of this table reads {key}, so leave it out." for key in unread])
    jobs = []
    for line, share in zip(table.lines, shares):
        config = configure(line.model, **share | line.settings)
        jobs.append(seed_jobs(config, seeds, folder / folder_name(config)))
    return jobs


def stored_runs(jobs: Sequence[Job], folder: Path) -> dict[Path, runs.Run]:
    """The runs that the jobs' folders already hold. They must have the jobs' settings."""
    if folder.is_file() or (folder / "config.json").exists():
        raise UserError(f"{folder} is a file or a single run. Choose another --out.")
    found = {}
    for job in (job for job in jobs if is_taken(job.folder)):
        if not (job.folder / "config.json").exists():
            raise UserError(f"{job.folder} exists, and is not a run. Choose another --out.")
        found[job.folder] = runs.open_run(job.folder)
        runs.check_same_settings(found[job.folder], job.config)
    return found


def check_same_code(stored: Sequence[runs.Run], code_of: Callable[[Config], str]) -> None:
    """Otherwise an edited model would report its old scores as if they were new."""
    comparable = [run for run in stored if run.has_comparable_code]
    if stale := [
        run.folder for run in comparable if run.fingerprints["code"] != code_of(run.config)
    ]:
        raise UserError(
            f"the code has changed since {', '.join(map(str, stale))} began, so those scores would "
            "not be this code's. Choose another --out, or delete those runs to train them again. "
            "--compare still shows their scores."
        )
    for run in stored:
        if not run.has_comparable_code:
            note(f"{run.folder} {runs.NOT_COMPARABLE} It is used as it is.")


def finish(
    jobs: Sequence[Job],
    folder: Path,
    code_of: Callable[[Config], str],
    load_data: Callable[[Config, Rules], Data],
    make_trainer: Callable,
    fit: Callable,
) -> bool:
    """State the cost of the jobs that are not finished, and finish them with train.py's functions.
    True for the process that should report."""
    began = time.perf_counter()
    with processes.joined(devices.pick_device(jobs[0].config.device)):
        stored = list(stored_runs(jobs, folder).values())
        check_same_code(stored, code_of)
        rules = stored[0].rules if stored else Rules()  # all the runs must share one split
        data = load_data(jobs[0].config.changed(memory="patches"), rules)
        identify(data.scenes, jobs[0].config.cache_gb > 0)
        for run in stored:
            runs.check_same_data(run, data)
        left = list({job.folder: job for job in jobs if not job.finished}.values())
        processes.from_all(None)  # everyone has looked before the first process writes
        runs_in_all = len({job.folder for job in jobs})
        processes.tell(
            f"{runs_in_all} runs in {folder}, of which {runs_in_all - len(left)} are finished."
        )

        def data_for(config: Config) -> Data:
            return load_data(config, rules) if config.memory == "objects" else data

        def trainers() -> Iterator[tuple[Any, int]]:
            recipes = {job.folder.parent: job.config for job in left}
            for place, seeds in Counter(job.folder.parent for job in left).items():
                gc.collect()  # the last one's networks, which refer to themselves
                yield make_trainer(recipes[place], data_for(recipes[place])), seeds

        if left:
            processes.tell(expected_cost(trainers(), began))
        for number, job in enumerate(left, start=1):
            gc.collect()
            processes.tell(
                f"run {number} of {len(left)}: {name_of(job.config)}, seed {job.config.seed}"
            )
            fit(job.config, job.folder, True, data_for(job.config), progress=True)
        return processes.rank() == 0
