"""The parts that a student writes: checking them, and carrying them from lesson to lesson.

A part's reference is its cell in ../solutions. It stands in wherever the student's own is blank or
wrong, so that every notebook runs to its end, and the output says whose parts were used.
"""

import math
import re
from functools import cache
from typing import Any

import numpy as np
import torch
from torchvision.ops import roi_align

from lesson import cells, checker
from lesson.specs import SPECS
from socrel import kaiming_linear

IMPORTS = {"math": math, "np": np, "torch": torch, "nn": torch.nn, "F": torch.nn.functional}
IMPORTS |= {"roi_align": roi_align, "kaiming_linear": kaiming_linear}
SOURCES, LESSONS = {}, {}  # of each part, in the order of the course
for path in cells.SOLVED:
    for name, source in cells.exercises(cells.read(path)).items():
        SOURCES[name], LESSONS[name] = source, path.name

in_use: dict[str, Any] = {}  # the version of each part that this notebook runs
faults: dict[str, str | None] = {}  # why the student's is not used; None if it is


def needs(name: str) -> list[str]:
    """The earlier parts that a part's reference mentions."""
    earlier = list(SOURCES)[: list(SOURCES).index(name)]
    code = re.sub(r'""".*?"""', "", SOURCES[name], flags=re.S)
    return [x for x in earlier if re.search(rf"(?<![.\w]){x}\(", code)]


def with_needs(names: Any) -> list[str]:
    found = set(names)
    for name in reversed(SOURCES):
        if name in found:
            found.update(needs(name))
    return [name for name in SOURCES if name in found]


def namespace_of(name: str) -> dict[str, Any]:
    return IMPORTS | {x: reference(x) for x in needs(name)}


@cache
def reference(name: str) -> Any:
    return checker.define(name, SOURCES[name], namespace_of(name))


@cache
def key(name: str) -> checker.Key:
    return checker.make_key(name, SOURCES[name], namespace_of(name), SPECS[name])


def find_fault(name: str, part: Any) -> str | None:
    return checker.find_fault(SPECS[name].harness(part), key(name))


def settle(name: str, part: Any, fault: str | None) -> Any:
    """Where ours stands in, it is still built from the student's smaller parts."""
    if fault:
        namespace = IMPORTS | {x: in_use.get(x) or load(x) for x in needs(name)}
        part = checker.define(name, SOURCES[name], namespace)
    in_use[name], faults[name] = part, fault
    return part


def check(part: Any) -> Any:
    """Say whether this part is right. It returns the part if so, and otherwise the reference."""
    name = part.__name__
    if name not in SOURCES:
        raise NameError(f"{name} is not the name of an exercise. Keep the name that was given.")
    if part is in_use.get(name) and faults[name]:
        print(f"This is our {name}. To check yours, run the whole cell that defines it.")
        return part
    fault = find_fault(name, part)
    if fault is None:
        print(f"Right. Your {name} is used from here on.")
    elif fault == checker.NOT_WRITTEN:
        print(f"{name} is not written yet, so ours stands in.")
    else:
        print(f"{fault}\nOurs stands in until yours passes.")
    return settle(name, part, fault)


def as_saved(name: str) -> Any:
    """A part from the student's saved notebook, with the imports, helpers and constants that it
    reads. Nothing else of that notebook is run."""
    notebook = cells.read(cells.COURSE / LESSONS[name])
    source = cells.exercises(notebook)[name]
    if source == cells.blanked(SOURCES[name]):
        raise NotImplementedError
    earlier = list(SOURCES)[: list(SOURCES).index(name)]
    definitions, names = cells.needed_by(source, notebook, given=[*earlier, name])
    namespace = IMPORTS | {x: in_use.get(x) or load(x) for x in earlier if x in names}
    return checker.define(name, "\n".join([*definitions, source]), namespace)


def load(name: str) -> Any:
    try:
        part = as_saved(name)
    except NotImplementedError:
        return settle(name, None, checker.NOT_WRITTEN)
    except Exception as error:
        return settle(name, None, repr(error))
    return settle(name, part, find_fault(name, part))


def credit(*parts: Any) -> None:
    """Say whose these parts are, and the smaller ones that they are built from."""
    names = with_needs(part if isinstance(part, str) else part.__name__ for part in parts)
    groups: dict[str, list[str]] = {}
    for name in names:
        if name not in in_use:
            load(name)
        if faults[name] is None:
            groups.setdefault("Yours", []).append(name)
        elif faults[name] == checker.NOT_WRITTEN:
            groups.setdefault("Ours, since yours is not written or not saved", []).append(name)
        else:
            place = f"{name} ({LESSONS[name]})"
            groups.setdefault("Ours, since yours fails its check", []).append(place)
    for title, members in sorted(groups.items(), reverse=True):
        print(f"{title}: {', '.join(members)}.")


def use(*names: str) -> Any:
    """Parts from earlier lessons, as the student last saved them. One name gives one part."""
    for name in with_needs(names):
        load(name)
    credit(*names)
    return in_use[names[0]] if len(names) == 1 else [in_use[name] for name in names]
