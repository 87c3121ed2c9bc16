"""What holds for every saved notebook, and for the lessons' helpers. nbval runs the notebooks."""

import base64
import dis
import io
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from types import CodeType

import nbformat
import numpy as np
import pytest
from helpers import ROOT
from lesson import cells
from matplotlib.cbook import get_sample_data
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from socrel_kit.data.downloads import EXAMPLES

COURSE = ROOT / "notebooks"
NOTEBOOKS = sorted(COURSE.glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def cells_of(path, kind="code"):
    return [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == kind]


@each_notebook
def test_it_is_saved_as_run(path):
    """nbval would silently skip the comparison for a cell without an execution count."""
    code = cells_of(path)
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell.outputs]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 2
    assert not any(o.output_type == "error" or o.get("name") == "stderr" for o in outputs)
    assert set(re.findall(r'DATA = "(\w+)"', "".join(cell.source for cell in code))) <= {"toy"}
    assert path.stat().st_size < 1_000_000 and b"/tmp/" not in path.read_bytes()


@each_notebook
def test_it_links_back_forward_and_to_the_contents(path):
    first, *_, last = cells_of(path, "markdown")
    at = NOTEBOOKS.index(path)
    for name in ["README.md", *(x.name for x in NOTEBOOKS[max(0, at - 1) : at + 2] if x != path)]:
        assert f"]({name})" in first.source and f"]({name})" in last.source
    assert f"]({path.name})" in (COURSE / "README.md").read_text("utf-8")


@each_notebook
def test_it_is_the_solved_notebook_with_blanks(path):
    solved = cells.read(COURSE / "solutions" / path.name)
    expected = [(x.source, x.metadata) for x in cells.student_copy(solved).cells]
    assert [(x.source, x.metadata) for x in cells.read(path).cells] == expected
    assert "raise NotImplementedError" in path.read_text("utf-8")
    assert not any(cell.outputs for cell in cells.code_cells(solved))


@each_notebook
def test_it_credits_the_student_with_nothing_yet(path):
    said = "".join(x.get("text", "") for cell in cells_of(path) for x in cell.outputs)
    assert "Yours" not in said and "Right" not in said and "could not be fetched" not in said


def test_the_lessons_are_numbered_in_order():
    numbers = [int(path.name[:2]) for path in NOTEBOOKS if not path.name.startswith("lab_")]
    assert numbers == list(range(1, len(numbers) + 1)) and len(numbers) <= 16
    assert [path.name for path in NOTEBOOKS] == [path.name for path in cells.SOLVED]


def test_each_term_of_the_glossary_is_bold_in_its_lesson():
    glossary = (COURSE / "glossary.md").read_text("utf-8")
    entries = re.findall(r"^\| \[(.+?)\]\((\w+\.ipynb)\)", glossary, re.M)
    assert len(entries) > 50
    for term, name in entries:
        text = " ".join(cell.source for cell in cells_of(COURSE / name, "markdown"))
        bold = " | ".join(re.findall(r"\*\*(.+?)\*\*", text))
        assert term.replace("\\", "").lower() in bold.lower(), term


def reads_and_binds(source):
    """The global names that a cell needs from other cells, and those that it binds."""
    code = compile(source, "cell", "exec")
    reads, binds = set(), set()
    for step in dis.get_instructions(code):
        if step.opname == "STORE_NAME":
            binds.add(step.argval)
        elif step.opname == "LOAD_NAME" and step.argval not in binds:
            reads.add(step.argval)
    inner = [x for x in code.co_consts if isinstance(x, CodeType)]
    for function in inner:
        inner += [x for x in function.co_consts if isinstance(x, CodeType)]
        used = {x.argval for x in dis.get_instructions(function) if x.opname == "LOAD_GLOBAL"}
        # A comprehension runs at once. A function may be called after any later cell.
        reads |= used - binds if function.co_name.startswith("<") else used
    return reads, binds


@each_notebook
def test_no_cell_rebinds_a_name_that_another_needs(path):
    needed, binders = set(), defaultdict(int)
    for cell in cells_of(path):
        reads, binds = reads_and_binds(cell.source)
        needed |= reads
        for name in binds:
            binders[name] += 1
    assert sorted(name for name in needed if binders[name] > 1) == []


def grain(picture, side=12):
    """Of 6 x 6 neighbouring squares, the most that are shaded as only a photo is: few pixels equal
    both their neighbours, and no one grey is common. Drawings and charts have flat ground."""
    grey = np.asarray(picture.convert("L"), int)
    squares = sliding_window_view(grey, (side, side))[::side, ::side]
    flat = (np.diff(squares, axis=2)[..., 1:] == 0) & (np.diff(squares, axis=3)[:, :, 1:] == 0)
    commonest = np.array([[np.bincount(x.ravel()).max() for x in row] for row in squares])
    grainy = (flat.mean((2, 3)) < 0.3) & (commonest < 0.35 * side**2)
    return int(sliding_window_view(grainy, (6, 6)).sum((2, 3)).max())


def holds_a_photo(picture):
    return grain(picture) >= 27


@each_notebook
def test_no_saved_output_holds_a_photo(path):
    text = path.read_text("utf-8")
    assert "data:image" not in text and "attachments" not in text
    addresses = {EXAMPLES[name]["url"] for name in EXAMPLES}
    for cell in cells_of(path, "markdown"):
        assert set(re.findall(r'<img src="(.*?)"', cell.source)) <= addresses
    for number, cell in enumerate(cells_of(path)):
        for data in (output.get("data", {}) for output in cell.outputs):
            assert set(data) <= {"text/plain", "text/markdown", "image/png"}
            if "image/png" in data:
                picture = Image.open(io.BytesIO(base64.b64decode(data["image/png"])))
                assert not holds_a_photo(picture), f"code cell {number}: {grain(picture)}"


@pytest.mark.parametrize("name", ["matplotlib's", *EXAMPLES])
def test_a_photo_would_be_noticed_even_small_and_dimmed(name, request):
    file = get_sample_data("grace_hopper.jpg")
    if name in EXAMPLES:
        file = request.getfixturevalue("real") / "examples" / name
    figure = Figure((1.9, 1.9), dpi=88, layout="none")
    ax = figure.add_axes((0, 0, 1, 1))
    ax.imshow(0.35 * np.asarray(Image.open(file).convert("RGB")) / 255)
    figure.savefig(saved := io.BytesIO())
    assert holds_a_photo(Image.open(saved)), grain(Image.open(saved))


def as_a_student(code, **settings):
    """What this prints, in a process of its own: importing the lessons changes some settings."""
    environment = os.environ | {"SOCREL_LESSON": "", "MPLBACKEND": "agg"} | settings
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=COURSE, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_cell_for_a_hosted_service(tmp_path):
    """It clones a copy of this project. Only pip is pretended."""
    [cell] = re.findall(r"```python\n(.*?)```", (COURSE / "README.md").read_text("utf-8"), re.S)
    source = tmp_path / "source"
    shutil.copytree(
        COURSE, source / "notebooks", ignore=shutil.ignore_patterns("*.ipynb", "my_work")
    )
    shutil.copy(ROOT / "pyproject.toml", source)
    for words in "init", "add .", "-c user.name=a -c user.email=a@b.c commit -m copy":
        subprocess.run(["git", *words.split()], cwd=source, check=True, capture_output=True)
    cell = cell.replace("https://...", source.as_uri())
    said = as_a_student(
        f"""
import os, IPython
shell = IPython.InteractiveShell.instance()
shell.register_magic_function(lambda x: print("pip", os.listdir(x.split()[-1])), magic_name="pip")
for _ in range(2):
    shell.run_cell({cell!r}).raise_error()
print(os.path.exists("lesson/plots.py"), os.getcwd())
""",
        HOME=str(tmp_path),
    )
    assert said.count("pyproject.toml") == 2 and f"True {tmp_path}/socrel/notebooks" in said


def test_a_student_is_told_and_goes_on(tmp_path):
    said = as_a_student(
        """
import lesson
from socrel_kit.util import http
from lesson import photos

def unreachable(*_, **__):
    print("fetching")
    raise OSError("no network")

http.get = unreachable
for name in "552821.jpg", "551126.jpg":
    photo = photos.get(name)
    assert not photo.real and photo.open()[1].shape == (len(photo.boxes), 4)
    photo.expect(False, "the photo is a family")
lesson.expect(False, "it passes 95%")
""",
        SOCREL_EXAMPLES=str(tmp_path),
    )
    assert said.count("fetching") == 1 and said.count("a drawing stands in") == 2
    assert "expects that it passes 95%" in said and "family" not in said
