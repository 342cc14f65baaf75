"""Actors and critics for a group. A body maps [..., agents, features] to each one's outputs."""

import itertools
import math
from collections.abc import Callable

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.modules import LSTM
from torchrl.objectives import SoftUpdate

from trl_agents._agent.agent import Agent
from trl_agents._agent.compose import compose
from trl_agents._agent.phases import Phase
from trl_agents._envs.teams import OTHERS, PRESENT, Group
from trl_agents._recipes.recipe import action_noise, optimizer
from trl_agents._settings.agents import TeamSettings
from trl_agents.losses import TeamDDPGLoss
from trl_agents.networks import ACTIVATIONS, Bounds, Trunk, hidden_layers, mlp

# From the number of agents, the features and outputs of each, and the settings.
MakeBody = Callable[[int, int, int, TeamSettings], nn.Module]


class Bidirectional(nn.Module):
    """An LSTM in each direction across the agents, between layers that all of them share.

    It steps over absent agents, and no weight depends on how many there are.
    """

    def __init__(self, agents: int, features: int, outputs: int, s: TeamSettings) -> None:
        super().__init__()
        *before, width = s.hidden or (features,)
        self.encoder = hidden_layers(features, before, s.activation)
        # Two of TorchRL's, since `nn.LSTM` can't be vmapped.
        self.ahead, self.back = (LSTM([features, *before][-1], width) for _ in range(2))
        self.decoder = mlp(2 * width, outputs, (width,), s.activation)

    def forward(self, features: Tensor, present: Tensor) -> Tensor:
        encoded = self.encoder(features.reshape(-1, *features.shape[-2:]))
        mask = present.reshape(encoded.shape[:2])
        ahead = self.ahead(encoded, mask=mask)[0]
        back = self.back(encoded.flip(1), mask=mask.flip(1))[0].flip(1)
        return self.decoder(torch.cat([ahead, back], -1)).reshape(*features.shape[:-1], -1)


class Independent(nn.Module):
    """A network of its own for each agent, which sees that agent alone."""

    def __init__(self, agents: int, features: int, outputs: int, s: TeamSettings) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for before, after in itertools.pairwise([features, *s.hidden]):
            self.layers.extend([LinearForEach(agents, before, after), ACTIVATIONS[s.activation]()])
        self.layers.append(LinearForEach(agents, [features, *s.hidden][-1], outputs))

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
    def __init__(self, group: Group, body: MakeBody, s: TeamSettings) -> None:
        super().__init__()
        self.bounds, self.trunk = Bounds(group.each_continuous), Trunk(group.each, hidden=())
        self.body = body(group.size, self.trunk.features, self.bounds.features, s)

    def forward(self, observation: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        unit = _of_those_present(self.body, self.trunk(observation), present).tanh()
        return unit, self.bounds(unit)


class Critic(nn.Module):
    def __init__(self, group: Group, body: MakeBody, s: TeamSettings) -> None:
        super().__init__()
        self.bounds = Bounds(group.each_continuous)
        self.trunk = Trunk(group.each, hidden=(), extra=self.bounds.features)
        self.body = body(group.size, self.trunk.features, 1, s)

    def forward(self, observation: Tensor, present: Tensor, action: Tensor) -> Tensor:
        features = self.trunk(observation, self.bounds.inverse(action))
        return _of_those_present(self.body, features, present)


class CentralCritic(nn.Module):
    """A network for each agent that sees all agents. Only its own action gets its gradient."""

    def __init__(self, group: Group, s: TeamSettings) -> None:
        super().__init__()
        self.bounds, self.trunk = Bounds(group.each_continuous), Trunk(group.each, hidden=())
        features = group.size * (self.trunk.features + self.bounds.features) + group.others
        self.body = Independent(group.size, features, 1, s)

    def forward(
        self, observation: Tensor, present: Tensor, action: Tensor, *others: Tensor
    ) -> Tensor:
        seen, unit = (
            torch.where(present.bool(), part, 0.0)
            for part in (self.trunk(observation), self.bounds.inverse(action))
        )
        itself = torch.eye(unit.shape[-2], dtype=torch.bool, device=unit.device).unsqueeze(-1)
        actions = torch.where(itself, unit.unsqueeze(-3), unit.detach().unsqueeze(-3)).flatten(-2)
        common = torch.cat([seen.flatten(-2), *others], -1).unsqueeze(-2)
        return self.body(torch.cat([common.expand(*unit.shape[:-1], -1), actions], -1), present)


def _of_those_present(body: nn.Module, features: Tensor, present: Tensor) -> Tensor:
    return body(torch.where(present.bool(), features, 0.0), present.bool())


def team_ddpg(group: Group, s: TeamSettings, policy: Actor, q: Critic | CentralCritic) -> Agent:
    seen = ["observation", PRESENT]
    others = [OTHERS] if isinstance(q, CentralCritic) and group.others else []
    actor = TensorDictModule(policy, seen, ["unit_action", "action"])
    critic = TensorDictModule(q, [*seen, "action", *others], ["state_action_value"])
    loss = TeamDDPGLoss(
        actor, critic, gamma=s.gamma, distance=s.loss, action_penalty=s.action_penalty
    )
    return compose(
        env=group,
        policy=actor,
        loss=loss,
        updater=SoftUpdate(loss, tau=s.tau),
        phases=[
            Phase("loss_value", critic, optimizer(s, s.critic_lr)),
            Phase("loss_actor", actor, optimizer(s, s.actor_lr)),
        ],
        explore=action_noise(s),
        normalize=s.normalize,
        weights="fresh",
    )
