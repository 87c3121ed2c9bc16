"""What leaves the lecturer's hands: a handout for the students, and an autograder for Gradescope.
Neither holds a solution."""

import io
import secrets
import shutil
import zipfile
from pathlib import Path

import nbformat
import torch
from catalogue import Paper, by_hand

from socrel_kit.util import files
from socrel_kit.util.errors import UserError

HERE = Path(__file__).resolve().parent
MARKER = [HERE / "marker.py", HERE.parent / "lesson" / "marking.py"]
HOW_TO_WORK = """
**How to work.** Write your code in `answers.py`, save it, and run the cell under "Your marks";
there is no need to restart. You need `pip install torch numpy matplotlib jupyterlab`, and nothing
of the project. Use any PyTorch function, and add helpers if you like. `print` works.

**Your functions differ from the lessons'**, on purpose, so read each formula closely. To warm up,
the last section has the lessons' own versions, which earn nothing.

**Marks.** A function's values are marked in parts, such as with and without heads. *Gradients* must
flow, *speed* means no Python loop that grows with the input, and *memory* has a bound; each is
marked by itself, even if your values are wrong, as long as they resemble the right ones. The grader
uses other numbers than your marks cell does.

**Hand in** `answers.py`, and this notebook with your answers to its questions. A zip of the whole
folder is fine.
"""
START = """import glob
import os
import shutil

# On a hosted service, upload the assignment's zip beside this notebook. At home this does nothing.
if not os.path.exists("marker.py"):
    if not os.path.exists("assignment"):
        shutil.unpack_archive(glob.glob("*.zip")[0], "assignment")
    os.chdir(os.path.dirname(glob.glob("assignment/**/marker.py", recursive=True)[0]))"""
SETUP = """#!/usr/bin/env bash
set -euo pipefail
apt-get update
apt-get install -y python3 python3-venv
cd "$(dirname "$0")/.."
python3 -m venv venv
venv/bin/pip install torch numpy --extra-index-url https://download.pytorch.org/whl/cpu
"""
RUN = """#!/usr/bin/env bash
cd "$(dirname "$0")"
exec venv/bin/python source/marker.py gradescope . {seconds:g}
"""


def template_of(number: int) -> Path:
    return next(HERE.glob(f"{number}_*.ipynb"))


def notebook_of(paper: Paper) -> nbformat.NotebookNode:
    """The template has the introduction, the experiment and the questions."""
    notebook = nbformat.read(template_of(paper.number), 4)
    introduction, imports, *experiment_and_questions = notebook.cells
    text, code = nbformat.v4.new_markdown_cell, nbformat.v4.new_code_cell
    practice = Paper(paper.number, None)
    introduction.source += f"\n{HOW_TO_WORK}"
    notebook.cells = [
        introduction,
        code(START),
        imports,
        text(f"## The tasks\n\n{paper.text()}"),
        text("## By hand\n\nWork this out on paper. Your function's result appears below it."),
        code("marker.by_hand()"),
        text("## Your marks"),
        code("marker.marks()"),
        *experiment_and_questions,
        text(f"## Practice, for no marks\n\nWrite these in `practice.py`.\n\n{practice.text()}"),
        code('marker.marks("practice")'),
    ]
    return notebook


def make(paper: Paper, folder: Path) -> None:
    if files.is_occupied(folder):
        raise UserError(f"{folder} is not empty, and may hold someone's work. Name another.")
    folder.mkdir(parents=True, exist_ok=True)
    practice = Paper(paper.number, None)
    (folder / "answers.py").write_text(paper.starter(), encoding="utf-8")
    (folder / "practice.py").write_text(practice.starter(), encoding="utf-8")
    nbformat.write(notebook_of(paper), folder / "handout.ipynb")
    for file in MARKER:
        shutil.copy(file, folder)
    task, _ = by_hand(paper)
    key = {"answers": paper.key("handout"), "practice": practice.key("handout")}
    torch.save(key | {"by_hand": (task.name, task.by_hand)}, folder / "key.pt")


def autograder(paper: Paper, path: Path, seconds: float) -> None:
    if path.exists():
        raise UserError(f"{path} exists. Name another file.")
    key = io.BytesIO()
    torch.save({"answers": paper.key(secrets.token_hex())}, key)
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.atomic_write(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, script in {
            "setup.sh": SETUP,
            "run_autograder": RUN.format(seconds=seconds),
        }.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100755 << 16  # an executable file
            archive.writestr(entry, script)
        archive.writestr("key.pt", key.getvalue())
        for file in MARKER:
            archive.write(file, file.name)
