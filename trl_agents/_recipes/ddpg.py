from torchrl.objectives import SoftUpdate

from trl_agents import losses
from trl_agents._agent.agent import Agent
from trl_agents._agent.compose import compose
from trl_agents._agent.phases import Phase
from trl_agents._envs.spaces import Spaces
from trl_agents._recipes.modules import deterministic_actor, q_critic
from trl_agents._recipes.recipe import action_noise, optimizer, recipe
from trl_agents._settings.agents import DDPGSettings


@recipe
def ddpg(spaces: Spaces, s: DDPGSettings) -> Agent:
    """Deep deterministic policy gradient on TorchRL's `DDPGLoss`: critic step, then actor step."""
    actor, critic = deterministic_actor(spaces, s), q_critic(spaces, s)
    reduction = "mean" if s.actor_reduction == "mean" else "none"  # "none" leaves it to the phases
    loss = losses.ddpg_loss(actor, critic, gamma=s.gamma, distance=s.loss, reduction=reduction)
    return compose(
        env=spaces,
        policy=actor,
        loss=loss,
        updater=SoftUpdate(loss, tau=s.tau),
        phases=[
            Phase("loss_value", critic, optimizer(s, s.critic_lr)),
            Phase("loss_actor", actor, optimizer(s, s.actor_lr), reduction=s.actor_reduction),
        ],
        explore=action_noise(s),
        exploit=s.exploit,
        normalize=s.normalize,
        weights="fresh",
    )
