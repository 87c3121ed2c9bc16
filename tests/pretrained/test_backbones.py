"""The backbones as training uses them."""

from copy import deepcopy

import pytest
import timm
import torch

from socrel_kit.pretrained.backbones import fold_batch_norms


@pytest.mark.parametrize("name", ["resnet10t", "resnet14t", "test_resnet"])
def test_folding_batch_norms_keeps_outputs_gradients_and_names(name):
    plain = timm.create_model(name, features_only=True).double().eval()
    norms = [x for x in plain.modules() if isinstance(x, torch.nn.BatchNorm2d)]
    for norm in norms:
        for values in norm.weight, norm.bias, norm.running_mean, norm.running_var:
            values.data.uniform_(0.5, 1.5)
    folded, x = deepcopy(plain), torch.randn(1, 3, 64, 64).double()
    fold_batch_norms(folded)
    results, batch_norms = [], []
    for net in plain, folded:
        with torch.profiler.profile() as profile:
            out = net(x)[-1]
        batch_norms.append(sum(event.name == "aten::batch_norm" for event in profile.events()))
        results.append([out, *torch.autograd.grad(out.square().sum(), list(net.parameters()))])
    torch.testing.assert_close(*results)
    assert folded.state_dict().keys() == plain.state_dict().keys()
    assert batch_norms[0] == len(norms) and batch_norms[1] <= 3  # those of the stem remain
