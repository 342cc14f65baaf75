from dataclasses import dataclass

from gymnasium.spaces import Box
from torchrl.objectives import SoftUpdate

import trl_agents as ta


@dataclass(frozen=True, kw_only=True)
class Settings(ta.settings.ActorCritic):
    alpha: float = ta.setting(1.0, "The first temperature.", above=0, vary=True)
    alpha_lr: float = ta.setting(
        1e-3, "The temperature's learning rate.", low=0, vary=True, shorthand="lr"
    )


@ta.recipe(actions=[Box], learns_from="replay", run={"batch_size": 128})
def sac(env: ta.Spaces, s: Settings) -> ta.Agent:
    """Soft actor-critic on TorchRL's `SACLoss`, with a learned temperature."""
    actor = ta.networks.squashed_gaussian_actor(env, s.make_trunk(env))
    critic = ta.networks.q_critic(env, s.make_trunk(env, with_action=True))
    loss = ta.losses.sac_loss(
        actor, critic, env.bounds(), gamma=s.gamma, distance=s.loss, alpha=s.alpha
    )
    return ta.compose(
        env=env,
        policy=actor,
        loss=loss,
        updater=SoftUpdate(loss, tau=s.tau),
        # The temperature goes before the actor, so that both use one pass through the actor.
        phases=[
            ta.Phase("loss_qvalue", critic, s.make_optimizer(s.critic_lr)),
            ta.Phase("loss_alpha", loss.log_alpha, s.make_optimizer(s.alpha_lr)),
            ta.Phase("loss_actor", actor, s.make_optimizer(s.actor_lr)),
        ],
        normalize=s.normalize,
        weights="fresh",
    )
