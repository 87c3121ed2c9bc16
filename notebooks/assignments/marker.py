"""Marks one file of answers, with the lessons' checker. In a handout's folder: python marker.py

It goes to students and to Gradescope, so it imports nothing of the project, and must run on
Python 3.10.
"""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import checker
import torch
from checker import GRADIENTS

HERE = Path(__file__).resolve().parent
Faults = dict[str, str | None]  # for each topic of a task; None if it passes


def find_faults(part: Any, key: checker.Key) -> Faults:
    """Gradients are judged only on the topics whose values are right, so a slip costs once."""
    topics = dict.fromkeys(case["topic"] for case in key)
    if part is None:
        return dict.fromkeys(topics, checker.NOT_WRITTEN)
    faults = {x: checker.find_fault(part, key, x) for x in topics if x != GRADIENTS}
    if GRADIENTS in topics:
        reached = [x for x in key if x["topic"] == GRADIENTS and not faults[x["values_topic"]]]
        if reached:
            faults[GRADIENTS] = checker.find_fault(part, reached)
        elif all(x == checker.NOT_WRITTEN for x in faults.values()):
            faults[GRADIENTS] = checker.NOT_WRITTEN
        else:
            faults[GRADIENTS] = "Not reached: the values must be right first."
    return faults


def load_key(folder: Path) -> dict[str, checker.Key]:
    return torch.load(folder / "key.pt", weights_only=True)


def mark_answers() -> tuple[dict[str, Any], dict[str, Faults]]:
    """What answers.py defines, as the file is now, and each task's faults."""
    names = runpy.run_path(str(HERE / "answers.py"))
    return names, {task: find_faults(names.get(task), x) for task, x in load_key(HERE).items()}


def marks() -> None:
    """Print each topic's points, and the first fault of each task in full."""
    points = json.loads((HERE / "points.json").read_bytes())
    score = 0
    for task, faults in mark_answers()[1].items():
        for topic, fault in faults.items():
            worth = points[task][topic]
            score += 0 if fault else worth
            print(f"{0 if fault else worth}/{worth}  {task}: {topic}")
        print(next(filter(None, faults.values()), "Right."), end="\n\n")
    print(f"Total: {score} of {sum(sum(x.values()) for x in points.values())}")


def your_answers() -> SimpleNamespace:
    """For the experiment, whose result means little if a function is wrong."""
    names, faults = mark_answers()
    if failing := [task for task in faults if any(faults[task].values())]:
        print(f"These do not pass their checks yet: {', '.join(failing)}.")
    return SimpleNamespace(**names)


if __name__ == "__main__":
    marks()
