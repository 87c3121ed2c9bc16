"""The trained models that ship with the project."""

import json
import re
import shlex
import shutil

import pytest
from helpers import ROOT, evaluate_run, refused
from matplotlib.cbook import get_sample_data

import data_prep
import predict
import train
from socrel_kit.evaluation.report import with_interval
from socrel_kit.util.files import TRAINED

NAMES = ["socrel-pisc", "socrel-pisc-large", "consor-pisc", "trgat-pisc", "trgat-boxes-pisc"]
every_name = pytest.mark.parametrize("name", NAMES)


def scores(name):
    return json.loads((TRAINED / name / "metrics.json").read_text())


def test_they_hold_only_settings_scores_weights_and_signatures():
    files = list(TRAINED.glob("*/*"))
    kinds = ["config.json", "metrics.json", "model.safetensors", "seen.json"]
    assert {(x.parent.name, x.name) for x in files} == {(a, b) for a in NAMES for b in kinds}
    assert sum(x.stat().st_size for x in files) < 33e6
    assert not any(re.search(r'"/|\.jpg', x.read_text()) for x in files if x.name == "config.json")


@every_name
def test_the_card_states_the_stored_scores(name):
    card, test = (ROOT / "docs" / "models.md").read_text(encoding="utf-8"), scores(name)["test"]
    assert with_interval(test["mAP"], test["interval"]["mAP"]) in card
    for relation, recall in test["recall"].items() if "boxes" not in name else []:
        assert with_interval(recall, test["interval"]["recall"][relation]) in card


@every_name
def test_a_name_answers_for_a_photo(name):
    photo = get_sample_data("grace_hopper.jpg", asfileobj=False)
    found = predict.Predictor(name)(photo, [(0, 0, 300, 500), (200, 50, 500, 590)])
    assert found.classes == data_prep.PISC_CLASSES["fine"]
    assert found.probabilities.sum() == pytest.approx(1) and found.probabilities.max() > 0.2


@pytest.mark.parametrize("name", ["socrel-pisc", "consor-pisc", "trgat-pisc"])
def test_eval_by_name_gives_the_stored_score(name, real, whole_corpora):
    test = evaluate_run(name, {"root": real / "pisc-sample"}).metrics["test"]
    assert test["photos"] + test.get("photos_seen", 0) == 164
    assert test["mAP"] == pytest.approx(scores(name)["test"]["mAP"], abs=1.5)


def test_eval_by_name_knows_the_training_photos(real, tmp_path, capsys):
    root = shutil.copytree(real / "pisc-sample", tmp_path / "pisc", copy_function=shutil.copyfile)
    [val], [test] = (root.glob(f"relationship_split/*{x}idx.json") for x in ("val", "test"))
    test.write_bytes(val.read_bytes())
    assert "all 64" in refused(capsys, train.main, "--eval", "socrel-pisc", "--root", root)


def test_the_readmes_first_command(real, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SOCREL_EXAMPLES", str(real / "examples"))
    monkeypatch.chdir(tmp_path)
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    predict.main(shlex.split(re.search(r"python predict.py (.*)", readme)[1]))
    printed = capsys.readouterr()
    assert "public domain" in printed.err and (tmp_path / "graph.png").exists()
    shown = re.search(r"```text\n(.*?)```", readme, re.S)[1]
    assert re.sub(r"\d+%", "", printed.out).startswith(re.sub(r"\d+%", "", shown))


def test_a_name_alone_or_misspelled(capsys):
    assert "Name a photo" in refused(capsys, predict.main, "consor-pisc")
    photo = get_sample_data("grace_hopper.jpg", asfileobj=False)
    assert ", ".join(sorted(NAMES)) in refused(capsys, predict.main, "consor", photo)
