import itertools
import math
from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

import trl_agents as ta

SMALLEST_SIDE = 16  # for convolutions
COARSEST_SIDE = 4


@dataclass(frozen=True, kw_only=True)
class Settings(ta.settings.Common):
    hidden: tuple[int, ...] = (128, 128)
    betas: tuple[float, float] = (0.0, 0.9)
    generator_lr: float = ta.setting(
        1e-4, "The generator's learning rate.", low=0, vary=True, shorthand="lr"
    )
    critic_lr: float = ta.setting(
        1e-4, "The critic's learning rate.", low=0, vary=True, shorthand="lr"
    )
    latent: int = ta.setting(
        512, "Random numbers that a sample is made from.", low=1, high=1_000_000
    )
    critic_steps: int = ta.setting(5, "Critic steps for each of the generator.", low=1, high=10_000)
    penalty: float = ta.setting(10.0, "The weight of the gradient penalty.", low=0, vary=True)
    channels: int = ta.setting(
        32, "The first convolution's width, for large pictures.", low=1, high=10_000
    )


@ta.recipe(learns_from="data")
def wgan(form: ta.SampleForm, s: Settings) -> ta.Agent:
    """A Wasserstein GAN with a gradient penalty. It is made from its data, not an environment."""
    up, critic = networks(form, s)
    generator = Generator(up, s.latent, form)
    if s.network:
        own = ta.networks.OwnNetwork(s.network, form.shape)
        critic = nn.Sequential(own, nn.Linear(own.features, 1))
    return ta.compose(
        policy=generator,
        loss=ta.losses.WGANLoss(generator, critic, penalty=s.penalty, critic_steps=s.critic_steps),
        phases=[
            ta.Phase(
                "loss_critic", critic, s.make_optimizer(s.critic_lr), minibatches=s.critic_steps
            ),
            ta.Phase("loss_generator", generator, s.make_optimizer(s.generator_lr)),
        ],
        weights="fresh",
    )


def networks(form: ta.SampleForm, s: Settings) -> tuple[nn.Sequential, nn.Sequential]:
    """Convolutions for large pictures, and linear layers for the rest."""
    pictures, size = form.as_pictures(torch.empty(0, *form.shape)), math.prod(form.shape)
    if pictures is None or min(pictures.shape[2:]) < SMALLEST_SIDE:
        up = ta.networks.mlp(s.latent, size, s.hidden, s.activation, layer_norm=s.layer_norm)
        down = ta.networks.mlp(size, 1, s.hidden, s.activation, layer_norm=s.layer_norm)
        return up, nn.Sequential(Reshape(size), *down)
    up, down = convolutions(pictures.shape[1:], s)
    if form.channels_last:
        return up.append(MoveAxis(1, -1)), down.insert(0, MoveAxis(-1, 1))
    return up, down


def convolutions(picture: tuple[int, ...], s: Settings) -> tuple[nn.Sequential, nn.Sequential]:
    """Each level of the critic halves the sides, and the generator is its mirror image."""
    colours, height, width = picture
    levels = int(math.log2(min(height, width) / COARSEST_SIDE))
    widths = [colours, *(s.channels * 2**level for level in range(levels))]

    def activation(*shape: int) -> list[nn.Module]:
        norm = [nn.LayerNorm(list(shape))] if s.layer_norm else []
        return [*norm, ta.networks.ACTIVATIONS[s.activation]()]

    up: list[nn.Module] = []
    down: list[nn.Module] = [Reshape(*picture)]
    for fine, coarse in itertools.pairwise(widths):
        finer = nn.ConvTranspose2d(coarse, fine, 4, 2, 1, output_padding=(height % 2, width % 2))
        height, width = height // 2, width // 2
        up[:0] = [*activation(coarse, height, width), finer]
        down += [nn.Conv2d(fine, coarse, 4, 2, 1), *activation(coarse, height, width)]
    features = widths[-1] * height * width
    return (
        nn.Sequential(nn.Linear(s.latent, features), Reshape(widths[-1], height, width), *up),
        nn.Sequential(*down, Reshape(features), nn.Linear(features, 1)),
    )


class Generator(TensorDictModuleBase):  # type: ignore[misc]
    """Writes a new sample to each row."""

    def __init__(self, network: nn.Module, latent: int, form: ta.SampleForm) -> None:
        super().__init__()
        self.in_keys: list[str] = []
        self.out_keys = ["sample"]
        self.network, self.latent, self.form = network, latent, form

    def forward(self, rows: TensorDictBase) -> TensorDictBase:
        device = next(self.parameters()).device
        made = self.network(torch.randn(rows.numel(), self.latent, device=device))
        made = made.reshape((*rows.batch_size, *self.form.shape))
        return rows.set("sample", made.sigmoid() if self.form.unit else made)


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
