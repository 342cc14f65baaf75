from torch import nn
from torchrl.objectives import SoftUpdate

import trl_agents as ta


@ta.recipe(for_groups=True, learns_from="replay", run={"batch_size": 128})
def iddpg(group: ta.Group, s: ta.settings.Team) -> ta.Agent:
    """Independent DDPG: each agent has an actor and a critic that see it alone."""

    def body(features: int, outputs: int) -> nn.Module:
        layers = s.hidden, s.activation, s.layer_norm
        return ta.networks.Independent(group.size, features, outputs, *layers)

    actor = ta.networks.team_actor(group, body, s.network)
    critic = ta.networks.team_critic(group, body, s.network)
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
