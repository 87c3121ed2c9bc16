"""Finding the people in a photo."""

import pytest
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageOps
from torchvision.ops import box_iou

from socrel_kit.data.scenes import Scene
from socrel_kit.inference.predictions import Prediction
from socrel_kit.pretrained import person_filter
from socrel_kit.pretrained.detector import Detector


@pytest.fixture(scope="module")
def detector():
    return Detector(torch.device("cpu"))


def find(detector, photo):
    return detector.people(Scene("a", lambda: photo, [], decoded=(photo, photo.size)))


def example(real, name):
    return Image.open(real / "examples" / name).convert("RGB")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "552821.jpg",  # the third is the toddler in front of the man
            [(335, 32, 425, 322), (387, 52, 498, 335), (355, 164, 399, 318), (396, 124, 490, 392)],
        ),
        ("LC-USF33-011879.jpg", [(100, 145, 229, 550), (103, 169, 176, 323)]),
    ],
)
def test_each_child_is_found_and_no_adult_twice(name, expected, detector, real):
    found = torch.tensor(find(detector, example(real, name)).boxes)
    matches = box_iou(found, torch.tensor(expected).float()) > 0.6
    assert len(found) == len(expected) and matches.any(0).all()


def test_a_crowd_of_36(detector, real):
    crew, crowd = example(real, "Pilots.jpg").resize((600, 480)), Image.new("RGB", (2400, 1440))
    for n in range(12):
        crowd.paste(crew if n % 2 else ImageOps.mirror(crew), (n % 4 * 600, n // 4 * 480))
    assert 32 <= len(find(detector, crowd).boxes) <= 38


@pytest.mark.parametrize("size", [(7200, 900), (900, 5000)])
def test_a_panorama(size, detector):
    portrait, panorama = Image.open(get_sample_data("grace_hopper.jpg")), Image.new("RGB", size)
    places = [(int(share * (size[0] - 256)), int(share * (size[1] - 300))) for share in (0, 0.5, 1)]
    for place in places:
        panorama.paste(portrait.resize((256, 300)), place)
    found = torch.tensor(find(detector, panorama).boxes)
    expected = torch.tensor([(x, y, x + 256, y + 300) for x, y in places]).float()
    assert len(found) == 3 and (box_iou(found, expected) > 0.6).any(0).all()


def with_detections(rows, min_size=None, size=(500, 400)):
    """The people that these detections give, and the detector's passes."""
    passes, rows = [], torch.tensor(rows).view(-1, 5)

    def detect(region, mirrored):
        passes.append(region)
        return rows[:, :4], rows[:, 4]

    return person_filter.find_people(detect, size, min_size), len(passes)


ADULT, PARTNER = (0.1, 0.1, 0.3, 0.9, 1), (0.5, 0.1, 0.7, 0.9, 0.8)
CHILD, BYSTANDER = (0.25, 0.7, 0.31, 0.88, 0.99), (0.8, 0.2, 0.86, 0.38, 0.99)


@pytest.mark.parametrize(("min_size", "kept"), [(None, 3), (0.3, 2), (0, 4)])
def test_a_small_person_is_kept_only_beside_a_large_one(min_size, kept):
    found, passes = with_detections([ADULT, PARTNER, CHILD, BYSTANDER], min_size, (4000, 3000))
    assert (len(found.boxes), len(found.left_out), passes) == (kept, 4 - kept, 1)
    assert not found.incomplete and (min_size == 0 or (3200, 600, 3440, 1140) in found.left_out)


def test_a_failed_detection_never_gives_a_confident_count():
    unsure = [(n / 10, 0.1, n / 10 + 0.08, 0.9, 0.6 if n else 0.95) for n in range(9)]
    for rows, words in (unsure, "at least 1 person"), ([], "the detector found nobody"):
        found, _ = with_detections(rows)
        answer = Prediction(Scene("a", None, found.boxes), ["x"], [], incomplete=found.incomplete)
        assert words in str(answer) and "--box" in str(answer) and "none to tell" not in str(answer)
        assert answer.as_dict().get("incomplete", False) == bool(rows)
