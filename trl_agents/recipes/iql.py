from dataclasses import dataclass

from gymnasium.spaces import Box
from torchrl.objectives import SoftUpdate

import trl_agents as ta


@dataclass(frozen=True, kw_only=True)
class Settings(ta.settings.ActorCritic):
    normalize: bool = True
    expectile: float = ta.setting(
        0.7, "How far the value leans to the data's best actions.", above=0, below=1, vary=True
    )
    temperature: float = ta.setting(
        3.0, "How strongly the actor prefers them (0: cloning alone).", low=0, vary=True
    )


@ta.recipe(actions=[Box], learns_from="replay", run={"batch_size": 256})
def iql(env: ta.Spaces, s: Settings) -> ta.Agent:
    """Implicit Q-learning on TorchRL's `IQLLoss`, which values only the actions in its data."""
    # Not squashed: that would give an action on a bound next to no likelihood.
    actor = ta.networks.stochastic_actor(env, s.make_trunk(env))
    critic = ta.networks.q_critic(env, s.make_trunk(env, with_action=True))
    value = ta.networks.value_critic(env, s.make_trunk(env))
    loss = ta.losses.iql_loss(
        actor,
        critic,
        value,
        gamma=s.gamma,
        distance=s.loss,
        expectile=s.expectile,
        temperature=s.temperature,
    )
    return ta.compose(
        env=env,
        policy=actor,
        loss=loss,
        updater=SoftUpdate(loss, tau=s.tau),
        phases=[
            ta.Phase("loss_value", value, s.make_optimizer(s.critic_lr)),
            ta.Phase("loss_actor", actor, s.make_optimizer(s.actor_lr)),
            ta.Phase("loss_qvalue", critic, s.make_optimizer(s.critic_lr)),
        ],
        normalize=s.normalize,
        weights="fresh",
    )
