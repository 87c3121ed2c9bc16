"""Run by test_gpu.py: every model on the pretend GPU. Prints what it found as JSON."""

import json
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import open_clip
import pretend_gpu
import torch
from helpers import TINY_CLIP, short_corpora, tiny_config, toy_table

import train
from predict import Predictor
from socrel_kit import models
from socrel_kit.data.toy import CLASSES, toy_world
from socrel_kit.models import make_loader
from socrel_kit.pretrained import zoo


def stop_after_an_epoch(temporary, path, replace=Path.replace):
    replace(temporary, path)
    if path.name == "last.pt":
        Path.replace = replace
        raise KeyboardInterrupt


def whole_life(name, table):
    """How far a run that is stopped, resumed and asked is from the same run on the CPU."""
    steady = {"dropout": 0} if tiny_config(name).backbone == "test_resnet" else {}
    steady |= {} if name == "clip-zeroshot" else {"epochs": 2}
    on_cpu = train.fit(tiny_config(name, data=str(table), **steady))
    run, Path.replace = table.with_name(name), stop_after_an_epoch
    config = tiny_config(name, data=str(table), device="sim", **steady)
    try:
        train.fit(config, run, verbose=True)
    except KeyboardInterrupt:
        resumed = train.fit(config, run, resume=True).probabilities
    scene = on_cpu.data.splits["test"][0]
    asked = Predictor(run, "sim")(scene.source, scene.boxes).probabilities
    errors = resumed - on_cpu.probabilities, asked - resumed[: len(asked)]
    return float(np.abs(np.concatenate(errors)).max())


def one_step(name):
    """The encoder's passes in two steps over the same 16 photos, and the second step's waits."""
    settings = {"solve": False, "ridge": 1.5} if name == "socrel" else {}
    settings |= {"views": 2} if name == "trgat" else {}  # the same two in both steps
    config = tiny_config(name, device="sim", batch_size=16, epochs=2, **settings)
    model = models.build(config, CLASSES, torch.device("sim"), models.make_cache(config))
    [encoder] = [x for x in model.modules() if hasattr(x, "feature_cache")]
    passes, steps = [], []
    first = encoder.net if name == "trgat" else encoder.model.visual.conv1
    first.register_forward_hook(lambda *_: passes.append(1))

    def at_validation(*_):
        steps.append({"passes": len(passes), "waits": list(pretend_gpu.WAITS)})
        return {"mAP": 0, "accuracy": 0}

    checkpoint, loader = {"history": []}, make_loader(config)
    with patch.object(train, "validate", at_validation):
        train.train_epochs(
            model, config, toy_world(16), loader, checkpoint, lambda _: pretend_gpu.WAITS.clear()
        )
    return steps[-1]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "tiny.json").write_text(json.dumps(TINY_CLIP))
    open_clip.add_model_config(folder / "tiny.json")
    zoo.load_corpora = short_corpora
    pretend_gpu.install()
    steps = {name: one_step(name) for name in ("trgat", "consor", "socrel")}
    table = toy_table(folder, photos=8)
    errors = {name: whole_life(name, table) for name in models.MODELS}
    print(json.dumps({"errors": errors, "steps": steps}))
