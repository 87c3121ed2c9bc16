"""A folder of submissions -> each student's results, and one sheet of grades."""

import re
import shutil
import tempfile
import zipfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import autograder
import handouts
from autograder import Results, files_in
from catalogue import Assignment

from socrel_kit.util import files
from socrel_kit.util.errors import UserError, note

PROSE_POINTS = 10
PROSE_SHARE = 30  # percent of the total
SITES = [  # how course sites name a student's files in one flat folder
    r"(?P<name>.+?)_(LATE_)?(?P<id>\d+)_\d+_(?P<file>.+)",  # Canvas
    r"(?P<name>.+?)_(?P<id>\d+)_assignsubmission_file_(?P<file>.+)",  # Moodle
    r".+_(?P<name>(?P<id>[^_]+))_attempt_[\d-]+_(?P<file>.+)",  # Blackboard
]
Submission = dict[str, Path]  # a student's files, by the names that the student gave them


@dataclass
class Formula:
    """A cell that the spreadsheet should work out. Plain text is never taken for one."""

    text: str

    def __str__(self) -> str:
        return f"={self.text}"


def contents(folder: Path) -> Submission:
    return {str(x.relative_to(folder)): x for x in files_in(folder)}


def students_in(folder: Path, assignment: Assignment) -> dict[str, Submission]:
    """A student has a folder, or files that a course site named, or files with one stem. But the
    folder may itself be one student's."""
    inside = sorted(x for x in folder.iterdir() if not autograder.LITTER.match(x.name))
    others = [x for x in inside if "answers" not in x.name]
    holds_others_work = any(
        x.suffix == ".zip" or autograder.may_hold_work(x, assignment.points)
        for place in others
        for x in (files_in(place) if place.is_dir() else [place])
    )
    is_named_by_a_site = any(re.fullmatch(x, path.name) for x in SITES for path in inside)
    if (folder / "marker.py").exists() or (
        any(x.name.startswith("answers") for x in inside)
        and not (holds_others_work or is_named_by_a_site)
    ):
        return {folder.resolve().name: contents(folder)}

    found: dict[tuple[str, str], Submission] = defaultdict(dict)
    for path in inside:
        if path.is_dir():
            found[path.name, ""] |= contents(path)
        elif match := next(filter(None, (re.fullmatch(x, path.name) for x in SITES)), None):
            its_files = found[match["name"], match["id"]]
            its_files[path.name if match["file"] in its_files else match["file"]] = path
        else:
            found[path.name.split(".")[0] if ".py." in path.name else path.stem, ""][path.name] = (
                path
            )
    uses = Counter(name for name, _ in found)
    return {f"{x}_{id}" if id and uses[x] > 1 else x: found[x, id] for x, id in found}


def grade_one(submission: Submission, kit: Path, seconds: float, out: Path) -> Results:
    """It also leaves the results and the student's notebooks in out."""
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        root = Path(scratch, "work")
        problems = autograder.unpack(submission, root)
        notebooks = [x for x in files_in(root) if x.suffix == ".ipynb"]
        uses = Counter(x.name for x in notebooks)
        for path in notebooks:
            long_name = "_".join(path.relative_to(root).parts)
            shutil.copyfile(path, out / (path.name if uses[path.name] == 1 else long_name))
        beside = [x.parent.resolve() for x in submission.values()][:1]  # a loose file's helpers
        results = autograder.grade(root, problems, kit, seconds, beside)
    files.write_json(out / "results.json", results)
    return results


def grade(assignment: Assignment, seed: int, submissions: Path, out: Path, seconds: float) -> None:
    sheet = out / "grades.csv"
    if sheet.exists():
        raise UserError(f"{sheet} exists, and may hold prose marks. Name another folder.")
    if not submissions.exists():
        raise UserError(f"{submissions}: no such folder.")
    topics = [f"{task}: {x}" for task, points in assignment.points.items() for x in points]
    most = sum(sum(points.values()) for points in assignment.points.values())
    rows, unmarked = [], []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        kit, unzipped = Path(scratch), Path(scratch, "unzipped", submissions.stem)
        if submissions.is_dir():
            students = students_in(submissions, assignment)
        elif zipfile.is_zipfile(submissions):  # a whole class, as a course site gives it
            autograder.unzip(submissions, unzipped)
            students = students_in(unzipped, assignment)
        else:
            students = {submissions.stem: {submissions.name: submissions}}
        if not students:
            raise UserError(f"{submissions} holds no student's work.")
        handouts.write_grader(assignment, seed, kit)
        graded = pool.map(lambda x: grade_one(students[x], kit, seconds, out / x), students)
        for line, (name, results) in enumerate(zip(students, graded), start=2):
            score = results["score"]
            if score is None:
                unmarked.append(name)
            print(f"{name}: {'-' if score is None else score} of {most}. {results['output']}")
            total = f"{100 - PROSE_SHARE}*B{line}/C{line}+{PROSE_SHARE}*D{line}/{PROSE_POINTS}"
            if score is None:  # no total either, until a score is typed in
                total = f'IF(ISBLANK(B{line}),"",{total})'
            parts = [test["score"] for test in results["tests"]] or [None] * len(topics)
            rows.append([name, score, most, None, Formula(total), results["output"], *parts])
    if len(students) == 1:  # where Gradescope looks
        files.write_json(out / "results.json", results)
    header = ["student", "score", "out of", f"prose, of {PROSE_POINTS}", "total, of 100", "note"]
    files.write_csv(sheet, [header + topics, *rows], encoding="utf-8-sig")
    if unmarked:
        note(f"these have no grade, and need your attention: {', '.join(unmarked)}.")
