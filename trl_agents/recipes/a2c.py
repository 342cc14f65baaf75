from dataclasses import dataclass

from gymnasium import Space

import trl_agents as ta


@dataclass(frozen=True, kw_only=True)
class Settings(ta.settings.PolicyGradient):
    minibatches: int = ta.setting(1, "Gradient steps for each rollout.", low=1, high=1_000_000)


@ta.recipe(actions=[Space], learns_from="rollouts")
def a2c(env: ta.Spaces, s: Settings) -> ta.Agent:
    """Advantage actor-critic on TorchRL's `A2CLoss`: one pass over each rollout."""
    body = s.make_body(env)
    sigma = s.first_sigma if env.any_continuous else 1.0
    actor = ta.networks.stochastic_actor(env, body, first_sigma=sigma)
    critic = ta.networks.value_critic(env, body if s.shared else s.make_body(env, "critic"))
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
        phases=[ta.Phase(None, None, s.make_optimizer(s.lr), minibatches=s.minibatches)],
        normalize=s.normalize,
        normalize_returns=s.normalize_returns,
        weights=ta.networks.orthogonal,
    )
