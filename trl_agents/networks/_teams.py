"""Actors and critics for a group.

A body maps features [..., agents, n], and who is present [..., agents, 1], to each one's outputs.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from trl_agents._envs.teams import PRESENT, Group
from trl_agents.networks._layers import Bounds, activation_named
from trl_agents.networks._trunk import MakeNetwork, Trunk

MakeBody = Callable[[int, int], nn.Module]  # from the features and the outputs of each agent


def team_actor(
    group: Group, body: MakeBody, network: MakeNetwork | None = None
) -> TensorDictModule:
    """Writes each agent's "action", and that in [-1, 1] as "unit_action".

    Args:
        body: `body(features, outputs)` makes a module that takes features [..., agents, features]
            and who is present [..., agents, 1].
        network: Makes a module that all agents share, before the body, as for a `Trunk`.
    """
    actor = Actor(group, body, network)
    return TensorDictModule(actor, ["observation", PRESENT], ["unit_action", "action"])


def team_critic(
    group: Group, body: MakeBody, network: MakeNetwork | None = None
) -> TensorDictModule:
    """Writes each agent's "state_action_value". It takes what `team_actor` does."""
    critic = Critic(group, body, network)
    return TensorDictModule(critic, ["observation", PRESENT, "action"], ["state_action_value"])


class Independent(nn.Module):
    """A body with a network of its own for each agent, which sees that agent alone."""

    def __init__(
        self,
        agents: int,
        features: int,
        outputs: int,
        hidden: Sequence[int] = (64, 64),
        activation: str = "relu",
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for before, after in itertools.pairwise([features, *hidden]):
            # Without weights, which the agents would share.
            norm = [nn.LayerNorm(after, elementwise_affine=False)] if layer_norm else []
            linear = LinearForEach(agents, before, after)
            self.layers.extend([linear, *norm, activation_named(activation)()])
        self.layers.append(LinearForEach(agents, [features, *hidden][-1], outputs))

    def forward(self, features: Tensor, present: Tensor) -> Tensor:
        by_agent = features.reshape(-1, *features.shape[-2:]).transpose(0, 1)
        return self.layers(by_agent).transpose(0, 1).reshape(*features.shape[:-1], -1)


class LinearForEach(nn.Module):
    """One `nn.Linear` for each agent, on [agents, rows, features]."""

    def __init__(self, agents: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(agents, inputs, outputs))
        self.bias = nn.Parameter(torch.empty(agents, 1, outputs))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        limit = 1 / math.sqrt(self.weight.shape[1])
        for tensor in (self.weight, self.bias):
            nn.init.uniform_(tensor, -limit, limit)

    def forward(self, features: Tensor) -> Tensor:
        return torch.bmm(features, self.weight) + self.bias


class Actor(nn.Module):
    def __init__(self, group: Group, body: MakeBody, network: MakeNetwork | None) -> None:
        super().__init__()
        self.bounds = Bounds(group.each_continuous)
        self.trunk = Trunk(group.each, (), network=network)
        self.body = body(self.trunk.features, self.bounds.features)

    def forward(self, observation: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        unit = _of_those_present(self.body, self.trunk(observation), present).tanh()
        return unit, self.bounds(unit)


class Critic(nn.Module):
    def __init__(self, group: Group, body: MakeBody, network: MakeNetwork | None) -> None:
        super().__init__()
        self.bounds = Bounds(group.each_continuous)
        self.trunk = Trunk(group.each, (), extra=self.bounds.features, network=network)
        self.body = body(self.trunk.features, 1)

    def forward(self, observation: Tensor, present: Tensor, action: Tensor) -> Tensor:
        features = self.trunk(observation, self.bounds.inverse(action))
        return _of_those_present(self.body, features, present)


def _of_those_present(body: nn.Module, features: Tensor, present: Tensor) -> Tensor:
    return body(torch.where(present.bool(), features, 0.0), present.bool())
