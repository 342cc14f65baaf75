from torchrl.objectives import SoftUpdate

from trl_agents import losses
from trl_agents._agent.agent import Agent
from trl_agents._agent.compose import compose
from trl_agents._agent.phases import Phase
from trl_agents._envs.spaces import Spaces
from trl_agents._recipes.modules import deterministic_actor, q_critic
from trl_agents._recipes.recipe import action_noise, optimizer, recipe
from trl_agents._settings.agents import TD3Settings


@recipe
def td3(spaces: Spaces, s: TD3Settings) -> Agent:
    """Twin delayed DDPG on TorchRL's `TD3Loss`."""
    actor, critic = deterministic_actor(spaces, s), q_critic(spaces, s)
    loss = losses.td3_loss(
        actor,
        critic,
        spaces.bounds(),
        gamma=s.gamma,
        distance=s.loss,
        noise=s.target_noise,
        noise_clip=s.target_noise_clip,
    )
    return compose(
        env=spaces,
        policy=actor,
        loss=loss,
        updater=SoftUpdate(loss, tau=s.tau),
        updater_every=s.policy_delay,
        phases=[
            Phase("loss_qvalue", critic, optimizer(s, s.critic_lr)),
            Phase("loss_actor", actor, optimizer(s, s.actor_lr), every=s.policy_delay),
        ],
        explore=action_noise(s),
        normalize=s.normalize,
        weights="fresh",
    )
