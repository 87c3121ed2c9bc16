"""The metrics, against cases worked by hand."""

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score

import data_prep
from socrel_kit.data.scenes import Scene
from socrel_kit.evaluation import intervals, metrics
from socrel_kit.evaluation.evaluate import fit_temperature


def two_classes(*first):
    return np.array([[p, 1 - p] for p in first])


def test_map_by_hand():
    # Class 0 is found at ranks 1 and 3: (1 + 2/3) / 2. So is class 1, from the other end.
    found = metrics.mean_average_precision(two_classes(0.9, 0.8, 0.3, 0.1), np.array([0, 1, 0, 1]))
    assert found == pytest.approx(100 * 5 / 6)


def test_ties_earn_nothing():
    labels = np.array([0, 0, 0, 1])
    assert metrics.mean_average_precision(two_classes(0.5, 0.5, 0.5, 0.5), labels) == 50
    # Class 0: one alone at precision 1, then two in a tie at 3/4. Class 1: in a tie of three.
    found = metrics.mean_average_precision(two_classes(0.9, 0.4, 0.4, 0.4), labels)
    assert found == pytest.approx(100 * ((1 + 2 * 3 / 4) / 3 + 1 / 3) / 2)


def test_an_absent_class_and_an_unlabelled_pair_are_left_out():
    scene = Scene("a", None, [(0, 0, 9, 9)] * 4, {(1, 2): 0, (0, 1): 0, (0, 2): 1})
    probabilities = np.array([[0.7, 0.2, 0.1], [0.2, 0.7, 0.1], [0.3, 0.1, 0.6]])
    assert metrics.score(probabilities, [scene], ["x", "y", "z"]) == {
        "mAP": 100,
        "accuracy": pytest.approx(200 / 3),
        "recall": {"x": 50, "y": 100, "z": None},
        "transitivity": None,
        "pairs": 3,
        "photos": 1,
    }


def test_transitivity_by_hand():
    closed, broken = {(0, 1): 0, (0, 2): 0, (1, 2): 0}, {(0, 1): 1, (0, 2): 1, (1, 2): 0}
    unknown = {(0, 1): 1, (1, 2): 1}
    scenes = [Scene("a", None, [(0, 0, 9, 9)] * 3, x) for x in (closed, broken, unknown)]
    scores = metrics.score(np.eye(2)[metrics.labels_of(scenes)], scenes, ["x", "y"])
    assert scores["transitivity"] == 75  # 3 of 3 paths, and 0 of 1


def test_transitivity_of_piscs_labels(real):
    scenes = data_prep.read("pisc", real / "pisc").splits["train"]
    paths, closed = metrics.closed_paths([scene.labels for scene in scenes], 6)
    rates = (100 * closed / paths.clip(min=1)).round(1)
    assert rates[[0, 1, 3, 4, 5]].tolist() == [100, 100, 100, 91.7, 74.6]


def test_calibration_finds_the_true_temperature():
    logits = 2 * torch.randn(4000, 4)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    assert fit_temperature(logits / 5, labels, 1000).item() == pytest.approx(0.2, rel=0.1)
    perfect = torch.eye(2).repeat(50, 1)
    sure = (perfect / fit_temperature(perfect, perfect.argmax(1), 1000)).softmax(1).max()
    assert 0.99 < sure < 0.999  # a hundred right answers do not prove certainty


@pytest.mark.parametrize("photos", [2, 5, 15])
def test_calibration_on_a_few_photos_stays_near_one(photos):
    logits = 3 * torch.randn(6 * photos, 4)
    for labels in logits.argmax(1), logits.argmin(1), torch.randint(4, [6 * photos]):
        assert 0.6 < fit_temperature(logits, labels, photos) < 1.6


def test_one_class_has_no_map():
    scene = Scene("a", None, [(0, 0, 9, 9)] * 3, {(0, 1): 1, (0, 2): 1})
    scores = metrics.score(two_classes(0.9, 0.8), [scene], ["x", "y"])
    assert scores["mAP"] is None and scores["accuracy"] == 0


def test_the_bootstraps_map_is_scikit_learns_with_weights():
    rng = np.random.default_rng(0)
    probabilities, labels = rng.integers(5, size=(60, 4)) / 5, rng.integers(3, size=60)
    weights = rng.exponential(size=(3, 60))
    expected = [
        [
            average_precision_score(labels == c, probabilities[:, c], sample_weight=w)
            for c in range(3)
        ]
        for w in weights
    ]
    found = metrics.mean_average_precision(probabilities, labels, weights)
    np.testing.assert_allclose(found, 100 * np.mean(expected, axis=1))


@pytest.mark.parametrize("photos", [3, 40])
def test_an_interval_covers_the_truth_though_a_photos_pairs_are_all_alike(photos):
    rng, covered = np.random.default_rng(0), []
    pairs = dict.fromkeys([(0, 1), (0, 2), (1, 2)], 0)
    for _ in range(200):
        probabilities = two_classes(*np.repeat(rng.random(photos) < 0.8, 3).astype(float))
        low, high = intervals.photo_intervals(probabilities, [pairs] * photos, np.arange(photos))[
            "accuracy"
        ]
        covered.append(low <= 80 <= high)
        assert photos == 3 or high - low < 35
    assert np.mean(covered) > 0.9


def test_the_photos_of_a_burst_count_as_one():
    answers, graph = np.array([1.0, 1, 1, 0]), {(0, 1): 0}

    def width(repeats, groups):
        probabilities = two_classes(*answers.repeat(repeats))
        return np.ptp(
            intervals.photo_intervals(probabilities, [graph] * 4 * repeats, groups)["accuracy"]
        )

    bursts = width(10, np.arange(40) // 10 * 10)
    assert bursts == pytest.approx(width(1, np.arange(4)), rel=0.15)
    assert bursts > 2 * width(10, np.arange(40))
