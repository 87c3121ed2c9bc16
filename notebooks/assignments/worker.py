"""The process in which a student's file runs: python worker.py JOB.json

It takes the file's statements and then its tasks, one step at a time, and records each step. If
one hangs or ends the process, autograder.py starts it again, and that step is left out.
"""

import ast
import faulthandler
import json
import sys
from pathlib import Path
from typing import Any

import marker
import torch


def statements(source: str, skipped: list[str]) -> list[ast.stmt]:
    """A syntax error costs only the top-level block that it is in."""
    lines = source.split("\n")
    while True:
        try:
            return ast.parse("\n".join(lines)).body
        except SyntaxError as error:
            at = min(error.lineno or 1, len(lines)) - 1
            starts = [n for n, x in enumerate(lines) if x[:1].strip() and x[0] not in "#)]}"]
            first = max([0, *(n for n in starts if n <= at)])
            last = min([len(lines), *(n for n in starts if n > at)])
            if not any(lines[first:last]):
                return []
            skipped.append(f"line {at + 1} (SyntaxError: {error.msg})")
            lines[first:last] = [""] * (last - first)


def is_definition(statement: ast.stmt) -> bool:
    """What is run of a notebook, whose other statements may be a long experiment."""
    if isinstance(statement, ast.Assign):
        return ast.unparse(statement.targets[0]).isupper()
    return isinstance(statement, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef)


def work(job_file: Path) -> None:
    job = json.loads(job_file.read_bytes())
    key = marker.load_key(Path(job["folder"]))
    torch.set_num_threads(1)
    sys.path += job["paths"]
    sys.stderr = sys.stdout  # which is discarded; so far, an error would have been our own
    job["skipped"] = []

    def begin(step: str | None) -> None:
        job["step"] = step
        job_file.write_text(json.dumps(job), encoding="utf-8")
        faulthandler.dump_traceback_later(job["seconds"], exit=True)

    names: dict[str, Any] = {"__name__": "submission", "__file__": job["file"]}
    for statement in statements(job["source"], job["skipped"]):
        step = f"line {statement.lineno}"
        if step in job["stopped"]:
            job["skipped"].append(f"{step} (it never ends, or it ends the process)")
        elif is_definition(statement) or not job["is_notebook"]:
            begin(step)
            try:
                exec(compile(ast.Module([statement], []), job["file"], "exec"), names)
            except Exception as error:
                job["skipped"].append(f"{step} ({type(error).__name__}: {error})")
    torch.set_default_dtype(torch.float32)
    for task in key:
        if task not in job["faults"] and task not in job["stopped"]:
            begin(task)
            job["faults"][task] = marker.find_faults(names.get(task), key[task])
    begin(None)


if __name__ == "__main__":
    work(Path(sys.argv[1]))
