"""Installed outside the checkout, the three commands work."""

import ast
import json
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter

import pytest
from helpers import ROOT, flags, toy_table
from matplotlib.cbook import get_sample_data
from PIL import Image


def run(*args, **options):
    done = subprocess.run([*map(str, args)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_commands(source, tmp_path):
    project, target, pip = tmp_path / "project", tmp_path / "site", [sys.executable, "-m", "pip"]
    shutil.copytree(ROOT / "socrel_kit", project / "socrel_kit")
    for file in [*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md"]:
        shutil.copy(file, project)
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "-w", tmp_path, project)
        [package] = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for step in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            run(*git, *step)
        package = f"git+{project.as_uri()}"
    run(*pip, "install", "--no-deps", "--target", target, package)
    shutil.rmtree(project, ignore_errors=True)

    here = dict(cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(target)})
    where = "from socrel_kit.pretrained import corpora; print(corpora.__file__)"
    assert run(sys.executable, "-c", where, **here).startswith(str(target))
    assert len(list(target.glob("socrel_kit/*/*.toml"))) == 4
    table, bin = toy_table(tmp_path / "data"), target / "bin"
    report = json.loads(run(bin / "socrel-data", "check", "--data", table, "--json", **here))
    assert report["train"]["photos"] == 6
    run(bin / "socrel-train", "--data", table, "--out", "run", *flags(epochs=1), **here)
    boxes = ["--box", "10,10,100,150", "--box", "120,10,200,150"]
    assert "0 and 1:" in run(
        bin / "socrel-predict", "run", table.with_name("fête 0.png"), *boxes, **here
    )
    if source == "wheel":  # with no run and no boxes, as a newcomer starts
        portrait = Image.open(get_sample_data("grace_hopper.jpg"))
        two = Image.new("RGB", (1024, 600))
        for x in 0, 512:
            two.paste(portrait, (x, 0))
        two.save(tmp_path / "two.jpg")
        assert "2 people" in run(bin / "socrel-predict", "two.jpg", "--draw", "graph.png", **here)
        assert len(list(target.glob("socrel_kit/trained/*/model.safetensors"))) == 5


@pytest.mark.parametrize("name", ["train.py", "predict.py", "data_prep.py"])
def test_help_needs_no_torch(name):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / name, "--help"], capture_output=True, text=True
    )
    assert "usage:" in done.stdout and "torch" not in done.stderr


def test_the_kits_packages_import_each_other_in_no_cycle():
    imports = defaultdict(set)
    for path in (ROOT / "socrel_kit").rglob("*.py"):
        package = path.relative_to(ROOT / "socrel_kit").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                names = [f"{node.module}.{x.name}" for x in node.names]
            else:
                names = [x.name for x in node.names] if isinstance(node, ast.Import) else []
            assert not {x.split(".")[0] for x in names} & {"train", "predict", "data_prep"}
            imports[package] |= {x.split(".")[1] for x in names if x.startswith("socrel_kit.")}
        imports[package].discard(package)
    assert next(TopologicalSorter(imports).static_order()) in ("util", "__init__")  # or it raises
