from dataclasses import dataclass
from typing import Any

from gymnasium.spaces import Box, Discrete
from torchrl.objectives import SoftUpdate

import trl_agents as ta


@dataclass(frozen=True, kw_only=True)
class Settings(ta.settings.ActorCritic, ta.settings.Remembering):
    alpha: float = ta.setting(1.0, "The first temperature.", above=0, vary=True)
    alpha_lr: float = ta.setting(
        1e-3, "The temperature's learning rate.", low=0, vary=True, shorthand="lr"
    )
    entropy_share: float = ta.setting(
        0.3,
        "With Discrete actions, the target entropy as a share of the most.",
        low=0,
        below=1,
        vary=True,
    )


@ta.recipe(actions=[Box, Discrete], learns_from="replay", run={"batch_size": 128})
def sac(env: ta.Spaces, s: Settings) -> ta.Agent:
    """Soft actor-critic on TorchRL's `SACLoss` or `DiscreteSACLoss`, with a learned temperature."""
    options: dict[str, Any] = {"gamma": s.gamma, "distance": s.loss, "alpha": s.alpha}
    if isinstance(env.action_space, Discrete):
        actor = ta.networks.stochastic_actor(env, s.make_body(env))
        critic = ta.networks.q_values(env, s.make_body(env, "critic"))
        loss = ta.losses.discrete_sac_loss(
            actor, critic, env, entropy_share=s.entropy_share, **options
        )
    else:
        actor = ta.networks.squashed_gaussian_actor(env, s.make_body(env))
        critic = ta.networks.q_critic(env, s.make_body(env, "critic", with_action=True))
        loss = ta.losses.sac_loss(actor, critic, env.bounds(), **options)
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
