"""Losses that learn from replay. Each has targets for all its networks, and takes `gamma`."""

import math
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.modules import MaskedCategorical
from torchrl.objectives import (
    DDPGLoss,
    DiscreteSACLoss,
    DQNLoss,
    IQLLoss,
    SACLoss,
    TD3BCLoss,
    TD3Loss,
)


def dqn_loss(
    q_network: TensorDictModuleBase,
    *,
    gamma: float = 0.99,
    double: bool = True,
    distance: str = "l2",
) -> DQNLoss:
    """`DQNLoss` for a `QValueActor` (Mnih et al., 2015).

    Q(s, a) learns r + gamma Q_target(s', a'), where a' is the best action by Q_target or, with
    `double`, by Q (van Hasselt et al., 2016).
    """
    loss = DQNLoss(
        q_network, double_dqn=double, loss_function=distance, action_space=q_network.action_space
    )
    loss.make_value_estimator(gamma=gamma)
    return loss


def ddpg_loss(
    actor: TensorDictModuleBase,
    critic: TensorDictModuleBase,
    *,
    gamma: float = 0.99,
    distance: str = "l2",
    reduction: str = "mean",
) -> DDPGLoss:
    """`DDPGLoss` (Lillicrap et al., 2016) with a target actor, which TorchRL's default lacks.

    Q(s, a) learns r + gamma Q_target(s', actor_target(s')), and the actor maximises Q(s, actor(s)).
    """
    loss = DDPGLoss(actor, critic, delay_actor=True, loss_function=distance, reduction=reduction)
    loss.make_value_estimator(gamma=gamma)
    return loss


def td3_loss(
    actor: TensorDictModuleBase,
    critic: TensorDictModuleBase,
    bounds: tuple[Tensor, Tensor],
    *,
    gamma: float = 0.99,
    distance: str = "l2",
    noise: float = 0.2,
    noise_clip: float = 0.5,
) -> TD3Loss:
    """`TD3Loss` (Fujimoto et al., 2018), with target noise in units of half the action range.

    Twin critics learn r + gamma min Q_target(s', actor_target(s') + clipped noise).
    """
    loss = TD3Loss(actor, critic, bounds=bounds, loss_function=distance)
    loss.make_value_estimator(gamma=gamma)
    _scale_noise(loss, bounds, noise, noise_clip)
    return loss


def td3_bc_loss(
    actor: TensorDictModuleBase,
    critic: TensorDictModuleBase,
    bounds: tuple[Tensor, Tensor],
    *,
    gamma: float = 0.99,
    distance: str = "l2",
    noise: float = 0.2,
    noise_clip: float = 0.5,
    alpha: float = 2.5,
) -> TD3BCLoss:
    """`TD3BCLoss` (Fujimoto and Gu, 2021), with noise as in `td3_loss`.

    The actor maximises alpha Q / mean |Q| - (actor(s) - a)^2, as if actions lay in [-1, 1]. With an
    `alpha` of 0, it only clones.
    """
    weight = alpha * float(((bounds[1] - bounds[0]) / 2).square().mean())
    loss = TD3BCLoss(actor, critic, bounds=bounds, loss_function=distance, alpha=weight)
    _keep_in_state(loss, alpha=weight)
    loss.make_value_estimator(gamma=gamma)
    _scale_noise(loss, bounds, noise, noise_clip)
    return loss


def iql_loss(
    actor: TensorDictModuleBase,
    critic: TensorDictModuleBase,
    value: TensorDictModuleBase,
    *,
    gamma: float = 0.99,
    distance: str = "l2",
    expectile: float = 0.7,
    temperature: float = 3.0,
) -> IQLLoss:
    """`IQLLoss` (Kostrikov et al., 2022), for a stochastic actor and a state-value network.

    V learns an `expectile` of Q_target, and twin critics learn r + gamma V(s'). The actor clones
    actions with the weight exp(temperature (Q_target - V)).
    """
    loss = IQLLoss(
        actor, critic, value, loss_function=distance, expectile=expectile, temperature=temperature
    )
    _keep_in_state(loss, expectile=expectile, temperature=temperature)
    loss.make_value_estimator(gamma=gamma)
    return loss


def sac_loss(
    actor: TensorDictModuleBase,
    critic: TensorDictModuleBase,
    bounds: tuple[Tensor, Tensor],
    *,
    gamma: float = 0.99,
    distance: str = "l2",
    alpha: float = 1.0,
) -> SACLoss:
    """`SACLoss` (Haarnoja et al., 2018) with twin critics and a learned temperature, alpha.

    The actor maximises min Q - alpha log pi, and critics learn r + gamma times that at s'.
    The temperature aims at `target_entropy(bounds)`.
    """
    entropy = target_entropy(bounds)
    loss = SACLoss(actor, critic, loss_function=distance, alpha_init=alpha, target_entropy=entropy)
    loss.make_value_estimator(gamma=gamma)
    return loss


def target_entropy(bounds: tuple[Tensor, Tensor], each: float = -1.0) -> float:
    """`each` for each number of the action that can vary, measured as if it lay in [-1, 1]."""
    radius = (bounds[1] - bounds[0]) / 2
    return float((radius[radius > 0].log() + each).sum())


def discrete_sac_loss(
    actor: TensorDictModuleBase,
    critic: TensorDictModuleBase,
    env: Any,
    *,
    gamma: float = 0.99,
    distance: str = "l2",
    alpha: float = 1.0,
    entropy_share: float = 0.3,
) -> DiscreteSACLoss:
    """`DiscreteSACLoss` (Christodoulou, 2019): `sac_loss` with sums over all actions, for `Spaces`.

    The target entropy is `entropy_share` of that of a uniform choice among the allowed actions.
    """
    for part in actor.modules():  # the loss multiplies a forbidden action's logit by 0
        if issubclass(getattr(part, "distribution_class", object), MaskedCategorical):
            part.distribution_kwargs["neg_inf"] = -1e9  # type: ignore[operator]
    loss = (_MaskedSACLoss if env.masked else DiscreteSACLoss)(
        actor,
        critic,
        action_space="one_hot" if env.one_hot else "categorical",
        loss_function=distance,
        alpha_init=alpha,
        target_entropy=entropy_share * math.log(env.action_space.n),
    )
    loss.make_value_estimator(gamma=gamma)
    return loss


class _MaskedSACLoss(DiscreteSACLoss):  # type: ignore[misc]
    """A target that few allowed actions can't reach would raise the temperature without end."""

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        outputs, mask = super().forward(tensordict), tensordict["action_mask"]
        lacking = 1 - mask.sum(-1).log() / math.log(max(mask.shape[-1], 2))
        weights = self._maybe_get_priority_weight(tensordict)
        excess = self._reduce_loss(self.target_entropy * lacking, tensordict, weights=weights)
        return outputs.set("loss_alpha", outputs["loss_alpha"] + self.log_alpha * excess)


def _scale_noise(
    loss: TD3Loss | TD3BCLoss, bounds: tuple[Tensor, Tensor], noise: float, noise_clip: float
) -> None:
    radius = (bounds[1] - bounds[0]) / 2
    _keep_in_state(loss, policy_noise=noise * radius, noise_clip=noise_clip * radius)


def _keep_in_state(loss: nn.Module, **values: float | Tensor) -> None:
    """As buffers, so that members may differ in them."""
    for name, value in values.items():
        delattr(loss, name)
        loss.register_buffer(name, torch.as_tensor(value, dtype=torch.float32))
