"""Grading a class, from submissions as students and course sites really leave them."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import course
import nbformat
import pytest
from catalogue import ASSIGNMENTS
from helpers import read_csv, refused

RIGHT, STARTER = ASSIGNMENTS[6].answers(), ASSIGNMENTS[6].starter()
MOST = 30
SLIP = RIGHT.replace("cosines + bias", "cosines - bias")  # it costs 3
HALF_WAY = RIGHT[: RIGHT.index("def cache_logits")] + STARTER[STARTER.index("def cache_logits") :]
USES_HELPER = "from helpers import scaled\n" + RIGHT.replace("F.normalize", "scaled")
HELPER = "import torch\n\ndef scaled(x, dim):\n    return x / x.norm(dim=dim, keepdim=True)\n"
ENDLESS = "\ndef prompt_ensemble(embeddings):\n    while True:\n        print('again')\n"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*words):
    course.main([str(word) for word in words])


def write(files, folder="class"):
    """A dictionary as a file's content is a zip of those files."""
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            with zipfile.ZipFile(path, "w") as archive:
                for member in content.items():
                    archive.writestr(*member)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())


def notebook(*sources):
    return nbformat.writes(
        nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, sources)])
    )


def graded(submissions="class"):
    """Each student's score, or None, and each one's note."""
    run("grade", 6, submissions, "marks", "--seconds", 4)
    _, *rows = read_csv("marks/grades.csv")
    return {x[0]: int(x[1]) if x[1] else None for x in rows}, {x[0]: x[5] for x in rows}


def test_perfect_work_gets_full_marks_however_untidy():
    run("make", 6, "class/nested")
    litter = {"__MACOSX/a/answers.py": "?", "a/.ipynb_checkpoints/answers.py": SLIP}
    write({
        "nested/my work/final.py": RIGHT,
        "renamed/answers (1).py": RIGHT, "renamed/answers.py": STARTER,
        "backup/answers.py": RIGHT, "backup/answers_old.py": SLIP, "backup/v1.py": HALF_WAY,
        "helper/answers.py": USES_HELPER, "helper/helpers (2).py": HELPER,
        "star/answers.py": "from mine import *", "star/mine.py": RIGHT,
        "notebook/answers.py": STARTER,
        "notebook/handout.ipynb": notebook("%pip install x", RIGHT, "while True: pass"),
        "stray/answers.py": f"import seaborne\n{RIGHT}\nprint(1 / 0)\ninput()\nwhile True: pass\n",
        "Zoë.zip": litter | {"a\\b\\answers.py.txt": RIGHT, "a/b/handout.ipynb": "prose"},
        "=lms/upload.zip": {"answers.py": RIGHT.replace("\n", "\r\n").encode("utf-8-sig")},
        "loose.py": f"# café\n{RIGHT}".encode("cp1252"), "loose.ipynb": notebook(),
    })  # fmt: skip
    scores, notes = graded()
    names = ["nested", "renamed", "backup", "helper", "star", "notebook", "stray", "Zoë", "'=lms"]
    assert scores == dict.fromkeys([*names, "loose"], MOST)
    assert notes["nested"] == "Marked my work/final.py." and notes["backup"] == "Marked answers.py."
    assert Path("marks/Zoë/handout.ipynb").read_text() == "prose"


def test_imperfect_work_gets_its_share_and_doubtful_work_no_grade(capsys):
    run("make", 6, "class/untouched")
    write({
        "slip/answers.py": SLIP,
        "half way/answers.py": HALF_WAY,
        "endless/answers.py": RIGHT + ENDLESS,
        "exits/answers.py": RIGHT + "\ndef prompt_ensemble(_):\n    raise SystemExit\n",
        "typo/answers.py": RIGHT.replace("dim=2)", "dim=2"),
        "two/answers.py": SLIP, "two/answers (1).py": RIGHT,
        "better backup/answers.py": SLIP, "better backup/answers.py.bak": RIGHT,
        "no helper/answers.py": USES_HELPER,
        "another assignment/answers.py": ASSIGNMENTS[1].answers(),
        "other names/answers.py": STARTER, "other names/mine.py": "def ensemble(x): return x",
        "essay.pdf": "%PDF", "damaged.zip": "not a zip",
    })  # fmt: skip
    scores, notes = graded()
    doubtful = ["two", "better backup", "no helper", "another assignment", "other names"]
    doubtful += ["essay", "damaged"]
    assert scores == dict.fromkeys(doubtful) | {
        "untouched": 0, "slip": MOST - 3, "half way": MOST - 11,
        "endless": MOST - 8, "exits": MOST - 8, "typo": MOST - 8,
    }  # fmt: skip
    assert "untouched starter" in notes["untouched"] and "SyntaxError" in notes["typo"]
    assert "answers (1).py scores 30" in notes["two"] and "'helpers'" in notes["no helper"]
    assert "endless loop" in Path("marks/endless/results.json").read_text("utf-8")
    assert ", ".join(sorted(doubtful)) in " ".join(capsys.readouterr().err.split())

    header, *rows = read_csv("marks/grades.csv")
    assert header[1:5] == ["score", "out of", "prose, of 10", "total, of 100"]
    line, row = next((n, x) for n, x in enumerate(rows, start=2) if x[0] == "slip")
    total = eval(row[4].removeprefix("="), {f"B{line}": 27, f"C{line}": MOST, f"D{line}": 5})
    assert total == pytest.approx(70 * 27 / MOST + 15)
    assert "prose marks" in refused(capsys, course.main, "grade", 6, "class", "marks")


def test_a_course_sites_flat_zip():
    write({"submissions.zip": {
        "lee_11_501_answers-1.py": USES_HELPER, "lee_11_502_helpers.py": HELPER,
        "lee_11_503_handout.ipynb": notebook("# my answers"),
        "lee_12_504_answers.py": SLIP,
        "obrien_LATE_13_505_answers (1).py": RIGHT,
        "prose_14_506_handout.ipynb": notebook(),
        "Ana Ruiz_77_assignsubmission_file_answers.py": RIGHT,
        "Homework 6_kim_attempt_2027-01-05-10-00-00_answers.py": RIGHT,
    }})  # fmt: skip
    scores, _ = graded("class/submissions.zip")
    assert scores == dict.fromkeys(["lee_11", "obrien", "Ana Ruiz", "kim"], MOST) | {
        "lee_12": MOST - 3,
        "prose": None,
    }
    assert "my answers" in Path("marks/lee_11/handout.ipynb").read_text("utf-8")


def test_in_a_copy_of_gradescopes_layout():
    run("gradescope", 6, "autograder.zip")
    root = Path("autograder").resolve()
    with zipfile.ZipFile("autograder.zip") as archive:
        archive.extractall(root / "source")
        assert archive.getinfo("run_autograder").external_attr >> 16 & 0o111
        assert not any(b"logsigmoid" in archive.read(name) for name in archive.namelist())
    shutil.copy(root / "source/run_autograder", root)

    # Nothing is installed here: the "new environment" is this one.
    python = f'#!/bin/sh\\nexec "{sys.executable}" "$@"\\n'
    venv = f"mkdir -p $3/bin; cd $3/bin; printf '{python}' > python; : > pip; chmod +x *"
    write({"apt-get": "#!/bin/sh\n", "python3": f"#!/bin/sh\n{venv}\n"}, root / "stubs")
    for stub in (root / "stubs").iterdir():
        stub.chmod(0o755)
    environment = os.environ | {"PATH": f"{root / 'stubs'}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["bash", root / "source/setup.sh"], env=environment, check=True)

    def results_of(files):
        write(files, root / "submission")
        subprocess.run(["bash", "run_autograder"], cwd=root, check=True)
        return json.loads((root / "results/results.json").read_bytes())

    assert "not your grade" in results_of({"notes.txt": ""})["output"]
    results = results_of({"answers.py": STARTER, "six/answers (1).py": SLIP})
    assert results["score"] == sum(x["score"] for x in results["tests"]) == MOST - 3
    assert "Likely slip: the bias is added" in str(results["tests"])

    # Only the worker may hold torch, or the two together would come near the container's memory.
    imports = "import sys, autograder; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", imports], cwd=root / "source", check=True)


def test_a_folder_that_is_one_students():
    write({"answers.py": USES_HELPER, "helpers.py": HELPER}, "zoe")
    assert graded("zoe")[0] == {"zoe": MOST}
    assert json.loads(Path("marks/results.json").read_bytes())["score"] == MOST
