"""A hash of code as it is now in memory, with the constants and the other code that it uses.

An edit counts wherever it was made: in a file, in a subclass, or in a notebook cell. Comments,
docstrings and installed libraries do not count. Source files would not do, because one may have
been edited since it was imported.
"""

import dis
import hashlib
import re
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache, cached_property, partial
from importlib import import_module
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"  # bytecode differs between versions


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def is_project(module_name: str) -> bool:
    return module_name.partition(".")[0] in ("socrel", "socrel_kit", "train")


@cache
def is_library(module_name: str) -> bool:
    if module_name.partition(".")[0] in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    is_installed = file.startswith(sysconfig.get_path("stdlib")) or "-packages" in file
    return is_installed and not is_project(module_name) and module_name != "__main__"


def is_users(module_name: str) -> bool:
    return not is_project(module_name) and not is_library(module_name)


@cache
def instructions(code: CodeType) -> tuple[tuple[str, Any], ...]:
    """Each operation and its argument, inner functions included. A docstring is no operation."""
    found: list[tuple[str, Any]] = [("arguments", code.co_varnames)]
    for step in dis.get_instructions(code):
        argument = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
        if isinstance(argument, CodeType):
            found += instructions(argument)
        else:
            found.append((step.opname, argument))
    return tuple(found)


def class_members(cls: type) -> dict[str, Any]:
    """Without Python's own bookkeeping, such as __doc__ and __module__."""
    return {k: x for k, x in vars(cls).items() if callable(x) or not k.startswith("__")}


def scopes_of(item: Any) -> list[Mapping[str, Any]]:
    """Where a name after `self.` may be found: among the methods, and the plain attributes."""
    plain = int | float | str | tuple | list | FunctionType
    attributes = {k: x for k, x in vars(item).items() if isinstance(x, plain)}
    classes = [cls for cls in type(item).__mro__ if not is_library(cls.__module__)]
    return [attributes, *map(class_members, classes)]


class Fingerprint:
    """Describes some functions and classes as text, and then whatever their names refer to.
    objects are those whose attributes they may use, and settings those that they may read."""

    def __init__(
        self, code: Iterable[Any], objects: Iterable[Any] = (), settings: Mapping | None = None
    ) -> None:
        self.scopes = [scope for item in objects for scope in scopes_of(item)]
        self.settings = settings or {}
        self.visited: dict[int, Any] = {}
        self.texts: set[tuple[str, str]] = set()  # each with the name of its module
        for item in code:
            self.describe(item)

    def hash(self, only_users: bool = False) -> str:
        """Empty if there is no such code."""
        texts = sorted(text for module, text in self.texts if is_users(module) or not only_users)
        return digest(str(texts))[:12] if texts else ""

    def describe(self, value: Any) -> str:
        if isinstance(value, dict):
            return self.describe(list(value.items()))
        if isinstance(value, tuple | list):
            return f"[{', '.join(map(self.describe, value))}]"
        if isinstance(value, set | frozenset):
            return str(sorted(map(self.describe, value)))
        if isinstance(value, int | float | str | None):
            return repr(value)
        if isinstance(value, ModuleType | PurePath):  # where a file lies is not part of the code
            return getattr(value, "__name__", "")
        if isinstance(value, FunctionType):
            module = value.__globals__.get("__name__", "")
        else:
            module = (value if isinstance(value, type) else type(value)).__module__
        if is_library(module):
            return self.describe_library_object(value)
        name = getattr(value, "__qualname__", type(value).__qualname__)
        if id(value) not in self.visited:
            self.visited[id(value)] = value
            self.texts.add((module, f"{name} {self.contents(value, module)}"))
        return name

    def describe_library_object(self, value: Any) -> str:
        """A library's object may hold code or numbers of ours, as a decorator or a tensor does."""
        if isinstance(value, type):
            return value.__qualname__
        for inner in "__func__", "__wrapped__", "fget":
            if hasattr(value, inner):
                return self.describe(getattr(value, inner))
        if isinstance(value, cached_property):
            return self.describe(value.func)
        if isinstance(value, partial):
            return self.describe([value.func, value.args, value.keywords])
        if hasattr(value, "tolist"):
            return str(value.tolist())
        if isinstance(value, SimpleNamespace) or hasattr(value, "forward"):
            return self.describe([type(value), vars(value)])
        return re.sub(r" at 0x\w+", "", repr(value))

    def contents(self, value: Any, module: str) -> str:
        if isinstance(value, type):
            return self.describe([value.__bases__, class_members(value)])
        if not isinstance(value, FunctionType):
            return self.describe([type(value), getattr(value, "__dict__", None)])
        text, names, global_names, imported = self.describe_code(value.__code__)
        cells = zip(value.__code__.co_freevars, value.__closure__ or ())
        scopes: list[Mapping[str, Any]] = [
            {name: value.__globals__[name] for name in global_names & value.__globals__.keys()},
            {name: cell.cell_contents for name, cell in cells},
            self.settings if "settings" in names else {},
            *self.scopes,
        ]
        for name in imported if is_users(module) else []:
            with suppress(ImportError, ValueError):
                scopes.append({name: import_module(name)})
        used = []
        for scope in scopes:
            for name in sorted(scope.keys() & names):
                used.append(scope[name])
                is_ours = isinstance(used[-1], ModuleType) and not is_library(used[-1].__name__)
                if is_ours and all(vars(used[-1]) is not known for known in scopes):
                    scopes.append(vars(used[-1]))  # for the names after its dot
        return text + self.describe([value.__defaults__, value.__kwdefaults__, used])

    @staticmethod
    @cache
    def describe_code(code: CodeType) -> tuple[str, set[str], set[str], list[str]]:
        """A hash of the instructions, all their names, the global ones, and what they import."""
        steps = instructions(code)
        names = {x for step, x in steps if re.search("GLOBAL|NAME$|ATTR|METHOD|DEREF|_FROM$", step)}
        names = {name for name in names if not name.startswith("__")}
        names.discard("MODELS")  # the registry lists all the other models too
        global_names = {x for step, x in steps if step in ("LOAD_GLOBAL", "LOAD_NAME")}
        imported = [x for step, x in steps if step == "IMPORT_NAME"]
        return digest(Fingerprint([]).describe(steps)), names, global_names, imported


def users_code(model: Any) -> dict[str, Any] | None:
    """The user's classes in a model, and a hash of the user's code in it. None if there is none."""
    classes = {type(part) for part in model.modules()}
    names = sorted(cls.__name__ for cls in classes if is_users(cls.__module__))
    functions = Fingerprint(classes).hash(only_users=True)
    return {"classes": names, "functions": functions} if functions else None
