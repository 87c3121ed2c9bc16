"""Where models get their pretrained networks: names checked, weights fetched, caches attached."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

import socrel
from socrel_kit.cache import Cache
from socrel_kit.errors import UserError, downloading, nearest
from socrel_kit.towers import FrozenCLIP, FrozenCNN, TrainingCNN


def check_backbone(name: str) -> None:
    """Only timm's own names pass, so a stored configuration cannot point at someone's code."""
    import timm

    if ":" in name or not timm.is_model(name):
        raise UserError(f"unknown backbone {name}. Name a timm CNN, such as resnet50.a1_in1k.")
    if "." in name and name not in timm.list_pretrained():
        raise UserError(f"timm has no weights {name}. {nearest(name, timm.list_pretrained())}")
    if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        raise UserError(f"the backbone {name} takes photos of one size only. Name a timm CNN.")


def check_clip(s: socrel.Settings) -> None:
    """Only plain CLIP passes: a ViT with a class token, and a causal text transformer."""
    import open_clip

    def is_plain(name: str) -> bool:
        c = open_clip.get_model_config(name)
        vit = {"image_size", "layers", "width", "patch_size", "head_width", "mlp_ratio"}
        return (
            set(c) <= {"embed_dim", "quick_gelu", "vision_cfg", "text_cfg"}
            and set(c["vision_cfg"]) <= vit
            and isinstance(c["vision_cfg"].get("layers"), int)
            and set(c["text_cfg"]) <= {"context_length", "vocab_size", "width", "heads", "layers"}
        )

    if s.clip not in open_clip.list_models() or not is_plain(s.clip):
        raise UserError(
            f"clip={s.clip} is not supported. Name one of open_clip's plain ViT models, "
            "such as ViT-B-32, ViT-B-16 or ViT-L-14."
        )
    tags = open_clip.list_pretrained_tags_by_model(s.clip)
    if s.pretrained and s.clip_weights not in tags:
        raise UserError(f"{s.clip} has no clip_weights={s.clip_weights}. It has: {tags}.")
    if open_clip.get_model_config(s.clip)["embed_dim"] % s.heads:
        raise UserError(f"heads={s.heads} does not divide the width of {s.clip}.")


class SkipRandomStart(TorchFunctionMode):
    """Drawing random weights takes most of the time to build a network whose own will be loaded."""

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "").endswith(("uniform_", "normal_")):
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs)


def starting(s: socrel.Settings) -> AbstractContextManager:
    return SkipRandomStart() if s.pretrained else nullcontext()


@dataclass
class Zoo:
    device: torch.device
    precision: torch.dtype | None
    cache: Cache | None
    word_lists: Callable[[], dict[str, list[str]]]

    def cnn(self, s: Any) -> socrel.CNN:
        check_backbone(s.backbone)
        with downloading(f"the backbone {s.backbone}"), starting(s):
            if not s.finetune:
                cnn: socrel.CNN = FrozenCNN(s, self.cache, self.precision)
            else:
                cnn = TrainingCNN(s) if s.recompute else socrel.CNN(s)
        # Channels last is faster, but on MPS it gives batch norm wrong gradients (pytorch 175189).
        if self.device.type != "mps":
            cnn.net.to(memory_format=torch.channels_last)
        return cnn

    def clip(self, s: Any, frozen: bool = True) -> socrel.CLIP:
        check_clip(s)
        with downloading(f"CLIP {s.clip} ({s.clip_weights})"), starting(s):
            return FrozenCLIP(s, self.cache, self.precision) if frozen else socrel.CLIP(s, frozen)
