from dataclasses import dataclass

from gymnasium.spaces import Box, Discrete, MultiDiscrete
from tensordict.nn import TensorDictModuleBase
from torchrl.objectives import ClipPPOLoss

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
    fresh_advantages: bool = ta.setting(
        False, "Estimate the advantages again for each pass.", only_if=lambda s: s.epochs > 1
    )
    value_clip: float = ta.setting(0.0, "How far a value may move (0: freely).", low=0)
    max_kl: float = ta.setting(
        0.0,
        "Make no more passes once the policy has diverged by this much (0: all).",
        low=0,
        only_if=lambda s: s.epochs > 1,
    )

    def make_loss(self, actor: TensorDictModuleBase, critic: TensorDictModuleBase) -> ClipPPOLoss:
        return ta.losses.ppo_loss(
            actor,
            critic,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            value_coeff=self.value_coeff,
            entropy_coeff=self.entropy_coeff,
            normalize_advantage=self.normalize_advantage,
            clip=self.clip,
            value_clip=self.value_clip,
        )

    def make_epochs(self, optimizer: ta.optim.Optimizer) -> ta.Phase:
        limit = self.max_kl
        return ta.Phase(
            None,
            None,
            optimizer,
            repeat=self.epochs,
            minibatches=self.minibatches,
            fresh_advantages=self.fresh_advantages,
            until=(lambda state, metrics: metrics["kl_approx"] > limit) if limit else None,
        )


@ta.recipe(actions=[Discrete, MultiDiscrete, Box], learns_from="rollouts", run={"rollout": 64})
def ppo(env: ta.Spaces, s: Settings) -> ta.Agent:
    """Proximal policy optimisation on TorchRL's `ClipPPOLoss`: epochs of minibatches."""
    actor, critic = s.make_networks(env)
    return ta.compose(
        env=env,
        policy=actor,
        loss=s.make_loss(actor, critic),
        phases=[s.make_epochs(s.make_optimizer(s.lr))],
        normalize=s.normalize,
        normalize_returns=s.normalize_returns,
        weights=ta.networks.orthogonal,
    )
