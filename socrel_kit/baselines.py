"""What ConSoR's paper compares itself with: other encoders, and zero-shot CLIP."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

import socrel
from socrel import Batch, Output, PrefixTree, to_device
from socrel_kit.pretrained.backbones import CachedDualEncoder
from socrel_kit.util.errors import downloading

VIT, BERT = "google/vit-base-patch16-224", "google-bert/bert-base-uncased"


class ViTAndBERT(CachedDualEncoder):
    """The control of ConSoR's Table VII: two encoders that were each pretrained on one modality."""

    image_size, patch_size, image_width, text_width = 224, 16, 768, 768

    def __init__(self, r: int) -> None:
        from transformers import AutoModel, AutoTokenizer

        super().__init__(frozen=True)
        self.r = r
        with downloading(f"{VIT} or {BERT}"):
            self.vit = AutoModel.from_pretrained(VIT, add_pooling_layer=False)
            self.bert = AutoModel.from_pretrained(BERT, add_pooling_layer=False)
            self.tokenizer = AutoTokenizer.from_pretrained(BERT)
        self.normalise = socrel.Normalise([0.5] * 3, [0.5] * 3)
        self.requires_grad_(False).eval()

    def encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        out = self.vit(pixels, output_hidden_states=True)
        hidden_states = torch.stack(out.hidden_states[::3], dim=1)  # (B, 5, 1 + L, width)
        return hidden_states[:, :, 1:], out.last_hidden_state[:, 0]

    def tokenize(self, prompts: Sequence[Sequence[str]]) -> PrefixTree:
        """BERT is bidirectional, so its prompts share no prefix, and are simply concatenated."""
        ids = self.tokenizer([" ".join(p) for p in prompts], padding=True, return_tensors="pt")
        is_token = ids["attention_mask"].bool()
        return ids["input_ids"][is_token], is_token.flatten().cumsum(0).view_as(is_token) - 1

    def encode_text(self, tokens: Tensor, paths: Tensor) -> Tensor:
        is_token = to_device(paths.diff(prepend=paths[:, :1] - 1) > 0, self.device)  # not padding
        out = self.bert(to_device(tokens[paths], self.device), is_token, output_hidden_states=True)
        return torch.stack(out.hidden_states[::3])[None, :, is_token]


class ConSoROrRival(socrel.ConSoR):
    """ConSoR, on the encoders that the setting `encoders` names."""

    def __init__(self, s: Any, classes: Sequence[str], zoo: socrel.Zoo) -> None:
        super().__init__(s, classes, zoo)
        self.to_joint_space: nn.Module = nn.Identity()
        if s.encoders == "vit-bert" and s.global_fusion and s.joint_width != ViTAndBERT.image_width:
            # CLIP brings its own projection of the [CLS] token, but ViT's has to be learned.
            self.to_joint_space = nn.Linear(ViTAndBERT.image_width, s.joint_width, bias=False)

    def encode_images(self, images: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        pixels, hidden_states, image_embeddings = super().encode_images(images)
        return pixels, hidden_states, self.to_joint_space(image_embeddings)

    def make_encoders(self, s: Any, zoo: Any) -> socrel.DualEncoder:
        if s.encoders == "vit-bert":
            return zoo.with_cache(ViTAndBERT(s.joint_width), s.cache_bits)
        return super().make_encoders(s, zoo)

    @classmethod
    def reads(cls, s: Any) -> set[str]:
        return super().reads(s) | {"encoders", *(["joint_width"] if s.encoders != "clip" else [])}

    @classmethod
    def problems(cls, s: Any) -> list[str]:
        if s.finetune and s.encoders != "clip":
            return ["finetune is for TRGAT's CNN and ConSoR's CLIP."]
        if s.encoders == "vit-bert" and s.joint_width % s.heads != 0:
            return [f"joint_width={s.joint_width} must be a multiple of heads={s.heads}."]
        return super().problems(s)


class ZeroShot(socrel.Model):
    """CLIP compares the whole photo with each class's sentence, so every pair gets one answer."""

    def __init__(self, s: socrel.Settings, classes: Sequence[str], zoo: socrel.Zoo) -> None:
        super().__init__(s)
        self.clip = zoo.clip(s)
        self.sentences = [socrel.CLASS_SENTENCE.format(name) for name in classes]
        self.clip.tokens_left(self.sentences)  # raises if a class name is too long

    def forward(self, batch: Batch, explain: bool = False) -> Output:
        _, image_embeddings = self.clip.encode_images(batch.images)  # (B, r)
        logits = self.clip.logit_scale * socrel.cosine(image_embeddings[:, None], self.embeddings)
        return Output(logits[batch.graph.photo_of_pair])

    @cached_property
    def embeddings(self) -> Tensor:
        return self.clip.embed_sentences(self.sentences)  # (C, r)

    @classmethod
    def reads(cls, s: Any) -> set[str]:
        return {"pretrained", "clip", "clip_weights"}

    @classmethod
    def takes_steps(cls, s: Any) -> bool:
        return False
