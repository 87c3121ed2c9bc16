"""The assignments' tasks and handouts, and the slides."""

import base64
import inspect
import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import assignment_loops
import comparison
import course
import handouts
import marker
import nbformat
import numpy as np
import pytest
import torch
from catalogue import ASSIGNMENTS
from helpers import ROOT, refused
from lesson import cells, checker, parts
from PIL import Image
from tasks import TASKS
from test_course import holds_a_photo

from socrel_kit.evaluation.intervals import Bootstrap

OWNERS = {name: x for x in ASSIGNMENTS.values() for name in x.points}
each_task = pytest.mark.parametrize("name", TASKS)
each_assignment = pytest.mark.parametrize("number", ASSIGNMENTS)
PASTED = {  # the nearest part of the lessons, made to take a task's arguments
    "class_balanced_weights": lambda counts, _: counts.sum() / (len(counts) * counts),
    "logit_adjusted_loss": lambda x, y, *_: torch.nn.functional.cross_entropy(
        x, y, ignore_index=-1
    ),
    "expected_calibration_error": lambda p, y, _: (
        (p.amax(1) - 1.0 * (p.argmax(1) == y)).mean().abs()
    ),
    "sparsemax": lambda scores, mask: parts.reference("masked_softmax")(scores, mask, -1),
    "top_k_softmax": lambda scores, mask, _: parts.reference("masked_softmax")(scores, mask, -1),
    "decoupled_contrastive_loss": parts.reference("node_contrastive_loss"),
    "barlow_twins_loss": lambda a, b, _: parts.reference("node_contrastive_loss")(a, b, 1),
    "prefix_attention": lambda q, k, v, *_: parts.reference("attention")(q, k, v)[0],
    "sigmoid_loss": lambda x, y, scale, _: parts.reference("focal_loss")(scale * x, y, 0).mean(),
    "GATv2Scores": parts.reference("NodeEdgeStep"),
    "EdgeAttention": lambda dim: parts.reference("TriangleStep")(dim, 1),
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*words):
    course.main([str(word) for word in words])


def slipped(name, right, wrong):
    namespace = vars(OWNERS[name].references)
    source = inspect.getsource(namespace[name])
    assert right in source
    return checker.define(name, source.replace(right, wrong), namespace)


@each_assignment
def test_the_equations_earn_every_point_and_a_pasted_lesson_none(number):
    for seed in range(12):
        for name, key in ASSIGNMENTS[number].key(seed).items():
            faults = marker.find_faults(getattr(assignment_loops, name), key)
            assert faults == dict.fromkeys(TASKS[name].points), seed
            for pasted in PASTED.get(name), lambda first, *_: first, lambda first, *_: 0 * first:
                assert all(marker.find_faults(pasted, key).values()), (name, seed)


@each_task
def test_each_slip_is_named(name):
    key = OWNERS[name].key(0)[name]
    for right, wrong, hint in TASKS[name].spec.slips:
        faults = marker.find_faults(slipped(name, right, wrong), key)
        assert any(hint in fault for fault in faults.values() if fault), hint


@pytest.mark.parametrize(
    "name, right, wrong, topic",
    [
        ("logit_adjusted_loss", "tau * ", "", "any τ"),
        ("DotProductScores", "slices.shape[2]", "edges.shape[1]", "several heads"),
        ("EdgeAttention", " * is_edge[..., None]", "", "a mask, and padding"),
        ("barlow_twins_loss", "weight * redundancy", "weight * redundancy.item()", "gradients"),
        ("LoRA", "nn.init.zeros_(self.up.weight)", "pass", "the initial values"),
        (
            "LoRA",
            "(self.up.weight)",
            "(self.up.weight), nn.init.zeros_(self.down.weight)",
            "the initial values",
        ),
        ("barlow_twins_loss", " + 1e-5", "", "a constant channel"),
        (
            "sigmoid_loss",
            "F.logsigmoid(signs * logits)",
            "(signs * logits).sigmoid().log()",
            "a large scale",
        ),
    ],
)
def test_a_slip_costs_only_its_own_part(name, right, wrong, topic):
    faults = marker.find_faults(slipped(name, right, wrong), OWNERS[name].key(0)[name])
    assert [x for x in faults if faults[x]] == [topic]


def test_wrong_values_do_not_cost_the_initial_values():
    part = slipped("BottleneckAdapter", "F.gelu", "F.relu")
    faults = marker.find_faults(part, ASSIGNMENTS[5].key(0)["BottleneckAdapter"])
    assert faults["the values"] and not faults["the initial values"]


def test_a_paired_interval_cancels_the_luck_of_a_seed():
    scores = np.array([70.0, 80, 90])
    a, b = (Bootstrap(x, x[:, None].repeat(9, 1)) for x in (scores + [1, 2, 3], scores))
    assert comparison.difference_by_seed(a, b)[:3] == pytest.approx((2, -0.484, 4.484), abs=1e-3)


def run_notebook(notebook, folder):
    """What its cells print, with the smallest settings, and the toy world in PISC's place."""
    code = "\n".join(cell.source for cell in cells.code_cells(notebook))
    for name, value in ("EPOCHS", 1), ("STEPS", [3]), ("PHOTOS", 8):
        code = re.sub(rf"^{name} = .*", f"{name} = {value}", code, flags=re.M)
    environment = os.environ | {"PYTHONUTF8": "1", "SOCREL_LESSON": "test", "PYTHONPATH": str(ROOT)}
    environment.pop("SOCREL_TEST_DATA", None)
    environment["SOCREL_EXAMPLES"] = str(Path("cache", "examples").resolve())
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


@each_assignment
def test_a_handout_holds_no_answer_and_runs_both_blank_and_solved(number, capsys):
    run("make", number, "handout")
    assignment = ASSIGNMENTS[number]
    solved = handouts.notebook_of(assignment, solved=True)
    sources = [inspect.getsource(assignment.references), *(x.source for x in solved.cells)]
    hidden = [x[0] for source in sources for x in cells.SOLUTION.finditer(source)]
    lines = [line.strip() for x in hidden for line in x.splitlines() if "return" in line]
    blank = nbformat.read("handout/handout.ipynb", 4)
    given = "\n".join(
        [Path("handout/answers.py").read_text("utf-8"), *(x.source for x in blank.cells)]
    )
    assert len(lines) > len(assignment.points) and not [x for x in lines if x in given]
    assert sum(map(int, re.findall(r"\((\d) points\)", given))) == course.grading.PROSE_POINTS

    shutil.make_archive("hosted/assignment", "zip", ".", "handout")  # as on a hosted service
    said = run_notebook(blank, "hosted")
    assert "Total: 0 of" in said and "is left out" in said and "each seed" in said

    capsys.readouterr()
    run("answers", number)
    Path("handout/answers.py").write_text(capsys.readouterr().out, "utf-8")
    said = run_notebook(solved, "handout")
    assert re.search(r"Total: (\d+) of \1\n", said) and "left out" not in said and " to " in said
    assert "Wrong" not in said
    assert "not empty" in refused(capsys, course.main, "make", number, "handout")


def test_slides_show_the_solutions_and_the_real_photos(real, monkeypatch, capsys):
    monkeypatch.setenv("SOCREL_EXAMPLES", str(real / "examples"))
    run("slides", "slides", 10)
    [path] = Path("slides").iterdir()
    page, saved = (
        path.read_text("utf-8"),
        (cells.COURSE / "10_vit_and_clip.ipynb").read_text("utf-8"),
    )
    figures = re.findall(r'src="data:image/png;base64,([^"]+)"', page)
    assert len(figures) == saved.count('"image/png"') and page.count("<h2") == saved.count('"## ')
    assert any(holds_a_photo(Image.open(io.BytesIO(base64.b64decode(x)))) for x in figures)
    assert not re.search("NotImplementedError|SOLUTION|Yours:|stands in", page)
    path.write_text("my own")
    assert "did not write" in refused(capsys, course.main, "slides", "slides")
    assert "no lesson" in refused(capsys, course.main, "slides", "slides", 99)


def test_the_guide_covers_every_task_and_lesson():
    guide = (ROOT / "docs" / "teaching.md").read_text("utf-8")
    assert [name for name in TASKS if f"`{name}`" not in guide] == []
    assert all(path.name in guide for path in cells.SOLVED)
