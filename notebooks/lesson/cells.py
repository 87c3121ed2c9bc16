"""The solved notebooks, and how the student's copies are made from them."""

import copy
import re
from pathlib import Path

import nbformat
from nbformat import NotebookNode

COURSE = Path(__file__).resolve().parents[1]
SOLVED = sorted((COURSE / "solutions").glob("*.ipynb"))
SOLUTION = re.compile(r"^( *)### BEGIN SOLUTION\n.*?### END SOLUTION$", re.M | re.S)
CHECK = re.compile(r"^(\w+) = check\(\1\)$", re.M)  # the last line of an exercise


def read(path: Path) -> NotebookNode:
    return nbformat.reads(path.read_text(encoding="utf-8"), as_version=4)


def code_cells(notebook: NotebookNode) -> list[NotebookNode]:
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def exercises(notebook: NotebookNode) -> dict[str, str]:
    """The source of each exercise, without its check, by the name that it defines."""
    found = {}
    for cell in code_cells(notebook):
        for name in CHECK.findall(cell.source):
            found[name] = CHECK.sub("", cell.source)
    return found


def blanked(source: str) -> str:
    return SOLUTION.sub(r"\1raise NotImplementedError", source)


def student_copy(solved: NotebookNode) -> NotebookNode:
    """It lies one folder higher, so its links lose one "../"."""
    notebook = copy.deepcopy(solved)
    for cell in notebook.cells:
        is_code = cell.cell_type == "code"
        cell.source = blanked(cell.source) if is_code else cell.source.replace("](../", "](")
    return notebook
