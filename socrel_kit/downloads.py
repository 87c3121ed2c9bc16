"""Fetching ahead of time what the project would otherwise fetch on first use."""

import torch

from socrel_kit import detector, examples, models
from socrel_kit.config import configure
from socrel_kit.errors import UserError, refuse
from socrel_kit.settings import Config


def download_all() -> None:
    """The weights of both presets and of the notebooks, by loading each once, and the example
    photos. Weights that cannot be had do not stop the rest."""
    cpu = torch.device("cpu")
    configs: dict[str, Config] = {}
    problems = []
    for data, preset in ("toy", "laptop"), ("pisc", "laptop"), ("pisc", "paper"):
        cnn, clip = (configure(model, data, preset=preset) for model in ("trgat", "clip-zeroshot"))
        configs |= {cnn.backbone: cnn, f"CLIP {clip.clip}": clip}
    for name, config in configs.items():
        print(name, flush=True)
        try:
            models.build(config, ["friends", "family"], cpu)
        except UserError as error:
            problems.append(str(error))
    print(detector.NAME, flush=True)
    try:
        detector.Detector(cpu)
        for name in examples.EXAMPLES:
            examples.example(name)
            print(examples.credit(name), flush=True)
        print(f"The example photos are in {examples.examples_folder()}")
    except UserError as error:
        problems.append(str(error))
    refuse(problems)
