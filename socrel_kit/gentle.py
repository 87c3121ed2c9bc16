"""A gentle start for the papers' models, which neither paper has.

With the usual random weights, a model begins by scrambling its frozen backbone's features, and a
few hundred photos cannot undo that. Here what reads those features starts small, and each deeper
layer starts by passing its input on. Only the starting weights change, not the equations.
"""

import torch
from torch import nn

import socrel


def shrink(layer: nn.Module) -> None:
    for parameter in layer.parameters():
        parameter.mul_(0.1)


def start_layer(layer: socrel.TRGATLayer, first: bool) -> None:
    """Each update's last input is the node or edge that it updates."""
    updates = [layer.step.f_N, layer.step.f_E]
    if layer.triangle is not None:
        updates.append(layer.triangle.f_TR)
    dim = layer.step.f_E.out_features
    for f in updates:
        f.weight.mul_(0.1)
        f.weight[:, -dim:] += torch.eye(dim)
    if first:  # so that an edge begins with its two people in it
        layer.step.f_E.weight[:, :dim] += torch.eye(dim)


@torch.no_grad()
def start_gently(model: nn.Module) -> None:
    layers = [x for x in model.modules() if isinstance(x, socrel.TRGATLayer)]
    for layer in layers:
        start_layer(layer, first=layer is layers[0])
    for part in model.modules():
        match part:
            case socrel.Backbone():
                shrink(part.fpn.inner_blocks)
                nn.init.dirac_(part.fpn.layer_blocks[0][0].weight)
            case socrel.MSAT() if part.adapts_image:
                part.patch.weight.zero_()
                shrink(part.image.out[1])
            case socrel.Gate():
                shrink(part.project)
            case socrel.SelfAttention():
                part.out.weight.zero_()
                part.mlp.get_parameter("3.weight").zero_()
            case socrel.CIR():
                shrink(part.join)
            case socrel.ContextDecoder():
                shrink(part.attention.out_proj)
                part.mlp.get_parameter("3.weight").zero_()
