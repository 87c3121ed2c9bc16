"""Augmentation, batches and the toy world."""

import random
from itertools import permutations

import pytest
import torch
from helpers import tiny_config
from PIL import Image, ImageDraw

from socrel_kit.data import augmentations, toy
from socrel_kit.data.loader import load_resized
from socrel_kit.data.scenes import Scene
from socrel_kit.models import make_collator

BOXES = [(30, 40, 110, 200), (250, 90, 380, 180)]


def painted():
    """Person 0 is exactly the red pixels, and person 1 the green ones."""
    photo = Image.new("RGB", (400, 250))
    for (x1, y1, x2, y2), colour in zip(BOXES, ["#ff0000", "#00ff00"]):
        ImageDraw.Draw(photo).rectangle((x1, y1, x2 - 1, y2 - 1), colour)
    return photo


def assert_covers(image, boxes):
    size = torch.tensor(image.shape[:0:-1]).repeat(2)
    for channel, box in enumerate(boxes):
        rows, columns = (image[channel].int() - image[2] > 127).nonzero().T
        extent = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        assert (extent - box * size).abs().max() <= 2


@pytest.mark.parametrize(
    "step",
    [
        augmentations.flip,
        lambda image, boxes: augmentations.rotate(image, boxes, 8),
        lambda image, boxes: augmentations.rotate(image, boxes, -8),
        lambda image, boxes: (augmentations.blur(image, 1.5), boxes),
    ],
)
@pytest.mark.parametrize("size", [200, 720])
def test_boxes_follow_their_pixels_through_each_step(step, size):
    image, boxes = load_resized(Scene("a", painted, BOXES), size)
    assert image.shape[2] == size and not torch.equal(step(image, boxes)[0], image)
    assert_covers(*step(image, boxes))


def test_training_batches_hold_two_views_at_several_scales():
    config, widths = tiny_config(train_sizes=(160, 256, 320), views=0), set()
    scenes = [Scene("a", painted, BOXES, {(0, 1): 3}), Scene("b", painted, BOXES[:1])]
    for seed in range(12):
        batch, labels = make_collator(config)(scenes, str(seed))
        assert [len(boxes) for boxes in batch.boxes] == [2, 1, 2, 1] and labels.tolist() == [3, 3]
        for image, boxes in zip(batch.images, batch.boxes):
            assert_covers(image, boxes)
            widths.add(image.shape[2])
    assert widths == {160, 256, 320}


def test_a_tilt_never_pushes_someone_out():
    image, boxes = torch.zeros(3, 300, 600, dtype=torch.uint8), torch.tensor([[0, 0, 0.02, 0.02]])
    for seed in range(20):
        _, moved = augmentations.augment(image, boxes, random.Random(seed))
        assert (moved[:, 2:] > moved[:, :2]).all()


def test_the_toy_world_follows_from_its_seed():
    one, same, other = (toy.toy_world(5, seed).splits["train"] for seed in (1, 1, 2))
    assert [s.open()[0].tobytes() for s in one] == [s.open()[0].tobytes() for s in same]
    assert [s.boxes for s in one] != [s.boxes for s in other]


def test_the_toy_world_obeys_social_logic():
    hidden = 0
    for scene in toy.toy_world(200).splits["train"]:
        label = scene.labels | {(b, a): c for (a, b), c in scene.labels.items()}
        for a, k, b in permutations(range(len(scene.boxes)), 3):
            legs = {label[a, k], label[k, b]}
            if legs in ({toy.FRIENDS}, {toy.COLLEAGUES}):
                assert {label[a, b]} == legs
            if legs == {toy.COUPLE, toy.FAMILY}:
                assert label[a, b] == toy.FAMILY
            assert legs != {toy.COUPLE}
        for (a, b), c in scene.labels.items():
            if c != toy.NO_RELATION and (a, b) not in scene.cues:
                assert {(a, a + 1), (a + 1, b)} <= set(scene.cues)
                hidden += 1
    assert hidden > 50
