"""Exploration: how a policy's action is disturbed while it learns."""

import abc
from dataclasses import dataclass
from typing import ClassVar

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_agents import random, schedules
from trl_agents._base.errors import InputError
from trl_agents._envs.actions import Actions
from trl_agents._envs.spaces import MASK
from trl_agents._envs.teams import Group
from trl_agents.random import Key
from trl_agents.schedules import Hyper, Scalar, linear

__all__ = ["Exploration", "Noise", "epsilon_greedy", "gaussian", "ou"]


@dataclass(frozen=True)
class Exploration:
    """To plug in your own, override `choose` and pass `Yours({...})`, with every number or schedule
    that it reads. Noise that is added to an action is easier as a `Noise`."""

    hyper: dict[str, Scalar]
    remembers: ClassVar[bool] = False  # whether the agent's state keeps its last noise
    may_draw: ClassVar[bool] = True  # from torch's own generator, which the key then stands in for

    def choose(self, step: TensorDictBase, hyper: Hyper, key: Key) -> Tensor:
        """An action like `step["action"]`. `step` has the observation and the policy's outputs."""
        raise InputError(f"{type(self).__name__} must override `choose`.")

    def explored(
        self, step: TensorDictBase, actions: Actions, noise: Tensor | None, hyper: Hyper, key: Key
    ) -> tuple[Tensor, Tensor | None]:
        """All that an agent calls: the action to play, and the `noise` for the next step."""
        chosen = self.choose(step.clone(), hyper, key)
        if (found := _form(chosen)) != (wanted := _form(step["action"])):
            raise InputError(
                f"{type(self).__name__}.choose must give {wanted}, as the policy does, not {found}."
            )
        return chosen, None


class EpsilonGreedy(Exploration):
    may_draw = False

    def explored(
        self, step: TensorDictBase, actions: Actions, noise: Tensor | None, hyper: Hyper, key: Key
    ) -> tuple[Tensor, Tensor | None]:
        action, shape = step["action"], (*step.batch_size, *[1] * len(actions.shape))
        if isinstance(actions.spaces, Group) and not actions.continuous:  # each agent for itself
            shape = action.shape
        wanders = random.bernoulli(random.fold_in(key, 0), hyper["epsilon"], shape)
        drawn = actions.uniform(key, action, step.get(MASK, None))
        return torch.where(wanders, drawn, action), None


class Noise(Exploration, abc.ABC):
    """Noise that is added to continuous actions, in units of half their range.

    To plug in your own, override `advance` and pass `YourNoise({"scale": 1.0, ...})`, with every
    number or schedule that it reads. `scale` multiplies the result.

    Example:
        >>> class Uniform(ta.explore.Noise):
        ...     def advance(self, previous, hyper, key):
        ...         return ta.random.uniform(key, previous.shape, -1.0, 1.0)
        >>> noise = Uniform({"scale": 0.1})
    """

    remembers: ClassVar[bool] = True

    @abc.abstractmethod
    def advance(self, previous: Tensor, hyper: Hyper, key: Key) -> Tensor:
        """The next noise. `previous` is zero at the start of an episode."""

    def explored(
        self, step: TensorDictBase, actions: Actions, noise: Tensor | None, hyper: Hyper, key: Key
    ) -> tuple[Tensor, Tensor | None]:
        action = step["action"]
        if noise is None or noise.shape != action.shape:  # these are other environments
            noise = torch.zeros_like(action)
        elif "is_init" in step:
            starts = step["is_init"].reshape((*step.batch_size, *[1] * len(actions.shape)))
            noise = torch.where(starts.bool(), 0.0, noise)
        noise = self.advance(noise, hyper, key)
        low, high = actions.bounds(action)
        return action + noise * (high - low) * (hyper.get("scale", 1.0) / 2), noise


class Gaussian(Noise):
    remembers = may_draw = False

    def advance(self, previous: Tensor, hyper: Hyper, key: Key) -> Tensor:
        return random.normal(key, previous.shape) * hyper["sigma"]


class OrnsteinUhlenbeck(Noise):
    may_draw = False

    def advance(self, previous: Tensor, hyper: Hyper, key: Key) -> Tensor:
        shock = random.normal(key, previous.shape) * (hyper["sigma"] * hyper["dt"].sqrt())
        return previous * (1 - hyper["theta"] * hyper["dt"]) + shock


_FALLING_EPSILON = linear(1.0, 0.05, 10_000)


def epsilon_greedy(epsilon: Scalar = _FALLING_EPSILON) -> Exploration:
    """A random action with chance `epsilon`: by default from 1 to 0.05 in 10,000 steps."""
    return EpsilonGreedy({"epsilon": schedules.check("epsilon", epsilon, low=0, high=1)})


def gaussian(sigma: Scalar = 0.1, *, scale: Scalar = 1.0) -> Exploration:
    """Adds `scale * sigma * N(0, 1)` to each entry, in units of half the action range."""
    return Gaussian(_not_negative(sigma=sigma, scale=scale))


def ou(
    sigma: Scalar = 0.2, theta: float = 0.15, dt: float = 1.0, *, scale: Scalar = 1.0
) -> Exploration:
    """Ornstein-Uhlenbeck noise times `scale`, in units of half the action range.

    Each step is `x = (1 - theta * dt) * x + sigma * sqrt(dt) * N(0, 1)`, as in DDPG (Lillicrap et
    al., 2016).

    Each environment has its own, which restarts where the observation's `is_init` is true.
    """
    return OrnsteinUhlenbeck(_not_negative(sigma=sigma, theta=theta, dt=dt, scale=scale))


def _form(action: object) -> str:
    return f"{action.dtype} {list(action.shape)}" if isinstance(action, Tensor) else repr(action)


def _not_negative(**scalars: Scalar) -> dict[str, Scalar]:
    return {name: schedules.check(name, scalar, low=0) for name, scalar in scalars.items()}
