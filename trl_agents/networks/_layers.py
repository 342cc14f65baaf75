"""Layers and heads, and their first weights."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trl_agents._base.errors import InputError, suggestion
from trl_agents._bind.resetting import reset
from trl_agents._envs.source import EnvLike, spaces_of
from trl_agents._envs.spaces import Spaces

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "elu": nn.ELU, "silu": nn.SiLU}


def mlp(
    inputs: int,
    outputs: int,
    hidden: Sequence[int] = (64, 64),
    activation: str = "relu",
    *,
    layer_norm: bool = False,
) -> nn.Sequential:
    """Linear layers with `activation` (relu, tanh, elu or silu) between them."""
    head = nn.Linear([inputs, *hidden][-1], outputs)
    return nn.Sequential(*hidden_layers(inputs, hidden, activation, layer_norm=layer_norm), head)


def hidden_layers(
    inputs: int, hidden: Sequence[int], activation: str, *, layer_norm: bool = False
) -> nn.Sequential:
    """For each width: a linear layer, a `LayerNorm` if one is asked for, and `activation`."""
    layers, kind = nn.Sequential(), activation_named(activation)
    for before, after in itertools.pairwise([inputs, *hidden]):
        norm = [nn.LayerNorm(after)] if layer_norm else []
        layers.extend([nn.Linear(before, after), *norm, kind()])
    return layers


def activation_named(name: str) -> type[nn.Module]:
    if name not in ACTIVATIONS:
        raise InputError(f"Unknown activation '{name}'. {suggestion(name, ACTIVATIONS)}")
    return ACTIVATIONS[name]


def orthogonal(module: nn.Module, gain: float | None = None) -> None:
    """For `compose(weights=...)`: orthogonal weights and zero biases, in linear and 2D layers.

    The default gain is the square root of 2, except in the heads of `stochastic_actor` (0.01, so
    that it starts close to uniform) and `value_critic` (1). Other modules reset themselves, and
    frozen weights stay. Orthogonal weights are from Saxe et al. (2014).
    """
    if not isinstance(module, nn.Linear | nn.Conv2d):
        with torch.no_grad():
            reset(module)
    elif module.weight.requires_grad:
        nn.init.orthogonal_(module.weight, gain or getattr(module, "gain", math.sqrt(2)))
        if module.bias is not None:
            nn.init.zeros_(module.bias)


class Dueling(nn.Module):
    """A head that gives `Q = V + A - mean(A)` from `features` (Wang et al., 2016)."""

    def __init__(self, features: int, actions: int) -> None:
        super().__init__()
        self.value = nn.Linear(features, 1)
        self.advantage = nn.Linear(features, actions)

    def forward(self, features: Tensor) -> Tensor:
        advantage: Tensor = self.advantage(features)
        value: Tensor = self.value(features)
        return value + advantage - advantage.mean(-1, keepdim=True)


class Bounds(nn.Module):
    """Maps flat numbers in [-1, 1] to the actions of `env`, whose space is a Box."""

    middle: Tensor
    radius: Tensor

    def __init__(self, env: EnvLike | Spaces) -> None:
        super().__init__()
        low, high = spaces_of(env).bounds()
        self.features = low.numel()
        self.register_buffer("middle", (high + low) / 2)
        self.register_buffer("radius", (high - low) / 2)

    def forward(self, unit: Tensor) -> Tensor:
        return unit.reshape((*unit.shape[:-1], *self.middle.shape)) * self.radius + self.middle

    def inverse(self, action: Tensor) -> Tensor:
        """An action as flat numbers in [-1, 1], as a critic reads it."""
        unit = (action - self.middle) / self.radius.clamp(min=1e-12)
        return unit.reshape(*action.shape[: action.ndim - self.middle.ndim], self.features)
