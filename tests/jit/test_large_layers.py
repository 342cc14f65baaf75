"""Compiled convolutions and wide layers give what torch's own do."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import trl_agents as ta
from trl_agents._jit.compile import large_layers


def with_gradients(function):
    def both(x, *weights):
        with torch.enable_grad():
            weights = [w.detach().requires_grad_() for w in weights]
            y = function(x, *weights)
            return y.detach(), torch.autograd.grad(y.square().mean(), weights)

    return both


def test_stacks_of_bytes_through_convolutions_and_a_wide_layer(monkeypatch):
    if torch.backends.mkldnn.is_available():
        monkeypatch.setattr(large_layers, "_mkl_leaves_half_idle", lambda: True)

    def network(stacks, first, second, wide):
        x = functional.conv2d(stacks.float() / 255, first, stride=2).tanh()
        x = functional.conv2d(x, second, padding=1, groups=2).flatten(1)
        return x @ wide.T + x[:1] @ wide.T

    stacks = torch.randint(256, (16, 4, 19, 17), dtype=torch.uint8)
    layers = nn.Conv2d(4, 6, 3), nn.Conv2d(6, 8, 3, groups=2), nn.Linear(8 * 9 * 8, 256)
    arguments = stacks, *(layer.weight.detach() for layer in layers)
    function = with_gradients(network)
    torch.testing.assert_close(ta.jit(function, "compiled")(*arguments), function(*arguments))


@pytest.mark.long
@pytest.mark.parametrize(
    "network",
    [
        lambda x, w: functional.conv_transpose2d(x.float(), w, stride=2),
        lambda x, w: functional.conv2d(x[:, :, ::2].float() - 9, w[:, :, :1, :1]),
        lambda x, w: functional.conv2d(x.float(), w).flatten()[:33].unfold(0, 5, 7)[:, ::2],
        lambda x, w: functional.conv1d(x.flatten(2).float(), w.flatten(2)),
        lambda x, w: functional.max_pool2d(functional.conv2d(x.float(), w), 2).view(2, -1),
        lambda x, w: functional.conv2d(x[:1, :, :1, :1].float() * torch.ones(5, 5), w),
    ],
)
def test_other_convolutions(network):
    arguments = torch.randint(256, (2, 4, 8, 8), dtype=torch.uint8), torch.randn(4, 4, 3, 3) / 255
    function = with_gradients(network)
    found = ta.jit(function, "compiled")(*arguments)
    torch.testing.assert_close(found, function(*arguments), rtol=1e-4, atol=1e-4)
