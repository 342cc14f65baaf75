"""Losses that learn from fresh rollouts, with a squared-error critic and GAE."""

from typing import TypeVar

from tensordict.nn import TensorDictModuleBase
from torchrl.objectives import A2CLoss, ClipPPOLoss

from trl_agents._base.errors import InputError

Loss = TypeVar("Loss", A2CLoss, ClipPPOLoss)


def a2c_loss(
    actor: TensorDictModuleBase,
    critic: TensorDictModuleBase,
    *,
    gamma: float = 0.99,
    gae_lambda: float = 1.0,
    value_coeff: float = 0.5,
    entropy_coeff: float = 0.001,
    normalize_advantage: bool = False,
) -> A2CLoss:
    """`A2CLoss` (Mnih et al., 2016). The actor maximises advantage * log pi(a | s).

    With `gae_lambda=1` the critic's targets are bootstrapped n-step returns.
    """
    loss = A2CLoss(actor, critic, loss_critic_type="l2", critic_coeff=value_coeff)
    return _finished(loss, gamma, gae_lambda, entropy_coeff, normalize_advantage)


def ppo_loss(
    actor: TensorDictModuleBase,
    critic: TensorDictModuleBase,
    *,
    gamma: float = 0.99,
    gae_lambda: float = 0.95,
    value_coeff: float = 0.5,
    entropy_coeff: float = 0.001,
    normalize_advantage: bool = True,
    clip: float = 0.2,
    value_clip: float = 0.0,
    kind: type[ClipPPOLoss] = ClipPPOLoss,
) -> ClipPPOLoss:
    """`ClipPPOLoss` (Schulman et al., 2017). The actor needs `return_log_prob=True`.

    It maximises min(ratio A, clamp(ratio, 1 - clip, 1 + clip) A), where A is the advantage and
    ratio is pi(a | s) / pi_old(a | s). A `value_clip` of 0 is none. For a group, `kind` is
    `MAPPOLoss` or `IPPOLoss`, and each agent's advantages are standardised on their own.
    """
    loss = kind(
        actor,
        critic,
        loss_critic_type="l2",
        critic_coeff=value_coeff,
        clip_epsilon=clip,
        normalize_advantage=False,
    )
    loss.log_explained_variance = False  # it would take two variances in every minibatch
    if value_clip < 0:
        raise InputError(f"value_clip must be at least 0, not {value_clip}.")
    if value_clip:  # as a plain number: the loss branches on it, which no trace can do on a buffer
        del loss.clip_value
        loss.clip_value = float(value_clip)
    return _finished(loss, gamma, gae_lambda, entropy_coeff, normalize_advantage)


def _finished(loss: Loss, gamma: float, lmbda: float, entropy_coeff: float, average: bool) -> Loss:
    # Set afterwards, because a zero at construction drops the term, and members may differ in it.
    loss.entropy_coeff = float(entropy_coeff)
    loss.make_value_estimator(gamma=gamma, lmbda=lmbda, average_gae=average)
    return loss
