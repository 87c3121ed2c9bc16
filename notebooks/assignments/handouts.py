"""What leaves the lecturer's hands: a handout for the students, and an autograder for Gradescope.
Neither holds a solution."""

import json
import shutil
import tempfile
import zipfile
from pathlib import Path

import nbformat
import torch
from catalogue import HERE, Assignment
from lesson import cells

from socrel_kit.util import files
from socrel_kit.util.errors import UserError

HOW_TO_WORK = """

**How to work.** Write your code in `answers.py`, save it, and run the cell under "Your marks",
with no need to restart. It uses the lessons' checks, and the grader uses them on other numbers.
Each task is marked in parts, so a slip costs only the parts that it affects. A part named
*gradients* checks that training would work. Avoid loops over pairs, or the experiment will be slow.

The grader has only `torch` and `numpy`, so copy in anything that you need from the lessons or the
library. A helper file beside `answers.py` is fine. The experiment needs the project, installed as
for the lessons.

**Hand in** `answers.py`, any helper file, and this notebook with its outputs and your written
answers. A zip of the whole folder is fine. The code counts for 70%, and the writing for 30%."""
START = """import glob
import os
import shutil

# On a hosted service, upload the assignment's zip beside this notebook. At home this does nothing.
if not os.path.exists("marker.py"):
    if not os.path.exists("assignment"):
        shutil.unpack_archive(glob.glob("*.zip")[0], "assignment")
    os.chdir(os.path.dirname(glob.glob("assignment/**/marker.py", recursive=True)[0]))"""
MARKS = "import marker\n\nmarker.marks()"
PREDICT = """**Predict first** (2 points). The next cell trains each **arm**, which is one of the
models being compared, with three seeds. Before you run it, write down for each arm whether you
expect its mAP to beat that of the first arm, by about how much, and why. A wrong prediction with a
sound reason earns both points.

*Your prediction:*"""
CONCLUDE = """## What can you say?

Each range in brackets is a 95% **confidence interval** on a difference. It covers the choice of
test photos and of seeds. If it includes zero, the comparison is undecided.

Write one paragraph (5 points). Say what was compared and on what data, and what each arm's interval
on mAP allows you to claim: better, worse, or undecided, and then how large a difference could have
gone unnoticed. Mention another metric only where it disagrees. Compare that with your prediction,
and name one thing that this experiment cannot tell you. These are test scores, so report every arm
that you ran.

*Your paragraph:*"""
SETUP = """#!/usr/bin/env bash
set -euo pipefail
apt-get update
apt-get install -y python3 python3-venv
cd "$(dirname "$0")/.."
python3 -m venv venv
venv/bin/pip install numpy
venv/bin/pip install torch --index-url https://download.pytorch.org/whl/cpu
"""
RUN = """#!/usr/bin/env bash
cd "$(dirname "$0")"
exec venv/bin/python source/autograder.py . {seconds:g}
"""


def notebook_of(assignment: Assignment, solved: bool = False) -> nbformat.NotebookNode:
    """The template, with the cells that all the handouts share."""
    notebook = cells.read(assignment.template)
    text, code = nbformat.v4.new_markdown_cell, nbformat.v4.new_code_cell
    introduction, tasks, *experiment, results, question = notebook.cells
    introduction.source += HOW_TO_WORK
    notebook.cells = [
        *(introduction, code(START), tasks, text("## Your marks"), code(MARKS)),
        *(*experiment, text(PREDICT), results, text(CONCLUDE), question),
    ]
    return notebook if solved else cells.student_copy(notebook)


def write_marker(assignment: Assignment, seed: int, folder: Path, *more: str) -> None:
    for name in "marker.py", "../lesson/checker.py", *more:
        shutil.copy(HERE / name, folder)
    torch.save(assignment.key(seed), folder / "key.pt")
    (folder / "points.json").write_text(json.dumps(assignment.points), encoding="utf-8")


def write_grader(assignment: Assignment, seed: int, folder: Path) -> None:
    """Its inputs are not the handout's, so that remembering those earns nothing."""
    write_marker(assignment, ~seed, folder, "worker.py", "autograder.py")
    (folder / "starter.txt").write_text(assignment.starter(), encoding="utf-8")


def make(assignment: Assignment, seed: int, folder: Path) -> None:
    if files.is_occupied(folder):
        raise UserError(f"{folder} is not empty, and may hold someone's work. Name another.")
    folder.mkdir(parents=True, exist_ok=True)
    experiment = ["worlds/study.py", "../lesson/comparison.py", *assignment.world]
    write_marker(assignment, seed, folder, *experiment)
    (folder / "answers.py").write_text(assignment.starter(), encoding="utf-8")
    nbformat.write(notebook_of(assignment), folder / "handout.ipynb")


def autograder(assignment: Assignment, seed: int, path: Path, seconds: float) -> None:
    if path.exists():
        raise UserError(f"{path} exists. Name another file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        files.atomic_write(path) as draft,
        zipfile.ZipFile(draft, "w") as archive,
    ):
        write_grader(assignment, seed, Path(scratch))
        for file in Path(scratch).iterdir():
            archive.write(file, file.name)
        for name, script in ("setup.sh", SETUP), ("run_autograder", RUN.format(seconds=seconds)):
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100755 << 16  # an executable file
            archive.writestr(entry, script)
