"""socrel.py's pretrained networks as training uses them: frozen ones with a cache behind them, and
a CNN that trains within bounded memory."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import socrel
from socrel import Tree
from socrel_kit.cache import Cache, Recall, Tensors
from socrel_kit.settings import Config


class TrainingCNN(socrel.CNN):
    """Keeps no activations: the backward pass computes them again, a few photos at a time."""

    def see(self, pixels: Tensor) -> list[Tensor]:
        if not torch.is_grad_enabled():
            return super().see(pixels)
        height, width = pixels.shape[2:]
        parts = socrel.send(pixels, self.device).split(max(1, 1_500_000 // (height * width)))
        see = super().see
        answers = [checkpoint(see, part, use_reentrant=False) for part in parts]
        return [torch.cat(level) for level in zip(*answers)]


class FrozenCNN(socrel.CNN):
    def __init__(self, s: Config, cache: Cache | None, precision: torch.dtype | None) -> None:
        super().__init__(s)
        self.recall = Recall(self, cache, precision, s.cache_bits)

    def look(self, images: list[Tensor]) -> list[Tensors]:
        return self.recall(super().look, images)


class FrozenEncoders(socrel.Encoders):
    """Put before a class of encoders, it makes them remember each photo and each tree."""

    recall: Recall

    def look(self, images: list[Tensor]) -> tuple[Tensor, Tensor]:
        layers, summaries = zip(*self.recall(self.look_anew, images))
        return torch.stack(layers), torch.stack(summaries)

    def look_anew(self, images: list[Tensor]) -> list[Tensors]:
        return list(zip(*super().look(images)))

    def read_all(self, trees: list[Tree]) -> list[Tensor]:
        return [layers for (layers,) in self.recall(self.read_anew, trees)]

    def read_anew(self, trees: list[Tree]) -> list[Tensors]:
        """Trees laid end to end are one larger tree, so several photos' prompts share a pass."""
        together = max(1, 4096 // max(len(tokens) for tokens, _ in trees))
        answers: list[Tensors] = []
        for start in range(0, len(trees), together):
            some = trees[start : start + together]
            layers = self.read(*joined(some))[0]
            answers += [(x,) for x in layers.split([len(tokens) for tokens, _ in some], dim=1)]
        return answers


def joined(trees: Sequence[Tree]) -> Tree:
    longest = max(paths.shape[1] for _, paths in trees)
    all_paths, offset = [], 0
    for tokens, paths in trees:
        all_paths.append(offset + F.pad(paths, (0, longest - paths.shape[1]), mode="replicate"))
        offset += len(tokens)
    return torch.cat([tokens for tokens, _ in trees]), torch.cat(all_paths)


class FrozenCLIP(FrozenEncoders, socrel.CLIP):
    def __init__(self, s: Config, cache: Cache | None, precision: torch.dtype | None) -> None:
        super().__init__(s)
        self.recall = Recall(self, cache, precision, s.cache_bits)

    def embed(self, sentences: Sequence[str]) -> Tensor:
        """A word list comes from no photo, so even predicting keeps it. A few class names are
        quicker to embed again than to look up."""
        [(embeddings,)] = self.recall(self.embed_anew, [sentences], always_keep=len(sentences) > 10)
        return embeddings

    def embed_anew(self, lists: list[Sequence[str]]) -> list[Tensors]:
        embed = super().embed
        return [(embed(sentences),) for sentences in lists]
