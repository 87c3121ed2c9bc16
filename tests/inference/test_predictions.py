"""Groups, and how they are told in text and in a picture."""

from itertools import combinations

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from socrel_kit.data.scenes import Scene
from socrel_kit.data.toy import toy_scene
from socrel_kit.inference.draw import draw_heatmap
from socrel_kit.inference.predictions import Prediction

CLASSES = ["friends", "family", "couple", "no relation"]
PHOTO = toy_scene("train-0001").source
STRANGERS = [0.05, 0.05, 0, 0.9]


def prediction(people, answers, classes=CLASSES, boxes=None):
    boxes = boxes or [(60 * n, 10, 60 * n + 40, 150) for n in range(people)]
    rows = [answers.get(pair, STRANGERS) for pair in combinations(range(people), 2)]
    return Prediction(Scene("a.jpg", PHOTO, boxes), classes, np.array(rows))


FAMILY = [0.05, 0.9, 0, 0.05]
SIX = prediction(
    6, {(0, 1): [0, 0.3, 0.7, 0], (0, 3): FAMILY, (1, 3): FAMILY, (2, 5): [0.5, 0.3, 0, 0.2]}
)


def test_the_text_leads_with_the_groups():
    assert str(SIX).splitlines()[:6] == [
        "a.jpg: 6 people",
        "  [0 red], [1 blue], [3 green]: family, 70%",
        "    but 0 and 1 couple, 70%",
        "  [2 yellow], [5 orange]: unsure: friends, 50%, or family, 30%",
        "  with nobody: [4 purple]",
        "  all other pairs: no relation, 90% on average",
    ]
    assert "4 and 5: no relation" in SIX.text(pairs=True) and "4 and 5" not in str(SIX)


def test_the_json_has_the_groups_beside_every_pair():
    found = SIX.as_dict()
    assert [(x["people"], x["relation"]) for x in found["groups"]] == [
        ([0, 1, 3], "family"),
        ([2, 5], "friends"),
    ]
    assert len(found["pairs"]) == 15 and found["pairs"][0]["relation"] == "couple"


def test_one_stray_answer_does_not_join_two_groups():
    found = prediction(4, {(0, 1): FAMILY, (2, 3): FAMILY, (1, 2): [0.7, 0, 0, 0.3]})
    assert [group.people for group in found.groups] == [[0, 1], [2, 3]]
    assert "but 1 and 2 friends, 70%" in str(found)  # and yet it is not hidden


def test_without_a_class_for_no_relation_all_are_one_group():
    [group] = prediction(3, {}, ["a", "b", "c", "d"]).groups
    assert (group.people, group.label) == ([0, 1, 2], 3)


@settings(derandomize=True, database=None, deadline=None, max_examples=15)
@given(st.lists(st.sampled_from([0, 1, 5, 170, 175, 343]), min_size=2, max_size=14))
def test_badges_never_touch_each_other_or_the_photo(lefts):
    boxes = [(x, 10 + n, x + 40, 150) for n, x in enumerate(lefts)]
    figure = prediction(len(boxes), {}, boxes=boxes).draw()
    FigureCanvasAgg(figure).draw()
    ax = figure.axes[0]
    badges = [text.get_bbox_patch().get_window_extent() for text in ax.texts[: len(boxes)]]
    assert [text.get_text() for text in ax.texts[: len(boxes)]] == list(map(str, range(len(boxes))))
    assert not any(
        a.overlaps(b) for a, b in combinations([*badges, ax.images[0].get_window_extent()], 2)
    )
    assert all(badge.x0 >= 0 and badge.x1 <= figure.bbox.width for badge in badges)


def test_doubt_is_dashed():
    frames = [x for x in SIX.draw().axes[0].patches if x.get_width() > 7.9]
    assert [x.get_linestyle() for x in frames] == ["-", "--", "-"]


def test_those_left_out_are_counted():
    found = prediction(2, {})
    found.left_out = [(1, 1, 9, 9)] * 2
    assert "2 people (2 more left out" in str(found)


def test_nearly_even_attention_is_drawn_as_even():
    def colours(weights):
        ax = Figure().add_subplot()
        ax.imshow(np.zeros((28, 28, 3)))
        draw_heatmap(ax, weights / weights.sum())
        return ax.images[1].norm(ax.images[1].get_array())

    assert np.ptp(colours(np.linspace(1, 1.05, 196))) < 0.02
    assert np.ptp(colours(np.eye(196)[0] + 0.001)) > 0.9
