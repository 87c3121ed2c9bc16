"""Says whether a function or a module is right and, if not, shows the smallest input that fails.

The lessons and the assignments both use it. It goes to Gradescope with the marker, so it imports
nothing of the project, and must run on Python 3.10.
"""

import copy
import inspect
import textwrap
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

TOLERANCE = 1e-3
NOT_WRITTEN = "Not written yet."
NOT_FINITE = (
    "Look for a softmax over nothing but -inf, -inf times 0, the log of 0, the mean of nothing, "
    "or a division by 0."
)
GRADIENTS, INITIAL = "gradients", "the initial values"  # the topics that make_key adds
Key = list[dict[str, Any]]  # each case with its right answer. It holds no code.


@dataclass
class Case:
    args: tuple  # of the function, or of a module's forward
    init: tuple | None = None  # of a module's constructor
    topic: str = "values"  # an assignment gives points for each topic


@dataclass
class Spec:
    """How to check one function or module."""

    cases: Callable[[], Iterable[Case]]  # the smallest first
    # A slip is a piece of the reference's source, what a student might write instead, and a hint.
    slips: Sequence[tuple[str, str, str]] = ()
    ignore: Callable[[Any], Any] = lambda expected: expected  # puts NaN where any value will do
    gradients: bool = True
    initial: Sequence[str] = ()  # the parameters that must start at the reference's values
    random: Sequence[str] = ()  # and those that must not start at zero
    harness: Callable[[Any], Any] = lambda part: part  # for a part that takes more than tensors


# --------------------------------------------------------------------------------------------------
# Comparing and showing values
# --------------------------------------------------------------------------------------------------


def as_numbers(value: Any) -> Tensor | None:
    try:
        if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            value = torch.stack(list(value))
        return torch.as_tensor(value).detach().double()
    except (TypeError, ValueError, RuntimeError):
        return None


def shown(value: Any) -> str:
    if not isinstance(value, Tensor | np.ndarray):
        return f"{value:.5g}" if isinstance(value, float) else textwrap.shorten(repr(value), 200)
    array = torch.as_tensor(value).detach().numpy()
    if array.size > 100:
        return f"a tensor of shape {array.shape}"
    text = np.array2string(array.squeeze(), precision=4, suppress_small=True).replace("\n\n", "\n")
    return f"{text}  shape {array.shape}" if array.ndim else text


def named(name: str, value: Any) -> str:
    text = shown(value)
    if "\n" in text:
        return f"  {name} =\n{textwrap.indent(text, '      ')}"
    return f"  {name} = {text}"


def difference(found: Any, expected: Any) -> str | None:
    """How a value differs from the right one, if it does. A tuple is several outputs."""
    if isinstance(expected, tuple):
        if not isinstance(found, tuple | list) or len(found) != len(expected):
            return f"It should return {len(expected)} values."
        for number, pair in enumerate(zip(found, expected), start=1):
            if problem := difference(*pair):
                return f"Output {number} of {len(expected)}: {problem}"
        return None
    yours, right = as_numbers(found), as_numbers(expected)
    if yours is None or right is None:
        is_same = type(found) is type(expected) and found == expected
        return None if is_same else f"\n{named('expected', expected)}\n{named('yours', found)}"
    if right.ndim == 0 and yours.numel() == 1:
        yours = yours.reshape(())
    both = f"{named('expected', expected).replace('nan', 'any')}\n{named('yours', found)}"
    if yours.shape != right.shape:
        return f"The shape is {tuple(yours.shape)}, and should be {tuple(right.shape)}.\n{both}"
    if not yours.isfinite().all():
        return f"A value is NaN or infinite. {NOT_FINITE}\n{both}"
    is_wrong = ~(torch.isclose(yours, right, TOLERANCE, TOLERANCE) | right.isnan())
    if is_wrong.any():
        at = tuple(is_wrong.nonzero()[0].tolist())
        place = f"At {list(at)} it" if at else "It"
        return f"{place} is {yours[at]:.4g}, and should be {right[at]:.4g}.\n{both}"
    if isinstance(expected, Tensor) and expected.ndim > 0:
        if not isinstance(found, Tensor):
            return "The values are right, but it should return a tensor."
        if (found.dtype == torch.bool) != (expected.dtype == torch.bool):
            return f"The values are right, but their dtype should be {expected.dtype}."
    return None


def parameter_names(function: Any) -> list[str]:
    with suppress(TypeError, ValueError):  # a student's part may be anything
        return [x for x in inspect.signature(function).parameters if x != "self"]
    return []


def describe_constructor(part: Any, case: dict[str, Any]) -> str:
    settings = [f"{name}={value}" for name, value in zip(parameter_names(part), case["init"])]
    return f"  built with {', '.join(settings)}"


def describe(part: Any, case: dict[str, Any]) -> str:
    """The inputs of a case by their names, and a module's weights if they are few."""
    lines = []
    if case["init"] is not None:
        lines.append(describe_constructor(part, case))
        if sum(x.numel() for x in case["weights"].values()) <= 30:
            lines += [named(*item) for item in case["weights"].items()]
    names = parameter_names(getattr(part, "forward", part))
    return "\n".join(lines + [named(*item) for item in zip(names, case["args"])])


# --------------------------------------------------------------------------------------------------
# Running a case
# --------------------------------------------------------------------------------------------------


class Mismatch(Exception):
    """A module's layers are not those that its docstring describes."""


def instance(part: Any, case: dict[str, Any]) -> Any:
    """A function as it is, or a module with the case's weights."""
    if case["init"] is None:
        return part
    module = part(*case["init"]).eval()
    yours, right = module.state_dict(), case["weights"]
    if missing := [name for name in right if name not in yours]:
        raise Mismatch(f"It has no parameter {missing[0]}. It has: {', '.join(yours) or 'none'}.")
    if extra := [name for name in yours if name not in right]:
        hint = " Pass bias=False." if extra[0].endswith("bias") else ""
        raise Mismatch(f"It has a parameter that the docstring does not name: {extra[0]}.{hint}")
    for name in right:
        if yours[name].shape != right[name].shape:
            shapes = f"{tuple(yours[name].shape)}, and should be {tuple(right[name].shape)}"
            raise Mismatch(f"The shape of {name} is {shapes}.")
    module.load_state_dict(right)
    return module


@torch.no_grad()
def output(part: Any, case: dict[str, Any]) -> Any:
    return instance(part, case)(*copy.deepcopy(case["args"]))


@torch.enable_grad()
def gradients(part: Any, case: dict[str, Any]) -> dict[str, Tensor]:
    """Those of a fixed weighted sum of the outputs, for each input and parameter that has one."""
    function, args = instance(part, case), list(case["args"])
    leaves = dict(function.named_parameters()) if isinstance(function, nn.Module) else {}
    for n, x in enumerate(args):
        if isinstance(x, Tensor) and x.is_floating_point():
            leaves[f"input {n + 1}"] = x.clone().requires_grad_()
            args[n] = leaves[f"input {n + 1}"].clone()
    found, expected = function(*args), case["expected"]
    total = torch.zeros(())
    for yours, right in (
        zip(found, expected) if isinstance(expected, tuple) else [(found, expected)]
    ):
        weights = torch.arange(1.0, right.numel() + 1).cos() * ~right.isnan().flatten()
        total = total + (torch.as_tensor(yours).flatten() * weights).sum()
    if total.requires_grad:
        total.backward()
    return {name: x.grad for name, x in leaves.items() if x.grad is not None}


def gradient_fault(part: Any, case: dict[str, Any]) -> str | None:
    yours = gradients(part, case)
    for name, gradient in yours.items():
        if not gradient.isfinite().all():
            return f"The gradient of {name} is NaN or infinite. {NOT_FINITE}"
    for name, right in case["gradients"].items():
        error = (yours.get(name, 0) - right).norm()
        if error > 0.01 * right.norm() + TOLERANCE:
            return (
                f"The values are right, but the gradient of {name} is not, so training would fail. "
                "Look for .item(), .detach(), torch.tensor(...) or NumPy."
            )
    return None


def check_initial_values(part: Any, case: dict[str, Any]) -> None:
    instance(part, case)  # first, that it has these parameters
    yours = part(*case["init"]).state_dict()
    for name, value in case["initial"].items():
        if difference(yours[name], value):
            both = f"{named('expected', value)}\n{named('yours', yours[name])}"
            raise Mismatch(f"{name} starts at the wrong values.\n{both}")
    for name in case["random"]:
        if not yours[name].any():
            raise Mismatch(f"{name} should start at random values, and not at zero.")


def case_fault(part: Any, case: dict[str, Any]) -> str | None:
    if case["topic"] == INITIAL:
        check_initial_values(part, case)  # it raises Mismatch
        return None
    found = output(part, case)
    if found is None:
        return "It returns nothing."
    if problem := difference(found, case["expected"]):
        return problem
    return gradient_fault(part, case) if "gradients" in case else None


def likely_slip(part: Any, key: Key) -> str | None:
    """The hint of a slip that gives the same outputs as this part, in every case."""
    with suppress(Exception):
        outputs = [output(part, case) for case in key]
        for hint in key[0]["slips"]:
            slipped = [case["slips"][hint] for case in key]
            if not any(x is not None and difference(y, x) for x, y in zip(slipped, outputs)):
                return hint
    return None


def own_line(error: Exception, part: Any) -> str:
    """The last line of the student's own that an error passed through."""
    code = getattr(inspect.unwrap(getattr(part, "forward", part)), "__code__", None)
    frames = traceback.extract_tb(error.__traceback__)
    own = [x for x in frames if code and x.filename == code.co_filename and x.line]
    return f"\n  at line {own[-1].lineno}: {own[-1].line}" if own else ""


def find_fault(part: Any, key: Key, topic: str | None = None) -> str | None:
    """What is wrong in the first case that fails, of this topic or of any."""
    for case in key:
        if topic not in (None, case["topic"]):
            continue
        try:
            with torch.random.fork_rng(devices=[]):
                problem = case_fault(part, case)
                hint = likely_slip(part, key) if problem else None
        except NotImplementedError:
            return NOT_WRITTEN
        except Mismatch as error:
            return f"Wrong.\n{describe_constructor(part, case)}\n{error}"
        except Exception as error:
            problem, hint = (
                f"It raises {type(error).__name__}: {error}{own_line(error, part)}",
                None,
            )
        if problem:
            opening = f"Wrong. Likely slip: {hint}" if hint else "Wrong."
            return f"{opening}\nThe smallest input that fails:\n{describe(part, case)}\n{problem}"
    return None


# --------------------------------------------------------------------------------------------------
# From a reference to a key
# --------------------------------------------------------------------------------------------------


def define(name: str, source: str, namespace: dict[str, Any]) -> Any:
    namespace = dict(namespace)
    exec(source, namespace)
    return namespace[name]


def make_key(name: str, source: str, namespace: dict[str, Any], spec: Spec, seed: int = 0) -> Key:
    """Run the reference, and each of its slips, on the cases that this seed draws."""
    reference = spec.harness(define(name, source, namespace))
    slipped = {
        hint: spec.harness(define(name, source.replace(right, wrong), namespace))
        for right, wrong, hint in spec.slips
    }
    key: Key = []
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        for given in spec.cases():
            case: dict[str, Any] = {"args": given.args, "init": given.init, "topic": given.topic}
            if given.init is not None:
                state = reference(*given.init).state_dict()
                case["weights"] = {
                    name: (0.6 * torch.randn(x.shape)).round(decimals=1)
                    for name, x in state.items()
                }
            case["expected"] = spec.ignore(output(reference, case))
            case["slips"] = dict.fromkeys(slipped)  # None where it crashes, or gives NaN
            for hint, part in slipped.items():
                with suppress(RuntimeError, IndexError, ValueError):
                    wrong = output(part, case)
                    case["slips"][hint] = None if difference(wrong, wrong) else spec.ignore(wrong)
            key.append(case)
    if spec.gradients:
        # At a ReLU's corner, right answers can differ in gradient. So only a topic's last case,
        # whose inputs are not round numbers, is compared; in the others it need only be finite.
        lasts = {case["topic"]: case for case in key}
        for case in list(key):
            right = gradients(reference, case) if case is lasts[case["topic"]] else {}
            key.append(case | {"topic": GRADIENTS, "values_topic": case["topic"]})
            key[-1]["gradients"] = right
    if spec.initial:
        with torch.random.fork_rng(devices=[]):
            state = reference(*key[0]["init"]).state_dict()
        initial = {x: state[x] for x in spec.initial}
        key.append(key[0] | {"topic": INITIAL, "initial": initial, "random": list(spec.random)})
    return key
