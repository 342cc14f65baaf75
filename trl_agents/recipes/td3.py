from dataclasses import dataclass

from gymnasium.spaces import Box
from torchrl.objectives import SoftUpdate

import trl_agents as ta


@dataclass(frozen=True, kw_only=True)
class Settings(ta.settings.NoisyActor, ta.settings.Remembering):
    policy_delay: int = ta.setting(2, "Critic updates for each of the actor and targets.", low=1)
    target_noise: float = ta.setting(
        0.2, "The target action's noise, in half action ranges.", low=0, vary=True
    )
    target_noise_clip: float = ta.setting(
        0.5,
        "The limit of that noise, in half action ranges.",
        low=0,
        vary=True,
        only_if=lambda s: s.target_noise,
    )


@ta.recipe(actions=[Box], learns_from="replay", run={"batch_size": 128})
def td3(env: ta.Spaces, s: Settings) -> ta.Agent:
    """Twin delayed DDPG on TorchRL's `TD3Loss`."""
    actor = ta.networks.deterministic_actor(env, s.make_body(env))
    critic = ta.networks.q_critic(env, s.make_body(env, "critic", with_action=True))
    loss = ta.losses.td3_loss(
        actor,
        critic,
        env.bounds(),
        gamma=s.gamma,
        distance=s.loss,
        noise=s.target_noise,
        noise_clip=s.target_noise_clip,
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
