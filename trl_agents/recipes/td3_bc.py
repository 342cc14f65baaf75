from dataclasses import dataclass

from gymnasium.spaces import Box
from torchrl.objectives import SoftUpdate

import trl_agents as ta


@dataclass(frozen=True, kw_only=True)
class Settings(ta.td3.Settings):  # type: ignore[name-defined]
    normalize: bool = True
    q_weight: float = ta.setting(
        2.5, "The weight of the value against cloning (0: cloning alone).", low=0, vary=True
    )


@ta.recipe(actions=[Box], learns_from="replay", run={"batch_size": 256})
def td3_bc(env: ta.Spaces, s: Settings) -> ta.Agent:
    """TD3 that stays near the actions in its data, on TorchRL's `TD3BCLoss`."""
    actor = ta.networks.deterministic_actor(env, s.make_body(env))
    critic = ta.networks.q_critic(env, s.make_body(env, "critic", with_action=True))
    loss = ta.losses.td3_bc_loss(
        actor,
        critic,
        env.bounds(),
        gamma=s.gamma,
        distance=s.loss,
        noise=s.target_noise,
        noise_clip=s.target_noise_clip,
        alpha=s.q_weight,
    )
    return ta.compose(
        env=env,
        policy=actor,
        loss=loss,
        updater=SoftUpdate(loss, tau=s.tau),
        updater_every=s.policy_delay,
        phases=[
            ta.Phase("loss_qvalue", critic, s.make_optimizer(s.critic_lr)),
            ta.Phase("loss_actor", actor, s.make_optimizer(s.actor_lr), every=s.policy_delay),
        ],
        explore=s.make_noise(),
        normalize=s.normalize,
        weights="fresh",
    )
