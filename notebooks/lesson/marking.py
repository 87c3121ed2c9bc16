"""Says whether a function is right and, if not, shows the first input on which it fails.

The lessons' exercises and the assignments both use it, so it imports nothing of the project.
"""

import copy
import inspect
import textwrap
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch


def numbers_in(value: Any) -> torch.Tensor | None:
    """Numbers may come in a tensor, an array, or a list of those."""
    try:
        if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
            value = torch.stack(list(value))
        return torch.as_tensor(value, dtype=torch.float64).detach()
    except (TypeError, ValueError, RuntimeError):
        return None


def same(found: Any, expected: Any, tolerance: float = 1e-4) -> bool:
    a, b = numbers_in(found), numbers_in(expected)
    if a is not None and b is not None:
        same_shape = a.shape == b.shape or (b.ndim == 0 and a.numel() == 1)
        return same_shape and torch.allclose(a, b, tolerance, tolerance, equal_nan=True)
    if isinstance(expected, list | tuple) and isinstance(found, list | tuple):
        return len(found) == len(expected) and all(
            same(*x, tolerance) for x in zip(found, expected)
        )
    return type(found) is type(expected) and found == expected


def shown(value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):
        array = torch.as_tensor(value).detach().numpy()
        if array.size > 500:
            return f"a tensor of shape {array.shape}"
        compact = array[..., 0] if array.ndim > 2 and array.shape[-1] == 1 else array
        text = np.array2string(compact, precision=4, suppress_small=True, threshold=500)
        text = text.replace("\n\n", "\n")
        return f"{text}  shape {array.shape}" if array.ndim else text
    return f"{value:.5g}" if isinstance(value, float) else textwrap.shorten(repr(value), 400)


def named(name: str, value: Any) -> str:
    text = shown(value)
    return (
        f"  {name} =\n{textwrap.indent(text, '      ')}" if "\n" in text else f"  {name} = {text}"
    )


def inputs_of(function: Callable, arguments: Sequence[Any]) -> str:
    names = [*inspect.signature(function).parameters, *"abcdefgh"]
    return "".join(f"{named(name, value)}\n" for name, value in zip(names, arguments))


def where(error: BaseException, function: Callable) -> str:
    """The error, and the last line of the student's own that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    file = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", None)
    own = [x for x in frames if x.filename == file]
    place = f"\n  at line {own[-1].lineno}: {own[-1].line}" if own else ""
    return f"{type(error).__name__}: {error}{place}"


def attempt(function: Callable, arguments: Sequence[Any]) -> tuple[Any, str | None]:
    """What it gives for copies of these arguments; or else why it gives nothing."""
    try:
        found = function(*copy.deepcopy(arguments))
    except NotImplementedError:
        return None, "Not written yet."
    except Exception as error:
        return None, f"Wrong.\n{inputs_of(function, arguments)}It raises {where(error, function)}"
    return found, "Wrong. It returns nothing." if found is None else None


def mismatch(
    function: Callable, arguments: Sequence[Any], found: Any, expected: Any, tolerance: float
) -> str:
    """The inputs and both answers; first of all, for a table of numbers, where they part."""
    text = f"{inputs_of(function, arguments)}{named('expected', expected)}\n{named('yours', found)}"
    a, b = numbers_in(found), numbers_in(expected)
    if a is None or b is None:
        return text
    if a.shape != b.shape:
        return f"The shape is {tuple(a.shape)}, and should be {tuple(b.shape)}.\n{text}"
    if a.ndim < 2:
        return text
    wrong = ~torch.isclose(a, b, tolerance, tolerance)
    at = tuple(wrong.nonzero()[0].tolist())
    first = f"At {list(at)} it is {a[at]:.4g}, and should be {b[at]:.4g}."
    return f"{first} {wrong.sum()} of {wrong.numel()} numbers differ.\n{text}"


def fault(
    function: Callable, arguments: Sequence[Any], expected: Any, tolerance: float
) -> str | None:
    found, problem = attempt(function, arguments)
    if problem or same(found, expected, tolerance):
        return problem
    return f"Wrong.\n{mismatch(function, arguments, found, expected, tolerance)}"
