"""The six assignments, and the key that marks each. A key holds no code: only inputs, the numbers
that should come out, and hints."""

import inspect
import re
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from lesson import cells, checker
from references import adapters, contrast, edge_scores, long_tail, prompts, triangles
from tasks import TASKS

HERE = Path(__file__).resolve().parent


@dataclass
class Assignment:
    number: int
    references: ModuleType
    world: list[str]  # the files that its experiment needs, from this folder

    @property
    def template(self) -> Path:
        """The handout's notebook, solved."""
        return next(HERE.glob(f"{self.number}_*.ipynb"))

    @property
    def points(self) -> dict[str, dict[str, int]]:
        """For each task and topic."""
        return {name: TASKS[name].points for name in vars(self.references) if name in TASKS}

    def starter(self) -> str:
        return cells.blanked(inspect.getsource(self.references))

    def answers(self) -> str:
        return re.sub(r" *### \w+ SOLUTION\n", "", inspect.getsource(self.references))

    def key(self, seed: int) -> dict[str, checker.Key]:
        keys: dict[str, Any] = {}
        namespace = vars(self.references)
        for name in self.points:
            source = inspect.getsource(namespace[name])
            keys[name] = checker.make_key(name, source, namespace, TASKS[name].spec, seed)
        return keys


BOXES = ["worlds/pisc_boxes.py", "../lesson/pisc.py"]
DRAWINGS = ["worlds/drawings.py", "../lesson/occasions.py"]
ASSIGNMENTS = {
    1: Assignment(1, long_tail, BOXES),
    2: Assignment(2, edge_scores, BOXES),
    3: Assignment(3, triangles, ["../lesson/badges.py"]),
    4: Assignment(4, contrast, BOXES),
    5: Assignment(5, adapters, DRAWINGS),
    6: Assignment(6, prompts, DRAWINGS),
}
