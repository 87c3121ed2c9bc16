"""The library's trained weights, under the names of the lessons' modules."""

import re

from torch import Tensor, nn

RENAMED = {  # a pattern in the library's name, and what replaces it
    r"backbone\.fpn\.inner_blocks\.(\d)\.0": r"pyramid.lateral.\1",
    r"backbone\.fpn\.layer_blocks\.0\.0": "pyramid.output",
    r"msat\.patch\.": "msat.embedding.project.",
    r"msat\.position": "msat.embedding.position",
    r"(side\.\d|interpersonal\.0)\.(qkv|out)": r"\1.attention.\2",
    r"interpersonal\.0": "interpersonal.layer",
    r"cir\.join": "cir.interpersonal.join",
    r"contextual\.0": "decoder",
    r"in_proj_": "qkv.",
    r"out_proj": "out",
}


def renamed(library: nn.Module, yours: nn.Module) -> dict[str, Tensor]:
    """A state_dict for `yours`. The library keeps query, key and value in one matrix."""
    state = {}
    for name, tensor in library.state_dict().items():
        for pattern, replacement in RENAMED.items():
            name = re.sub(pattern, replacement, name)
        if "qkv" in name:
            for layer, rows in zip(["query", "key", "value"], tensor.chunk(3)):
                state[name.replace("qkv", layer)] = rows
        else:
            state[name] = tensor
    return {name: tensor for name, tensor in state.items() if name in yours.state_dict()}
