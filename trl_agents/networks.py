"""Plain `nn.Module`s for building policies and value networks."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from gymnasium.spaces import Discrete, MultiDiscrete
from torch import Tensor, nn

from trl_agents._base.errors import InputError, suggestion
from trl_agents._envs.source import EnvLike, spaces_of
from trl_agents._envs.spaces import Field, Spaces
from trl_agents._parts.images import Convolutions, Picture

__all__ = ["Bounds", "Dueling", "Trunk", "mlp"]

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "elu": nn.ELU, "silu": nn.SiLU}


def mlp(
    inputs: int, outputs: int, hidden: Sequence[int] = (64, 64), activation: str = "relu"
) -> nn.Sequential:
    """Linear layers with `activation` (relu, tanh, elu or silu) between them."""
    head = nn.Linear([inputs, *hidden][-1], outputs)
    return nn.Sequential(*hidden_layers(inputs, hidden, activation), head)


def hidden_layers(inputs: int, hidden: Sequence[int], activation: str) -> nn.Sequential:
    if activation not in ACTIVATIONS:
        raise InputError(
            f"Unknown activation '{activation}'. {suggestion(activation, ACTIVATIONS)}"
        )
    layers = nn.Sequential()
    for before, after in itertools.pairwise([inputs, *hidden]):
        layers.extend([nn.Linear(before, after), ACTIVATIONS[activation]()])
    return layers


class Dueling(nn.Module):
    """A head that gives Q = V + A - mean A from `features`."""

    def __init__(self, features: int, actions: int) -> None:
        super().__init__()
        self.value = nn.Linear(features, 1)
        self.advantage = nn.Linear(features, actions)

    def forward(self, features: Tensor) -> Tensor:
        advantage: Tensor = self.advantage(features)
        value: Tensor = self.value(features)
        return value + advantage - advantage.mean(-1, keepdim=True)


class Trunk(nn.Module):
    """Any observation of `env` to `features` numbers, through `hidden` layers.

    Discrete parts become one-hot, pictures go through convolutions, and the rest is flattened.
    It takes the tensors that `in_keys` names, then `extra` more numbers, such as an action.
    """

    def __init__(
        self,
        env: EnvLike | Spaces,
        hidden: Sequence[int] = (64, 64),
        activation: str = "relu",
        extra: int = 0,
    ) -> None:
        super().__init__()
        spaces = spaces_of(env)
        encoders = [_encoder(field) for field in spaces.inputs]
        width = sum(encoder.features for encoder in encoders) + extra
        self.in_keys = spaces.keys
        self.features = [width, *hidden][-1]
        self.encoders = nn.ModuleList(encoders)
        self.layers = hidden_layers(width, hidden, activation)

    def forward(self, *inputs: Tensor) -> Tensor:
        parts = [encode(part) for encode, part in zip(self.encoders, inputs, strict=False)]
        parts += inputs[len(parts) :]
        features: Tensor = self.layers(torch.cat(parts, -1) if len(parts) > 1 else parts[0])
        return features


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
        unit = (action - self.middle) / self.radius.clamp(min=1e-12)
        return unit.reshape(*action.shape[: action.ndim - self.middle.ndim], self.features)


class Flat(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.axes, self.features = len(shape), math.prod(shape)

    def forward(self, value: Tensor) -> Tensor:
        return value.reshape(*value.shape[: value.ndim - self.axes], -1).to(torch.float32)


class OneHot(Flat):
    """One feature for each value of each entry."""

    def __init__(self, space: Discrete | MultiDiscrete) -> None:
        super().__init__(space.shape or ())
        counts = np.ravel(space.n if isinstance(space, Discrete) else space.nvec)
        self.ranges = list(zip(np.ravel(space.start).tolist(), counts.tolist(), strict=True))
        self.features = int(counts.sum())

    def forward(self, value: Tensor) -> Tensor:
        entries = value.reshape(*value.shape[: value.ndim - self.axes], -1, 1).unbind(-2)
        hot = [
            entry == torch.arange(start, start + count, device=value.device)
            for entry, (start, count) in zip(entries, self.ranges, strict=True)
        ]
        return torch.cat(hot, -1).to(torch.float32)


def _encoder(field: Field) -> Flat | Convolutions:
    if isinstance(field.space, Discrete | MultiDiscrete):
        return OneHot(field.space)
    picture = Picture.of(field.space)
    return Convolutions(picture) if picture else Flat(field.shape)
