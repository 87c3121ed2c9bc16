"""Run by torchrun in test_train.py, and imported there for one process's answer."""

import json
import sys
from pathlib import Path

import open_clip
import torch
from helpers import TINY_CLIP, tiny_config, train_tiny

from socrel_kit.data.toy import toy_world
from socrel_kit.evaluation.evaluate import predict_logits
from socrel_kit.models import make_loader
from socrel_kit.util import distributed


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
        data.splits["val"] = data.splits["val"][:19]
        del data.splits["train"][1].labels[0, 1]
        config = tiny_config(model, batch_size=3, cache_gb=0, **settings)

        def record(model, _):
            found.append(
                {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}
            )

        trained, _ = train_tiny(config.replace(lr=0.0, clip_grad=0), data, record)
        found.append(predict_logits(trained, data.splits["val"], make_loader(config)))
    return found


if __name__ == "__main__":
    with distributed.process_group("cpu"):
        folder = Path(sys.argv[1], str(distributed.rank()))
        folder.mkdir()
        (folder / "tiny.json").write_text(json.dumps(TINY_CLIP))
        open_clip.add_model_config(folder / "tiny.json")
        torch.save(gradients_and_logits(), folder.with_suffix(".pt"))
