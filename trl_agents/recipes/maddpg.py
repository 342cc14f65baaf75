from collections.abc import Callable

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.objectives import SoftUpdate

import trl_agents as ta


@ta.recipe(for_groups=True, learns_from="replay", run={"batch_size": 128})
def maddpg(group: ta.Group, s: ta.settings.Team) -> ta.Agent:
    """Multi-agent DDPG: each agent's critic sees every agent's observation and action."""

    def body(features: int, outputs: int) -> nn.Module:
        layers = s.hidden, s.activation, s.layer_norm
        return ta.networks.Independent(group.size, features, outputs, *layers)

    actor = ta.networks.team_actor(group, body, s.network)
    reads = ["observation", "present", "action", *(["others"] if group.others else [])]
    critic = TensorDictModule(CentralCritic(group, body, s), reads, ["state_action_value"])
    loss = ta.losses.TeamDDPGLoss(
        actor, critic, gamma=s.gamma, distance=s.loss, action_penalty=s.action_penalty
    )
    return ta.compose(
        env=group,
        policy=actor,
        loss=loss,
        updater=SoftUpdate(loss, tau=s.tau),
        phases=[
            ta.Phase("loss_value", critic, s.make_optimizer(s.critic_lr)),
            ta.Phase("loss_actor", actor, s.make_optimizer(s.actor_lr)),
        ],
        explore=s.make_noise(),
        normalize=s.normalize,
        weights="fresh",
    )


class CentralCritic(nn.Module):
    """A network for each agent that sees all agents. Only its own action gets its gradient."""

    def __init__(
        self, group: ta.Group, body: Callable[[int, int], nn.Module], s: ta.settings.Team
    ) -> None:
        super().__init__()
        self.bounds = ta.networks.Bounds(group.each_continuous)
        self.trunk = ta.networks.Trunk(group.each, hidden=(), network=s.network)
        features = group.size * (self.trunk.features + self.bounds.features) + group.others
        self.body = body(features, 1)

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
