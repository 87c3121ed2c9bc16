"""Where models get their pretrained networks: names checked, weights fetched, caches attached."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

import socrel
from socrel_kit.pretrained.backbones import CachedCLIP, CachedCNN, CheckpointedCNN, fold_batch_norms
from socrel_kit.pretrained.cache import DiskCache, FeatureCache
from socrel_kit.pretrained.corpora import load_corpora
from socrel_kit.util.errors import UserError, downloading, suggest


def check_backbone(name: str) -> None:
    """Only timm's own names pass, so a stored configuration cannot point at someone's code."""
    import timm

    if ":" in name or not timm.is_model(name):
        raise UserError(f"unknown backbone {name}. Name a timm CNN, such as resnet50.a1_in1k.")
    if "." in name and name not in timm.list_pretrained():
        raise UserError(f"timm has no weights {name}. {suggest(name, timm.list_pretrained())}")
    if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        raise UserError(f"the backbone {name} takes photos of one size only. Name a timm CNN.")


def check_clip(s: socrel.Settings) -> None:
    """Only plain CLIP passes: a ViT with a [CLS] token, and a causal text transformer."""
    import open_clip

    c = open_clip.get_model_config(s.clip) if s.clip in open_clip.list_models() else None
    vit_keys = {"image_size", "layers", "width", "patch_size", "head_width", "mlp_ratio"}
    if not (
        c
        and set(c) <= {"embed_dim", "quick_gelu", "vision_cfg", "text_cfg"}
        and set(c["vision_cfg"]) <= vit_keys
        and isinstance(c["vision_cfg"].get("layers"), int)
        and set(c["text_cfg"]) <= {"context_length", "vocab_size", "width", "heads", "layers"}
    ):
        raise UserError(f"clip={s.clip} is not supported. Name a plain ViT, such as ViT-B-32.")
    tags = open_clip.list_pretrained_tags_by_model(s.clip)
    if s.pretrained and s.clip_weights not in tags:
        raise UserError(f"{s.clip} has no clip_weights={s.clip_weights}. It has: {tags}.")
    if c["embed_dim"] % s.heads:
        raise UserError(f"heads={s.heads} does not divide the width of {s.clip}.")


class SkipInit(TorchFunctionMode):
    """Random initialisation is most of the time to build a network, and loading overwrites it."""

    def __torch_function__(
        self, f: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(f, "__name__", "").endswith(("uniform_", "normal_")):
            return args[0] if args else kwargs["tensor"]
        return f(*args, **kwargs or {})


@dataclass
class CachingZoo(socrel.Zoo):
    device: torch.device
    dtype: torch.dtype | None
    disk: DiskCache | None
    full_corpora: bool = False

    def cnn(self, s: Any) -> socrel.CNN:
        check_backbone(s.backbone)
        trainable = CheckpointedCNN if s.recompute else socrel.CNN
        with (
            downloading(f"the backbone {s.backbone}"),
            SkipInit() if s.pretrained else nullcontext(),
        ):
            cnn = trainable(s) if s.finetune else self.with_cache(CachedCNN(s), s.cache_bits)
        if s.finetune:
            fold_batch_norms(cnn.net)
        # Channels last is faster, but on MPS it gives batch norm wrong gradients (pytorch 175189).
        if self.device.type != "mps":
            cnn.net.to(memory_format=torch.channels_last)
        return cnn

    def clip(self, s: Any, frozen: bool = True) -> socrel.CLIP:
        check_clip(s)
        with downloading(f"CLIP {s.clip}"), SkipInit() if s.pretrained else nullcontext():
            return self.with_cache(CachedCLIP(s), s.cache_bits) if frozen else socrel.CLIP(s, False)

    def corpora(self) -> dict[str, list[str]]:
        return load_corpora(self.full_corpora)

    def with_cache(self, network: Any, bits: int) -> Any:
        network.feature_cache = FeatureCache(network, self.disk, self.dtype, bits)
        return network
