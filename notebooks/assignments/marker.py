"""Marks an assignment. In the handout's folder: python marker.py

It knows no solution. Its key holds inputs, and the numbers that should come out.
"""

import contextlib
import faulthandler
import inspect
import io
import json
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import traceback
import zipfile
from collections.abc import Callable, Iterator
from functools import wraps
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import marking
import torch
from marking import attempt, inputs_of, mismatch, named, numbers_in, same, where
from torch.utils._python_dispatch import TorchDispatchMode

HERE = Path(__file__).resolve().parent
FEW, MANY = 5, 12  # people, for judging speed and memory
TOLERANCE = 1e-3
MOST_BYTES = 1_000_000  # of answers.py
Test = dict[str, Any]  # name, score, max_score and output, as Gradescope has them

# --------------------------------------------------------------------------------------------------
# One function
# --------------------------------------------------------------------------------------------------


def as_marked(function: Callable, ignores_diagonal: bool) -> Callable:
    """It gets copies of its tensors, so it may change them. And an edge from a person to
    themselves means nothing, so it is set to 0 before comparing."""

    @wraps(function)
    def marked(*arguments: Any) -> Any:
        found = function(*(x.clone() if isinstance(x, torch.Tensor) else x for x in arguments))
        is_square = isinstance(found, torch.Tensor) and found.ndim == 3
        if ignores_diagonal and is_square and found.shape[0] == found.shape[1]:
            return found.masked_fill(torch.eye(len(found), dtype=torch.bool)[:, :, None], 0)
        return found

    return marked


class Printed(io.StringIO):
    """The start of what the student's code prints."""

    def write(self, text: str) -> int:
        super().write(text[: max(0, 1500 - self.tell())])
        return len(text)


def values_problem(function: Callable, cases: list[dict]) -> tuple[str | None, str]:
    """What is wrong with the smallest case that fails, and what the function printed for it. If
    all pass, what it printed for the first."""
    first = None
    for case in cases:
        with contextlib.redirect_stdout(Printed()) as printed:
            found, problem = attempt(function, case["arguments"])
        if not problem and not same(found, case["expected"], TOLERANCE):
            hints = [hint for hint, x in case["hints"].items() if same(found, x, TOLERANCE)]
            details = mismatch(function, case["arguments"], found, case["expected"], TOLERANCE)
            problem = f"Wrong. {''.join(hints[:1])}\n{details}"
        if problem:
            return problem, printed.getvalue()
        first = printed.getvalue() if first is None else first
    return None, first or ""


def is_an_attempt(function: Callable, key: dict) -> bool:
    """Whether it works something out from its inputs that resembles the right values, and is not
    the lesson's version."""
    probe = key["probe"]
    found, _ = attempt(function, probe["arguments"])
    others = [x.roll(1) / 2 if is_real(x) else x for x in probe["arguments"]]
    again, _ = attempt(function, others)
    yours, right = numbers_in(found), probe["expected"].double()
    if yours is None or yours.numel() != right.numel():
        return False
    if any(map(is_real, probe["arguments"])) and same(again, found, 1e-6):
        return False
    given = [as_marked(lambda x: x, key["ignores_diagonal"])(x) for x in probe["arguments"]]
    if any(same(found, x) for x in given if is_real(x)):
        return False
    yours, right = yours.flatten().nan_to_num(0, 0, 0), right.flatten()
    if probe["lesson"] is not None:
        lesson = probe["lesson"].flatten()
        if (yours - lesson).norm() < 0.2 * (right - lesson).norm():
            return False
    if len(right) < 8:  # too few numbers to show a likeness
        return True
    return bool(torch.cosine_similarity(yours, right, 0).abs() > 0.25)


def gradients(function: Callable, arguments: tuple) -> list[torch.Tensor]:
    """Of a fixed weighted sum of its values, for each argument that is a tensor of fractions."""
    arguments = tuple(x.clone().requires_grad_() if is_real(x) else x for x in arguments)
    leaves = [x for x in arguments if is_real(x)]
    return list(torch.autograd.grad(total(function, arguments), leaves, materialize_grads=True))


def is_real(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def total(function: Callable, arguments: tuple) -> torch.Tensor:
    values = torch.as_tensor(function(*arguments)).flatten().double()
    return values @ (1.0 + torch.arange(len(values))).cos().double()


def gradients_problem(function: Callable, key: dict) -> str | None:
    """They must be the right ones, or at least true of the function as it is written."""
    arguments = key["probe"]["arguments"]
    try:
        found = gradients(function, arguments)
    except RuntimeError as error:
        return f"No gradient flows ({error}). Did you use .item(), .detach() or numpy?"
    if same(found, key["gradients"], TOLERANCE):
        return None
    names = [*inspect.signature(function).parameters, *"abcdefgh"]
    places = [n for n, x in enumerate(arguments) if is_real(x)]
    for place, gradient, right in zip(places, found, key["gradients"]):
        if not gradient.isfinite().all():
            return "A gradient is NaN or infinite. Look at empty rows, roots of 0, and log(0)."
        if not right.any():  # such as where people stand, which only decides a mask
            continue
        step = 1e-3 * right.sign()
        moved = [
            [*arguments[:place], arguments[place] + x, *arguments[place + 1 :]]
            for x in (step, -step)
        ]
        measured = (total(function, moved[0]) - total(function, moved[1])) / 2
        if abs((gradient * step).sum() - measured) > 0.05 * abs(measured) + 1e-5:
            return f"{names[place]} loses gradient. Did you use .item(), .detach() or math?"
    return None


def lines_run(function: Callable, arguments: tuple) -> int:
    file, count = function.__wrapped__.__code__.co_filename, 0

    def trace(frame: Any, event: str, _: Any) -> Callable | None:
        nonlocal count
        if frame.f_code.co_filename != file:
            return None
        count += event == "line"
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function(*arguments)
    finally:
        sys.settrace(before)
    return count


def speed_problem(function: Callable, key: dict) -> str | None:
    few, many = (lines_run(function, x) for x in (key["probe"]["arguments"], key["crowd"]))
    if many > few:
        return f"A loop: it runs {few} lines for a size of {FEW}, and {many} for {MANY}."
    return None


class Largest(TorchDispatchMode):
    """Notes the size of the largest tensor that is made."""

    numbers = 0

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        out = function(*args, **kwargs or {})
        if isinstance(out, torch.Tensor):
            self.numbers = max(self.numbers, out.untyped_storage().nbytes() // out.element_size())
        return out


def memory_problem(function: Callable, key: dict) -> str | None:
    with torch.no_grad(), Largest() as largest:
        function(*key["crowd"])
    bound = 4 * (MANY**2 * 64 + MANY**3 * 2)
    if largest.numbers > bound:
        return (
            f"For n = {MANY}, D = 64 and H = 2, a tensor holds {largest.numbers:,} numbers. The "
            f"bound is 4 (n² D + n³ H) = {bound:,}."
        )
    return None


QUALITIES = {"gradients": gradients_problem, "speed": speed_problem, "memory": memory_problem}


def worths(key: dict) -> dict[str, int]:
    return {name: part["points"] for name, part in key["parts"].items()} | key["qualities"]


def test_of(task: str, part: str, worth: int, problem: str | None, printed: str = "") -> Test:
    output = problem or ""
    if printed:
        output += f"\nYour code printed:\n{printed.rstrip()}"
    score = 0 if problem else worth
    return {"name": f"{task}: {part}", "score": score, "max_score": worth, "output": output.strip()}


def failed(task: str, key: dict, reason: str) -> list[Test]:
    return [test_of(task, part, worth, reason) for part, worth in worths(key).items()]


def mark_task(task: str, key: dict, code: SimpleNamespace) -> list[Test]:
    if not callable(getattr(code, task, None)):
        return failed(task, key, f"Not reached: the file has no function {task}.")
    function = as_marked(getattr(code, task), key["ignores_diagonal"])
    tests = []
    for name, part in key["parts"].items():
        problem, printed = values_problem(function, part["cases"])
        if tests and not problem:  # once is enough, unless it helps with a failure
            printed = ""
        tests.append(test_of(task, name, part["points"], problem, printed))
    with contextlib.redirect_stdout(Printed()):
        for name, worth in key["qualities"].items():
            problem = None
            if tests[0]["output"] == "Not written yet.":
                problem = tests[0]["output"]
            elif not any(x["score"] for x in tests) and not is_an_attempt(function, key):
                problem = "Not reached: for this, your values must resemble the right ones."
            try:
                problem = problem or QUALITIES[name](function, key)
            except Exception as error:
                problem = f"On a larger input it raises {where(error, function)}"
            tests.append(test_of(task, name, worth, problem))
    return tests


# --------------------------------------------------------------------------------------------------
# For the student
# --------------------------------------------------------------------------------------------------


def load(name: str = "answers") -> SimpleNamespace:
    """The functions of answers.py or of practice.py, as the file is now."""
    return SimpleNamespace(**runpy.run_path(str(HERE / f"{name}.py")))


def load_key(name: str) -> dict:
    return torch.load(HERE / "key.pt", weights_only=True)[name]


def report(tests: list[Test]) -> str:
    """Each task's first problem in full, and only the first line of its later ones."""
    lines, explained = [], set()
    for test in tests:
        task = test["name"].partition(":")[0]
        first, *more = test["output"].splitlines() or [""]
        lines.append(f"{test['score']}/{test['max_score']}  {test['name']}  {first}".rstrip())
        if test["score"] or task not in explained:
            lines += [f"      {line}" for line in more]
        if more and not test["score"]:
            explained.add(task)
    return "\n".join(lines)


def marks(name: str = "answers") -> None:
    try:
        code = load(name)
    except SyntaxError as error:
        return print(*traceback.format_exception_only(error), sep="")
    key = load_key(name)
    tests = [x for task, its_key in key["tasks"].items() for x in mark_task(task, its_key, code)]
    score, most = (sum(x[field] for x in tests) for field in ("score", "max_score"))
    title = "Total" if name == "answers" else "Practice, not graded"
    print(f"{report(tests)}\n\n{title}: {score} of {most}")


def by_hand() -> None:
    """The case to work on paper, and then what your function makes of it."""
    task, arguments = load_key("by_hand")
    function = getattr(load(), task)
    print(f"{task}, with\n{inputs_of(function, arguments)}")
    found, problem = attempt(function, arguments)
    print(problem or named("yours", found))


@contextlib.contextmanager
def your_answers() -> Iterator[SimpleNamespace]:
    """For an experiment, which waits politely until its functions are written."""
    try:
        yield load()
    except NotImplementedError as error:
        name = traceback.extract_tb(error.__traceback__)[-1].name
        print(f"This needs {name}, which is not written yet.")


# --------------------------------------------------------------------------------------------------
# For the grader
# --------------------------------------------------------------------------------------------------


def handed_in(place: Path, name: str) -> bytes | None:
    """The least deeply nested file of this name in a folder, a zip, or a zip in a folder."""
    if place.suffix.lower() == ".zip" and zipfile.is_zipfile(place):
        with zipfile.ZipFile(place) as archive:
            for member in sorted(archive.namelist(), key=lambda x: x.count("/")):
                if is_wanted(Path(member.replace("\\", "/")), name):
                    return archive.open(member).read(50 * MOST_BYTES)
    paths = sorted(place.rglob("*"), key=lambda x: (len(x.parts), x)) if place.is_dir() else []
    for path in paths:
        if path.is_file() and is_wanted(path.relative_to(place), name):
            return path.read_bytes()
    zips = [path for path in paths if path.suffix.lower() == ".zip" and path.is_file()]
    return next(filter(None, (handed_in(path, name) for path in zips)), None)


def is_wanted(path: Path, name: str) -> bool:
    litter = any(x.startswith((".", "__")) or x == "site-packages" for x in path.parts)
    return path.name.lower() == name and not litter


def work(folder: Path, seconds: float, tasks: list[str]) -> None:
    """In a process of its own. A watchdog ends it if one step takes too long, and says where."""
    key = torch.load(folder / "key.pt", weights_only=True)
    torch.set_num_threads(1)
    with (folder / "stuck.txt").open("w") as stuck:
        faulthandler.dump_traceback_later(seconds, exit=True, file=stuck)
        try:
            code = SimpleNamespace(**runpy.run_path(str(folder / "answers.py")))
        except Exception as error:
            stuck.write(f"{type(error).__name__}: {error}".replace(str(folder), "."))
            return
        for task in tasks:
            (folder / "began.txt").write_text(task)
            faulthandler.dump_traceback_later(seconds, exit=True, file=stuck)
            tests = mark_task(task, key["tasks"][task], code)
            (folder / f"{task}.json").write_text(json.dumps(tests))


def run_apart(folder: Path, code: bytes, key: dict, seconds: float, tasks: list[str]) -> None:
    (folder / "answers.py").write_bytes(code)
    torch.save(key, folder / "key.pt")
    for file in __file__, marking.__file__:
        shutil.copy(file, folder)
    command = [sys.executable, "marker.py", "work", str(folder), str(seconds), *tasks]
    silent: Any = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
    with contextlib.suppress(subprocess.TimeoutExpired):  # if the watchdog was disarmed
        subprocess.run(command, cwd=folder, timeout=120 + seconds * (len(tasks) + 1), **silent)
    if not (folder / "stuck.txt").exists():  # our fault, so it must not become a student's zero
        raise OSError(f"the marker did not start. Can {sys.executable} import torch and numpy?")


def why_it_stopped(folder: Path, seconds: float) -> str:
    said = (folder / "stuck.txt").read_text()
    if said.startswith("Timeout"):
        lines = [line.partition('answers.py", ')[2] for line in said.splitlines()]
        place = next(filter(None, lines), "an unknown line")
        return f"it was stopped after {seconds:g} seconds, at {place}. Is there an endless loop?"
    return said or "it ends the program."


def grade(code: bytes | None, key: dict, seconds: float) -> dict[str, Any]:
    """One submission's results, in Gradescope's format. A function that hangs or exits loses only
    its own points: the others are marked in a new process."""
    tests: list[Test] = []
    left = list(key["tasks"])
    note = ""
    if code is None or len(code) > MOST_BYTES:
        note = "No answers.py was handed in." if code is None else "answers.py is over 1 MB."
    while left and not note:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            folder = Path(scratch)
            run_apart(folder, code or b"", key, seconds, left)
            while left and (folder / f"{left[0]}.json").exists():
                tests += json.loads((folder / f"{left.pop(0)}.json").read_bytes())
            if not (folder / "began.txt").exists():
                note = f"answers.py does not run: {why_it_stopped(folder, seconds)}"
            elif left:
                task = left.pop(0)
                reason = f"Not reached: {why_it_stopped(folder, seconds)}"
                tests += failed(task, key["tasks"][task], reason)
    for task in left:
        tests += failed(task, key["tasks"][task], f"Not reached. {note}")
    if code and (stamp := stamp_of(code)) not in (None, key["stamp"]):
        note = f"This answers paper {stamp}, and the class has paper {key['stamp']}. {note}".strip()
    return {"score": sum(test["score"] for test in tests), "output": note, "tests": tests}


def stamp_of(code: bytes) -> str | None:
    found = re.search(rb"Paper (\d-[0-9a-f]{6})", code)
    return found[1].decode() if found else None


def on_gradescope(root: Path, seconds: float) -> None:
    code = handed_in(root / "submission", "answers.py")
    results = grade(code, load_key("answers"), seconds)
    (root / "results").mkdir(exist_ok=True)
    (root / "results" / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["work", folder, seconds, *tasks]:
            work(Path(folder), float(seconds), tasks)
        case ["gradescope", root, seconds]:
            on_gradescope(Path(root), float(seconds))
        case ["practice"]:
            marks("practice")
        case _:
            marks()
