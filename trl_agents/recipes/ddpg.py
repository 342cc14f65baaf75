from dataclasses import dataclass
from typing import Literal

from gymnasium.spaces import Box
from torchrl.objectives import SoftUpdate

import trl_agents as ta


@dataclass(frozen=True, kw_only=True)
class Settings(ta.settings.NoisyActor):
    actor_reduction: Literal["mean", "sum"] = ta.setting("mean", "How the actor's loss is reduced.")
    exploit: Literal["online", "target"] = ta.setting("online", "The actor that plays greedily.")


@ta.recipe(actions=[Box], learns_from="replay", run={"batch_size": 128})
def ddpg(env: ta.Spaces, s: Settings) -> ta.Agent:
    """Deep deterministic policy gradient on TorchRL's `DDPGLoss`: critic step, then actor step."""
    actor = ta.networks.deterministic_actor(env, s.make_trunk(env))
    critic = ta.networks.q_critic(env, s.make_trunk(env, with_action=True))
    reduction = "mean" if s.actor_reduction == "mean" else "none"  # "none" leaves it to the phases
    loss = ta.losses.ddpg_loss(actor, critic, gamma=s.gamma, distance=s.loss, reduction=reduction)
    return ta.compose(
        env=env,
        policy=actor,
        loss=loss,
        updater=SoftUpdate(loss, tau=s.tau),
        phases=[
            ta.Phase("loss_value", critic, s.make_optimizer(s.critic_lr)),
            ta.Phase(
                "loss_actor", actor, s.make_optimizer(s.actor_lr), reduction=s.actor_reduction
            ),
        ],
        explore=s.make_noise(),
        exploit=s.exploit,
        normalize=s.normalize,
        weights="fresh",
    )
