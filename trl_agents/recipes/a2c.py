from dataclasses import dataclass

from gymnasium.spaces import Box, Discrete, MultiDiscrete

import trl_agents as ta


@dataclass(frozen=True, kw_only=True)
class Settings(ta.settings.PolicyGradient):
    """A2C needs no more."""


@ta.recipe(actions=[Discrete, MultiDiscrete, Box], learns_from="rollouts")
def a2c(env: ta.Spaces, s: Settings) -> ta.Agent:
    """Advantage actor-critic on TorchRL's `A2CLoss`: one gradient step for each rollout."""
    actor, critic = s.make_networks(env)
    loss = ta.losses.a2c_loss(
        actor,
        critic,
        gamma=s.gamma,
        gae_lambda=s.gae_lambda,
        value_coeff=s.value_coeff,
        entropy_coeff=s.entropy_coeff,
        normalize_advantage=s.normalize_advantage,
    )
    return ta.compose(
        env=env,
        policy=actor,
        loss=loss,
        optimizer=s.make_optimizer(s.lr),
        normalize=s.normalize,
        normalize_returns=s.normalize_returns,
        weights=ta.networks.orthogonal,
    )
