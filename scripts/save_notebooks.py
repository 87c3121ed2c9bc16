"""Runs notebooks and saves them as they are committed: with a sketch in each example photo's place,
and without progress bars.

python scripts/save_notebooks.py notebooks/04_triangular_attention.ipynb ...
"""

import os
import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def save(path):
    notebook, began = nbformat.read(path, 4), {}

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
        if any("could not be fetched" in x.get("text", "") for x in cell.outputs):
            sys.exit("The example photos are missing. Run: python data_prep.py download")

    NotebookClient(
        notebook,
        resources={"metadata": {"path": path.parent}},
        record_timing=False,
        coalesce_streams=True,
        on_cell_execute=start,
        on_cell_executed=tidy,
    ).execute()
    nbformat.write(notebook, path)
    print(f"{path}: {time.perf_counter() - min(began.values()):.0f} s", flush=True)


if __name__ == "__main__":
    os.environ["SOCREL_LESSON"] = "save"
    for name in sys.argv[1:]:
        save(Path(name))
