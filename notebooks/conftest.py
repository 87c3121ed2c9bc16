"""How pytest takes the course. nbval runs each student's copy, and compares what it prints. Then,
in the same kernel, so that nothing is trained twice: each exercise is answered wrongly and rightly,
the quick cells are run again from the last to the first, and their settings are changed."""

import os
import re
from pathlib import Path

import pytest

os.environ["SOCREL_LESSON"] = "test"
if "SOCREL_TEST_DATA" in os.environ:
    os.environ["SOCREL_EXAMPLES"] = str(Path(os.environ["SOCREL_TEST_DATA"], "examples").resolve())

from lesson import cells  # noqa: E402  (it reads SOCREL_LESSON)

RERUN_SLOW = bool(os.environ.get("SOCREL_RERUN_SLOW"))
EDITS = {  # for each setting: a new value, and something that must then be printed
    "CHAIN": [("4", ""), ("1", "")],
    "CHANGED": [("0", ""), ("9", "must be from")],
    "CHANNELS": [("7", "")],
    "CLASSES": [('["a", "=b"]', "")],
    "CONTRAST": [("0", "after")],
    "DATA": [('"no such"', "toy world is used")],
    "DIM": [("10", "")],
    "DRAWS": [("5", "must be from")],
    "EDGES": [("[[0, 4.5], [1, 0]]", "equally many")],
    "FOUR": [("[[0, 1, 2], [1, 0, 4.5], [2, 3, 0]]", "")],
    "GAMMA": [("3", "γ = 3"), ("0", "γ = 0")],
    "HEADS": [("3", "equal heads")],
    "NODES": [("[1, 2, 4.5]", "N' = tensor([2.73, 3.00, 6.23])"), ("[1, 2, 3, 4]", "equally many")],
    "PATCH": [("14", ""), ("50", "")],
    "PEOPLE": [("2", ""), ("6", ""), ("8", "")],
    "PHOTO": [('"543863.jpg"', ""), ('"LC-USF34-110133.jpg"', "")],  # two people, and seven
    "POSITIONS": [("[0, 4.5, 6, 7]", "")],
    "ROI_SIZE": [("3", "")],
    "SCALE": [("1", "")],
    "SCORES": [("[1, 2]", ""), ("[1, 2, 3]", "equally many")],
    "SENTENCE": [('"word " * 100', "")],
    "TAU": [("0", "must be from")],
    "TRAIN_PHOTOS": [("2000", "")],
    "VALUES": [("[4.5, 8]", "")],
    "WIDTH": [("4", "")],
}
if RERUN_SLOW:
    EDITS |= {"EPOCHS": [("1", "")], "STEPS": [("20", "")], "SHOWN": [("0", "")]}


def pytest_collectstart(collector):
    if collector.path.suffix == ".ipynb":
        collector.skip_compare += ("stderr",)  # the progress bars


class InKernel(pytest.Item):
    """Cells to run after a notebook's last, and what they must print."""

    def __init__(self, *, sources, prints, **more):
        super().__init__(**more)
        self.sources, self.prints = sources, prints

    def runtest(self):
        said = []

        def listen(message):
            if message["content"].get("name") == "stdout":
                said.append(message["content"]["text"])

        for source in self.sources:
            reply = self.parent.kernel.kc.execute_interactive(
                source, timeout=300, output_hook=listen
            )
            assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        assert self.prints in "".join(said), "".join(said)


def is_quick(cell):
    return RERUN_SLOW or "slow" not in cell.metadata.get("tags", [])


def answers(solved):
    for number, cell in enumerate(solved):
        if "### BEGIN SOLUTION" in cell.source:
            wrong = cells.SOLUTION.sub(r"\1return 7", cell.source)
            if cells.CHECK.search(cell.source):
                yield f"cell {number} is marked wrong", [wrong], "Wrong."
            yield f"cell {number} is solved", [cell.source], "Right"


def edits(solved):
    """From the last cell to the first, so that each edit finds the earlier cells unchanged."""
    for number, cell in reversed(list(enumerate(solved))):
        later = [x.source for x in solved[number + 1 :] if is_quick(x)]
        for name in re.findall(r"^([A-Z_]+) = ", cell.source, re.M) if is_quick(cell) else []:
            for value, prints in EDITS.get(name, []):
                edited = re.sub(rf"^{name} = .*", f"{name} = {value}", cell.source, flags=re.M)
                sources = ["lesson.STRICT = False", edited, *later]
                yield f"cell {number} with {name} = {value}", sources, prints


def afterwards(path):
    solved = cells.code_cells(cells.read(path.parent / "solutions" / path.name))
    yield from answers(solved)
    for number, cell in reversed(list(enumerate(solved))):
        if is_quick(cell):
            yield f"cell {number} again", [cell.source], ""
    yield from edits(solved)


def pytest_collection_modifyitems(items):
    lasts = {item.parent: item for item in items if item.path.suffix == ".ipynb"}
    for notebook, last in lasts.items():
        at = items.index(last) + 1
        items[at:at] = [
            InKernel.from_parent(notebook, name=name, sources=sources, prints=prints)
            for name, sources, prints in afterwards(notebook.path)
        ]
