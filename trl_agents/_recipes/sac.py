from torchrl.objectives import SoftUpdate

from trl_agents import losses
from trl_agents._agent.agent import Agent
from trl_agents._agent.compose import compose
from trl_agents._agent.phases import Phase
from trl_agents._envs.spaces import Spaces
from trl_agents._recipes.modules import q_critic, squashed_gaussian_actor
from trl_agents._recipes.recipe import optimizer, recipe
from trl_agents._settings.agents import SACSettings


@recipe
def sac(spaces: Spaces, s: SACSettings) -> Agent:
    """Soft actor-critic on TorchRL's `SACLoss`, with a learned temperature."""
    actor, critic = squashed_gaussian_actor(spaces, s), q_critic(spaces, s)
    loss = losses.sac_loss(
        actor, critic, spaces.bounds(), gamma=s.gamma, distance=s.loss, alpha=s.alpha
    )
    return compose(
        env=spaces,
        policy=actor,
        loss=loss,
        updater=SoftUpdate(loss, tau=s.tau),
        # The temperature goes before the actor, so that both use one pass through the actor.
        phases=[
            Phase("loss_qvalue", critic, optimizer(s, s.critic_lr)),
            Phase("loss_alpha", loss.log_alpha, optimizer(s, s.alpha_lr)),
            Phase("loss_actor", actor, optimizer(s, s.actor_lr)),
        ],
        normalize=s.normalize,
        weights="fresh",
    )
