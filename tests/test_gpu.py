"""What can be known about GPUs without having one."""

import json
import os
import shutil
from collections import namedtuple

import pytest
import torch
from helpers import random_batch, script, tiny_config, tiny_model

import train
from socrel_kit import batches, config, devices, downloads, models
from socrel_kit.errors import UserError
from socrel_kit.toy import toy_world

CUDA = torch.device("cuda")


@pytest.fixture(scope="module")
def pretended(tmp_path_factory):
    if torch.__version__ < "2.14":
        pytest.skip("the pretend GPU needs private names of torch 2.14")
    folder = tmp_path_factory.mktemp("gpu")
    own_cache = os.environ | {"SOCREL_CACHE": str(folder / "cache")}
    done = script("tests/on_pretend_gpu.py", folder, env=own_cache)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", list(models.MODELS))
def test_training_resuming_and_predicting_end_as_on_the_cpu(name, pretended):
    assert pretended["errors"][name] < 0.01


@pytest.mark.parametrize(("name", "passes"), [("trgat", 2), ("consor", 1), ("socrel", 1)])
def test_a_step_takes_its_misses_together_and_seldom_waits(name, passes, pretended):
    assert pretended["steps"][name]["passes"] == passes  # TRGAT's views come in two shapes
    assert 1 <= len(pretended["steps"][name]["waits"]) < 10


def test_photos_prompts_read_together_are_as_if_read_alone():
    clip = tiny_model("consor").encoders
    trees = [clip.tokenize([["a b c"], ["a b d e"]]), clip.tokenize([["f"], ["a b"], ["a"]])]
    together = [layers for (layers,) in clip.read_anew(trees)]
    torch.testing.assert_close(together, [clip.read(*tree)[0] for tree in trees])


def test_the_toy_world_takes_the_laptop_preset_on_every_device(monkeypatch):
    monkeypatch.setattr(config, "pick_device", lambda name: CUDA)
    assert [config.configure(data=x).preset for x in ("toy", "pisc")] == ["laptop", "paper"]


def test_float16_is_scaled_and_skips_an_overflow(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    assert devices.low_precision(True, CUDA) == torch.float16
    gradients = []
    for precision in None, torch.float16:
        monkeypatch.setattr(devices, "low_precision", lambda *_, chosen=precision: chosen)
        trainer = train.Trainer(tiny_config(dropout=0, contrast=0), toy_world(4))
        batch = batches.make_batch(trainer.data.splits["train"], trainer.config)
        weight = trainer.model.reasoner.classifier.weight
        trainer.backward(*batch)
        scaled = weight.grad.norm()
        trainer.update(0.0, 0)
        gradients.append(weight.grad)
    torch.testing.assert_close(*gradients, rtol=0.05, atol=0.002)
    assert scaled > 1000 * weight.grad.norm()
    before = weight.detach().clone()
    trainer.scaler.update(2.0**40)
    trainer.backward(*batch)
    trainer.update(0.1, 1)
    assert torch.equal(weight, before) and trainer.state()["scaler"]["scale"] == 2.0**39


def test_sgd_keeps_no_momentum_from_a_skipped_first_step(monkeypatch):
    monkeypatch.setattr(devices, "low_precision", lambda *_: torch.float16)
    monkeypatch.setattr(torch, "empty_like", lambda x, **_: torch.full_like(x, 1000))
    trainer = train.Trainer(
        tiny_config(optimizer="sgd", contrast=0, clip_grad=0, weight_decay=0), toy_world(4)
    )
    batch = batches.make_batch(trainer.data.splits["train"], trainer.config)
    weight = trainer.model.reasoner.classifier.weight
    trainer.scaler = torch.GradScaler("cpu", 2.0**40, backoff_factor=2.0**-38)
    for _ in range(2):
        trainer.backward(*batch)
        trainer.update(0.0, 0)
    momentum = trainer.optimizer.state[weight]["momentum_buffer"]
    torch.testing.assert_close(momentum, weight.grad, rtol=0, atol=0.01)


def test_under_torchrun_a_process_touches_only_its_own_gpu(monkeypatch):
    events, ones = [], torch.ones
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", events.append)
    monkeypatch.setattr(torch, "ones", lambda n, device: events.append(device) or ones(n))
    devices.pick_device.__wrapped__("auto")
    assert events == [1, "cuda"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine whose GPU does not work")
def test_a_gpu_that_torch_cannot_use_is_explained(monkeypatch, capsys):
    monkeypatch.setattr(shutil, "which", lambda name: f"/usr/bin/{name}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises((RuntimeError, AssertionError)) as reason:
        torch.ones(1, device="cuda")
    assert devices.pick_device.__wrapped__("auto").type != "cuda"
    assert str(reason.value).strip().splitlines()[0] in capsys.readouterr().err


def test_workers_outlive_an_epoch():
    trainer = train.Trainer(tiny_config(workers=1, epochs=2), toy_world(4))
    trainer.run_epoch()
    [worker] = trainer.loader.loader._iterator._workers
    trainer.run_epoch()
    assert trainer.loader.loader._iterator._workers == [worker] and worker.is_alive()


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs /dev/shm")
def test_a_small_dev_shm(monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("usage", "free")(64e6))
    paper = config.configure(preset="paper")
    assert batches.count_workers(paper, CUDA) == 0 and "--shm-size" in capsys.readouterr().err
    with pytest.raises(UserError, match="/dev/shm has 64 MB"):
        batches.count_workers(paper.changed(workers=2), CUDA)


def test_download_covers_both_presets_and_outlasts_a_failure(monkeypatch):
    built, fetched = [], []

    def build(settings, *_):
        built.append(settings.backbone if settings.model == "trgat" else settings.clip)
        if len(built) == 1:
            raise UserError("could not download the first")

    monkeypatch.setattr(models, "build", build)
    monkeypatch.setattr(downloads.examples, "example", fetched.append)
    with pytest.raises(UserError, match="the first"):
        downloads.download_all()
    assert {"resnet101.a1_in1k", "ViT-B-16", "ViT-B-32"} < set(built) and len(fetched) == 12


def test_a_batch_keeps_its_photos_on_the_cpu():
    batch = random_batch(2).to("meta")
    assert batch.graph.source.is_meta and not batch.images[0].is_meta
