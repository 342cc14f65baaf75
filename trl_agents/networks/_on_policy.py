"""The stochastic actor and the state-value critic of an agent that learns from rollouts."""

import math

import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal
from torchrl.modules import MaskedCategorical, OneHotCategorical, ProbabilisticActor
from torchrl.modules.distributions import MaskedOneHotCategorical

from trl_agents._base.errors import InputError
from trl_agents._envs.source import EnvLike, spaces_of
from trl_agents._envs.spaces import MASK, Spaces
from trl_agents._settings.fields import checked
from trl_agents.networks._layers import Bounds
from trl_agents.networks._trunk import Recurrent, Trunk, with_head

_IMPOSSIBLE = -1e9  # a logit; finite, so that its entropy has a gradient


def stochastic_actor(
    env: EnvLike | Spaces, trunk: Trunk | Recurrent, *, first_sigma: float = 1.0
) -> ProbabilisticActor:
    """Draws an "action", with its log probability: categorical, or Gaussian in a Box.

    The Gaussian's deviation is learned, and starts at `first_sigma` half action ranges.
    """
    env, sigma = spaces_of(env), checked("first_sigma", first_sigma, above=0)
    if sigma != 1 and not isinstance(env.action, Box):
        raise InputError(f"first_sigma is for actions in a Box, not in {env.action}.")
    head, outputs, distribution = _policy_head(env, trunk.features, sigma)
    options: dict[str, float] = {"neg_inf": _IMPOSSIBLE} if env.masked else {}
    options |= {} if isinstance(env.action, Discrete) else {"axes": len(env.action.shape or ())}
    keys = {name: env.unused_key(name) for name in outputs}
    return ProbabilisticActor(
        with_head(env, trunk, list(keys.values()), head),
        in_keys=keys | ({"mask": MASK} if env.masked else {}),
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

    def __init__(self, features: int, space: MultiDiscrete) -> None:
        counts = torch.as_tensor(space.nvec).long().unsqueeze(-1)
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


def _policy_head(
    spaces: Spaces, features: int, sigma: float
) -> tuple[nn.Module, list[str], type[Distribution]]:
    space = spaces.action
    if isinstance(space, Box):
        return GaussianHead(features, spaces, sigma), ["loc", "scale"], DiagonalGaussian
    if isinstance(space, MultiDiscrete):
        return MultiCategoricalHead(features, space), ["logits"], MultiCategorical
    plain, one_hot = (Categorical, OneHotCategorical)
    if spaces.masked:
        plain, one_hot = MaskedCategorical, MaskedOneHotCategorical
    return Head(features, int(space.n)), ["logits"], one_hot if spaces.one_hot else plain
