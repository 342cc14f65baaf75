import functools
from dataclasses import dataclass

from gymnasium.spaces import Box
from torch import Tensor, nn
from torchrl.modules import BatchRenorm1d
from torchrl.objectives import CrossQLoss

import trl_agents as ta

rate = functools.partial(ta.setting, low=0, vary=True, shorthand="lr")


@dataclass(frozen=True, kw_only=True)
class Settings(ta.settings.Reinforcement):
    hidden: tuple[int, ...] = (256, 256)
    betas: tuple[float, float] = (0.5, 0.999)
    actor_lr: float = rate(1e-3, "The actor's learning rate.")
    critic_lr: float = rate(1e-3, "The critic's learning rate.")
    alpha_lr: float = rate(1e-3, "The temperature's learning rate.")
    alpha: float = ta.setting(1.0, "The first temperature.", above=0, vary=True)
    policy_delay: int = ta.setting(3, "Critic updates for each of the actor.", low=1)
    renorm_after: int = ta.setting(
        100_000, "Batches of plain batch normalisation, before renormalisation starts.", low=0
    )


@ta.recipe(actions=[Box], learns_from="replay", run={"batch_size": 256})
def crossq(env: ta.Spaces, s: Settings) -> ta.Agent:
    """CrossQ (Bhatt et al., 2024) on TorchRL's `CrossQLoss`: batch statistics, and no targets."""
    actor = ta.networks.squashed_gaussian_actor(env, renormalised(s.make_trunk(env), s))
    critic = ta.networks.q_critic(env, renormalised(s.make_trunk(env, with_action=True), s))
    entropy = ta.losses.target_entropy(env.bounds())
    loss = CrossQLoss(actor, critic, loss_function="l2", alpha_init=s.alpha, target_entropy=entropy)
    loss.make_value_estimator(gamma=s.gamma)
    return ta.compose(
        env=env,
        policy=actor,
        loss=loss,
        phases=[
            ta.Phase("loss_qvalue", critic, s.make_optimizer(s.critic_lr)),
            ta.Phase(
                "loss_alpha", loss.log_alpha, s.make_optimizer(s.alpha_lr), every=s.policy_delay
            ),
            ta.Phase("loss_actor", actor, s.make_optimizer(s.actor_lr), every=s.policy_delay),
        ],
        normalize=s.normalize,
        weights="fresh",
    )


def renormalised(trunk: ta.networks.Trunk, s: Settings) -> ta.networks.Trunk:
    """With a `Renorm` before each linear layer, and before the head."""
    layers = nn.Sequential()
    for layer in trunk.layers.children() if trunk.has_hidden_layers else [trunk.layers]:
        if isinstance(layer, nn.Linear):
            layers.append(Renorm(layer.in_features, warmup_steps=s.renorm_after))
        layers.append(layer)
    trunk.layers = layers.append(Renorm(trunk.features, warmup_steps=s.renorm_after))
    return trunk


class Renorm(BatchRenorm1d):
    """Over the last axis, of any number of them."""

    def forward(self, features: Tensor) -> Tensor:
        rows = super().forward(features.reshape(-1, self.num_features))
        # TorchRL scales its correction by this count, and doesn't stop it at the warm-up's end.
        if self.training:
            self.num_batches_tracked.copy_(self.num_batches_tracked.clamp(max=self.warmup_steps))
        return rows.reshape(features.shape)
