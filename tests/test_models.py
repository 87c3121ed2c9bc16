"""What must hold for every model."""

import textwrap
from itertools import combinations

import pytest
import torch
from helpers import (
    build,
    random_batch,
    short_corpora,
    tiny_config,
    tiny_data,
    tiny_model,
    train_tiny,
)

import socrel
from socrel_kit.config import configure
from socrel_kit.data.toy import CLASSES, toy_scene, toy_world
from socrel_kit.evaluation.evaluate import predict_logits
from socrel_kit.models import MODELS, make_collator, make_loader
from socrel_kit.util import devices

every_model = pytest.mark.parametrize("name", list(MODELS))


def close(a, b):
    torch.testing.assert_close(a, b, rtol=1e-4, atol=1e-5)


@every_model
def test_reordering_people_reorders_the_predictions(name):
    # The original GAT gives all of a photo's pairs one answer, which would pass in any order.
    settings = {"gat": "residual"} if name == "gat" else {}
    model, batch, order = tiny_model(name, **settings), random_batch(5), [3, 0, 4, 2, 1]
    before = dict(zip(combinations(range(5), 2), model(batch).logits))
    after = model(socrel.Batch(batch.images, [batch.boxes[0][order]])).logits
    close(after, torch.stack([before[min(pair), max(pair)] for pair in combinations(order, 2)]))
    assert name == "clip-zeroshot" or not torch.allclose(before[0, 1], before[2, 3])


@every_model
def test_a_photo_does_not_depend_on_its_batch(name):
    model, batch = tiny_model(name).train(), random_batch(2, 7, 1, 3, 4)
    alone = [
        model(socrel.Batch([x], [boxes])).logits for x, boxes in zip(batch.images, batch.boxes)
    ]
    close(model(batch).logits, torch.cat(alone))


@pytest.mark.parametrize("name", ["trgat", "consor"])
def test_a_prediction_does_not_depend_on_which_pairs_have_labels(name):
    model, config, scene = tiny_model(name), tiny_config(name), toy_scene("train-0001")
    all_pairs = predict_logits(model, [scene], make_loader(config))
    scene.labels = {scene.pairs[4]: 0, scene.pairs[1]: 1}
    close(predict_logits(model, [scene], make_loader(config)), all_pairs[[1, 4]])


@pytest.mark.parametrize("name", [name for name in MODELS if name != "clip-zeroshot"])
@pytest.mark.parametrize("people", [1, 2, 40])
def test_any_number_of_people_gives_finite_gradients(name, people):
    model, pairs = tiny_model(name).train(), people * (people - 1)
    out = model(random_batch(people, people))
    assert out.logits.shape == (pairs, 5)
    loss = model.loss(out, torch.zeros(pairs, dtype=torch.long))
    loss.backward()
    assert loss.isfinite()
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    assert gradients and all(g.isfinite().all() for g in gradients)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "clip-zeroshot"])
def test_a_batch_with_no_labelled_pair_teaches_nothing(name):
    model = tiny_model(name).train()
    out = model(random_batch(3, 3))
    out.logits.retain_grad()
    loss = model.loss(out, torch.full([6], -1))
    loss.backward()
    assert loss.isfinite() and not out.logits.grad.any()


def test_initialisation_near_the_identity_passes_features_on_and_still_learns_everywhere():
    layer = tiny_model(gentle_start=True).reasoner.layers[1]
    nodes, edges = torch.rand(3, 16), torch.rand(6, 16)
    for before, after in zip((nodes, edges), layer(nodes, edges, socrel.Graph([3]))):
        assert (after - before).norm() < 0.4 * before.norm()
    for name in "trgat", "consor":
        model, _ = train_tiny(
            tiny_config(name, gentle_start=True).replace(refit_epochs=0), tiny_data(12)
        )
        matrices = {n: p for n, p in model.named_parameters() if p.requires_grad and p.ndim > 1}
        assert [n for n, p in matrices.items() if not p.grad.any()] == []


def test_the_photos_level_reaches_every_cell_and_a_cells_size_does_not_count():
    backbone = tiny_model(photo_level=True, standardise_levels=True, stride=32).backbone
    level = torch.randn(backbone.cnn.widths[0], 5, 5)
    before = backbone.pyramid([level])
    close(backbone.pyramid([7 * level]) / 100, before / 100)
    level[:, 0, 0] = 9 * torch.randn(len(level))
    assert not torch.allclose(backbone.pyramid([level])[:, 4, 4], before[:, 4, 4], atol=0.01)


def test_the_paper_preset_takes_a_step_and_evaluates():
    config = configure("trgat", preset="paper", pretrained=False, device="cpu")
    assert (config.backbone[:9], config.dim, config.train_sizes) == (
        "resnet101",
        2048,
        (600, 720, 960),
    )
    config = config.replace(epochs=1, refit_epochs=0, train_sizes=(160,), test_size=160)
    model = build(config)
    stem = model.backbone.cnn.net.conv1.weight
    before = stem.detach().clone()
    [row] = train_tiny(config, tiny_data(2), model=model)[1]["history"]
    assert row["loss"] > 0 and 0 <= row["val_mAP"] <= 100 and not torch.equal(stem, before)


@pytest.mark.parametrize("name", ["trgat", "gr2n", "consor", "socrel"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_mixed_precision_is_close_to_float32(name, device, monkeypatch):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    found = []
    for amp in (False, True):
        no_words = {"word_lists": []} if name == "consor" else {}  # rounding might pick others
        config = tiny_config(name, amp=amp, device=device, **no_words)
        batch, labels = make_collator(config)(toy_world(4).splits["train"], seed="0")
        model = build(config).train()
        if name == "socrel":  # at its start of zero, any features would give the same loss
            torch.manual_seed(0)
            model.probe.weight.data.copy_(torch.randn(model.probe.weight.shape))
        with devices.autocast(torch.device(device), devices.amp_dtype(amp, torch.device(device))):
            out = model(batch.to(device))
        out.logits, out.people = out.logits.float(), None
        found.append((out.logits, model.loss(out, labels.to(device)).item()))
    (exact, exact_loss), (rounded, rounded_loss) = found
    assert 0 < (rounded - exact).std(0).mean() < 0.15 * exact.std(0).mean()
    assert rounded_loss == pytest.approx(exact_loss, rel=0.05)


def test_the_graph_layers_never_ask_the_device_for_a_value():
    """Meta tensors hold no data, so any synchronisation with the host would raise."""
    graph = socrel.Graph([3, 5], "meta")
    reasoner = socrel.Reasoner(socrel.Settings(dim=16), 4).to("meta")
    out = reasoner(torch.empty(8, 16, device="meta"), torch.empty(26, 16, device="meta"), graph)
    assert out.logits.shape == (13, 4)


def test_the_ten_lines_that_open_socrel_py_run(capsys):
    exec(textwrap.dedent(socrel.__doc__.split("\n\n")[1]), {})
    assert capsys.readouterr().out == 2 * "torch.Size([1, 3])\n"


def test_consor_builds_without_the_kit_and_its_clip_is_frozen():
    settings = socrel.Settings(clip="tiny", pretrained=False, heads=2, side_dim=12, side_heads=2)
    model = socrel.ConSoR(settings, CLASSES, corpora=short_corpora())
    assert not any(p.requires_grad for p in model.encoders.parameters())
    assert model(random_batch(3)).logits.shape == (3, 5)
