"""Exploration: how a policy's action is disturbed while it learns."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_agents import random, schedules
from trl_agents._base.errors import InputError
from trl_agents._envs.actions import Actions
from trl_agents.schedules import Scalar, linear

__all__ = ["Exploration", "Noise", "epsilon_greedy", "gaussian", "ou"]


@dataclass(frozen=True)
class Exploration:
    """To plug in your own, override `choose` and pass `Yours({...})`, with every number or schedule
    that it reads. Noise that is added to an action is easier as a `Noise`."""

    hyper: dict[str, Scalar]

    def choose(self, step: TensorDictBase, hyper: Mapping[str, Tensor], key: random.Key) -> Tensor:
        """An action like `step["action"]`. `step` has the observation and the policy's outputs."""
        raise InputError(f"{type(self).__name__} must override `choose`.")


class EpsilonGreedy(Exploration):
    def disturb(
        self,
        action: Tensor,
        actions: Actions,
        mask: Tensor | None,
        hyper: Mapping[str, Tensor],
        key: random.Key,
    ) -> Tensor:
        rows = action.shape[: action.ndim - len(actions.shape)]
        shape = (*rows, *[1] * len(actions.shape))
        wanders = random.bernoulli(random.fold_in(key, 0), hyper["epsilon"], shape)
        return torch.where(wanders, actions.uniform(key, action, mask), action)


class Noise(Exploration, abc.ABC):
    """Noise that is added to continuous actions, in units of half their range.

    To plug in your own, override `advance` and pass `YourNoise({"scale": 1.0, ...})`, with every
    number or schedule that it reads. `scale` multiplies the result.
    """

    remembers: ClassVar[bool] = True  # whether `previous` is kept in the state

    @abc.abstractmethod
    def advance(self, previous: Tensor, hyper: Mapping[str, Tensor], key: random.Key) -> Tensor:
        """The next noise. `previous` is zero at the start of an episode."""


class Gaussian(Noise):
    remembers = False

    def advance(self, previous: Tensor, hyper: Mapping[str, Tensor], key: random.Key) -> Tensor:
        return random.normal(key, previous.shape) * hyper["sigma"]


class OrnsteinUhlenbeck(Noise):
    def advance(self, previous: Tensor, hyper: Mapping[str, Tensor], key: random.Key) -> Tensor:
        shock = random.normal(key, previous.shape) * (hyper["sigma"] * hyper["dt"].sqrt())
        return previous * (1 - hyper["theta"] * hyper["dt"]) + shock


_FALLING_EPSILON = linear(1.0, 0.05, 10_000)


def epsilon_greedy(epsilon: Scalar = _FALLING_EPSILON) -> Exploration:
    """A random action with chance `epsilon`: by default from 1 to 0.05 in 10,000 steps."""
    return EpsilonGreedy({"epsilon": schedules.check("epsilon", epsilon, low=0, high=1)})


def gaussian(sigma: Scalar = 0.1, *, scale: Scalar = 1.0) -> Exploration:
    """Independent normal noise times `scale`, in units of half the action range."""
    return Gaussian(_not_negative(sigma=sigma, scale=scale))


def ou(
    sigma: Scalar = 0.2, theta: float = 0.15, dt: float = 1.0, *, scale: Scalar = 1.0
) -> Exploration:
    """Ornstein-Uhlenbeck noise times `scale`, in units of half the action range.

    Each environment has its own, which restarts where the observation's `is_init` is true.
    """
    return OrnsteinUhlenbeck(_not_negative(sigma=sigma, theta=theta, dt=dt, scale=scale))


def _not_negative(**scalars: Scalar) -> dict[str, Scalar]:
    return {name: schedules.check(name, scalar, low=0) for name, scalar in scalars.items()}
