"""Runs stored by earlier releases. Never regenerate them: they stand for those on users' disks.

stored_runs/endings holds what each stopped run came to when its own release was left to finish it.
stored_runs/inputs holds the data of format 2, which knows its photos by their bytes. Today's
release would read it otherwise: it has a misspelled class, dogs, and addresses in another folder.
"""

import json
import shutil
from copy import deepcopy

import numpy as np
import pytest
import torch
from helpers import ROOT, read_csv, tiny_config, toy_table, write_csv
from torch.optim.optimizer import register_optimizer_step_pre_hook

import data_prep
import predict
import train
from socrel_kit.data.toy import toy_scene
from socrel_kit.evaluation.evaluate import predict_logits
from socrel_kit.models import make_loader
from socrel_kit.runs.folder import load_model, read_run
from socrel_kit.runs.writer import RunWriter
from socrel_kit.util.errors import UserError

STORED = ROOT / "tests" / "stored_runs"
FINISHED = sorted(path.parent.name for path in STORED.glob("*/metrics.json"))
STOPPED = sorted(path.name for path in STORED.glob("*halfway*"))


pytestmark = pytest.mark.usefixtures("whole_corpora")


def probabilities(rows):
    return np.array([row[4:] for row in rows], float)


def assert_same_logits(ours, theirs, tolerance):
    """Whatever the temperature: at 100, any two models give nearly the same probabilities."""
    ours, theirs = (np.log(p) - np.log(p).mean(1, keepdims=True) for p in (ours, theirs))
    np.testing.assert_allclose(ours / ours.std(), theirs / theirs.std(), atol=tolerance)


def format1_table(folder):
    """No split column, one class in two spellings, and a box that slips by a pixel."""
    table = toy_table(folder, 20, ["friends", "family", "couple", "no_relation", "no relation"])
    rows = [row[:-1] for row in read_csv(table)]
    again = next(n for n in range(2, len(rows)) if rows[n][:5] == rows[n - 1][:5])
    rows[again][1] = str(int(rows[again][1]) + 1)
    return write_csv(table, rows)


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_gives_the_same_probabilities(name):
    _, *rows = read_csv(STORED / name / "predictions.csv")
    model, config, _ = load_model(STORED / name, "cpu")
    logits = predict_logits(model, data_prep.load(config).splits["test"][:4], make_loader(config))
    expected = probabilities(rows[: len(logits)])
    found = model.probabilities(logits).numpy()
    np.testing.assert_allclose(found, expected, rtol=0, atol=0.001)
    assert_same_logits(found, expected, 0.01)


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_takes_its_remaining_steps_to_the_same_end(name, tmp_path, monkeypatch):
    begin = RunWriter.begin

    def begin_then_score_less(writer, model, data, code):
        checkpoint = begin(writer, model, data, code)  # which checks the whole of the data
        for split in ["val", "test"] if writer.config.select == "last" else ["test"]:
            del data.splits[split][8:]
        return checkpoint

    monkeypatch.setattr(RunWriter, "begin", begin_then_score_less)
    run = shutil.copytree(STORED / name, tmp_path / "run")
    tables = [*STORED.glob(f"inputs/{name}/pairs.csv"), *STORED.glob(f"inputs/{name}/*.json")]
    if name == "format1-halfway-table":
        tables = [format1_table(tmp_path)]
    data = ["--data", str(tables[0])] if tables else []
    states = []
    with register_optimizer_step_pre_hook(
        lambda optimizer, *_: states.append(deepcopy(optimizer.state_dict()["state"]))
    ):
        train.main(["--resume", "--out", str(run), "--device", "cpu", *data])
    before, after = (read_csv(folder / "history.csv") for folder in (STORED / name, run))
    assert len(after) > len(before) and after[: len(before)] == before
    whole = read_csv(STORED / "endings" / f"{name}-history.csv")
    ours, theirs = read_csv(run / "predictions.csv"), read_csv(STORED / "endings" / f"{name}.csv")
    theirs = theirs[: len(ours)]
    assert [row[:4] for row in ours] == [row[:4] for row in theirs]
    assert [row[:2] for row in after] == [row[:2] for row in whole]
    stored = torch.load(STORED / name / "last.pt", weights_only=True)["optimizer"]["state"]
    if after[len(before)][1] == before[-1][1]:  # the refit has an optimiser of its own
        torch.testing.assert_close(states[0], stored)
    if not read_run(run).config.dropout:  # dropout draws other random numbers than it did then
        losses = [[float(row[2]) for row in rows[1:]] for rows in (after, whole)]
        np.testing.assert_allclose(*losses, rtol=0.01)
        assert_same_logits(probabilities(ours[1:]), probabilities(theirs[1:]), 0.1)
    train.main(["--resume", "--out", str(run)])  # it is now in today's format
    assert read_csv(run / "predictions.csv") == ours


def test_a_run_on_the_full_corpora_never_shows_their_insults(tmp_path):
    predictor, scene = predict.Predictor(STORED / "format2-consor-tiny", "cpu"), toy_scene("a")
    chosen = {"scene": ["slum", "park"], "object": ["Black and Tan Coonhound", "howler monkey"]}
    predictor.model.prompts.select_words = lambda _: chosen
    scene.open()[0].save(tmp_path / "a.png")
    found = predictor(tmp_path / "a.png", scene.boxes)
    drawn = [text.get_text() for text in found.draw().axes[0].texts]
    assert found.as_dict()["words"] == {"scene": ["park"]} and "prompt words: park" in drawn
    assert "park" in str(found) and "monkey" not in str(found)


def test_fit_resumes_a_consor_of_format_3_with_the_recipe_that_it_began_with(tmp_path):
    table, run = toy_table(tmp_path / "data"), tmp_path / "run"
    today = tiny_config("consor", data=table).replace(epochs=3)
    old_recipe = dict(lr=2e-4, epochs=4, max_scale=20, probe_first=False)
    before = train.fit(today.replace(**old_recipe), run)
    stored = json.loads((run / "config.json").read_bytes())
    del stored["settings"]["probe_first"]
    (run / "config.json").write_text(json.dumps(stored | {"format": 3}))
    with pytest.raises(UserError, match="has lr=0.0002, not 0.5"):
        train.fit(today.replace(lr=0.5), run, resume=True)
    after = train.fit(today, run, resume=True)
    assert old_recipe.items() <= after.config.as_dict().items()
    np.testing.assert_array_equal(after.probabilities, before.probabilities)
