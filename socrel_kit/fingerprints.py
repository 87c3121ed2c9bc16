"""A fingerprint of code as it is now in memory, so that an edit counts wherever it was made: in a
file, in a subclass, or in a notebook cell. Comments, blank lines and installed libraries do not.

From each function it follows every name that the function uses, to the functions and the constants
that the name may stand for. It may follow too many, which costs a recomputation at worst.
"""

import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def digest(text: str, tensors: Iterable[Tensor] = ()) -> str:
    sha = hashlib.sha256(text.encode())
    for x in tensors:
        sha.update(f"{x.dtype}{x.shape}".encode())
        sha.update(x.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return sha.hexdigest()


def is_project(module_name: str) -> bool:
    return module_name.partition(".")[0] in ("socrel", "socrel_kit", "train")


@cache
def is_library(module_name: str) -> bool:
    if is_project(module_name) or module_name == "__main__":
        return False
    if module_name.partition(".")[0] in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    return file.startswith(sysconfig.get_path("stdlib")) or "-packages" in file


def is_users(module_name: str) -> bool:
    return not is_project(module_name) and not is_library(module_name)


def constant(value: Any) -> str | None:
    """The text of a number, a string, compiled code, or a container of those. Otherwise None."""
    if isinstance(value, CodeType):
        return f"{value.co_code.hex()} {value.co_names} {constant(value.co_consts)}"
    if isinstance(value, dict):
        return constant(list(value.items()))
    if isinstance(value, tuple | list | set | frozenset):
        parts = [constant(item) for item in value]
        if None in parts:
            return None
        return str(parts if isinstance(value, tuple | list) else sorted(map(str, parts)))
    plain = int | float | complex | str | bytes | slice | range | torch.dtype | None
    return repr(value) if isinstance(value, plain) or value is ... else None


def names_in(code: CodeType) -> set[str]:
    inner = [names_in(x) for x in code.co_consts if isinstance(x, CodeType)]
    return set(code.co_names).union(*inner)


def module_of(function: FunctionType) -> str:
    return function.__globals__.get("__name__", "")


def namespaces(cls: type) -> list[Mapping[str, Any]]:
    return [vars(c) for c in cls.__mro__ if not is_library(c.__module__)]


class Walk:
    """What has been reached so far, and the places in which a name after a dot may be found."""

    def __init__(self) -> None:
        self.found: set[str] = set()
        self.by_user: set[str] = set()  # the functions among those that are not the project's
        self.visited: dict[int, Any] = {}
        self.names: set[str] = set()
        self.places: list[Mapping[str, Any]] = []
        self.settings: dict[str, Any] = {}  # looked in only by a function that names "settings"

    def visit(self, name: str, value: Any) -> None:
        if (text := constant(value)) is not None:
            self.found.add(f"{name} = {text}")
            return
        if id(value) in self.visited:
            return
        self.visited[id(value)] = value
        if isinstance(value, FunctionType) and not is_library(module_of(value)):
            self.visit_function(value)
        elif isinstance(value, type):
            for place in namespaces(value):
                for key, member in place.items():
                    if callable(member) or not key.startswith("__"):  # not Python's bookkeeping
                        self.visit(key, member)
        elif isinstance(value, ModuleType):
            self.places += [] if is_library(value.__name__) else [vars(value)]
        elif isinstance(value, Tensor | np.ndarray):
            self.found.add(f"{name} = {digest('', [torch.as_tensor(value)])}")
        elif inspect.isroutine(value) and not inside(value):  # a library's, known by its name
            self.found.add(f"{name} = {value.__name__}")
        else:
            for inner in inside(value):
                self.visit(name, inner)

    def visit_function(self, function: FunctionType) -> None:
        name, names = function.__qualname__, names_in(function.__code__)
        code = f"{name}: {constant(function.__code__)}"
        self.found.add(code)
        if is_users(module_of(function)):
            self.by_user.add(code)
        self.names |= names
        for used in sorted(names & function.__globals__.keys()):
            if not used.startswith("__"):  # such as __file__, which is not the code's own
                self.visit(used, function.__globals__[used])
        for used in names & self.settings.keys() if "settings" in names else []:
            self.visit(used, self.settings[used])
        self.visit(f"{name} defaults", [function.__defaults__, function.__kwdefaults__])
        for used, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if used != "__class__":  # that is only super() at work
                self.visit(used, cell.cell_contents)


def inside(value: Any) -> list[Any]:
    """What a container holds, or the function behind a method, a property or a decorator."""
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, property):
        return [value.fget]
    if inspect.ismethod(value):
        return [value.__func__]
    return [value.__wrapped__] if callable(value) and hasattr(value, "__wrapped__") else []


def walk_from(code: Sequence[Any], objects: Iterable[Any] = ()) -> Walk:
    """From these functions and whole classes, whose code may use these objects' attributes."""
    walk = Walk()
    for item in objects:
        walk.places += namespaces(type(item))
        walk.places.append({k: x for k, x in vars(item).items() if not isinstance(x, Tensor)})
        if hasattr(item, "settings"):
            walk.settings = item.settings.flat()
    for item in code:
        walk.visit("", item)
    before = -1
    while before < len(walk.visited):  # until nothing new turns up
        before = len(walk.visited)
        for place in list(walk.places):
            for name in sorted(walk.names & place.keys()):
                walk.visit(name, place[name])
    return walk


def fingerprint(code: Sequence[Any], objects: Iterable[Any] = ()) -> str:
    return digest(str(sorted(walk_from(code, objects).found)))


def classes_of(model: nn.Module) -> list[type]:
    classes = dict.fromkeys(type(x) for x in model.modules())
    return [cls for cls in classes if not is_library(cls.__module__)]


def users_code(model: nn.Module) -> dict[str, Any] | None:
    """The user's classes in a model, and a fingerprint of the user's functions. None if none."""
    classes = classes_of(model)
    names = sorted(cls.__name__ for cls in classes if is_users(cls.__module__))
    functions = sorted(walk_from(classes).by_user)
    if not names and not functions:
        return None
    return {"classes": names, "functions": digest(str(functions))[:12]}
