"""Actors and critics that learn from replay. Each is a trunk and a head, under TorchRL's keys."""

from typing import Any

import torch
from gymnasium.spaces import Discrete
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn
from torch.distributions import Distribution
from torchrl.modules import ProbabilisticActor, QValueActor, TanhNormal

from trl_agents._base.errors import InputError
from trl_agents._envs.source import EnvLike, spaces_of
from trl_agents._envs.spaces import MASK, Spaces
from trl_agents.networks._layers import Bounds, Dueling, mlp
from trl_agents.networks._trunk import Recurrent, Trunk, with_head


def q_actor(env: EnvLike | Spaces, trunk: Trunk | Recurrent, dueling: bool = False) -> QValueActor:
    """Writes each action's "action_value", and the best "action" that a mask allows."""
    env = spaces_of(env)
    return QValueActor(
        q_values(env, trunk, dueling),
        action_space="one_hot" if env.one_hot else "categorical",
        action_mask_key=MASK if env.masked else None,
    )


def q_values(
    env: EnvLike | Spaces, trunk: Trunk | Recurrent, dueling: bool = False
) -> TensorDictModuleBase:
    """Writes each Discrete action's "action_value"."""
    env = spaces_of(env)
    if not isinstance(env.action, Discrete):
        raise InputError(f"A value for each action needs Discrete actions, not {env.action}.")
    head = (Dueling if dueling else nn.Linear)(trunk.features, int(env.action.n))
    return with_head(env, trunk, ["action_value"], head)


def q_critic(env: EnvLike | Spaces, trunk: Trunk | Recurrent) -> TensorDictModuleBase:
    """Writes "state_action_value". A trunk's `extra` is the action, scaled to [-1, 1].

    A `Recurrent` remembers observations alone, as a loss tries other actions than were taken.
    The action joins its output, before two ReLU layers of its width.
    """
    env, written = spaces_of(env), ["state_action_value"]
    if not isinstance(trunk, Recurrent):
        return TensorDictModule(ActionValue(env, trunk), [*env.keys, "action"], written)
    head = AfterMemory(env, trunk.features)
    return TensorDictSequential(
        trunk, TensorDictModule(head, [trunk.features_key, "action"], written)
    )


def categorical_critic(env: EnvLike | Spaces, trunk: Trunk, support: Tensor) -> TensorDictModule:
    """As `q_critic`, and writes "atom_log_probs": a distribution over the values in `support`."""
    env = spaces_of(env)
    written = ["state_action_value", "atom_log_probs"]
    return TensorDictModule(ValueAtoms(env, trunk, support), [*env.keys, "action"], written)


def deterministic_actor(env: EnvLike | Spaces, trunk: Trunk | Recurrent) -> TensorDictModuleBase:
    """Writes an "action" within the bounds of a Box."""
    env = spaces_of(env)
    bounds = Bounds(env)
    return with_head(
        env, trunk, ["action"], nn.Linear(trunk.features, bounds.features), nn.Tanh(), bounds
    )


def squashed_gaussian_actor(env: EnvLike | Spaces, trunk: Trunk | Recurrent) -> ProbabilisticActor:
    """Draws an "action" as `tanh(N(loc, scale))`, scaled to a Box (Haarnoja et al., 2018)."""
    env = spaces_of(env)
    low, high = env.bounds()
    keys = {name: env.unused_key(name) for name in ("loc", "scale")}
    return ProbabilisticActor(
        with_head(env, trunk, list(keys.values()), LocationAndScale(trunk.features, low.shape)),
        in_keys=keys,
        distribution_class=TanhNormal if (low < high).all() else PartlyFixedTanhNormal,
        distribution_kwargs={"low": low, "high": high, "event_dims": low.ndim},
    )


class ActionValue(nn.Module):
    def __init__(self, env: Spaces, trunk: Trunk, outputs: int = 1) -> None:
        super().__init__()
        self.bounds, self.trunk, self.head = Bounds(env), trunk, nn.Linear(trunk.features, outputs)

    def forward(self, *inputs: Tensor) -> Tensor:
        *observation, action = inputs
        value: Tensor = self.head(self.trunk(*observation, self.bounds.inverse(action)))
        return value


class ValueAtoms(nn.Module):
    support: Tensor

    def __init__(self, env: Spaces, trunk: Trunk, support: Tensor) -> None:
        super().__init__()
        self.logits = ActionValue(env, trunk, len(support))
        self.register_buffer("support", support.clone())

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self.logits(*inputs).log_softmax(-1)
        return (log_probs.exp() * self.support).sum(-1, keepdim=True), log_probs


class AfterMemory(nn.Module):
    def __init__(self, env: Spaces, width: int) -> None:
        super().__init__()
        self.bounds = Bounds(env)
        self.layers = mlp(width + self.bounds.features, 1, (width, width))

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        value: Tensor = self.layers(torch.cat([features, self.bounds.inverse(action)], -1))
        return value


class LocationAndScale(nn.Module):
    def __init__(self, features: int, shape: torch.Size) -> None:
        super().__init__()
        self.shape = shape
        self.linear = nn.Linear(features, 2 * shape.numel())

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        halves = self.linear(features).chunk(2, -1)
        loc, log_scale = (half.reshape((*half.shape[:-1], *self.shape)) for half in halves)
        return loc, log_scale.clamp(-20, 2).exp()


_ONE = torch.Size()


class PartlyFixedTanhNormal(Distribution):
    """A `TanhNormal` in the entries that have a range. The others are constant, and certain."""

    has_rsample = True

    def __init__(
        self, loc: Tensor, scale: Tensor, low: Tensor, high: Tensor, event_dims: int
    ) -> None:
        self.low, high = low.to(loc.device), high.to(loc.device)
        self.free = high > self.low
        low, high = torch.where(self.free, self.low, -1.0), torch.where(self.free, high, 1.0)
        self.each = TanhNormal(loc, scale, low=low, high=high, event_dims=0)
        rows = loc.ndim - event_dims
        super().__init__(loc.shape[:rows], loc.shape[rows:], validate_args=False)

    @property
    def deterministic_sample(self) -> Tensor:
        return self._pinned(self.each.deterministic_sample)

    def rsample(self, sample_shape: Any = _ONE) -> Tensor:
        return self._pinned(self.each.rsample(sample_shape))

    def rsample_and_log_prob(self, sample_shape: Any = _ONE) -> tuple[Tensor, Tensor]:
        sample, log_probs = self.each.rsample_and_log_prob(sample_shape)
        return self._pinned(sample), self._summed(log_probs)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._summed(self.each.log_prob(torch.where(self.free, value, 0.0)))

    def _pinned(self, sample: Tensor) -> Tensor:
        return torch.where(self.free, sample, self.low)

    def _summed(self, log_probs: Tensor) -> Tensor:
        rows = log_probs.shape[: log_probs.ndim - len(self.event_shape)]
        return torch.where(self.free, log_probs, 0.0).reshape(*rows, -1).sum(-1)
