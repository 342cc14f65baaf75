from dataclasses import dataclass

from gymnasium.spaces import Box, Discrete, MultiDiscrete

import trl_agents as ta


@dataclass(frozen=True, kw_only=True)
class Settings(ta.settings.PolicyGradient):
    gae_lambda: float = 0.95
    normalize_advantage: bool = True
    clip: float = ta.setting(
        0.2, "How far the probability ratio may move.", above=0, below=1, vary=True
    )
    epochs: int = ta.setting(10, "Passes over each rollout.", low=1, high=10_000)
    minibatches: int = ta.setting(4, "Gradient steps in each pass.", low=1, high=1_000_000)
    fresh_advantages: bool = ta.setting(False, "Estimate the advantages again for each pass.")
    value_clip: float = ta.setting(0.0, "How far a value may move (0: freely).", low=0)
    max_kl: float = ta.setting(
        0.0, "Make no more passes once the policy has diverged by this much (0: all).", low=0
    )


@ta.recipe(actions=[Discrete, MultiDiscrete, Box], learns_from="rollouts", run={"rollout": 64})
def ppo(env: ta.Spaces, s: Settings) -> ta.Agent:
    """Proximal policy optimisation on TorchRL's `ClipPPOLoss`: epochs of minibatches."""
    body = s.make_body(env)
    actor = ta.networks.stochastic_actor(env, body, sigma=s.sigma)
    critic = ta.networks.value_critic(env, body if s.shared else s.make_body(env, "critic"))
    loss = ta.losses.ppo_loss(
        actor,
        critic,
        gamma=s.gamma,
        gae_lambda=s.gae_lambda,
        value_coeff=s.value_coeff,
        entropy_coeff=s.entropy_coeff,
        normalize_advantage=s.normalize_advantage,
        clip=s.clip,
        value_clip=s.value_clip,
    )
    epochs = ta.Phase(
        None,
        None,
        s.make_optimizer(s.lr),
        repeat=s.epochs,
        minibatches=s.minibatches,
        fresh_advantages=s.fresh_advantages,
        until=(lambda state, metrics: metrics["kl_approx"] > s.max_kl) if s.max_kl else None,
    )
    return ta.compose(
        env=env,
        policy=actor,
        loss=loss,
        phases=[epochs],
        normalize=s.normalize,
        normalize_returns=s.normalize_returns,
        weights=ta.networks.orthogonal,
    )
