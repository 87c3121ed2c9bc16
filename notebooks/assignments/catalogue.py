"""An assignment for one class: its tasks' variants, and the key that marks them. A key holds only
inputs, the numbers that should come out, and hints."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import consor_tasks
import marker
import trgat_tasks
from marking import same
from task import Choice, Numbers, Task

ASSIGNMENTS = trgat_tasks.ASSIGNMENTS | consor_tasks.ASSIGNMENTS
IMPORTS = "import torch\nimport torch.nn.functional as F\n"
COPIED = "The lesson's version gives that too. Yours differs: read its text again."


@dataclass
class Paper:
    """The tasks as one class gets them. With no seed, the lessons' versions, for practice."""

    number: int
    seed: int | None

    @property
    def tasks(self) -> list[tuple[Task, Choice]]:
        tasks = ASSIGNMENTS[self.number]
        if self.seed is None:
            return [(task, task.lesson) for task in tasks if task.lesson]
        return [(task, task.variant(self.seed)) for task in tasks]

    @property
    def stamp(self) -> str:
        """Tells one class's paper from another's, without giving the seed."""
        choices = [(task.name, choice) for task, choice in self.tasks]
        return f"{self.number}-{hashlib.sha256(repr(choices).encode()).hexdigest()[:6]}"

    def file(self, functions: list[str]) -> str:
        kind = "Practice, which earns no marks" if self.seed is None else f"Paper {self.stamp}"
        header = f'"""Assignment {self.number}. {kind}. handout.ipynb says what to write."""\n'
        return "\n\n".join([f"{header}\n{IMPORTS}", *functions])

    def starter(self) -> str:
        return self.file([task.source("raise NotImplementedError") for task, _ in self.tasks])

    def references(self) -> str:
        return self.file([task.reference(choice) for task, choice in self.tasks])

    def text(self) -> str:
        sections = []
        for task, choice in self.tasks:
            title = f"`{task.signature}`{'' if task.lesson else ', the extension'}"
            sections.append(f"#### {title}\n\n`{task.shapes}`\n\n{task.words(choice)}")
            if self.seed is not None:
                points = {name: worth for name, (worth, _) in task.parts.items()} | task.qualities
                listed = ", ".join(f"{name} {worth}" for name, worth in points.items())
                sections.append(f"*Points: {listed}.*")
        return "\n\n".join(sections)

    def key(self, inputs: str) -> dict[str, Any]:
        """inputs seeds the cases."""
        tasks = {task.name: key_of(task, choice, inputs) for task, choice in self.tasks}
        return {"stamp": self.stamp, "tasks": tasks}


def key_of(task: Task, choice: Choice, inputs: str) -> dict[str, Any]:
    source = task.reference(choice)
    x = Numbers(f"{inputs}/{task.name}")

    def made(code: str) -> Callable:
        return marker.as_marked(task.function(code), task.ignores_diagonal)

    right = made(source)
    lesson = made(task.reference(task.lesson)) if task.lesson not in (None, choice) else None
    wrong = {COPIED: lesson} if lesson else {}
    for old, new, hint in task.slips:
        if old in source:
            wrong[f"Probably: {hint}"] = made(source.replace(old, new))

    def case(arguments: tuple) -> dict[str, Any]:
        hints = {}
        for hint, function in wrong.items():
            with suppress(RuntimeError, IndexError, ValueError):  # a slip may well crash
                hints[hint] = function(*arguments)
        return {"arguments": arguments, "expected": right(*arguments), "hints": hints}

    def telling(make: Callable[[], list[tuple]]) -> list[dict[str, Any]]:
        """Cases of which the lesson's version clearly fails one, so that a copy earns nothing."""
        for _ in range(100):
            cases = [case(arguments) for arguments in make()]
            if not lesson or not all(same(c["hints"][COPIED], c["expected"], 0.01) for c in cases):
                return cases
        raise ValueError(f"{task.name}: {choice} cannot be told from the lesson's version")

    key: dict[str, Any] = {"ignores_diagonal": task.ignores_diagonal, "qualities": task.qualities}
    key["parts"] = {
        name: {"points": points, "cases": telling(lambda cases=cases: list(cases(x)))}
        for name, (points, cases) in task.parts.items()
    }
    if task.sized:
        [probe] = telling(lambda: [task.sized(x, marker.FEW)])
        key["probe"] = probe | {"lesson": probe["hints"].get(COPIED)}
        key["crowd"] = task.sized(x, marker.MANY)
        if "gradients" in task.qualities:
            key["gradients"] = marker.gradients(right, probe["arguments"])
    return key


def by_hand(paper: Paper) -> tuple[Task, Any]:
    """The task that the handout has worked on paper, and its answer."""
    [(task, choice)] = [(task, choice) for task, choice in paper.tasks if task.by_hand]
    return task, task.function(task.reference(choice))(*task.by_hand)
