"""What can be known about GPUs without having one."""

import json
import os
import shutil
from collections import namedtuple
from functools import partial

import pytest
import torch
from helpers import build, random_batch, script, tiny_config, tiny_data, tiny_model, train_tiny

import data_prep
import train
from socrel_kit import config, models
from socrel_kit.data import downloads
from socrel_kit.data.loader import count_workers
from socrel_kit.data.toy import toy_world
from socrel_kit.models import make_loader
from socrel_kit.settings import Config
from socrel_kit.util import devices
from socrel_kit.util.errors import UserError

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
    together = [layers for (layers,) in clip.compute_texts(trees)]
    torch.testing.assert_close(together, [clip.encode_text(*tree)[0] for tree in trees])


def test_the_toy_world_takes_the_laptop_preset_on_every_device(monkeypatch):
    monkeypatch.setattr(config, "pick_device", lambda name: CUDA)
    assert [config.configure(data=x).preset for x in ("toy", "pisc")] == ["laptop", "paper"]


def test_float16_is_scaled_and_skips_an_overflow(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    assert devices.amp_dtype(True, CUDA) == torch.float16
    gradients, config = [], tiny_config(dropout=0, contrast=0, refit_epochs=0, clip_grad=100)
    for dtype in None, torch.float16:
        monkeypatch.setattr(devices, "amp_dtype", lambda *_, chosen=dtype: chosen)
        model, scaled = build(config), []
        model.reasoner.classifier.weight.register_hook(lambda x, to=scaled: to.append(x.norm()))
        train_tiny(config, tiny_data(4), model=model)
        gradients.append(model.reasoner.classifier.weight.grad)
    torch.testing.assert_close(*gradients, rtol=0.05, atol=0.002)
    assert scaled[0] > 1000 * gradients[1].norm()

    monkeypatch.setattr(torch, "GradScaler", partial(torch.GradScaler, init_scale=2.0**40))
    model, checkpoint = train_tiny(config, tiny_data(4))
    assert torch.equal(model.reasoner.classifier.weight, build(config).reasoner.classifier.weight)
    assert checkpoint["scaler"]["scale"] == 2.0**39


def test_sgd_keeps_no_momentum_from_a_skipped_first_step(monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda x, **_: torch.full_like(x, 1000))
    weight = torch.ones(2, 2, requires_grad=True)
    optimizer = train.configure_optimizer([weight], tiny_config(optimizer="sgd", weight_decay=0))
    scaler = torch.GradScaler("cpu")
    for factor in torch.inf, 3:
        optimizer.zero_grad()
        scaler.scale(factor * weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.state[weight]["momentum_buffer"].tolist() == [[3, 3], [3, 3]]


def test_under_torchrun_a_process_touches_only_its_own_gpu(monkeypatch):
    events, ones = [], torch.ones
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", events.append)
    monkeypatch.setattr(torch, "ones", lambda n, device: events.append(device) or ones(n))
    monkeypatch.setattr(devices, "pick_device", devices.pick_device.__wrapped__)  # with no memo
    devices.pick_device("auto")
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
    loader, workers = make_loader(tiny_config(workers=1)), []
    for seed in "0", "1":
        list(loader([toy_world(2).splits["train"]], "", seed))
        workers += loader.data_loader._iterator._workers
    assert workers[0] is workers[1] and workers[0].is_alive()


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs /dev/shm")
def test_a_small_dev_shm(monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("usage", "free")(64e6))
    assert (
        count_workers(Config.workers, CUDA, 10**8) == 0 and "--shm-size" in capsys.readouterr().err
    )
    with pytest.raises(UserError, match="/dev/shm has 64 MB"):
        count_workers(2, CUDA, 10**8)


def test_download_covers_both_presets_and_outlasts_a_failure(monkeypatch):
    built, fetched = [], []

    def record(settings, *_):
        built.append(settings.backbone if settings.model == "trgat" else settings.clip)
        if len(built) == 1:
            raise UserError("could not download the first")

    monkeypatch.setattr(models, "build", record)
    monkeypatch.setattr(downloads, "fetch_example", fetched.append)
    with pytest.raises(UserError, match="the first"):
        data_prep.download_weights_and_examples()
    assert {"resnet101.a1_in1k", "ViT-B-16", "ViT-B-32"} < set(built) and len(fetched) == 12


def test_a_batch_keeps_its_photos_on_the_cpu():
    batch = random_batch(2).to("meta")
    assert batch.graph.source.is_meta and not batch.images[0].is_meta
