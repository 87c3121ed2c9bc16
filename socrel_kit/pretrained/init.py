"""Near-identity initialisation of the layers on top of a frozen backbone, which neither paper has.

With the usual random weights, a model starts by scrambling its backbone's features, and a few
hundred photos cannot undo that. Here projections start small, and each deeper layer starts close
to the identity. The setting is gentle_start. It changes only the initial weights.
"""

import torch
from torch import nn

import socrel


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
