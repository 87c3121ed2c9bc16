"""What several test files share."""

import csv
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import data_prep
import socrel
import train
from socrel_kit import models
from socrel_kit.config import configure, preset_config, settings_read
from socrel_kit.data.csv_rows import COLUMNS
from socrel_kit.data.toy import CLASSES, toy_scene, toy_world
from socrel_kit.evaluation import evaluate
from socrel_kit.models import MODELS, make_loader
from socrel_kit.pretrained.cache import DiskCache
from socrel_kit.pretrained.corpora import load_corpora
from socrel_kit.settings import parse_settings

ROOT = Path(__file__).parents[1]
TINY_CLIP = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 32, "layers": 4, "width": 24, "patch_size": 8, "head_width": 12},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 8, "heads": 2, "layers": 4},
}
SMALL = dict(
    pretrained=False, amp=False, device="cpu", heads=2, toy_photos=8, batch_size=4, epochs=1,
    backbone="test_resnet", train_sizes=(64, 96), stride=8, channels=8, dim=16, roi_size=2,
    map_size=8, clip="tiny", side_dim=12, side_heads=2,
)  # fmt: skip


def small(model="trgat", **settings):
    """These settings, and those of a tiny model that this one then reads."""
    config = preset_config(model, "toy", "laptop")
    read = settings_read(config.replace(**parse_settings(settings, MODELS[model].types)))
    sizes = {"test_size": 96} if "train_sizes" in read else {}
    return {key: value for key, value in SMALL.items() if key in read} | sizes | settings


def tiny_config(model="trgat", **settings):
    return configure(model, **small(model, **settings))


def tiny_model(model="trgat", cache=None, **settings):
    config = tiny_config(model, **settings)
    built = models.build(config, CLASSES, torch.device(config.device), cache).eval()
    if model == "socrel":  # it starts at zero, which would pass any test of invariance
        torch.nn.init.normal_(built.probe.weight)
    return built


def short_corpora(full=False):
    return {name: words[:12] for name, words in load_corpora(full).items()}


def tiny_data(photos):
    """So many training photos of the toy world, and two each for validation and test."""
    data = toy_world(photos)
    data.splits |= {split: data.splits[split][:2] for split in ("val", "test")}
    return data


def build(config):
    return models.build(config, CLASSES, models.make_loader(config).device, DiskCache(0))


def train_tiny(config, data, on_step=None, on_epoch_end=None, model=None):
    """Train with the real loop. on_step(model, optimizer) is called before each of its steps, and
    on_epoch_end(model, checkpoint) after each epoch. Returns the model and the checkpoint."""
    model, checkpoint = model or build(config), {"history": [], "best": {}}

    def before_step(optimizer, *_):
        if on_step:
            on_step(model, optimizer)

    def after_epoch(checkpoint):
        if on_epoch_end:
            on_epoch_end(model, checkpoint)

    with register_optimizer_step_pre_hook(before_step):
        train.train_model(model, config, data, make_loader(config), checkpoint, after_epoch)
    return model, checkpoint


def evaluate_run(run, settings):
    return evaluate.evaluate_run(run, settings, data_prep.load)


def flags(model="trgat", **settings):
    """The command line of a tiny model."""
    return ["--model", model, "--set", *(f"{k}={v}" for k, v in small(model, **settings).items())]


def refused(capsys, main, *args):
    """What a command says when it ends with exit status 2."""
    with pytest.raises(SystemExit) as caught:
        main([str(x) for x in args])
    assert caught.value.code == 2
    return capsys.readouterr().err


def random_batch(*sizes):
    images = [torch.randint(256, (3, 64, 64 + 32 * (n % 2)), dtype=torch.uint8) for n in sizes]
    corners = [0.6 * torch.rand(n, 2) for n in sizes]
    return socrel.Batch(
        images, [torch.cat([c, c + 0.1 + 0.3 * torch.rand_like(c)], 1) for c in corners]
    )


def assert_same(ours, literal, inputs):
    """The same values, and the same gradients for a random function of them."""
    torch.testing.assert_close(ours, literal, rtol=1e-9, atol=1e-10)
    probe, inputs = torch.randn_like(ours), list(inputs)
    options = dict(retain_graph=True, materialize_grads=True)
    a, b = (torch.autograd.grad((y * probe).sum(), inputs, **options) for y in (ours, literal))
    assert any(g.abs().sum() > 0 for g in a)
    torch.testing.assert_close(a, b, rtol=1e-8, atol=1e-10)


def script(name, *args, **options):
    command = [sys.executable, str(ROOT / name), *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def write_csv(path, rows, encoding="utf-8", **dialect):
    with open(path, "w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def toy_table(folder, photos=12, classes=CLASSES):
    """Toy photos saved as a user's own dataset. Gives the CSV's path."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = [[*COLUMNS, "split"]]
    for n in range(photos):
        scene, split = toy_scene(f"fête {n}"), ["train", "train", "val", "test"][n % 4]
        scene.open()[0].save(folder / scene.name)
        for (a, b), label in scene.labels.items():
            rows.append([scene.name, *scene.boxes[a], *scene.boxes[b], classes[label], split])
    return write_csv(folder / "pairs.csv", rows)
