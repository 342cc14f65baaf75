"""The data generator: an actor that rewrites images, and a critic that regresses on the reward."""

import dataclasses
import math

from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from trl_agents import explore, optim, random
from trl_agents._agent.agent import Agent
from trl_agents._agent.compose import compose
from trl_agents._agent.update.phase import Phase
from trl_agents._base.errors import InputError
from trl_agents._bind.resetting import reset
from trl_agents._envs.source import EnvLike, spaces_of
from trl_agents._settings.fields import checked
from trl_agents.losses import RewriteLoss
from trl_agents.schedules import Hyper

_CHANNELS = 8


def rewriter(
    env: EnvLike,
    *,
    actor: nn.Module | None = None,
    critic: nn.Module | None = None,
    actor_lr: float = 1e-4,
    critic_lr: float = 1e-3,
    critic_steps: int = 5,
    sigma: float = 0.3,
) -> Agent:
    """An agent for a `RewriteEnv`. `agent.policy(state).module(images)` rewrites any number.

    Args:
        actor: From images [n, channels, height, width] to as many, in [0, 1].
        critic: From such images to a score for each.
        critic_steps: In each update. By default `train` samples one transition for each.
        sigma: The deviation of the change in brightness by which it explores, in half ranges.
    """
    spaces = spaces_of(env)
    shape = spaces.action.shape or ()
    if len(shape) != 4 or spaces.observation.shape != shape:
        raise InputError("A rewriter observes a batch of images and acts with one: see RewriteEnv.")
    rewrite = EachImage(actor or Retouch(shape[1]), shape[1:])
    policy = TensorDictModule(rewrite, ["observation"], ["action"])
    score = TensorDictModule(EachImage(critic or _critic(shape[1:]), ()), ["action"], ["score"])
    agent = compose(
        env=spaces,
        policy=policy,
        loss=RewriteLoss(policy, score),
        phases=[
            Phase("loss_critic", score, optim.adam(critic_lr, (0, 0.9)), minibatches=critic_steps),
            Phase("loss_actor", policy, optim.adam(actor_lr, (0, 0.9))),
        ],
        explore=Brightness({"sigma": checked("sigma", sigma, low=0)}),
        weights=_xavier,
    )
    defaults = {"batch_size": critic_steps, "buffer_size": 1_000, "warmup": 0}
    agent.traits = dataclasses.replace(agent.traits, run_defaults=defaults)
    return agent


class EachImage(nn.Module):
    def __init__(self, network: nn.Module, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.network, self.shape = network, shape

    def forward(self, images: Tensor) -> Tensor:
        results: Tensor = self.network(images.reshape(-1, *images.shape[-3:]))
        return results.reshape((*images.shape[:-3], *self.shape))


class Retouch(nn.Module):
    """Adds two convolutions' correction to each pixel, and squashes the sum."""

    def __init__(self, colours: int) -> None:
        super().__init__()
        self.correction = nn.Sequential(
            nn.Conv2d(colours, _CHANNELS, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(_CHANNELS, colours, 3, padding=1),
        )

    def forward(self, images: Tensor) -> Tensor:
        rewritten: Tensor = (2 * images - 1 + self.correction(images)).sigmoid()
        return rewritten


class Brightness(explore.Noise):
    """One draw for a whole batch. Noise in each pixel would average out of its one reward."""

    remembers = False

    def advance(self, previous: Tensor, hyper: Hyper, key: random.Key) -> Tensor:
        draws = random.normal(key, (*previous.shape[:-4], 1, 1, 1, 1))
        return (draws * hyper["sigma"]).expand(previous.shape)


def _critic(shape: tuple[int, ...]) -> nn.Module:
    features = _CHANNELS * math.prod(shape[1:])
    convolution = nn.Conv2d(shape[0], _CHANNELS, 3, padding=1)
    return nn.Sequential(convolution, nn.ReLU(), nn.Flatten(), nn.Linear(features, 1))


def _xavier(module: nn.Module) -> None:
    if isinstance(module, nn.Linear | nn.Conv2d | nn.ConvTranspose2d):
        nn.init.xavier_uniform_(module.weight)
        if module.bias is not None:
            nn.init.zeros_(module.bias)
    else:
        reset(module)
