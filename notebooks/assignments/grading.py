"""A folder of submissions -> each student's results, and one sheet of grades."""

import secrets
import zipfile
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import marker
from catalogue import Paper

from socrel_kit.util import files
from socrel_kit.util.errors import UserError, note

PROSE_POINTS = 10
PROSE_SHARE = 30  # percent of the total


@dataclass
class Formula:
    """A cell that the spreadsheet should work out. Plain text is never taken for one."""

    text: str

    def __str__(self) -> str:
        return f"={self.text}"


def file_of(place: Path, name: str) -> bytes | None:
    if place.is_file() and place.suffix.lower() == Path(name).suffix:
        return place.read_bytes()
    try:
        return marker.handed_in(place, name)
    except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:  # damaged, or has a password
        note(f"{place} cannot be read: {error}")
        return None


def students_in(submissions: Path) -> dict[str, Path]:
    """Each folder, zip or .py file is a student's; unless this is itself one student's work."""
    if not submissions.exists():
        raise UserError(f"{submissions}: no such folder.")
    if submissions.is_file():
        return {submissions.stem: submissions}
    inside = sorted(x for x in submissions.iterdir() if not x.name.startswith((".", "__")))
    bundles = [x for x in inside if x.is_dir() or x.suffix.lower() == ".zip"]
    has_own = (submissions / "answers.py").exists()
    if has_own and (
        (submissions / "marker.py").exists() or not any(file_of(x, "answers.py") for x in bundles)
    ):
        return {submissions.resolve().name: submissions}
    places = sorted(bundles + [x for x in inside if x.suffix.lower() == ".py"])
    if not places:
        raise UserError(f"{submissions} holds no folder, zip or .py file of a student.")
    for other in set(inside) - set(places):
        note(f"{other} is not a folder, a zip or a .py file, so it is not graded.")
    names = {place: place.name if place.is_dir() else place.stem for place in places}
    uses = Counter(names.values())
    return {name if uses[name] == 1 else place.name: place for place, name in names.items()}


def grade(paper: Paper, submissions: Path, out: Path, seconds: float) -> None:
    if (out / "grades.csv").exists():
        raise UserError(
            f"{out / 'grades.csv'} exists, and may hold prose marks. Name another folder."
        )
    students = students_in(submissions)
    codes = [file_of(place, "answers.py") for place in students.values()]
    stamps = {marker.stamp_of(code) for code in codes if code} - {None}
    if stamps and paper.stamp not in stamps:
        raise UserError(
            f"these answer paper {', '.join(sorted(stamps))}, and this number and seed give "
            f"{paper.stamp}. Give the number and the --seed that made the handout."
        )
    key = paper.key(secrets.token_hex())  # new inputs, the same for everyone
    rows = []
    with ThreadPoolExecutor(2) as pool:
        graded = pool.map(lambda code: marker.grade(code, key, seconds), codes)
        for (name, place), results in zip(students.items(), graded):
            (out / name).mkdir(parents=True, exist_ok=True)
            files.write_json(out / name / "results.json", results)
            if prose := file_of(place, "handout.ipynb"):
                (out / name / "handout.ipynb").write_bytes(prose)
            most = sum(test["max_score"] for test in results["tests"])
            print(f"{name}: {results['score']} of {most}. {results['output']}".strip(), flush=True)
            line = len(rows) + 2
            total = Formula(
                f"{100 - PROSE_SHARE}*B{line}/C{line}+{PROSE_SHARE}*D{line}/{PROSE_POINTS}"
            )
            parts = [test["score"] for test in results["tests"]]
            rows.append([name, results["score"], most, None, total, results["output"], *parts])
    if len(students) == 1:  # where Gradescope looks
        files.write_json(out / "results.json", results)
    header = ["student", "score", "out of", f"prose, of {PROSE_POINTS}", "total, of 100", "note"]
    header += [test["name"] for test in results["tests"]]
    files.write_csv(out / "grades.csv", [header, *rows], encoding="utf-8-sig")
