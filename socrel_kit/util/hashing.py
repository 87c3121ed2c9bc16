"""A hash of code as it is now in memory, with the constants and the other code that it uses.

An edit counts wherever it was made: in a file, in a subclass, or in a notebook cell. Comments,
docstrings and installed libraries do not count. Hashing the source files would miss a notebook's
edits, and would mistake a file that was edited after its import for the code that is running.
"""

import dis
import hashlib
import re
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"  # bytecode differs between versions


def digest(content: object) -> str:
    return hashlib.sha256(str(content).encode()).hexdigest()


@cache
def module_origin(module_name: str) -> str:
    """Whose code a module is: "project", "library" or "user"."""
    package = module_name.partition(".")[0]
    if package in ("socrel", "socrel_kit", "train"):
        return "project"
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    is_installed = file.startswith(sysconfig.get_path("stdlib")) or "-packages" in file
    is_library = package in sys.stdlib_module_names or is_installed
    return "library" if is_library and package != "__main__" else "user"


@cache
def parse(code: CodeType) -> tuple[str, set[tuple[str, str]]]:
    """A hash of the instructions, among which a docstring is not, and each name with its use."""
    parts: list[Any] = [code.co_varnames]
    names = set()
    for step in dis.get_instructions(code):
        argument = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
        if isinstance(argument, CodeType):
            argument, inner_names = parse(argument)
            names |= inner_names
        elif step.opcode in dis.hasname and not re.match("__|MODELS$", argument):
            names.add((step.opname, argument))  # MODELS would bring in all the other models
        parts += [
            step.opname,
            sorted(map(repr, argument)) if type(argument) is frozenset else argument,
        ]
    return digest(parts), names


def members(cls: type) -> dict[str, Any]:
    """Without Python's own bookkeeping, such as __doc__ and __module__."""
    return {k: x for k, x in vars(cls).items() if callable(x) or not k.startswith("__")}


def attributes(item: object) -> list[Mapping[str, Any]]:
    """Where a name after `self.` may be found: among the plain attributes, and the methods."""
    plain = int | float | str | tuple | list | FunctionType
    classes = [cls for cls in type(item).__mro__ if module_origin(cls.__module__) != "library"]
    return [{k: x for k, x in vars(item).items() if isinstance(x, plain)}, *map(members, classes)]


def code_hash(code: Iterable, scopes: Iterable[Mapping] = (), only_users: bool = False) -> str:
    """The hash of some functions and classes, and of whatever their names refer to. A name after a
    dot is looked up in the scopes too. The result is empty if there is no such code."""
    visited: dict[int, Any] = {}
    texts: set[str] = set()

    def describe(x: Any) -> str:
        if isinstance(x, int | float | str | None):
            return repr(x)
        if isinstance(x, dict | tuple | list | set | frozenset):
            parts = [describe(item) for item in (x.items() if isinstance(x, dict) else x)]
            return ", ".join(sorted(parts) if isinstance(x, set | frozenset) else parts).join("[]")
        if isinstance(x, ModuleType | PurePath):  # where a file lies is not part of the code
            return getattr(x, "__name__", "")
        owner = x if isinstance(x, type) else type(x)
        whose = module_origin(
            x.__globals__["__name__"] if isinstance(x, FunctionType) else owner.__module__
        )
        if whose == "library":
            return owner.__qualname__ if x is owner else describe_library_object(x)
        name = getattr(x, "__qualname__", owner.__qualname__)
        if id(x) not in visited:
            visited[id(x)] = x
            if isinstance(x, FunctionType):
                text = describe_function(x, whose)
            else:
                text = describe(
                    [x.__bases__, members(x)] if x is owner else [owner, getattr(x, "__dict__", 0)]
                )
            if whose == "user" or not only_users:
                texts.add(f"{name} {text}")
        return name

    def describe_library_object(x: Any) -> str:
        """It may hold our code or our numbers, as a decorator, a property or a tensor does."""
        for inner in "__func__", "__wrapped__", "fget", "func":
            if hasattr(x, inner):
                return describe([getattr(x, key, None) for key in (inner, "args", "keywords")])
        if isinstance(x, SimpleNamespace) or hasattr(x, "forward"):
            return describe([type(x), vars(x)])
        return str(x.tolist()) if hasattr(x, "tolist") else re.sub(r" at 0x\w+", "", repr(x))

    def describe_function(function: FunctionType, whose: str) -> str:
        text, uses = parse(function.__code__)
        cells = zip(function.__code__.co_freevars, function.__closure__ or ())
        used = [cell.cell_contents for name, cell in cells if name != "__class__"]
        for step, name in sorted(uses):
            if step in ("LOAD_GLOBAL", "LOAD_NAME") and name in function.__globals__:
                used.append(function.__globals__[name])
            elif step == "IMPORT_NAME" and whose == "user":
                with suppress(ImportError, ValueError):
                    used.append(import_module(name))
        names = sorted({name for _, name in uses})
        used += [scope[name] for scope in scopes for name in names if name in scope]
        for x in used:  # which grows, so that package.module.name is followed too
            if isinstance(x, ModuleType) and module_origin(x.__name__) != "library":
                found = [vars(x)[name] for name in names if name in vars(x)]
                used += [y for y in found if not any(y is z for z in used if type(z) is ModuleType)]
        return text + describe([function.__defaults__, function.__kwdefaults__, used])

    describe(list(code))
    return digest(sorted(texts))[:12] if texts else ""
