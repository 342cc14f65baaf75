"""Losses that learn from replay. Each has targets for all its networks, and takes `gamma`."""

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.objectives import DDPGLoss, DQNLoss, IQLLoss, SACLoss, TD3BCLoss, TD3Loss


def dqn_loss(
    q_network: TensorDictModuleBase,
    *,
    gamma: float = 0.99,
    double: bool = True,
    distance: str = "l2",
) -> DQNLoss:
    """`DQNLoss` for a `QValueActor`."""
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
    """`DDPGLoss` with a target actor, which TorchRL leaves out by default."""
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
    """`TD3Loss` with twin critics, and with target noise in units of half the action range."""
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
    """`TD3BCLoss`, with noise as in `td3_loss`. With an `alpha` of 0, the actor only clones.

    `alpha` weighs the value against the squared error of actions that lie in [-1, 1].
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
    """`IQLLoss` with twin critics, for a stochastic actor and a state-value network."""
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
    """`SACLoss` with twin critics and a learned temperature.

    The target entropy is -1 for each number of the action, measured as if it lay in [-1, 1]. One
    whose bounds are equal doesn't count.
    """
    radius = (bounds[1] - bounds[0]) / 2
    entropy = float((radius[radius > 0].log() - 1).sum())
    loss = SACLoss(actor, critic, loss_function=distance, alpha_init=alpha, target_entropy=entropy)
    loss.make_value_estimator(gamma=gamma)
    return loss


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
