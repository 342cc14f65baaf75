"""The stochastic actor and the state-value critic of an agent that learns from rollouts."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from gymnasium.spaces import Box, Discrete
from tensordict import NestedKey
from tensordict.nn import CompositeDistribution, TensorDictModuleBase
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal
from torchrl.modules import MaskedCategorical, OneHotCategorical, ProbabilisticActor
from torchrl.modules.distributions import MaskedOneHotCategorical

from trl_agents._base.errors import InputError
from trl_agents._envs.source import EnvLike, spaces_of
from trl_agents._envs.spaces import MASK, Spaces, value_range
from trl_agents._settings.fields import checked
from trl_agents._torch import tree
from trl_agents.networks._layers import Bounds
from trl_agents.networks._trunk import Recurrent, Trunk, with_head

_IMPOSSIBLE = -1e9  # a logit; finite, so that its entropy has a gradient


def stochastic_actor(
    env: EnvLike | Spaces, trunk: Trunk | Recurrent, *, first_sigma: float = 1.0
) -> ProbabilisticActor:
    """Draws an "action", with its log probability: categorical, or Gaussian in a Box.

    The Gaussian's deviation is learned, and starts at `first_sigma` half action ranges. The parts
    of a Dict or a Tuple are drawn independently, by a `CompositeDistribution`.
    """
    env, sigma = spaces_of(env), checked("first_sigma", first_sigma, above=0)
    if sigma != 1 and not env.any_continuous:
        raise InputError(f"first_sigma is for actions in a Box, not in {env.action}.")
    fields = env.action_fields
    parts = [_part(replace(env, action=x.space), trunk.features, sigma) for x in fields]
    (head, outputs, distribution, options), places = parts[0], [x.key for x in fields]
    keys: dict[str, NestedKey] = {name: env.unused_key(name) for name in outputs}
    written = list(keys.values())
    if parts[1:]:
        named, keys = {str(k): x for k, x in enumerate(parts)}, {"params": env.unused_key("params")}
        written = [(keys["params"], k, name) for k, x in named.items() for name in x.outputs]
        head, distribution = Heads(x.head for x in parts), CompositeDistribution
        options = {
            "distribution_map": {k: x.distribution for k, x in named.items()},
            "extra_kwargs": {k: x.options for k, x in named.items()},
            "name_map": dict(zip(named, places, strict=True)),
        }
    return ProbabilisticActor(
        with_head(env, trunk, written, head),
        in_keys=keys | ({"mask": MASK} if env.masked else {}),
        out_keys=places,
        distribution_class=distribution,
        distribution_kwargs=options,
        return_log_prob=True,
    )


def value_critic(env: EnvLike | Spaces, trunk: Trunk | Recurrent) -> TensorDictModuleBase:
    """Writes "state_value"."""
    return with_head(spaces_of(env), trunk, ["state_value"], Head(trunk.features, 1, gain=1.0))


class Head(nn.Linear):
    def __init__(self, features: int, outputs: int, gain: float = 0.01) -> None:
        super().__init__(features, outputs)
        self.gain = gain


class GaussianHead(nn.Module):
    """A mean and a learned deviation, both in the units of the actions."""

    def __init__(self, features: int, spaces: Spaces, sigma: float) -> None:
        super().__init__()
        self.bounds = Bounds(spaces)
        self.mean = Head(features, self.bounds.features)
        self.log_scale = nn.Parameter(torch.full_like(self.bounds.radius, math.log(sigma)))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        loc = self.bounds(self.mean(features))
        return loc, (self.log_scale.exp() * self.bounds.radius.clamp(min=1e-6)).expand(loc.shape)


class MultiCategoricalHead(Head):
    """A row of logits for each entry of the action, padded to the longest."""

    possible: Tensor

    def __init__(self, features: int, space: Any) -> None:
        low, high = value_range(space)
        counts = torch.as_tensor(high - low).expand(space.shape).unsqueeze(-1)
        possible = torch.arange(int(counts.max())) < counts
        super().__init__(features, possible.numel())
        self.register_buffer("possible", possible)

    def forward(self, input: Tensor) -> Tensor:
        logits = super().forward(input).unflatten(-1, self.possible.shape)
        return torch.where(self.possible, logits, _IMPOSSIBLE)


class _WithMode(Independent):  # type: ignore[type-arg]
    @property
    def deterministic_sample(self) -> Tensor:
        return self.mode


class DiagonalGaussian(_WithMode):
    def __init__(self, loc: Tensor, scale: Tensor, axes: int) -> None:
        super().__init__(Normal(loc, scale), axes)


class MultiCategorical(_WithMode):
    def __init__(self, logits: Tensor, axes: int) -> None:
        super().__init__(Categorical(logits=logits), axes)


class Heads(nn.ModuleList):
    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        return tuple(tree.flatten([head(features) for head in self])[0])


class _Part(NamedTuple):
    """What draws one array of an action: a head, its outputs, and the distribution they make."""

    head: nn.Module
    outputs: list[str]
    distribution: type[Distribution]
    options: dict[str, object]


def _part(spaces: Spaces, features: int, sigma: float) -> _Part:
    space = spaces.action
    axes: dict[str, object] = {"axes": len(space.shape or ())}
    if isinstance(space, Box):
        return _Part(
            GaussianHead(features, spaces, sigma), ["loc", "scale"], DiagonalGaussian, axes
        )
    if not isinstance(space, Discrete):
        return _Part(MultiCategoricalHead(features, space), ["logits"], MultiCategorical, axes)
    head = Head(features, int(space.n))
    if spaces.masked:
        masked = MaskedOneHotCategorical if spaces.one_hot else MaskedCategorical
        return _Part(head, ["logits"], masked, {})
    return _Part(head, ["logits"], OneHotCategorical if spaces.one_hot else Categorical, {})
