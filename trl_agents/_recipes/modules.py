"""The recipes' actors and critics for continuous actions."""

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.modules import ProbabilisticActor, TanhNormal

from trl_agents._envs.spaces import Spaces
from trl_agents._settings.agents import AgentSettings
from trl_agents.networks import Bounds, Trunk


class Network(nn.Module):
    """A trunk and a head. Unlike `nn.Sequential`, it takes several inputs."""

    def __init__(self, trunk: Trunk, *head: nn.Module) -> None:
        super().__init__()
        self.trunk, self.head = trunk, nn.Sequential(*head)

    def forward(self, *inputs: Tensor) -> Tensor:
        outputs: Tensor = self.head(self.trunk(*inputs))
        return outputs


class ActionValue(nn.Module):
    """Q of an observation and an action, which it sees scaled to [-1, 1]."""

    def __init__(self, spaces: Spaces, s: AgentSettings) -> None:
        super().__init__()
        self.bounds = Bounds(spaces)
        self.trunk = Trunk(spaces, s.hidden, s.activation, extra=self.bounds.features)
        self.head = nn.Linear(self.trunk.features, 1)

    def forward(self, *inputs: Tensor) -> Tensor:
        *observation, action = inputs
        value: Tensor = self.head(self.trunk(*observation, self.bounds.inverse(action)))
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


def q_critic(spaces: Spaces, s: AgentSettings) -> TensorDictModule:
    return TensorDictModule(
        ActionValue(spaces, s), [*spaces.keys, "action"], ["state_action_value"]
    )


def deterministic_actor(spaces: Spaces, s: AgentSettings) -> TensorDictModule:
    trunk, bounds = Trunk(spaces, s.hidden, s.activation), Bounds(spaces)
    network = Network(trunk, nn.Linear(trunk.features, bounds.features), nn.Tanh(), bounds)
    return TensorDictModule(network, spaces.keys, ["action"])


def squashed_gaussian_actor(spaces: Spaces, s: AgentSettings) -> ProbabilisticActor:
    trunk, (low, high) = Trunk(spaces, s.hidden, s.activation), spaces.bounds()
    network = Network(trunk, LocationAndScale(trunk.features, low.shape))
    return ProbabilisticActor(
        TensorDictModule(network, spaces.keys, ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        distribution_kwargs={"low": low, "high": high, "event_dims": low.ndim},
    )
