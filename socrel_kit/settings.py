"""Every setting of a run: its type, its default, and how what a user typed becomes one."""

import math
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal, get_args, get_origin

from socrel import Settings
from socrel_kit.errors import nearest, refuse


@dataclass
class Config(Settings):
    """The papers' settings, and the data's and the training's. --set changes any of them."""

    model: str = "trgat"
    preset: Literal["paper", "laptop"] = "paper"
    # The papers' rivals
    reasoning: Literal["trgat", "gat", "gr2n", "pairwise"] = "trgat"
    encoders: Literal["clip", "vit-bert"] = "clip"
    # These two defaults are what a run has that does not state them. The recipes give the papers'.
    gat: Literal["original", "residual"] = "residual"
    joint_width: int = 768  # r, for ViT and BERT, which have no joint space of their own
    full_corpora: bool = False  # the paper's corpora, with the words that could insult people
    # Data
    data: str = "toy"
    root: str = ""
    level: Literal["fine", "coarse"] = "fine"
    skip_missing: bool = False
    toy_photos: int = 400  # for training; validation and test are always the same size
    train_sizes: tuple[int, ...] = (600, 720, 960)  # a random view draws its long edge from these
    test_size: int = 720
    views: int = 0  # random views of each photo, reused so that they can be cached; 0: ever new
    # Training
    seed: int = 0
    epochs: int = 12
    batch_size: int = 16  # photos, over all processes
    optimizer: Literal["sgd", "adamw"] = "sgd"
    lr: float = 0.01
    weight_decay: float = 1e-4
    warmup: float = 0.05  # the share of the steps over which the rate rises
    clip_grad: float = 5.0  # 0: no clipping
    average: float = 0.0  # decay of a moving average of the weights; 0: none
    settle: float = 0.0  # the share of the epochs before select begins to compare them
    gentle_start: bool = False  # see gentle.py
    balance: float = 0.0  # each class is weighted by its rarity to this power; 0: all alike
    refit_epochs: int = 1  # TRGAT's reweighted refit of the classifier; 0: none
    select: Literal["mAP", "accuracy", "last"] = "mAP"  # the validation score that picks the epoch
    cache_bits: Literal[8, 16] = 16  # to which a frozen network's feature maps are rounded
    # The machine
    device: str = "auto"
    amp: bool = True  # 16-bit arithmetic, where the hardware has it
    recompute: bool = True  # keep no CNN activations: a third more time, a fraction of the memory
    workers: int = -1  # -1: up to 8 with CUDA, otherwise none
    cache_gb: float = 20.0
    # Not for typing
    own: dict[str, Any] = field(default_factory=dict)  # the settings that the model brought

    def __getattr__(self, key: str) -> Any:
        """A model reads its own settings as it does the others: s.hops."""
        if key in vars(self).get("own", {}):
            return self.own[key]
        raise AttributeError(f"there is no setting {key}")

    def changed(self, **settings: Any) -> "Config":
        own = {key: settings.pop(key) for key in list(settings) if key not in vars(self)}
        return replace(self, own=self.own | own, **settings)

    def flat(self) -> dict[str, Any]:
        settings = asdict(self)
        own = settings.pop("own")
        return settings | own


KINDS = {x.name: x.type for x in fields(Config) if x.name != "own"}
MACHINE = {"device", "workers", "cache_gb", "root"}  # these may change when a run is resumed
MAY_BE_ZERO = {
    "seed", "epochs", "refit_epochs", "interpersonal", "contextual", "fusion", "contrast",
    "dropout", "focal_gamma", "views", "balance", "settle",
    "weight_decay", "warmup", "clip_grad", "average", "cache_gb",
}  # fmt: skip
BELOW_ONE = {"dropout", "focal_alpha", "warmup", "average", "settle"}


def kind_of(default: Any) -> Any:
    """A model's own setting has the type of its default."""
    if isinstance(default, tuple | list):
        return tuple[kind_of(default[0]) if default else str, ...]  # type: ignore[misc]
    return type(default) if isinstance(default, int | float) else str


def convert(value: Any, kind: Any) -> Any:
    """A value as typed or as stored in JSON -> the setting's type."""
    if get_origin(kind) is tuple:
        if not isinstance(value, tuple | list):
            value = [] if value == "none" else str(value).strip("()[] ").replace(",", " ").split()
        return tuple(convert(item, get_args(kind)[0]) for item in value)
    if kind is bool:
        return choose(value, {"true": True, "false": False, "1": True, "0": False})
    if get_origin(kind) is Literal:
        return choose(value, {str(option).lower(): option for option in get_args(kind)})
    try:
        return kind(str(value))
    except ValueError:
        raise ValueError(f"expected a {'whole number' if kind is int else 'number'}") from None


def choose(value: Any, options: dict[str, Any]) -> Any:
    if str(value).lower() not in options:
        raise ValueError(f"choose from {', '.join(options)}")
    return options[str(value).lower()]


def check_range(key: str, value: Any) -> None:
    for x in value if isinstance(value, tuple) else [value]:
        if type(x) not in (int, float):
            continue
        if not math.isfinite(x):
            raise ValueError("it must be finite")
        if key not in KINDS or key == "workers":  # a model checks its own
            continue
        if x < 0 or (x == 0 and key not in MAY_BE_ZERO):
            raise ValueError(f"it must be {'0 or more' if key in MAY_BE_ZERO else 'above 0'}")
        if x >= 1 and key in BELOW_ONE:
            raise ValueError("it must be below 1")


def checked(settings: dict[str, Any], kinds: dict[str, Any] = KINDS) -> dict[str, Any]:
    """The settings in their proper types, or one error that lists every mistake."""
    typed, problems = {}, []
    for key, value in settings.items():
        if key not in kinds:
            problems.append(f"unknown setting {key}. {nearest(key, kinds)}")
            continue
        try:
            typed[key] = convert(value, kinds[key])
            check_range(key, typed[key])
        except ValueError as error:
            problems.append(f"{key}={value}: {error}.")
    refuse(problems)
    return typed
