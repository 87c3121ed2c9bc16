"""What ConSoR's paper compares itself with: other encoders, and CLIP with no training at all."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

import socrel
from socrel import Batch, Output, Settings, Tree
from socrel_kit.cache import Recall
from socrel_kit.errors import downloading
from socrel_kit.towers import FrozenEncoders


class ViTAndBERT(FrozenEncoders):
    """The control of ConSoR's Table VII: two towers that each learned from one kind of data."""

    VIT = "google/vit-base-patch16-224"
    BERT = "google-bert/bert-base-uncased"
    size, patch, image_width, text_width = 224, 16, 768, 768

    def __init__(self, s: Any, zoo: Any) -> None:
        from transformers import AutoModel, AutoTokenizer

        super().__init__(frozen=True)
        self.r = s.joint_width
        with downloading(f"{self.VIT} or {self.BERT}"):
            self.vit = AutoModel.from_pretrained(self.VIT, add_pooling_layer=False)
            self.bert = AutoModel.from_pretrained(self.BERT, add_pooling_layer=False)
            self.tokenizer = AutoTokenizer.from_pretrained(self.BERT)
        self.normalise = socrel.Normalise([0.5] * 3, [0.5] * 3)
        self.requires_grad_(False).eval()
        self.recall = Recall(self, zoo.cache, zoo.precision, s.cache_bits)

    def see(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        out = self.vit(pixels, output_hidden_states=True)
        layers = torch.stack(out.hidden_states[::3], dim=1)  # (B, 5, 1 + L, width)
        return layers[:, :, 1:], out.last_hidden_state[:, 0]

    def tokenize(self, prompts: Sequence[Sequence[str]]) -> Tree:
        """BERT looks both ways, so its prompts share nothing: the paths lie end to end."""
        ids = self.tokenizer([" ".join(p) for p in prompts], padding=True, return_tensors="pt")
        real = ids["attention_mask"].bool()
        return ids["input_ids"][real], real.flatten().cumsum(0).view_as(real) - 1

    def read(self, tokens: Tensor, paths: Tensor) -> Tensor:
        real = paths.diff(prepend=paths[:, :1] - 1) > 0  # a repeated step is padding
        ids, real = socrel.send(tokens[paths], self.device), socrel.send(real, self.device)
        out = self.bert(ids, attention_mask=real, output_hidden_states=True)
        return torch.stack(out.hidden_states[::3])[None, :, real]


class ConSoROrRival(socrel.ConSoR):
    """ConSoR, on the encoders that the setting `encoders` names."""

    def __init__(self, s: Any, classes: Sequence[str], zoo: socrel.Zoo) -> None:
        super().__init__(s, classes, zoo)
        self.to_joint_space: nn.Module = nn.Identity()
        if s.encoders == "vit-bert" and s.global_fusion and s.joint_width != ViTAndBERT.image_width:
            # CLIP brings its own projection of the photo's summary; ViT's has to be learned.
            self.to_joint_space = nn.Linear(ViTAndBERT.image_width, s.joint_width, bias=False)

    def look(
        self, encoders: socrel.Encoders, images: list[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        pixels, layers, summaries = super().look(encoders, images)
        return pixels, layers, self.to_joint_space(summaries)

    def make_encoders(self, s: Any, zoo: socrel.Zoo) -> socrel.Encoders:
        return ViTAndBERT(s, zoo) if s.encoders == "vit-bert" else super().make_encoders(s, zoo)

    @classmethod
    def reads(cls, s: Any) -> set[str]:
        names = super().reads(s) | {"encoders"}
        return names | {"joint_width"} if s.encoders == "vit-bert" else names

    @classmethod
    def problems(cls, s: Any) -> list[str]:
        if s.finetune and s.encoders != "clip":
            return ["finetune is for TRGAT's CNN and ConSoR's CLIP."]
        if s.encoders == "vit-bert" and s.joint_width % s.heads != 0:
            return [f"joint_width={s.joint_width} must be a multiple of heads={s.heads}."]
        return super().problems(s)


class ZeroShot(socrel.Model):
    """CLIP as it comes: the whole photo against each class sentence. Every pair gets one answer."""

    def __init__(self, s: Settings, classes: Sequence[str], zoo: socrel.Zoo) -> None:
        super().__init__(s)
        self.clip = zoo.clip(s)
        self.sentences = [socrel.CLASS_SENTENCE.format(name) for name in classes]
        self.clip.room_beside(self.sentences)

    @cached_property
    def embeddings(self) -> Tensor:
        return self.clip.embed(self.sentences)  # (C, r)

    def forward(self, batch: Batch, explain: bool = False) -> Output:
        _, summaries = self.clip.look(batch.images)  # (B, r)
        logits = socrel.contrast_with_prompts(summaries, self.embeddings[None], self.clip.scale)
        return Output(logits[batch.graph.photo_of_pair])

    @classmethod
    def reads(cls, s: Any) -> set[str]:
        return {"pretrained", "clip", "clip_weights"}

    @classmethod
    def takes_steps(cls, s: Any) -> bool:
        return False
