"""ConSoR's start from a linear probe."""

import pytest
import torch
from helpers import build, tiny_config, tiny_data, toy_table

import train
from predict import Predictor
from socrel_kit.data.toy import CLASSES
from socrel_kit.evaluation.evaluate import predict_logits
from socrel_kit.models import make_loader
from socrel_kit.pretrained.init import init_from_linear_probe, solve_photo_probe


@pytest.mark.parametrize("name", ["consor", "consor-visual"])
def test_the_whole_model_starts_with_the_probes_answers(name, whole_corpora):
    real_clip = dict(clip="ViT-B-32", pretrained=True, heads=8, side_dim=192, side_heads=6)
    config = tiny_config(name, gentle_start=True, probe_first=True, **real_clip)
    config = config.replace(word_lists=("emotion",))
    model, loader, scenes = build(config), make_loader(config), tiny_data(10).splits["train"]
    for n, scene in enumerate(scenes):  # a probe on the photo can tell only photos apart
        scene.labels = dict.fromkeys(scene.pairs, n % len(CLASSES))
    batch, labels = loader.collate(scenes)
    init_from_linear_probe(model.eval(), CLASSES, [(batch, labels)])
    weight, _ = solve_photo_probe(model, CLASSES, [(batch, labels)])
    directions = torch.nn.functional.normalize(model.encode_images(batch.images)[2], dim=1)
    expected = (directions @ weight.T).softmax(1)[batch.graph.photo_of_pair]
    found = predict_logits(model, scenes, loader).softmax(1)
    assert (found.argmax(1) == labels).float().mean() > 0.8
    assert (found - expected).abs().mean() < 0.05


@pytest.mark.parametrize("settings", [{}, {"finetune": True}, {"global_fusion": False}])
def test_the_probe_is_stored_with_the_run(settings, tmp_path):
    config = tiny_config("consor", data=toy_table(tmp_path, photos=4), **settings)
    result = train.fit(config, tmp_path / "run")
    assert config.probe_first and result.model.class_embeddings.std(0).min() > 0
    [scene] = result.data.splits["test"]
    found = Predictor(tmp_path / "run")(scene.source, scene.boxes).probabilities
    assert found == pytest.approx(result.probabilities, abs=1e-4)
