"""How pytest takes the course. nbval runs each notebook and compares what it prints. Then, in the
same kernel, each exercise is solved, and the cells are run again from the last to the first."""

import os
import re
from pathlib import Path

import pytest

os.environ["SOCREL_LESSON"] = "test"
if "SOCREL_TEST_DATA" in os.environ:
    os.environ["SOCREL_EXAMPLES"] = str(Path(os.environ["SOCREL_TEST_DATA"], "examples").resolve())

PAGE = Path(__file__).with_name("solutions.md").read_text(encoding="utf-8")
SOLUTIONS = {name: code for code, name in re.findall(r"```python\n(def (\w+).*?)```", PAGE, re.S)}


def pytest_collectstart(collector):
    if collector.path.suffix == ".ipynb":
        collector.skip_compare += ("stderr",)  # the progress bars


class InKernel(pytest.Item):
    """Code to run after a notebook's last cell, and what it must print."""

    def __init__(self, *, code, prints=None, **more):
        super().__init__(**more)
        self.code, self.prints = code, prints

    def runtest(self):
        said = []

        def listen(message):
            if message["content"].get("name") == "stdout":
                said.append(message["content"]["text"])

        client = self.parent.kernel.kc
        reply = client.execute_interactive(self.code, timeout=300, output_hook=listen)["content"]
        assert reply["status"] == "ok", "\n".join(reply["traceback"])
        assert self.prints is None or self.prints in "".join(said), "".join(said)


def afterwards(notebook):
    cells = [cell for cell in notebook.nb.cells if cell.cell_type == "code"]
    for cell in cells:
        if "exercise" in cell.metadata.get("tags", []):
            [name] = re.findall(r"^def (\w+)", cell.source, re.M)
            check = cell.source.splitlines()[-1]
            yield f"{name} is marked wrong", f"def {name}(*_): return 7\n{check}", "Wrong."
            yield f"{name} is solved", f"{SOLUTIONS[name]}\n{check}", "Right."
    for number, cell in reversed(list(enumerate(cells))):
        if "slow" not in cell.metadata.get("tags", []) or os.environ.get("SOCREL_RERUN_SLOW"):
            yield f"cell {number} again", cell.source, None


def pytest_collection_modifyitems(items):
    lasts = {item.parent: item for item in items if item.path.suffix == ".ipynb"}
    for notebook, last in lasts.items():
        at = items.index(last) + 1
        items[at:at] = [
            InKernel.from_parent(notebook, name=name, code=code, prints=prints)
            for name, code, prints in afterwards(notebook)
        ]
