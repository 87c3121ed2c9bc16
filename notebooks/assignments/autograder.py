"""Finds the work in one student's submission, by its content, and grades it.

On Gradescope it is run as: python autograder.py ROOT SECONDS. It does not import torch, so that
only one process at a time holds it, and it must run on Python 3.10.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

NOT_WRITTEN = "Not written yet."  # as the checker says it
STOPPED = "It takes over {:g} seconds, or it ends the process. Look for an endless loop."
MOST_FILES = 10  # that may hold the work
MOST_BYTES = 50_000_000  # of a file in a zip
LITTER = re.compile(r"^(\.|__MACOSX|__pycache__|site-packages$)")  # of a folder's or file's name
CODE = re.compile(r"\.(py|ipynb)\b", re.I)  # also answers.py.txt, and answers.py.bak
COPY_NUMBER = re.compile(r"( ?\(\d+\)|-\d+)(?=\.py$)")  # from a browser, or from Canvas
BACKUP = re.compile(r"back.?up|(?<![a-z])(bak|old|orig|copy|draft)(?![a-z])|~$", re.I)
GIVEN = re.compile(r"(marker|checker|study|comparison|pisc|pisc_boxes|badges|drawings|occasions)\b")
IMPORT_ERROR = re.compile(r"((?:ModuleNotFound|Import)Error: [^()\n]*)")
Results = dict[str, Any]  # score, output and tests, as Gradescope has them


@dataclass
class Marked:
    name: str  # the file's path within the submission
    faults: dict[tuple[str, str], str | None]  # for each task and topic
    skipped: list[str]  # the statements that did not run

    def covers(self, other: "Marked") -> bool:
        """Whether this is the other's work, perhaps with more tasks written."""
        written = {key: x for key, x in other.faults.items() if x != NOT_WRITTEN}
        return all(
            bool(x) == bool(self.faults[key]) and self.faults[key] != NOT_WRITTEN
            for key, x in written.items()
        )

    def passes_all_of(self, other: "Marked") -> bool:
        return not any(self.faults[key] for key, x in other.faults.items() if not x)


def files_in(folder: Path) -> list[Path]:
    paths = sorted(x.relative_to(folder) for x in folder.rglob("*") if x.is_file())
    return [folder / x for x in paths if not any(map(LITTER.match, x.parts))]


def unzip(path: Path, folder: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            member.filename = member.filename.replace("\\", "/")  # as some Windows tools write
            if member.file_size <= MOST_BYTES:
                archive.extract(member, folder)


def unpack(files: dict[str, Path], folder: Path) -> list[str]:
    """Copy the files under these names, and open the zips. Returns what could not be read."""
    problems = []
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
    for _ in range(3):  # a course site may zip a student's zip
        for path in (x for x in files_in(folder) if x.suffix.lower() == ".zip"):
            try:
                unzip(path, path.with_name(f"{path.stem}_zip"))
            except (zipfile.BadZipFile, zlib.error, RuntimeError, OSError) as error:
                problems.append(f"{path.name} cannot be read: {error}.")
            path.unlink()
    return problems


def source_of(path: Path) -> str:
    text = path.read_text(encoding="utf-8-sig", errors="replace").replace("\0", "")
    if ".ipynb" in path.name.lower():
        with suppress(ValueError, KeyError, TypeError):
            cells = json.loads(text)["cells"]
            return "\n".join("".join(x["source"]) for x in cells if x["cell_type"] == "code")
    return text


def may_hold_work(path: Path, tasks: Any) -> bool:
    """It defines a task, or it is named as the answers, and so may import them."""
    if not CODE.search(path.name):
        return False
    if re.search(r"answer.*\.py$", path.name, re.I):
        return True
    return bool(re.search(rf"^(def|class) +({'|'.join(tasks)})\b", source_of(path), re.M))


def run(path: Path, root: Path, paths: list[Path], kit: Path, seconds: float) -> Marked:
    """Mark one file. kit is the folder that handouts.write_grader fills."""
    points = json.loads((kit / "points.json").read_bytes())
    job: dict[str, Any] = {"file": str(path), "source": source_of(path), "seconds": seconds}
    job |= {"folder": str(kit), "paths": [str(x) for x in [path.parent, *paths]]}
    job |= {"is_notebook": ".ipynb" in path.name.lower(), "faults": {}, "stopped": []}
    job_file = root.with_name("job.json")
    silent: Any = dict.fromkeys(["stdin", "stdout"], subprocess.DEVNULL)
    while job.get("step", "first") is not None:
        job.pop("step", None)
        job_file.write_text(json.dumps(job), encoding="utf-8")
        command = [sys.executable, "-B", str(kit / "worker.py"), str(job_file)]
        with tempfile.TemporaryFile() as errors:
            with suppress(subprocess.TimeoutExpired):  # if the worker's own timer was cancelled
                limit = 120 + 10 * seconds
                env = os.environ | {"MPLBACKEND": "agg"}
                subprocess.run(
                    command, cwd=path.parent, env=env, timeout=limit, stderr=errors, **silent
                )
            job = json.loads(job_file.read_bytes())
            if "step" not in job:  # our fault, so it must not become a student's zero
                errors.seek(0)
                raise RuntimeError(f"the worker did not start: {errors.read().decode()}")
        job["stopped"].append(job["step"])
    faults = {
        (task, topic): job["faults"].get(task, {}).get(topic, STOPPED.format(seconds))
        for task in points
        for topic in points[task]
    }
    name = re.sub(r"_zip/", ".zip/", path.relative_to(root).as_posix())
    return Marked(name, faults, [x.replace(str(root), ".") for x in job["skipped"]])


def choose(marked: list[Marked]) -> Marked | None:
    """The file that holds all of the work, if there is one. A file that is named as a backup may
    differ from it, as long as it passes nothing more."""
    marked = sorted(marked, key=lambda x: (bool(BACKUP.search(x.name)), "answers" not in x.name))
    for main in marked:
        if all(main.covers(x) or BACKUP.search(x.name) and main.passes_all_of(x) for x in marked):
            return main
    return None


def results_of(marked: Marked, points: dict[str, dict[str, int]], note: str = "") -> Results:
    tests = []
    for (task, topic), fault in marked.faults.items():
        worth = points[task][topic]
        test = {"name": f"{task}: {topic}", "score": 0 if fault else worth, "max_score": worth}
        tests.append(test | {"output": fault or "Right."})
    return {"score": sum(x["score"] for x in tests), "output": note, "tests": tests}


def not_marked(*reasons: str) -> Results:
    return {"score": None, "output": " ".join(["Not marked.", *reasons]), "tests": []}


def grade(root: Path, problems: list[str], kit: Path, seconds: float, paths: list[Path]) -> Results:
    """Grade what unpack left in root. The score is None wherever a person should look."""
    points = json.loads((kit / "points.json").read_bytes())
    files = files_in(root)
    candidates = [x for x in files if may_hold_work(x, points)]
    if len(candidates) > MOST_FILES:
        return not_marked(f"{len(candidates)} files may hold the work.")
    modules = [x for x in files if x.suffix == ".py"]
    for path in modules:  # an import still finds "helpers (1).py"
        if not (plain := path.with_name(COPY_NUMBER.sub("", path.name))).exists():
            shutil.copyfile(path, plain)
    paths = [*dict.fromkeys(x.parent for x in modules), root, *paths]
    marked = [run(x, root, paths, kit, seconds) for x in candidates]

    works = [x for x in marked if set(x.faults.values()) != {NOT_WRITTEN}]
    if not works:
        starter = source_of(kit / "starter.txt").split()
        untouched = [x for x in candidates if source_of(x).split() == starter]
        others = {*modules, *candidates} - {*untouched}
        if untouched and not problems and all(GIVEN.match(x.name) for x in others):
            return results_of(marked[0], points, f"{marked[0].name} is the untouched starter.")
        skipped = [f"In {x.name}, {line} did not run." for x in marked for line in x.skipped]
        return not_marked(f"No file holds work on any of {', '.join(points)}.", *problems, *skipped)
    if not (main := choose(works)):
        scores = ", ".join(f"{x.name} scores {results_of(x, points)['score']}" for x in works)
        return not_marked(f"These files differ: {scores}.")

    results = results_of(main, points, f"Marked {main.name}.")
    faults = [x for x in main.faults.values() if x]
    if faults and main.skipped:
        results["output"] += f" These did not run: {'; '.join(main.skipped)}."
    lacks_module = re.search(IMPORT_ERROR, "\n".join(main.skipped + faults))
    is_affected = re.search(rf"(Name|ModuleNotFound|Import)Error|{NOT_WRITTEN}", "".join(faults))
    if faults and (problems or lacks_module and is_affected):
        reasons = problems or [f"An import fails here, with {lacks_module[1]}."]
        return not_marked(f"{main.name} scores {results['score']} as it is.", *reasons)
    return results


def on_gradescope(root: Path, seconds: float) -> None:
    """Gradescope needs a number, so there the student is told at once, and can submit again."""
    submission = root / "submission"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch, "work")
        problems = unpack({str(x.relative_to(submission)): x for x in files_in(submission)}, folder)
        results = grade(folder, problems, Path(__file__).resolve().parent, seconds, [])
    if results["score"] is None:
        results["score"] = 0
        results["output"] += " This 0 is not your grade: submit again, or tell your lecturer."
    (root / "results").mkdir(exist_ok=True)
    (root / "results" / "results.json").write_text(json.dumps(results), encoding="utf-8")


if __name__ == "__main__":
    on_gradescope(Path(sys.argv[1]).resolve(), float(sys.argv[2]))
