"""Run by torchrun in test_training.py, and imported there for one process's answer."""

import json
import sys
from pathlib import Path
from unittest.mock import patch

import open_clip
import torch
from helpers import TINY_CLIP, tiny_config

import train
from socrel_kit import processes
from socrel_kit.toy import toy_world


def gradients_and_logits():
    """Batches of 3 and 1 photos, so the shares are uneven and, at the end, one is empty."""
    found = []
    for model, settings in [
        ("trgat", {}),
        ("socrel", {"solve": False, "ridge": 1.5}),
        ("trgat", {"contrast": 0}),
        ("consor", {"word_lists": []}),
    ]:
        data = toy_world(4)
        del data.splits["train"][1].labels[0, 1]
        config = tiny_config(model, batch_size=3, cache_gb=0, **settings)
        trainer = train.Trainer(config, data)

        def record(*_, learning=trainer.learning):
            found.append({n: p.grad.clone() for n, p in learning.items() if p.grad is not None})

        with patch.object(trainer, "update", record):
            trainer.train_epoch(0)
        found.append(train.logits_of(trainer.model, data.splits["val"][:19], config))
    return found


if __name__ == "__main__":
    with processes.joined(torch.device("cpu")):
        folder = Path(sys.argv[1], str(processes.rank()))
        folder.mkdir()
        (folder / "tiny.json").write_text(json.dumps(TINY_CLIP))
        open_clip.add_model_config(folder / "tiny.json")
        torch.save(gradients_and_logits(), folder.with_suffix(".pt"))
