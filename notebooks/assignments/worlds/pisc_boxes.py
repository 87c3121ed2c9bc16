"""Trains a subclass of the library's trgat-boxes on PISC's boxes and labels, with no photo."""

from functools import cache
from typing import Any

import pisc
import torch
from comparison import Run

import data_prep
import train
from socrel_kit.config import configure
from socrel_kit.data.downloads import examples_folder
from socrel_kit.data.scenes import Data
from socrel_kit.evaluation.metrics import labels_of
from socrel_kit.models import register


@cache
def load() -> tuple[dict[str, str], Data]:
    """The annotations go to the user's cache, so that all the assignments share one download."""
    name, root = pisc.find(examples_folder().with_name("pisc"))
    where = {"data": name, "root": root}
    return where, data_prep.load(configure("trgat-boxes", **where))


def class_counts() -> torch.Tensor:
    """(C,): each class's number of training pairs."""
    return torch.tensor(labels_of(load()[1].splits["train"])).bincount()


def trial(model: type, seed: int, **settings: Any) -> Run:
    """The library's recipe, with these changes. It fits a temperature on the validation split."""
    where, data = load()
    register("assignment", like="trgat-boxes")(model)
    config = configure("assignment", seed=seed, device="cpu", **where, **settings)
    probabilities = torch.tensor(train.fit(config, data=data).probabilities)
    scenes = data.splits["test"]
    photos = [n for n, scene in enumerate(scenes) for _ in scene.labels]
    return probabilities.log(), torch.tensor(labels_of(scenes)), torch.tensor(photos)
