"""Losses that learn from replay. Each has targets for all its networks, and takes `gamma`."""

from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.objectives import DDPGLoss, DQNLoss, SACLoss, TD3Loss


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
    radius = (bounds[1] - bounds[0]) / 2
    for name, value in (("policy_noise", noise), ("noise_clip", noise_clip)):
        delattr(loss, name)
        loss.register_buffer(name, value * radius)  # in the state, so members may differ in it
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
