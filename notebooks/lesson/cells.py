"""The solved notebooks, and how the student's copies are made from them."""

import ast
import copy
import dis
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import CodeType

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


def global_names(source: str, *operations: str) -> set[str]:
    """The names on which this code, or a function in it, performs these bytecode operations."""
    codes = [compile(source, "cell", "exec")]
    for code in codes:
        codes += [x for x in code.co_consts if isinstance(x, CodeType)]
    return {x.argval for code in codes for x in dis.Bytecode(code) if x.opname in operations}


def needed_by(
    source: str, notebook: NotebookNode, given: Sequence[str]
) -> tuple[list[str], set[str]]:
    """The notebook's definitions that this source depends on, in their order, and all the global
    names that they and it read. Names that are given need no definition."""
    kinds = ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef | ast.Assign
    definitions = []
    for cell in code_cells(notebook):
        with suppress(SyntaxError):  # an unfinished cell need not concern this source
            body = ast.parse(cell.source).body
            definitions += [ast.unparse(x) for x in body if isinstance(x, kinds)]
    binds = {x: global_names(x, "STORE_NAME") - set(given) for x in definitions}
    chosen: list[str] = []
    while True:
        names = global_names("\n".join([*chosen, source]), "LOAD_NAME", "LOAD_GLOBAL")
        needed = [x for x in definitions if binds[x] & names]
        if needed == chosen:
            return chosen, names
        chosen = needed


def blanked(source: str) -> str:
    return SOLUTION.sub(r"\1raise NotImplementedError", source)


def student_copy(solved: NotebookNode) -> NotebookNode:
    """It lies one folder higher, so its links lose one "../"."""
    notebook = copy.deepcopy(solved)
    for cell in notebook.cells:
        is_code = cell.cell_type == "code"
        cell.source = blanked(cell.source) if is_code else cell.source.replace("](../", "](")
    return notebook
