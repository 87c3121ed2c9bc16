"""The socrel model against plain loops and scikit-learn."""

import math
from itertools import combinations

import numpy as np
import pytest
import torch
from helpers import assert_same, random_batch, tiny_config, tiny_model, train_tiny
from sklearn.linear_model import LogisticRegression

import socrel
from socrel_kit import probe
from socrel_kit.data.toy import toy_world
from socrel_kit.models import make_collator
from socrel_kit.util import logistic


def geometry(a, b, people):
    """Each quantity along x (axis 0) and y (axis 1). Side n of a box lies along axis n % 2."""
    size_a, size_b = ([box[2 + axis] - box[axis] for axis in (0, 1)] for box in (a, b))
    size = [(size_a[axis] + size_b[axis]) / 2 for axis in (0, 1)]
    gap = [max(a[axis], b[axis]) - min(a[2 + axis], b[2 + axis]) for axis in (0, 1)]
    return [
        (a[1] + b[1]) / 2,
        (a[3] + b[3]) / 2,
        *(abs(a[n] - b[n]) for n in range(4)),
        *(math.log(abs(a[n] - b[n]) / size[n % 2] + 0.05) for n in range(4)),
        *(-gap[axis] / (2 * size[axis] + gap[axis]) for axis in (0, 1)),
        *(abs(math.log(size_a[axis] / size_b[axis])) for axis in (0, 1)),
        *(math.log(x) for x in size),
        math.log(people),
    ]


def test_geometry():
    [boxes] = random_batch(5).boxes
    expected = [geometry(a, b, 5) for a, b in combinations(boxes.tolist(), 2)]
    np.testing.assert_allclose(probe.pair_geometry(boxes), expected, atol=1e-5)


def test_area_weights_by_hand():
    # Across, the box covers half of the left column and all of the right; down, only the top row.
    weights = probe.area_weights(torch.tensor([[0.25, 0.1, 1, 0.3]]), side=2)
    assert weights[0].tolist() == pytest.approx([1 / 3, 2 / 3, 0, 0])


@pytest.mark.parametrize("mirror", [False, True])
def test_a_pairs_features(mirror):
    model, batch = tiny_model("socrel", mirror=mirror), random_batch(3)
    image, boxes = batch.images[0], batch.boxes[0]

    def pooled(image, box, share):
        layers, _ = model.clip.encode_image(model.clip.preprocess(image))
        x1, y1, x2, y2 = box
        region = torch.tensor([[x1, y1, x2, y1 + share * (y2 - y1)]])
        weights = probe.area_weights(region, 4)[0]
        return torch.cat([weights @ socrel.standardise(layers[0, n]) for n in (2, 3, 4)])

    views = [(image, boxes), socrel.flip(image, boxes)] if mirror else [(image, boxes)]
    a, b, head_a, head_b = (
        sum(pooled(x, some[n], share) for x, some in views) / len(views)
        for share in (1, 0.35)
        for n in (0, 2)
    )
    expected = torch.cat([a + b, head_a + head_b, (a - b).abs()])
    torch.testing.assert_close(
        model.features(batch)[1, : len(expected)], expected, atol=1e-4, rtol=0
    )


def test_the_loss():
    model = tiny_model("socrel", ridge=1.5).double()
    model.photos.fill_(10)
    logits, labels = torch.randn(4, 5).double().requires_grad_(), [2, 0, -1, 4]
    weights = logistic.pair_weights(socrel.Graph([2, 3])).double()
    assert weights.tolist() == pytest.approx([2**-0.5, 6**-0.5, 6**-0.5, 6**-0.5])
    each = [
        -weights[n] * (logits[n, labels[n]].exp() / logits[n].exp().sum()).log() for n in (0, 1, 3)
    ]
    literal = sum(each) / weights[[0, 1, 3]].sum() + 1.5 / (2 * 10) * (model.probe.weight**2).sum()
    ours = model.loss(socrel.Output(logits, weights=weights), torch.tensor(labels))
    assert_same(ours, literal, [logits, model.probe.weight])


def test_training_reaches_the_minimum_that_scikit_learn_finds():
    parts = "people,heads,difference,photo,geometry"  # scikit-learn takes no fixed prior
    config, data = tiny_config("socrel", ridge=0.3, parts=parts, epochs=10), toy_world(14)
    data.splits["val"] = data.splits["val"][:2]
    model, checkpoint = train_tiny(config, data)
    [row] = checkpoint["history"]
    batch, labels = make_collator(config)(data.splits["train"])
    x, out = ((model.features(batch) - model.mean) * model.scale).double(), model(batch)
    theirs = LogisticRegression(C=14 / 0.3, tol=1e-9, max_iter=5000)
    theirs.fit(x, labels, out.weights / out.weights.sum())
    ours = out.logits.softmax(1).detach()[:, theirs.classes_]
    np.testing.assert_allclose(ours, theirs.predict_proba(x), atol=0.005)
    assert row["loss"] == pytest.approx(model.loss(out, labels).item(), rel=1e-3)


@pytest.mark.parametrize(("signal", "best"), [(0, 100), (5, 0.1)])
def test_cross_validation_shrinks_noise_and_trusts_a_signal(signal, best):
    x, noise = torch.randn(200, 40), torch.randn(200)
    labels = (signal * x[:, 0] + noise > 0).long()
    rows = logistic.LabelledPairs(
        list(x.split(70)), torch.zeros(200, 2), labels, torch.ones(200), torch.arange(200) // 2
    )
    assert logistic.choose_l2(rows, [0.1, 100]) == best
