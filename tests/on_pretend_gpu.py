"""Run by test_gpu.py: every model on the pretend GPU. Prints what it found as JSON."""

import json
import sys
from pathlib import Path

import numpy as np
import open_clip
import pretend_gpu
from helpers import TINY_CLIP, tiny_config, toy_table

import train
from predict import Predictor
from socrel_kit import models
from socrel_kit.toy import toy_world
from socrel_kit.words import word_lists


def stop_after_an_epoch(draft, path, replace=Path.replace):
    replace(draft, path)
    if path.name == "last.pt":
        Path.replace = replace
        raise KeyboardInterrupt


def whole_life(name, table):
    """How far a run that is stopped, resumed and asked is from the same run on the CPU."""
    steady = {"dropout": 0} if tiny_config(name).backbone == "test_resnet" else {}
    steady |= {} if name == "clip-zeroshot" else {"epochs": 2}
    on_cpu = train.fit(tiny_config(name, data=str(table), **steady))
    run, Path.replace = table.with_name(name), stop_after_an_epoch
    try:
        train.fit(tiny_config(name, data=str(table), device="sim", **steady), run, verbose=True)
    except KeyboardInterrupt:
        resumed = train.train({}, run, resume=True).probabilities
    scene = on_cpu.data.splits["test"][0]
    asked = Predictor(run, "sim")(scene.source, scene.boxes).probabilities
    errors = resumed - on_cpu.probabilities, asked - resumed[: len(asked)]
    return float(np.abs(np.concatenate(errors)).max())


def one_step(name):
    """The passes through the frozen image tower in a cold step of 16 photos; a warm one's waits."""
    settings = {"solve": False, "ridge": 1.5} if name == "socrel" else {}
    trainer = train.Trainer(
        tiny_config(name, device="sim", batch_size=16, **settings), toy_world(16)
    )
    [tower] = [x for x in trainer.model.modules() if hasattr(x, "recall")]
    passes = []
    first = tower.net if name == "trgat" else tower.model.visual.conv1
    first.register_forward_hook(lambda *_: passes.append(1))
    trainer.train_epoch(0)
    pretend_gpu.WAITS.clear()
    trainer.train_epoch(0)
    return {"passes": len(passes), "waits": list(pretend_gpu.WAITS)}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "tiny.json").write_text(json.dumps(TINY_CLIP))
    open_clip.add_model_config(folder / "tiny.json")
    models.word_lists = lambda full: {name: words[:12] for name, words in word_lists().items()}
    pretend_gpu.install()
    steps = {name: one_step(name) for name in ("trgat", "consor", "socrel")}
    table = toy_table(folder, photos=8)
    errors = {name: whole_life(name, table) for name in models.MODELS}
    print(json.dumps({"errors": errors, "steps": steps}))
