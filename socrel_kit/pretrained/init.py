"""Two ways to initialise the layers on top of a frozen backbone, which neither paper has.

With the usual random weights, a model starts by scrambling its backbone's features, and a few
hundred photos cannot undo that. With gentle_start, projections start small, and each deeper layer
starts close to the identity. With probe_first, ConSoR then starts out as a linear probe.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import socrel
from socrel_kit.pretrained.corpora import zero_shot_prompts
from socrel_kit.util import logistic

# The prompts are about 13 long, so beside this they start as a small correction, and change slowly.
CLASS_EMBEDDING_NORM = 300


def scale_down(layer: nn.Module) -> None:
    for parameter in layer.parameters():
        parameter.mul_(0.1)


@torch.no_grad()
def init_near_identity(model: nn.Module) -> None:
    is_first_layer = True
    for module in model.modules():
        match module:
            case socrel.TRGATLayer(step=step, triangle=triangle):
                identity = torch.eye(step.f_E.out_features)
                for f in step.f_N, step.f_E, *([triangle.f_TR] if triangle else []):
                    f.weight.mul_(0.1)
                    f.weight[:, -len(identity) :] += identity  # the input that f updates is last
                if is_first_layer:  # so that an edge starts with its two nodes' features in it
                    step.f_E.weight[:, : len(identity)] += identity
                is_first_layer = False
            case socrel.Backbone():
                scale_down(module.fpn.inner_blocks)
                nn.init.dirac_(module.fpn.layer_blocks[0][0].weight)
            case socrel.MSAT() if hasattr(module, "image"):
                module.patch.weight.zero_()
                scale_down(module.image.out[1])
            case socrel.Gate():
                scale_down(module.project)
            case socrel.SelfAttention():
                module.out.weight.zero_()
                module.mlp.get_parameter("3.weight").zero_()
            case socrel.CIR():
                scale_down(module.join)
            case socrel.ContextDecoder():
                scale_down(module.attention.out_proj)
                module.mlp.get_parameter("3.weight").zero_()


def solve_photo_probe(
    model: socrel.ConSoR, classes: list[str], batches: Iterable[tuple[socrel.Batch, Tensor]]
) -> tuple[Tensor, Tensor]:
    """A linear probe's weights (C, r) on the normalised image embedding, and its mean norm."""

    def embed(batch: socrel.Batch) -> Tensor:
        _, _, image_embeddings = model.encode_images(batch.images)
        return image_embeddings[batch.graph.photo_of_pair]

    chunks, labels, weights, photo = logistic.collect_pairs(batches, embed)
    embeddings = torch.cat(chunks)  # (pairs, r)
    x = F.normalize(embeddings, dim=1)
    mean, r = x.mean(0), x.shape[1]
    scale = 2 / r**0.5 * logistic.inverse_std(x.std(0, correction=0))
    zero_shot = torch.zeros(len(classes), r)  # the L2 penalty pulls the weights towards these
    if isinstance(model.encoders, socrel.CLIP):
        names = model.encoders.embed_sentences(zero_shot_prompts(classes))
        names = F.normalize(names.float().cpu(), dim=1)
        names = names - names.mean(0)
        zero_shot = 0.2 * names * logistic.inverse_std((x @ names.T).std(0, correction=0))[:, None]
    pairs = logistic.LabelledPairs(
        [(x - mean) * scale], (x - mean) @ zero_shot.T, labels, weights, photo
    )
    weight, bias, _ = logistic.solve(pairs, l2=1.0, iterations=200)
    weight = weight * scale + zero_shot
    # A cosine has no bias. But x · mean is nearly constant, so that direction can stand in for one.
    weight += (bias - weight @ mean)[:, None] * mean / mean.square().sum()
    return weight, embeddings.norm(dim=1).mean()


@torch.no_grad()
def init_from_linear_probe(
    model: socrel.Model, classes: list[str], batches: Iterable[tuple[socrel.Batch, Tensor]]
) -> None:
    """Linear probing before fine-tuning. After init_near_identity, Eq. 12's output is about half
    of the image embedding, so the classifier can be set to give the probe's logits. The adapter
    and the reasoning then learn only what the probe lacks: how a photo's pairs differ."""
    if not isinstance(model, socrel.ConSoR):  # a model of your own with only ConSoR's recipe
        return
    weight, norm = solve_photo_probe(model, classes, batches)
    for module in model.modules():
        if isinstance(module, socrel.GlobalFusion):
            for parameter in module.parameters():
                parameter.zero_()  # so that its gate is exactly a half
    if model.settings.classifier == "linear":
        model.classifier.weight.copy_(2 * weight / norm)
        return
    # A unit vector that all classes share keeps their norms about equal, and a softmax ignores it.
    shared = F.normalize(torch.randn(weight.shape[1]), dim=0)
    scale = float(model.logit_scale())
    model.class_embeddings.copy_(CLASS_EMBEDDING_NORM * (shared + weight / scale))
