import functools
from dataclasses import dataclass
from typing import Literal

from gymnasium import Space
from tensordict.nn import TensorDictModuleBase
from torchrl.objectives import ClipPPOLoss

import trl_agents as ta

number = functools.partial(ta.setting, low=0, vary=True)
between_passes = functools.partial(ta.setting, only_if=lambda s: s.epochs > 1)


@dataclass(frozen=True, kw_only=True)
class Settings(ta.settings.Remembering):
    """PPO's numbers, and its networks, loss and epochs, which a variant of it can reuse."""

    activation: Literal["relu", "tanh", "elu", "silu"] = "tanh"
    max_grad_norm: float = 0.5
    lr: float = number(7e-4, "The learning rate.")
    shared: bool = ta.setting(False, "Give the policy and the value one trunk.")
    gae_lambda: float = number(0.95, "GAE's lambda (1: n-step returns over the rollout).", high=1)
    value_coeff: float = number(0.5, "The weight of the value's squared error.")
    entropy_coeff: float = number(0.001, "The weight of the entropy bonus.")
    normalize_advantage: bool = ta.setting(True, "Standardise each rollout's advantages.")
    normalize_returns: bool = ta.setting(False, "Divide rewards by the deviation of the returns.")
    first_sigma: float = ta.setting(
        1.0, "The first deviation of actions in a Box, in half ranges.", above=0, vary=True
    )
    clip: float = ta.setting(
        0.2, "How far the probability ratio may move.", above=0, below=1, vary=True
    )
    epochs: int = ta.setting(10, "Passes over each rollout.", low=1, high=10_000)
    minibatches: int = ta.setting(4, "Gradient steps in each pass.", low=1, high=1_000_000)
    fresh_advantages: bool = between_passes(False, "Estimate the advantages again for each pass.")
    value_clip: float = ta.setting(0.0, "How far a value may move (0: freely).", low=0)
    max_kl: float = between_passes(
        0.0, "Make no more passes once the policy has diverged by this much (0: all).", low=0
    )

    def make_networks(self, env: ta.Spaces) -> tuple[TensorDictModuleBase, TensorDictModuleBase]:
        body = self.make_body(env)
        sigma = self.first_sigma if env.any_continuous else 1.0
        actor = ta.networks.stochastic_actor(env, body, first_sigma=sigma)
        critics = body if self.shared else self.make_body(env, "critic")
        return actor, ta.networks.value_critic(env, critics)

    def make_loss(
        self,
        actor: TensorDictModuleBase,
        critic: TensorDictModuleBase,
        kind: type[ClipPPOLoss] = ClipPPOLoss,
    ) -> ClipPPOLoss:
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
            kind=kind,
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


@ta.recipe(actions=[Space], learns_from="rollouts", run={"rollout": 64})
def ppo(env: ta.Spaces, s: Settings) -> ta.Agent:
    """Proximal policy optimisation (Schulman et al., 2017) on TorchRL's `ClipPPOLoss`."""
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
