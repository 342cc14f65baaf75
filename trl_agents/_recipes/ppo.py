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


@ta.recipe(actions=[Discrete, MultiDiscrete, Box], learns_from="rollouts", run={"rollout": 64})
def ppo(env: ta.Spaces, s: Settings) -> ta.Agent:
    """Proximal policy optimisation on TorchRL's `ClipPPOLoss`: epochs of minibatches."""
    body = s.make_body(env)
    actor = ta.networks.stochastic_actor(env, body)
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
    )
    return ta.compose(
        env=env,
        policy=actor,
        loss=loss,
        phases=[
            ta.Phase(None, None, s.make_optimizer(s.lr), repeat=s.epochs, minibatches=s.minibatches)
        ],
        normalize=s.normalize,
        weights=ta.networks.orthogonal,
    )
