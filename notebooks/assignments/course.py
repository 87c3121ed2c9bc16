"""Hand out an assignment, or grade a class. docs/teaching.md is the instructor's guide.

    python notebooks/assignments/course.py make 3 handout/
    python notebooks/assignments/course.py grade 3 submissions/ marks/

Grading runs the students' code with your rights. It is not a sandbox.
"""

import argparse
import ast
import json
import secrets
import shutil
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType, SimpleNamespace

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
sys.path.insert(0, str(ROOT))

import torch
from cases import outcome
from catalogue import ASSIGNMENTS, EXTENSIONS
from properties import PROPERTIES

from socrel_kit import cli, files
from socrel_kit.errors import UserError

POINTS = {"shape": 1, "values": 3, "gradients": 2}
EDITED = ["socrel.py", "socrel_kit/metrics.py"]
AS_THEY_ARE = [
    *(
        ROOT / "socrel_kit" / f"{name}.py"
        for name in ("__init__", "errors", "photos", "rivals", "scenes", "toy")
    ),
    *(HERE / f"{name}.py" for name in ("cases", "properties", "check")),
    HERE.parent / "ribbons.py",
]
PACKAGES = [
    "torch",
    "torchvision",
    "numpy",
    "pillow",
    "pillow-heif",
    "matplotlib",
    "scikit-learn",
    "pytest",
    "jupyterlab",
]


def functions(source):
    """Each function's and method's syntax tree, by its dotted name."""
    found = {}
    for top in ast.parse(source).body:
        inner = [(f"{top.name}.", x) for x in top.body] if isinstance(top, ast.ClassDef) else []
        found |= {p + x.name: x for p, x in [("", top), *inner] if isinstance(x, ast.FunctionDef)}
    return found


def blank(source, messages):
    """Replace these functions' bodies, comments too. Signatures and docstrings stay."""
    lines = source.splitlines(keepends=True)
    for name, node in reversed(functions(source).items()):
        if name in messages:
            kept = node.body[0] if ast.get_docstring(node) else node.returns
            stub = f'{" " * (node.col_offset + 4)}raise NotImplementedError("{messages[name]}")\n'
            lines[kept.end_lineno : node.end_lineno] = [stub]
    return "".join(lines)


def sources(name=None, old=None, new=None):
    """The real modules' text, with one replacement inside the function of this name."""
    texts = {file: (ROOT / file).read_text(encoding="utf-8") for file in EDITED}
    for file, text in texts.items():
        if node := functions(text).get(name):
            lines = text.splitlines(keepends=True)
            body = "".join(lines[node.lineno - 1 : node.end_lineno])
            if old not in body:
                raise ValueError(f"catalogue.py quotes {old!r}, which is no longer in {name}")
            lines[node.lineno - 1 : node.end_lineno] = [body.replace(old, new)]
            texts[file] = "".join(lines)
    return texts


def loaded(texts):
    module = sys.modules["variant"] = ModuleType("variant")  # dataclasses look their module up
    for text in texts.values():
        exec(text, vars(module))
    return SimpleNamespace(**vars(module))


def answer_key(number, seed):
    """What the real code, and each typical mistake, give on this seed's inputs."""
    real, cases = loaded(sources()), {}
    for name, mistakes in ASSIGNMENTS[number].items():
        with warnings.catch_warnings(action="ignore"):
            wrong = [
                (hint, outcome(name, loaded(sources(name, *edit)), seed))
                for *edit, hint in mistakes
            ]
        cases[name] = {"right": outcome(name, real, seed), "mistakes": wrong}
    points = {f"{n}:{a}": POINTS[a] for n, case in cases.items() for a in ["shape", *case["right"]]}
    points |= {name: worth for name, (n, worth, _) in PROPERTIES.items() if n == number}
    return {"seed": seed, "cases": cases, "points": points}


def make(number, folder, seed=0):
    """A folder that stands alone, with this and all later assignments' functions blanked."""
    if files.is_taken(folder):
        raise UserError(f"{folder} is not empty, and may hold someone's work. Name another.")
    (folder / "socrel_kit").mkdir(parents=True)
    messages = {
        name: f"{name} (yours to write)" if n == number else f"{name} (assignment {n})"
        for n, names in ASSIGNMENTS.items()
        for name in names
        if n >= number
    }
    for file, text in sources().items():
        (folder / file).write_text(blank(text, messages), encoding="utf-8")
    for file in AS_THEY_ARE:
        shutil.copy(file, folder / ("socrel_kit" if file.parent.name == "socrel_kit" else ""))
    text, name = (HERE / "extension.py").read_text(encoding="utf-8"), EXTENSIONS[number]
    own = ast.get_source_segment(text, functions(text)[name])
    text = blank(f"{text[: text.index('def ')]}{own}\n", {name: f"{name} (in extension.py)"})
    (folder / "extension.py").write_text(text, encoding="utf-8")
    shutil.copy(next(HERE.glob(f"{number}_*.ipynb")), folder / "handout.ipynb")
    (folder / "requirements.txt").write_text("\n".join(PACKAGES) + "\n")
    (folder / "pytest.ini").write_text("[pytest]\npython_files = check.py\n")
    torch.save(answer_key(number, seed), folder / "expected.pt")


def mark(submission, template, seconds):
    """Run one submission's code, and nothing else of it, under the template's checks."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        work, found = Path(shutil.copytree(template, Path(scratch, "work"))), False
        for file in [*EDITED, "extension.py"]:
            theirs = sorted(submission.rglob(Path(file).name), key=lambda path: len(path.parts))
            theirs = [path for path in theirs if "site-packages" not in path.parts]
            found |= bool(theirs and shutil.copyfile(theirs[0], work / file))
        if not found:
            return {"score": 0, "output": "no socrel.py was handed in", "tests": []}
        result = Path(scratch, "result.json")
        silent = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
        try:
            command = [sys.executable, "check.py", result]
            done = subprocess.run(command, cwd=work, timeout=seconds, **silent)
            return json.loads(result.read_bytes())
        except subprocess.TimeoutExpired:
            reason = f"stopped after {seconds:g} seconds; is there an endless loop?"
        except (OSError, ValueError):
            reason = f"the code exits before the checks end (status {done.returncode})"
        return {"score": 0, "output": reason, "tests": []}


def grade(number, submissions, out, seconds=120):
    """submissions holds a folder for each student or, as on Gradescope, one student's files."""
    single = (submissions / "socrel.py").exists()
    folders = [submissions] if single else sorted(p for p in submissions.iterdir() if p.is_dir())
    folders = [p for p in folders if single or not p.name.startswith((".", "__"))]
    if not folders:
        raise UserError(f"{submissions} holds no student's folder. Unzip each into its own.")
    if files.is_taken(out):
        raise UserError(f"{out} is not empty, and may hold marks. Name another.")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        template = Path(scratch, "template")
        make(number, template, seed=secrets.randbits(32))  # fresh inputs, the same for everyone
        parts = torch.load(template / "expected.pt", weights_only=True)["points"]
        rows = [["student", "score", "out of", "note", *parts]]
        for folder, result in zip(folders, pool.map(lambda f: mark(f, template, seconds), folders)):
            place, scores = (
                out / ("" if single else folder.name),
                {t["name"]: t["score"] for t in result["tests"]},
            )
            place.mkdir(parents=True, exist_ok=True)
            files.write_json(place / "results.json", result)
            rows.append([folder.name, result["score"], sum(parts.values()), result["output"]])
            print(*rows[-1], flush=True)
            rows[-1] += [scores.get(part, 0) for part in parts]
            files.write_csv(out / "grades.csv", rows)
    for file in [] if single else submissions.glob("*.zip"):
        print(f"not graded: {file.name}. Unzip it into a folder.")


@cli.command
def main(argv):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    actions = parser.add_subparsers(required=True)
    for action, paths in (make, ["folder"]), (grade, ["submissions", "out"]):
        sub = actions.add_parser(action.__name__, help=action.__doc__)
        sub.add_argument("number", type=int, choices=ASSIGNMENTS)
        for name in paths:
            sub.add_argument(name, type=Path)
        sub.set_defaults(action=action)
    sub.add_argument("--seconds", type=float, default=120, help="the limit for each submission")
    args = vars(parser.parse_args(argv))
    args.pop("action")(**args)


if __name__ == "__main__":
    main()
