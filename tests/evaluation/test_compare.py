"""Differences between recipes, their intervals, and a run's mistakes."""

import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import flags, read_csv, refused, toy_table
from scipy import stats

import train
from socrel_kit.data.scenes import Data
from socrel_kit.data.toy import CLASSES, toy_scene
from socrel_kit.evaluation import compare, compare_report, intervals, metrics, mistakes
from socrel_kit.evaluation.intervals import Bootstrap
from socrel_kit.util.files import is_our_drawing

PHOTOS, PAIRS = 60, 3


def study(rng, seed_spread, skills=(1.0, 1.0), seeds=3):
    """Two recipes on the same new photos. A photo is hard for both, each run errs in its own way,
    and a seed may be better or worse on all photos at once."""
    labels = rng.integers(3, size=PHOTOS * PAIRS)
    hardness = rng.normal(size=(PHOTOS, 3)).repeat(PAIRS, axis=0)
    weights = intervals.photo_weights(PHOTOS, 100).repeat(PAIRS, axis=1)
    weights = np.vstack([np.ones(len(labels)), weights])
    recipes = []
    for skill in skills:
        found = []
        for _ in range(seeds):
            luck = rng.normal(size=(PHOTOS, 3)).repeat(PAIRS, axis=0)
            signal = (skill + seed_spread * rng.normal()) * np.eye(3)[labels]
            found.append(
                metrics.mean_average_precision(
                    1.5 * signal + hardness + 0.5 * luck, labels, weights
                )
            )
        recipes.append(Bootstrap(np.array(found)[:, 0], np.array(found)[:, 1:]))
    return recipes


@pytest.mark.parametrize("seed_spread", [0, 0.1, 0.4])
def test_equal_recipes_differ_about_one_time_in_twenty(seed_spread):
    rng = np.random.default_rng(0)
    studies = [study(rng, seed_spread) for _ in range(1000)]
    alarms = np.mean(
        [compare_report.verdict(intervals.difference(a, b)) != "undecided" for a, b in studies]
    )
    by_photos = [np.percentile(a.draws.mean(0) - b.draws.mean(0), [2.5, 97.5]) for a, b in studies]
    blind = np.mean([low > 0 or high < 0 for low, high in by_photos])
    print(f"false alarms: {alarms:.1%}, and {blind:.1%} over photos alone")
    assert 0.03 <= alarms <= 0.07
    assert seed_spread == 0 or blind > 0.2


def test_a_real_difference_is_found_and_covered():
    rng = np.random.default_rng(0)
    found = [intervals.difference(*study(rng, 0.05, skills=(1.4, 1.0))) for _ in range(300)]
    truth = np.mean([x.value for x in found])
    assert np.mean([x.low > 0 for x in found]) > 0.8
    assert np.mean([x.low <= truth <= x.high for x in found]) > 0.92


def test_where_photos_do_not_matter_it_is_students_interval():
    a, b = np.array([54.7, 66.6, 39.4]), np.array([60.0, 60.0, 60.0])
    found = intervals.difference(*(Bootstrap(x, np.tile(x[:, None], 50)) for x in (a, b)))
    expected = stats.ttest_1samp(a - 60, 0).confidence_interval()
    assert (found.low, found.high) == pytest.approx(expected)
    alone = intervals.mean_score(Bootstrap(a, np.tile(a[:, None], 50)), photos=10**4)
    assert (alone.low, alone.high) == pytest.approx(
        stats.t.interval(0.95, 2, a.mean(), stats.sem(a)), abs=0.01
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    data = ["--data", str(toy_table(folder / "data", 24))]
    train.main([*flags(), *data, "--seed", "0", "1", "2", "--out", str(folder / "C/plain")])
    train.main([*flags(layers=1), *data, "--seed", "0", "1", "--out", str(folder / "C/shallow")])
    train.main([*flags("gat"), *data, "--out", str(folder / "C/rival")])
    return folder


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_against(trained, capsys):
    rows = {
        row.runs[0].folder.parts[len(trained.parts) + 1]: row
        for row in compare.read_tables(compare.finished_runs(trained / "C"))[0]
    }
    names = {
        "gat": "rival",
        "trgat layers=1": "shallow",
        "C/plain/": "plain",
        rows["plain"].name: "plain",
    }
    for name, folder in names.items():
        assert compare.find_row(list(rows.values()), name) is rows[folder]

    train.main(["--compare", str(trained / "C"), "--against", "plain", "--draw", "d.png"])
    differences = capsys.readouterr().out.split("| minus ")[1].splitlines()
    [shallow] = [line for line in differences[1:] if "layers=1" in line]
    [rival] = [line for line in differences if "`gat" in line]
    assert f"| {rows['shallow'].mean('mAP') - rows['plain'].mean('mAP'):+.1f} (" in shallow
    assert "*" not in shallow and "*" in rival and rival.endswith("undecided |")
    assert "seeds' part is unknown" in differences[-1] and is_our_drawing(Path("d.png"))

    for name, cause in ("trgat", "several rows"), ("consor", "names no row"):
        assert cause in refused(capsys, train.main, "--compare", trained / "C", "--against", name)
    photo = shutil.copy(next(trained.glob("data/*.png")), "photo.png")
    assert "did not draw" in refused(capsys, train.main, "--compare", trained, "--draw", photo)


def test_the_stored_answers_give_the_runs_own_scores(trained, monkeypatch):
    monkeypatch.setattr(intervals, "photo_weights", lambda photos: np.ones((2, photos)))
    for row in compare.read_tables(compare.finished_runs(trained / "C"))[0]:
        assert set(row.bootstraps) == set(metrics.METRICS)
        for seeds in row.bootstraps.values():
            np.testing.assert_allclose(seeds.draws[:, 0], seeds.scores, atol=1e-3)


def test_the_worst_mistakes_come_first_and_two_from_a_photo(monkeypatch):
    scenes = [x for x in map(toy_scene, "abcdefgh") if len(x.labels) > 3]
    labels = metrics.labels_of(scenes)
    p = np.random.default_rng(0).dirichlet(np.ones(5), len(labels))
    p[0] = np.eye(5)[labels[0]]  # the surest answer of all is right
    wrong = np.where(p.argmax(1) != labels, p.max(1), 0)
    by_photo = np.split(wrong, np.cumsum([len(x.labels) for x in scenes])[:-1])
    expected = sorted((x for some in by_photo for x in sorted(some)[-2:]), reverse=True)
    monkeypatch.setattr(mistakes, "save_figure", lambda *_: None)
    draw = partial(mistakes.draw_mistakes, data=Data(CLASSES, {"test": scenes}), folder=Path())
    answered = re.findall(r"answered .* \((\d+%)\)", draw(p, count=99))
    assert answered == [f"{x:.0%}" for x in expected]
    assert len(draw(p, count=3).splitlines()) == 3
    assert "No test pair" in draw(np.eye(5)[labels], count=3)


def test_mistakes_are_drawn(trained, capsys):
    command = ["--eval", str(trained / "C/shallow/seed-0"), "--out", "M", "--mistakes"]
    train.main([*command, "4"])
    header, *rows = read_csv("M/predictions.csv")
    answers = [
        (max(map(float, x[4:])), header[4 + np.argmax(np.array(x[4:], float))], x) for x in rows
    ]
    _, answer, (image, a, b, label, *_) = max(x for x in answers if x[1] != x[2][3])
    [first] = [x for x in capsys.readouterr().out.splitlines() if "mistake-001.png" in x]
    assert f"{image}, {a} and {b}: labelled {label} (" in first and f"answered {answer} (" in first
    assert len(list(Path("M").glob("mistake-*.png"))) == 4
    train.main([*command, "1"])
    assert [path.name for path in Path("M").glob("mistake-*")] == ["mistake-001.png"]
    shutil.copy(next(trained.glob("data/*.png")), "M/mistake-002.png")
    assert "did not draw" in refused(capsys, train.main, *command, "1")
