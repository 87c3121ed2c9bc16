"""Every setting of a run: its type, its default, and how what a user typed is parsed into it."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Literal, get_args, get_origin

from socrel import Settings
from socrel_kit.util.errors import raise_problems, suggest


@dataclass
class Config(Settings):
    """The papers' settings, and the data's and the training's. --set changes any of them."""

    model: str = "trgat"
    preset: Literal["paper", "laptop"] = "paper"
    finetune: bool = True  # the backbone trains too; ConSoR's recipe makes it False
    # The papers' baselines
    reasoning: Literal["trgat", "gat", "gr2n", "pairwise"] = "trgat"
    gat: Literal["original", "residual"] = "original"
    encoders: Literal["clip", "vit-bert"] = "clip"
    joint_width: int = 512  # r, for ViT and BERT, which have no joint embedding space of their own
    full_corpora: bool = False  # the paper's corpora, with the words that could insult people
    box_prior: float = 0.0  # the weight of trgat-boxes-pisc's log-probabilities in a prediction
    # Transfer learning
    init: str = ""  # the trained model or run to start from: the parent
    init_decay: float = 100.0  # the pull towards its weights, in photos: see train.py
    parent_classes: tuple[str, ...] = ()  # those that the model has below its new head
    # Data
    data: str = "toy"
    root: str = ""
    level: Literal["fine", "coarse"] = "fine"
    skip_missing: bool = False
    limit: int = 0  # the most photos to train on; 0: no limit
    toy_photos: int = 400  # for training; validation and test are always the same size
    train_sizes: tuple[int, ...] = (600, 720, 960)  # an augmented view's possible long edges
    test_size: int = 720
    views: int = 0  # distinct augmented views of a photo, so that they can be cached; 0: no limit
    frame: Literal["photo", "group"] = "photo"  # without pixels, what boxes are fractions of
    # Training
    seed: int = 0
    epochs: int = 12
    batch_size: int = 16  # photos, over all processes
    optimizer: Literal["sgd", "adamw"] = "sgd"
    lr: float = 0.01
    weight_decay: float = 1e-4
    warmup: float = 0.05  # the fraction of the steps over which the learning rate rises
    clip_grad: float = 5.0  # the largest gradient norm; 0: no clipping
    average: float = 0.0  # the decay of an EMA of the weights; 0: no EMA
    gentle_start: bool = False  # near-identity initialisation: see pretrained/init.py
    balance: float = 0.0  # a class's weight is its inverse frequency to this power
    refit_epochs: int = 1  # of TRGAT's class-balanced retraining of its classifier
    select: Literal["mAP", "accuracy", "last"] = "mAP"  # the validation score that picks the epoch
    settle: float = 0.0  # the fraction of the epochs that are too early to be picked
    cache_bits: Literal[8, 16] = 16  # to which a frozen network's feature maps are quantised
    # The machine
    device: str = "auto"
    amp: bool = True  # automatic mixed precision, where the hardware has it
    recompute: bool = True  # activation checkpointing: a third more time, much less memory
    workers: int = -1  # of the DataLoader; -1: up to 8 with CUDA, otherwise none
    cache_gb: float = 20.0
    extra: dict[str, Any] = field(default_factory=dict)  # the settings that a model registered

    def __getattr__(self, key: str) -> Any:
        """A model reads its extra settings as it does the others: s.hops."""
        if key in vars(self).get("extra", {}):
            return self.extra[key]
        raise AttributeError(f"there is no setting {key}")

    def replace(self, **settings: Any) -> "Config":
        extra = {key: settings.pop(key) for key in list(settings) if key not in vars(self)}
        return dataclasses.replace(self, extra=self.extra | extra, **settings)

    def as_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in (*TYPES, *self.extra)}


TYPES = {x.name: x.type for x in dataclasses.fields(Config) if x.name != "extra"}
MACHINE_SETTINGS = {"device", "workers", "cache_gb", "root"}  # these may change on resuming
MAY_BE_ZERO = {
    "seed", "epochs", "refit_epochs", "interpersonal", "contextual", "fusion", "contrast",
    "dropout", "focal_gamma", "views", "balance", "settle", "box_prior", "limit", "init_decay",
    "weight_decay", "warmup", "clip_grad", "average", "cache_gb",
}  # fmt: skip
BELOW_ONE = {"dropout", "focal_alpha", "warmup", "average", "settle"}


def type_of(default: Any) -> Any:
    """An extra setting has the type of its default."""
    if isinstance(default, tuple | list):
        return tuple[type_of(default[0]) if default else str, ...]  # type: ignore[misc]
    return type(default) if isinstance(default, int | float) else str


def parse_value(key: str, value: Any, kind: Any) -> Any:
    """A value as typed or as stored in JSON -> the setting's type."""
    if get_origin(kind) is tuple:
        if not isinstance(value, tuple | list):
            value = [] if value == "none" else str(value).strip("()[] ").replace(",", " ").split()
        return tuple(parse_value(key, item, get_args(kind)[0]) for item in value)
    if kind is bool or get_origin(kind) is Literal:
        options = {str(option).lower(): option for option in get_args(kind)}
        options = options or {"true": True, "false": False, "1": True, "0": False}
        if str(value).lower() not in options:
            raise ValueError(f"choose from {', '.join(options)}")
        return options[str(value).lower()]
    try:
        x = kind(str(value))
    except ValueError:
        raise ValueError(f"expected a {'whole number' if kind is int else 'number'}") from None
    if kind is float and not math.isfinite(x):
        raise ValueError("it must be finite")
    has_range = kind is not str and key in TYPES and key != "workers"  # a model checks its extras
    if has_range and (x < 0 or (x == 0 and key not in MAY_BE_ZERO)):
        raise ValueError(f"it must be {'0 or more' if key in MAY_BE_ZERO else 'above 0'}")
    if key in BELOW_ONE and x >= 1:
        raise ValueError("it must be below 1")
    return x


def parse_settings(settings: dict[str, Any], types: dict[str, Any] = TYPES) -> dict[str, Any]:
    """The settings in their proper types, or one error that lists every mistake."""
    parsed, problems = {}, []
    for key, value in settings.items():
        if key not in types:
            problems.append(f"unknown setting {key}. {suggest(key, types)}")
            continue
        try:
            parsed[key] = parse_value(key, value, types[key])
        except ValueError as error:
            problems.append(f"{key}={value}: {error}.")
    raise_problems(problems)
    return parsed
