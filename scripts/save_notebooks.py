"""Makes the student's copies from the solved notebooks, runs them, and saves them as they are
committed: with a sketch in each example photo's place, and without progress bars or widgets.

python scripts/save_notebooks.py [notebooks/solutions/06_triangular_attention.ipynb ...]
"""

import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "notebooks"))

import nbformat
from lesson import cells
from nbclient import NotebookClient

WIDGET = "application/vnd.jupyter.widget-view+json"


def save(path):
    notebook, began = cells.student_copy(cells.read(path.parent / "solutions" / path.name)), {}
    nbformat.write(notebook, path)  # even if it fails to run, later lessons can read it

    def start(cell, cell_index):
        began[cell_index] = time.perf_counter()

    def tidy(cell, cell_index, execute_reply):
        seconds = time.perf_counter() - began[cell_index]
        errors = "".join(x.text for x in cell.outputs if x.get("name") == "stderr")
        if "Warning" in errors:
            print(f"cell {cell_index} warns: {errors[errors.index('Warning') :][:300]}")
        if seconds > 5 and "\r" not in errors:
            print(f"cell {cell_index} takes {seconds:.0f} s, and shows no progress")
        cell.outputs = [x for x in cell.outputs if x.get("name") != "stderr"]
        cell.outputs = [x for x in cell.outputs if WIDGET not in x.get("data", {})]
        if any("could not be fetched" in x.get("text", "") for x in cell.outputs):
            sys.exit("The example photos are missing. Run: python data_prep.py download")

    NotebookClient(
        notebook,
        resources={"metadata": {"path": path.parent}},
        record_timing=False,
        store_widget_state=False,
        coalesce_streams=True,
        on_cell_execute=start,
        on_cell_executed=tidy,
    ).execute()
    nbformat.write(notebook, path)
    print(f"{path}: {time.perf_counter() - min(began.values()):.0f} s", flush=True)


if __name__ == "__main__":
    os.environ["SOCREL_LESSON"] = "save"
    for name in sys.argv[1:] or cells.SOLVED:
        save(cells.COURSE / Path(name).name)
