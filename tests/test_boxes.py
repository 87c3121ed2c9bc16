"""The model of boxes alone, its prior, and the annotations by which --eval knows their photos."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import evaluate_run, read_csv, refused, tiny_config, toy_table, write_csv

import data_prep
import socrel
import train
from predict import Predictor
from socrel_kit import boxes, models
from socrel_kit.config import configure
from socrel_kit.data.csv_rows import COLUMNS
from socrel_kit.data.loader import BoxCollator
from socrel_kit.data.scenes import Scene
from socrel_kit.data.toy import toy_scene, toy_world
from socrel_kit.evaluation import compare
from socrel_kit.runs.folder import load_model
from socrel_kit.runs.seen import prior_pairs, without_pairs
from socrel_kit.util.devices import CPU
from socrel_kit.util.errors import UserError

PISC = data_prep.PISC_CLASSES["fine"]


def two_people(name="a"):
    return Scene(name, None, [(20, 10, 60, 90), (100, 30, 120, 110)], annotated_size=(200, 100))


def test_boxes_are_fractions_of_the_photo_or_of_the_group():
    batch, _ = BoxCollator(1, frame="photo")([two_people()])
    expected = [[0.1, 0.1, 0.3, 0.9], [0.5, 0.3, 0.6, 1.0]]  # the overhang is clipped
    torch.testing.assert_close(batch.boxes[0], torch.tensor(expected))
    assert batch.aspect_ratios == [2] and batch.images == []
    batch, _ = BoxCollator(1, frame="group")([two_people()])
    torch.testing.assert_close(batch.boxes[0], torch.tensor([[0, 0, 0.4, 0.8], [0.8, 0.2, 1, 1]]))
    assert batch.aspect_ratios == [1]


def test_half_of_the_photos_are_flipped_and_a_second_view_is_the_other_way():
    scenes = [two_people(str(n)) for n in range(200)]
    batch, labels = BoxCollator(2)(scenes, seed="0")
    lefts = torch.stack(batch.boxes)[:, 0, 0].view(2, 200)
    assert len(labels) == 400 and 70 < (lefts[0] > 0.5).sum() < 130
    torch.testing.assert_close(lefts.sum(0), torch.full([200], 0.1 + 0.7))


def test_both_collators_give_the_prior_the_same_boxes_and_shape():
    scenes = toy_world(3).splits["train"]
    ours, _ = BoxCollator(1)(scenes)
    for model in "trgat", "consor":
        theirs, _ = models.make_collator(tiny_config(model))(scenes)
        torch.testing.assert_close(theirs.boxes, ours.boxes)
        assert theirs.aspect_ratios == ours.aspect_ratios == [2.4] * 3


@pytest.mark.parametrize("dataset", ["pisc", "pipa"])
def test_it_learns_from_the_annotations_with_no_photo(dataset, real, tmp_path):
    root = shutil.copytree(real / dataset, tmp_path / "data", ignore=lambda *_: ["images"])
    epochs = {"pisc": 2, "pipa": 10}[dataset]
    config = configure("trgat-boxes", dataset, root=root, epochs=epochs, device="cpu")
    result = train.fit(config, tmp_path / "run")
    test = result.metrics["test"]
    assert test["pairs"] == {"pisc": 3961, "pipa": 5106}[dataset]
    # Chance is 16.7 mAP on PISC, and always answering PIPA's commonest class is 25.6% accurate.
    assert test["mAP"] > 38 if dataset == "pisc" else test["accuracy"] > 29
    assert config.balance == {"pisc": 0.5, "pipa": 0}[dataset]
    again = evaluate_run(tmp_path / "run", {}).metrics["test"]
    assert again["photos"] + again.get("photos_seen", 0) == test["photos"]
    assert again["mAP"] == pytest.approx(test["mAP"], abs=0.5)


def test_a_table_needs_no_photo_and_predicts_as_it_was_scored(tmp_path):
    table = toy_table(tmp_path / "data")
    photo = shutil.copy(table.with_name("fête 3.png"), tmp_path)
    for file in table.parent.glob("*.png"):
        file.unlink()
    result = train.fit(tiny_config("trgat-boxes", data=table), tmp_path / "run")
    scene = result.data.splits["test"][0]
    predicted = Predictor(tmp_path / "run")(photo, scene.boxes).probabilities
    np.testing.assert_allclose(predicted, result.probabilities[: len(predicted)], atol=1e-5)
    with pytest.raises(UserError, match="missing"):  # only a photo could give the frame
        train.fit(tiny_config("trgat-boxes", data=table, frame="photo"))


def test_eval_knows_a_photo_by_a_pair_of_its_boxes_under_any_name(tmp_path):
    table = toy_table(tmp_path / "data")
    for file in table.parent.glob("*.png"):
        file.unlink()
    train.fit(tiny_config("trgat-boxes", data=table), tmp_path / "run")
    one_row = {row[0]: row for row in read_csv(table)[1:]}.values()
    swapped = [[f"new {x[0]}", *x[5:9], *x[1:5], x[9]] for x in one_row]
    other = write_csv(tmp_path / "other.csv", [COLUMNS, *swapped])
    test = evaluate_run(tmp_path / "run", {"data": other}).metrics["test"]
    assert (test["photos"], test["photos_seen"]) == (3, 9)


def test_it_shares_a_table_with_a_model_of_the_same_photos(real, tmp_path):
    data = dict(data="pisc", root=real / "pisc-sample")
    for model in "trgat-boxes", "clip-zeroshot":
        train.fit(tiny_config(model, **data), tmp_path / model)
    [rows] = compare.read_tables(compare.finished_runs(tmp_path))
    assert len(rows) == 2


def test_one_command_compares_the_ways_to_reason(tmp_path, capsys):
    small = ["--set", "toy_photos=8", "epochs=1", "dim=8"]
    train.main(["--table", "trgat-boxes", *small, "--seed", "0", "1", "--out", str(tmp_path)])
    assert len(compare.finished_runs(tmp_path)) == 12
    assert "no row sees a pixel" in capsys.readouterr().out


def test_the_prior_adds_its_log_probabilities_by_class_name_when_predicting():
    classes = ["No relation", "couple", "friends"]
    batch = socrel.Batch([torch.zeros(3, 64, 96)], [BoxCollator(1)([two_people()])[0].boxes[0]])
    plain, with_prior = (
        models.build(tiny_config(box_prior=weight), classes, CPU).eval() for weight in (0, 0.5)
    )
    prior, _, _ = load_model(boxes.PRIOR)
    added = 0.5 * prior.probabilities(prior(batch).logits).log()[:, [5, 2, 0]]
    expected = (plain(batch).logits + added).softmax(1)
    torch.testing.assert_close(with_prior(batch).logits.softmax(1), expected)
    torch.testing.assert_close(with_prior.train()(batch).logits, plain.train()(batch).logits)
    assert models.count_trainable(with_prior) == models.count_trainable(plain)
    with pytest.raises(UserError, match="colleagues.*box_prior knows only"):
        models.build(tiny_config(box_prior=0.5), ["friends", "colleagues"], CPU)


def test_the_prior_never_learned_from_a_photo_that_is_scored(real):
    whole = data_prep.read("pisc", real / "pisc")
    reserved = {
        f"{int(n):05d}.jpg" for n in (real / "pisc-sample/reserved.txt").read_text().split()
    }
    scored = [x for x in whole.scenes if x.name in reserved]
    scored += whole.splits["val"] + whole.splits["test"]
    scored += data_prep.read("pisc", real / "pisc-sample").scenes
    assert without_pairs(scored, prior_pairs()) == scored
    assert len(without_pairs(whole.splits["train"], prior_pairs())) < 1600  # it knows the rest


def test_a_run_with_the_prior_is_not_scored_on_the_priors_photos(real, tmp_path, capsys):
    scenes = data_prep.read("pisc", real / "pisc").splits["train"][:400]
    new = without_pairs(scenes, prior_pairs())[:6]
    known = [x for x in scenes if not without_pairs([x], prior_pairs())][:2]

    def table(name, splits):
        rows = [[*COLUMNS, "split"]]
        for scene, split in splits:
            toy_scene(scene.name).open()[0].resize(scene.annotated_size).save(tmp_path / scene.name)
            for (a, b), label in scene.labels.items():
                rows.append([scene.name, *scene.boxes[a], *scene.boxes[b], PISC[label], split])
        return write_csv(tmp_path / name, rows)

    fair = table("fair.csv", [*zip(new, ["train", "val", "test"]), (known[0], "train")])
    train.fit(tiny_config(data=fair, box_prior=0.5), tmp_path / "run")
    assert set(json.loads((tmp_path / "run/seen.json").read_bytes())["pairs"]) == prior_pairs()
    unfair = table("unfair.csv", [*zip(new, ["train", "val", "test"]), (known[1], "test")])
    with pytest.raises(UserError, match="has learned the labels of 1 of"):
        train.fit(tiny_config(data=unfair, box_prior=0.5))
    only_known = table("known.csv", [(known[1], "test")])
    said = refused(capsys, train.main, "--eval", tmp_path / "run", "--data", only_known)
    assert "already seen" in said
