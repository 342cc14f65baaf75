from trl_agents import losses
from trl_agents._agent.agent import Agent
from trl_agents._agent.compose import compose
from trl_agents._envs.spaces import Spaces
from trl_agents._recipes.policy_gradient import actor_and_critic, orthogonal
from trl_agents._recipes.recipe import optimizer, recipe
from trl_agents._settings.agents import A2CSettings


@recipe
def a2c(spaces: Spaces, s: A2CSettings) -> Agent:
    """Advantage actor-critic on TorchRL's `A2CLoss`: one gradient step for each rollout."""
    actor, critic = actor_and_critic(spaces, s)
    loss = losses.a2c_loss(
        actor,
        critic,
        gamma=s.gamma,
        gae_lambda=s.gae_lambda,
        value_coeff=s.value_coeff,
        entropy_coeff=s.entropy_coeff,
        normalize_advantage=s.normalize_advantage,
    )
    return compose(
        env=spaces,
        policy=actor,
        loss=loss,
        optimizer=optimizer(s, s.lr),
        normalize=s.normalize,
        weights=orthogonal,
    )
