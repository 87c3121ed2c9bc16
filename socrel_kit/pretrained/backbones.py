"""socrel.py's pretrained networks as training uses them: frozen with a feature cache, or trainable
with activation checkpointing."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import socrel
from socrel import PrefixTree
from socrel_kit.pretrained.cache import FeatureCache, Tensors


def fold_batch_norms(net: nn.Module) -> None:
    """A batch norm with fixed statistics is an affine map, so it can be folded into the weights of
    the convolution before it. Outputs, gradients and the weights' names stay the same, and the
    backward pass has half as many feature maps to keep. It applies to timm's ResNets."""
    from timm.models.resnet import BasicBlock, Bottleneck

    def folded(conv: Any, norm: Any, x: Tensor) -> Tensor:
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()  # (channels,)
        bias = norm.bias - scale * norm.running_mean
        return conv._conv_forward(x, scale[:, None, None, None] * conv.weight, bias)

    for block in (x for x in net.modules() if isinstance(x, BasicBlock | Bottleneck)):
        pairs: list[tuple] = [(block.conv1, block.bn1), (block.conv2, block.bn2)]
        pairs += [(block.conv3, block.bn3)] if isinstance(block, Bottleneck) else []
        pairs += [tuple(block.downsample.children())[-2:]] if block.downsample else []
        for conv, norm in pairs:
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                conv.forward = partial(folded, conv, norm)  # type: ignore[method-assign]
                norm.forward = nn.Identity().forward  # type: ignore[method-assign]


class CheckpointedCNN(socrel.CNN):
    """It keeps no activations: the backward pass computes them again, a few photos at a time."""

    def forward(self, pixels: Tensor) -> list[Tensor]:
        forward = super().forward
        if not torch.is_grad_enabled():
            return forward(pixels)
        height, width = pixels.shape[2:]
        chunks = socrel.to_device(pixels, self.device).split(max(1, 1_500_000 // (height * width)))
        outputs = [checkpoint(forward, chunk, use_reentrant=False) for chunk in chunks]
        return [torch.cat(level) for level in zip(*outputs)]


class CachedCNN(socrel.CNN):
    feature_cache: FeatureCache

    def encode_images(self, images: list[Tensor]) -> list[Tensors]:
        return self.feature_cache(super().encode_images, images)


class CachedDualEncoder(socrel.DualEncoder):
    """A mixin that caches the hidden states of each photo and of each prefix tree."""

    feature_cache: FeatureCache

    def encode_images(self, images: list[Tensor]) -> tuple[Tensor, Tensor]:
        hidden_states, embeddings = zip(*self.feature_cache(self.compute_images, images))
        by_layer = torch.stack(hidden_states, dim=1)  # so that each layer's states are contiguous
        return by_layer.transpose(0, 1), torch.stack(embeddings)

    def compute_images(self, images: list[Tensor]) -> list[Tensors]:
        return list(zip(*super().encode_images(images)))

    def encode_texts(self, trees: list[PrefixTree]) -> list[Tensor]:
        return [hidden_states for (hidden_states,) in self.feature_cache(self.compute_texts, trees)]

    def compute_texts(self, trees: list[PrefixTree]) -> list[Tensors]:
        """Concatenated trees are one larger tree, so several photos share a forward pass."""
        per_pass = max(1, 4096 // max(len(tokens) for tokens, _ in trees))
        longest = max(paths.shape[1] for _, paths in trees)
        outputs: list[Tensors] = []
        for start in range(0, len(trees), per_pass):
            tokens, paths = zip(*trees[start : start + per_pass])
            sizes = [len(x) for x in tokens]
            padded = [F.pad(x, (0, longest - x.shape[1]), mode="replicate") for x in paths]
            shifted = [x + sum(sizes[:n]) for n, x in enumerate(padded)]
            hidden_states = self.encode_text(torch.cat(tokens), torch.cat(shifted))[0]
            outputs += [(x,) for x in hidden_states.split(sizes, dim=1)]
        return outputs


class CachedCLIP(CachedDualEncoder, socrel.CLIP):
    def embed_sentences(self, sentences: Sequence[str]) -> Tensor:
        """A corpus comes from no photo, so even prediction caches it. A few class names are quicker
        to embed again than to look up."""
        [(embeddings,)] = self.feature_cache(
            self.compute_sentences, [sentences], len(sentences) > 10
        )
        return embeddings

    def compute_sentences(self, lists: list[Sequence[str]]) -> list[Tensors]:
        return [(socrel.CLIP.embed_sentences(self, sentences),) for sentences in lists]
