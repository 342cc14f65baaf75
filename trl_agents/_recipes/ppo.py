from trl_agents import losses
from trl_agents._agent.agent import Agent
from trl_agents._agent.compose import compose
from trl_agents._agent.phases import Phase
from trl_agents._envs.spaces import Spaces
from trl_agents._recipes.policy_gradient import actor_and_critic, orthogonal
from trl_agents._recipes.recipe import optimizer, recipe
from trl_agents._settings.agents import PPOSettings


@recipe
def ppo(spaces: Spaces, s: PPOSettings) -> Agent:
    """Proximal policy optimisation on TorchRL's `ClipPPOLoss`: epochs of minibatches."""
    actor, critic = actor_and_critic(spaces, s)
    loss = losses.ppo_loss(
        actor,
        critic,
        gamma=s.gamma,
        gae_lambda=s.gae_lambda,
        value_coeff=s.value_coeff,
        entropy_coeff=s.entropy_coeff,
        normalize_advantage=s.normalize_advantage,
        clip=s.clip,
    )
    return compose(
        env=spaces,
        policy=actor,
        loss=loss,
        phases=[Phase(None, None, optimizer(s, s.lr), repeat=s.epochs, minibatches=s.minibatches)],
        normalize=s.normalize,
        weights=orthogonal,
    )
