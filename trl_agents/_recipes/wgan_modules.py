"""The WGAN's networks: convolutions for large pictures, and linear layers for the rest."""

import itertools
import math

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from trl_agents._envs.datasets import SAMPLE, SampleForm
from trl_agents._settings.agents import WGANSettings
from trl_agents.networks import ACTIVATIONS, mlp

_SMALLEST_SIDE = 16  # for convolutions
_COARSEST_SIDE = 4


class Generator(TensorDictModuleBase):  # type: ignore[misc]
    """Writes a new sample to each row."""

    def __init__(self, network: nn.Module, latent: int, form: SampleForm) -> None:
        super().__init__()
        self.in_keys: list[str] = []
        self.out_keys = [SAMPLE]
        self.network, self.latent, self.form = network, latent, form

    def forward(self, rows: TensorDictBase) -> TensorDictBase:
        device = next(self.parameters()).device
        made = self.network(torch.randn(rows.numel(), self.latent, device=device))
        made = made.reshape((*rows.batch_size, *self.form.shape))
        return rows.set(SAMPLE, made.sigmoid() if self.form.unit else made)


class Reshape(nn.Module):
    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, rows: Tensor) -> Tensor:
        return rows.reshape(len(rows), *self.shape)


class MoveAxis(nn.Module):
    def __init__(self, source: int, destination: int) -> None:
        super().__init__()
        self.axes = source, destination

    def forward(self, rows: Tensor) -> Tensor:
        return rows.movedim(*self.axes)


def generator_and_critic(form: SampleForm, s: WGANSettings) -> tuple[Generator, nn.Module]:
    pictures, size = form.as_pictures(torch.empty(0, *form.shape)), math.prod(form.shape)
    if pictures is not None and min(pictures.shape[2:]) >= _SMALLEST_SIDE:
        up, down = _convolutions(pictures.shape[1:], s)
        if form.channels_last:
            up, down = up.append(MoveAxis(1, -1)), down.insert(0, MoveAxis(-1, 1))
    else:
        up = mlp(s.latent, size, s.hidden, s.activation)
        down = nn.Sequential(Reshape(size), *mlp(size, 1, s.hidden, s.activation))
    return Generator(up, s.latent, form), down


def _convolutions(picture: tuple[int, ...], s: WGANSettings) -> tuple[nn.Sequential, nn.Sequential]:
    """Each level of the critic halves the sides, and the generator is its mirror image."""
    colours, height, width = picture
    levels, activation = (
        int(math.log2(min(height, width) / _COARSEST_SIDE)),
        ACTIVATIONS[s.activation],
    )
    widths = [colours, *(s.channels * 2**level for level in range(levels))]
    up: list[nn.Module] = []
    down: list[nn.Module] = [Reshape(*picture)]
    for fine, coarse in itertools.pairwise(widths):
        odd = (height % 2, width % 2)
        up[:0] = [activation(), nn.ConvTranspose2d(coarse, fine, 4, 2, 1, output_padding=odd)]
        down += [nn.Conv2d(fine, coarse, 4, 2, 1), activation()]
        height, width = height // 2, width // 2
    features = widths[-1] * height * width
    return (
        nn.Sequential(nn.Linear(s.latent, features), Reshape(widths[-1], height, width), *up),
        nn.Sequential(*down, Reshape(features), nn.Linear(features, 1)),
    )
