"""Trunks, plain or recurrent: from any observation to features."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import torch
from gymnasium.spaces import Discrete, MultiDiscrete
from tensordict import NestedKey
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn
from torchrl.modules import GRUModule, LSTMModule

from trl_agents._base.errors import InputError, summary
from trl_agents._envs.source import EnvLike, spaces_of
from trl_agents._envs.spaces import Field, Picture, Spaces, value_range
from trl_agents._settings.fields import checked
from trl_agents._settings.limits import WIDTH
from trl_agents.networks._layers import hidden_layers

MakeNetwork = Callable[[tuple[int, ...]], nn.Module]
_SMALLEST_ATARI_SIDE = 36  # what the large strides need


class Trunk(nn.Module):
    """Any observation of `env` to `features` numbers, through `hidden` layers.

    Discrete parts become one-hot, pictures go through convolutions, and the rest is flattened.
    It takes the tensors that `in_keys` names, then `extra` more numbers, such as an action. Its
    `layers` get them all as `inputs` numbers.

    Args:
        layer_norm: A `LayerNorm` after each hidden layer and convolution, or after `network`.
        network: Makes your own module from the shape of one row of its input. With pictures, it
            replaces the convolutions, and gets [rows, channels, height, width] divided by their
            largest value. Otherwise it replaces the hidden layers, and gets [rows, numbers].

    Example:
        >>> trunk = ta.networks.Trunk("CartPole-v1", hidden=(32,))
        >>> trunk(torch.zeros(5, 4)).shape
        torch.Size([5, 32])
    """

    def __init__(
        self,
        env: EnvLike | Spaces,
        hidden: Sequence[int] = (64, 64),
        activation: str = "relu",
        extra: int = 0,
        *,
        layer_norm: bool = False,
        network: MakeNetwork | None = None,
    ) -> None:
        super().__init__()
        spaces = spaces_of(env)
        encoders = [_encoder(field, network, layer_norm) for field in spaces.inputs]
        width = sum(encoder.features for encoder in encoders) + extra
        self.in_keys, self.inputs = spaces.keys, width
        self.encoders = nn.ModuleList(encoders)
        self.has_hidden_layers = not network or any(isinstance(x, Convolutions) for x in encoders)
        self.layers: nn.Module
        if network is None or self.has_hidden_layers:
            self.layers = hidden_layers(width, hidden, activation, layer_norm=layer_norm)
            self.features = [width, *hidden][-1]
        else:
            self.layers, self.features = _own(network, (width,), layer_norm)

    def forward(self, *inputs: Tensor) -> Tensor:
        parts = [encode(part) for encode, part in zip(self.encoders, inputs, strict=False)]
        parts += inputs[len(parts) :]
        features: Tensor = self.layers(torch.cat(parts, -1) if len(parts) > 1 else parts[0])
        return features


class Recurrent(TensorDictSequential):  # type: ignore[misc]
    """`trunk`, then a stock `GRUModule` or `LSTMModule` of `size` features.

    It takes a trunk's place in any actor or critic of a single agent. Its state is "NAME_state",
    and an LSTM's also "NAME_cell". Each that an agent has needs a `name` of its own.
    """

    def __init__(
        self,
        trunk: Trunk,
        kind: Literal["gru", "lstm"] = "gru",
        size: int = 64,
        name: str = "recurrent",
    ) -> None:
        if kind not in ("gru", "lstm"):
            raise InputError(f"A Recurrent is a 'gru' or an 'lstm', not {kind!r}.")
        size = checked("size", size, int, low=1, high=WIDTH)
        given, features, state, cell = (f"{name}_{x}" for x in ("input", "output", "state", "cell"))
        if taken := [key for key in (given, features, state, cell) if key in trunk.in_keys]:
            raise InputError(f"The observation has an entry '{taken[0]}'. Choose another name.")
        states = [state] if kind == "gru" else [state, cell]
        memory = (GRUModule if kind == "gru" else LSTMModule)(
            trunk.features,
            size,
            in_keys=[given, *states],
            out_keys=[features, *(("next", key) for key in states)],
        )
        super().__init__(TensorDictModule(trunk, trunk.in_keys, [given]), memory)
        self.features, self.features_key = size, features


def with_head(
    env: Spaces, trunk: Trunk | Recurrent, out_keys: list[NestedKey], *head: nn.Module
) -> TensorDictModuleBase:
    if not isinstance(trunk, Recurrent):
        return TensorDictModule(Network(trunk, *head), env.keys, out_keys)
    layers = nn.Sequential(*head) if len(head) > 1 else head[0]
    return TensorDictSequential(trunk, TensorDictModule(layers, [trunk.features_key], out_keys))


class Network(nn.Module):
    """A trunk and a head. Unlike `nn.Sequential`, it takes several inputs."""

    def __init__(self, trunk: Trunk, *head: nn.Module) -> None:
        super().__init__()
        self.trunk, self.head = trunk, nn.Sequential(*head)

    def forward(self, *inputs: Tensor) -> Tensor:
        outputs: Tensor = self.head(self.trunk(*inputs))
        return outputs


class OwnNetwork(nn.Module):
    """`make(shape)`, from [..., *shape] to [..., features]. That module gets one axis of rows."""

    def __init__(self, make: MakeNetwork, shape: tuple[int, ...]) -> None:
        super().__init__()
        if isinstance(make, nn.Module) or not callable(make):
            raise InputError(
                "network is a function from a shape to a new module, since an agent may need "
                f"several. It can't be a {type(make).__name__}."
            )
        try:
            self.network, self.shape = make(shape), shape
        except Exception as error:
            raise InputError(f"network({shape}) failed: {summary(error)}") from error
        if not isinstance(self.network, nn.Module):
            raise InputError(f"network must make an nn.Module, not {type(self.network).__name__}.")
        modes = {part: part.training for part in self.network.modules()}
        try:
            with torch.no_grad():  # this also gives lazy layers their sizes
                self.features = self.network.eval()(torch.zeros(2, *shape)).reshape(2, -1).shape[1]
        except Exception as error:
            raise InputError(
                f"Your network must turn [rows, {', '.join(map(str, shape))}] into one tensor: "
                f"{summary(error)}"
            ) from error
        for part, mode in modes.items():
            part.training = mode

    def forward(self, inputs: Tensor) -> Tensor:
        features: Tensor = self.network(inputs.reshape(-1, *self.shape))
        return features.reshape(*inputs.shape[: inputs.ndim - len(self.shape)], self.features)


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
        low, high = (np.ravel(ends).tolist() for ends in value_range(space))
        self.ranges = list(zip(low, high, strict=True))
        self.features = sum(high) - sum(low)

    def forward(self, value: Tensor) -> Tensor:
        entries = value.reshape(*value.shape[: value.ndim - self.axes], -1, 1).unbind(-2)
        hot = [
            entry == torch.arange(low, high, device=value.device)
            for entry, (low, high) in zip(entries, self.ranges, strict=True)
        ]
        return torch.cat(hot, -1).to(torch.float32)


def _encoder(field: Field, network: MakeNetwork | None, layer_norm: bool) -> "Flat | Convolutions":
    if isinstance(field.space, Discrete | MultiDiscrete):
        return OneHot(field.space)
    if (picture := Picture.of(field.space)) is None:
        return Flat(field.shape)
    if network is None:
        return Convolutions(picture, *default_convolutions(picture, layer_norm))
    return Convolutions(picture, *_own(network, (picture.channels, *picture.size), layer_norm))


def _own(network: MakeNetwork, shape: tuple[int, ...], layer_norm: bool) -> tuple[nn.Module, int]:
    own = OwnNetwork(network, shape)
    return nn.Sequential(own, nn.LayerNorm(own.features)) if layer_norm else own, own.features


def default_convolutions(picture: Picture, layer_norm: bool) -> tuple[nn.Module, int]:
    """Those of Mnih et al. (2015), or smaller strides for small pictures, and their features."""
    large = min(picture.size) >= _SMALLEST_ATARI_SIDE
    # Each layer's channels, kernel and stride.
    plan = ((32, 8, 4), (64, 4, 2), (64, 3, 1)) if large else ((32, 4, 2), (64, 3, 2))
    layers, channels, size = nn.Sequential(), picture.channels, picture.size
    for width, kernel, stride in plan:
        layers.append(nn.Conv2d(channels, width, kernel, stride))
        channels, size = width, tuple((side - kernel) // stride + 1 for side in size)
        layers.extend([nn.LayerNorm([channels, *size]), nn.ReLU()] if layer_norm else [nn.ReLU()])
    return layers, channels * math.prod(size)


class Convolutions(nn.Module):
    """Pictures as an environment gives them, to `features` numbers."""

    def __init__(self, picture: Picture, layers: nn.Module, features: int) -> None:
        super().__init__()
        self.picture, self.layers, self.features = picture, layers, features

    def forward(self, pixels: Tensor) -> Tensor:
        picture = self.picture
        rows = pixels.shape[: pixels.ndim - len(picture.shape)]
        if picture.channels_last:
            pixels = pixels.movedim(-1, -3)
        pixels = pixels.reshape(-1, picture.channels, *picture.size).to(torch.float32)
        features: Tensor = self.layers(pixels / picture.white)
        return features.reshape(*rows, self.features)
