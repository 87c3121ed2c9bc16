"""The assignments: their references, their marks, and what the lecturer hands out and gets back."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import assignment_loops
import library_answers
import nbformat
import pytest
from helpers import ROOT, read_csv, refused

sys.path.append(str(ROOT / "notebooks" / "assignments"))

import course

# isort: split
import catalogue
import marker
from catalogue import ASSIGNMENTS, Paper
from marking import same

TASKS = [task for tasks in ASSIGNMENTS.values() for task in tasks]
each_task = pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
each_assignment = pytest.mark.parametrize("number", ASSIGNMENTS)
LIBRARY = Path(library_answers.__file__).read_text("utf-8")
SEED = 7
ONE_SLIP = {  # right code, wrong code, and the one part that it should cost
    1: ("alpha, 1 - alpha", "alpha, alpha", "rare_loss: any alpha"),
    2: (" * hears", "", "listen: someone hears nobody"),
    3: ("W.T + b", "W.T", "triangle_update: the bias"),
    4: (") / tau", ") * tau", "contrast: any tau"),
    5: ("alpha / tau", "alpha", "gate: any tau"),
    6: ("return scale * ", "return ", "prompt_logits: any scale"),
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*words):
    course.main([str(word) for word in words])


def marked(task, key, source):
    return marker.mark_task(task.name, key, SimpleNamespace(**{task.name: task.function(source)}))


def lost(tests):
    return [test["name"] for test in tests if test["score"] < test["max_score"]]


@each_task
def test_every_variant_is_its_text_and_no_copy_earns_a_point(task):
    assert len(task.variants) >= 3
    for choice in task.variants:
        key = catalogue.key_of(task, choice, str(choice))
        loop = marker.as_marked(getattr(assignment_loops, task.name), task.ignores_diagonal)
        for case in (case for part in key["parts"].values() for case in part["cases"]):
            assert same(loop(*choice.values(), *case["arguments"]), case["expected"], 5e-4), choice
        assert lost(marked(task, key, task.reference(choice))) == [], choice
        assert "@" not in task.words(choice)
        if task.lesson:
            pasted = marked(task, key, task.reference(task.lesson))
            imported = marker.mark_task(task.name, key, library_answers)
            assert sum(test["score"] for test in pasted + imported) == 0, choice
            assert catalogue.COPIED in pasted[0]["output"]
    assert all(task.variant(seed) != task.variant(seed + 1) for seed in range(40))


@each_task
def test_the_practice_is_the_librarys_and_each_slip_is_named(task):
    if task.lesson:
        key = catalogue.key_of(task, task.lesson, "practice")
        tests = marker.mark_task(task.name, key, library_answers)
        assert lost(tests[: len(task.parts)]) == []
    for old, new, hint in task.slips:
        outputs = []
        for choice in task.variants[:4]:
            wrong = task.reference(choice).replace(old, new)
            outputs += [
                x["output"] for x in marked(task, catalogue.key_of(task, choice, ""), wrong)
            ]
        assert any(hint in output for output in outputs), hint


@each_task
def test_handing_back_an_argument_or_a_touched_up_copy_earns_no_quality(task):
    first = task.signature.partition("(")[2].split(",")[0].strip(")")
    for choice in task.variants if task.qualities else []:
        key = catalogue.key_of(task, choice, "")
        copy = task.reference(task.lesson).replace("\n    return ", "\n    return 1.002 * ")
        for source in task.source(f"return {first}"), copy:
            assert sum(test["score"] for test in marked(task, key, source)) == 0, choice


def test_speed_memory_and_gradients_are_marked_by_themselves():
    task = ASSIGNMENTS[3][0]
    choice = task.variant(SEED)
    key, right = catalogue.key_of(task, choice, ""), task.reference(choice)

    def loses(old, new):
        assert old in right
        return [
            name.partition(": ")[2] for name in lost(marked(task, key, right.replace(old, new)))
        ]

    assert loses("    people =", "    [x for x in edges]\n    people =") == ["speed"]
    assert loses("    s =", "    edges[j, k] + 1\n    s =") == ["memory"]
    assert loses("(edges @ part.T", "(edges.detach() @ part.T") == ["gradients"]
    assert loses(").masked_fill(", ").mul(1.2).masked_fill(") == list(task.parts)  # values only
    assert loses("    people =", "    b += 0\n    people =") == []  # it may change its arguments
    assert loses("* allowed", "* allowed * 9") == list(task.parts)
    for junk in "torch.zeros(*[len(edges)] * 3, len(b))", "edges", "'no'":
        tests = marked(task, key, task.source(f"return {junk}"))
        assert not any(test["score"] for test in tests) and "Not reached" in tests[-1]["output"]


@each_assignment
def test_a_class_of_six(number):
    paper = Paper(number, SEED)
    right = paper.references()
    old, new, part = ONE_SLIP[number]
    first = paper.tasks[0][0].name
    work = {
        "right": right,
        "one slip": right.replace(old, new, 1),
        "pasted": Paper(number, None).references(),
        "importing": f"import sys\nsys.path.append({str(ROOT)!r})\n{LIBRARY}",
        "empty": paper.starter(),
        "endless": f"{right}\ndef {first}(*_):\n    while True:\n        print('again')\n",
    }
    for name, code in work.items():
        Path("class", name).mkdir(parents=True)
        Path("class", name, "answers.py").write_text(code, "utf-8")
    run("grade", number, "class", "marks", "--seed", SEED, "--seconds", 6)

    results = {name: json.loads(Path("marks", name, "results.json").read_bytes()) for name in work}
    score = {name: x["score"] for name, x in results.items()}
    assert lost(results["right"]["tests"]) == [] and lost(results["one slip"]["tests"]) == [part]
    assert score["pasted"] == score["importing"] == score["empty"] == 0
    assert catalogue.COPIED in results["importing"]["tests"][0]["output"]  # so it did run
    assert score["right"] > score["one slip"] > score["endless"] > score["right"] / 2
    assert {name.partition(":")[0] for name in lost(results["endless"]["tests"])} == {first}
    assert "endless loop" in results["endless"]["tests"][0]["output"]


def run_handout(folder):
    """What its cells print, in a process that cannot import the project."""
    cells = nbformat.read(Path(folder, "handout.ipynb"), 4).cells
    code = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
    code = f"import sys\nsys.modules['socrel'] = sys.modules['socrel_kit'] = None\n{code}"
    environment = os.environ | {"MPLBACKEND": "agg", "PYTHONUTF8": "1"}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


@each_assignment
def test_a_handout_stands_alone_and_holds_no_answer(number, capsys):
    run("make", number, "handout", "--seed", SEED)
    paper = Paper(number, SEED)
    everything = b"".join(path.read_bytes() for path in Path("handout").iterdir()).decode("latin-1")
    starter = Path("handout/answers.py").read_text("utf-8")
    assert len(starter.splitlines()) < 40
    for task, choice in paper.tasks:
        lines = task.reference(choice).splitlines()[2:]
        assert [line for line in lines if len(line) > 40 and line.strip() in everything] == []

    # Only the by-hand function is written. The zip is opened as on a hosted service.
    task, answer = catalogue.by_hand(paper)
    Path("handout/answers.py").write_text(starter + task.reference(task.variant(SEED)), "utf-8")
    shutil.make_archive("hosted/assignment", "zip", ".", "handout")
    shutil.copy("handout/handout.ipynb", "hosted")
    said = run_handout("hosted")
    assert course.named("yours", answer) in said.split("\n0/")[0] and "Not written yet" in said

    capsys.readouterr()
    run("answers", number, "--seed", SEED)
    Path("handout/answers.py").write_text(capsys.readouterr().out, "utf-8")
    said = run_handout("handout")
    assert re.search(r"Total: (\d+) of \1\n", said) and "This needs" not in said


def test_a_wrong_answer_shows_the_smallest_input_and_what_was_printed():
    task = ASSIGNMENTS[4][0]
    key = catalogue.key_of(task, task.variant(SEED), "")
    text = marker.report(marked(task, key, task.source("print('mine', len(boxes))\nreturn boxes")))
    assert re.search(r"boxes = \[\[.*\]\]  shape \(1, 4\)\n +expected = .*\n +yours = ", text)
    assert "mine 1" in text
    text = marker.report(marked(task, key, task.source("return boxes[5]")))
    assert "IndexError" in text and "at line 3" in text


def zipped(path, members):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def test_submissions_as_they_come(capsys):
    run("make", 6, "handout")
    paper = Paper(6, int(Path("course-seed.txt").read_text()))
    right = paper.references()
    litter = {"__MACOSX/a/answers.py": "?", "a/.ipynb_checkpoints/answers.py": "?"}
    zipped("class/Zoë.zip", litter | {"a/b/answers.py": right, "a/b/handout.ipynb": "prose"})
    zipped("class/=lms/upload.zip", {"answers.py": right.replace("\n", "\r\n").encode("utf-8-sig")})
    Path("class/exits.py").write_text(f"{right}\ndef trim(*_):\n    raise SystemExit\n", "utf-8")
    Path("class/typo.py").write_text("def trim(:\n")
    Path("class/damaged.zip").write_text("not a zip")
    run("grade", 6, "class", "marks")

    header, *rows = read_csv("marks/grades.csv")
    rows = {row[0]: row for row in rows}
    assert header[1:5] == ["score", "out of", "prose, of 10", "total, of 100"]
    most = int(rows["Zoë"][2])
    assert {name: int(row[1]) for name, row in rows.items()} == {
        "'=lms": most, "Zoë": most, "exits": most - 7, "typo": 0, "damaged": 0,
    }  # fmt: skip
    assert "SyntaxError" in rows["typo"][5] and "No answers.py" in rows["damaged"][5]
    assert Path("marks/Zoë/handout.ipynb").read_text() == "prose"
    line = 2 + list(rows).index("exits")
    cells = {f"B{line}": most - 7, f"C{line}": most, f"D{line}": 5}
    assert eval(rows["exits"][4].removeprefix("="), cells) == pytest.approx(
        70 * (most - 7) / most + 15
    )

    assert "prose marks" in refused(capsys, course.main, "grade", 6, "class", "marks")
    assert "--seed" in refused(
        capsys, course.main, "grade", 6, "class", "other", "--seed", paper.seed + 1
    )
    assert "not empty" in refused(capsys, course.main, "make", 6, "handout")


@pytest.mark.parametrize("inside", ["", "assignment3/"])
def test_in_a_copy_of_gradescopes_layout(inside):
    run("gradescope", 3, "autograder.zip", "--seed", SEED)
    root = Path("autograder").resolve()
    with zipfile.ZipFile("autograder.zip") as archive:
        archive.extractall(root / "source")
        assert archive.getinfo("run_autograder").external_attr >> 16 & 0o111
        assert sorted(archive.namelist()) == [
            "key.pt",
            "marker.py",
            "marking.py",
            "run_autograder",
            "setup.sh",
        ]
    shutil.copy(root / "source/run_autograder", root)
    for folder in "results", f"submission/{inside}", "stubs":
        (root / folder).mkdir(parents=True)
    (root / "results/stdout").write_text("")
    old, new, part = ONE_SLIP[3]
    (root / "submission" / inside / "answers.py").write_text(
        Paper(3, SEED).references().replace(old, new), "utf-8"
    )

    # Nothing is installed here: the "new environment" is this one.
    python = f'#!/bin/sh\\nexec "{sys.executable}" "$@"\\n'
    stubs = {
        "apt-get": "",
        "python3": f"mkdir -p $3/bin; cd $3/bin; printf '{python}' > python; : > pip; chmod +x *",
    }
    for name, script in stubs.items():
        (root / "stubs" / name).write_text(f"#!/bin/sh\n{script}\n")
        (root / "stubs" / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{root / 'stubs'}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["bash", root / "source/setup.sh"], env=environment, check=True)
    subprocess.run(["bash", "run_autograder"], cwd=root, check=True)
    results = json.loads((root / "results/results.json").read_bytes())
    assert lost(results["tests"]) == [part] and results["score"] == sum(
        x["score"] for x in results["tests"]
    )

    (root / "results/results.json").unlink()  # the grade command serves there too
    run("grade", 3, root / "submission", root / "results", "--seed", SEED)
    assert json.loads((root / "results/results.json").read_bytes())["score"] == results["score"]


def test_slides_hold_every_figure_and_heading(capsys):
    run("slides", "slides")
    for path in ROOT.glob("notebooks/*.ipynb"):
        page = Path("slides", f"{path.stem}.slides.html").read_text("utf-8")
        saved = path.read_text("utf-8")
        assert page.count('src="data:image/png') == saved.count('"image/png"')
        assert page.count("<h2") == len(re.findall(r'"## ', saved)) and page.count("<section") > 20
    run("slides", "slides")
    Path("slides/01_the_task.slides.html").write_text("my own")
    assert "did not write" in refused(capsys, course.main, "slides", "slides")


def test_the_guide_covers_every_question_and_extension():
    guide = (ROOT / "docs" / "teaching.md").read_text("utf-8")
    for number, tasks in ASSIGNMENTS.items():
        questions = nbformat.read(course.handouts.template_of(number), 4).cells[-2].source
        points = re.findall(r"^(\d)\. \((\d)", questions, re.M)
        assert sum(int(x) for _, x in points) == course.grading.PROSE_POINTS
        assert (
            all(f"| {number}.{n} " in guide for n, _ in points[1:])
            and f"`{tasks[-1].name}`" in guide
        )
    assert all(path.name in guide for path in ROOT.glob("notebooks/*.ipynb"))
