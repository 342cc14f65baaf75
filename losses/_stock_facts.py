"""Ways in which stock losses differ from one another, and which they don't declare."""

import inspect

from tensordict import NestedKey
from torch import nn
from torchrl import objectives
from torchrl.objectives.value import ValueEstimatorBase

_ABSOLUTE = (
    objectives.SACLoss,
    objectives.DiscreteSACLoss,
    objectives.CrossQLoss,
    objectives.TQCLoss,
    objectives.DistributionalDQNLoss,  # a cross-entropy, which is the priority as it stands
)
_POLICY_GRADIENTS = (
    objectives.A2CLoss,
    objectives.ClipPPOLoss,
    objectives.IPPOLoss,
    objectives.KLPENPPOLoss,
    objectives.MAPPOLoss,
    objectives.PPOLoss,
    objectives.ReinforceLoss,
)
# With none of these does it matter to a policy gradient who estimated its advantages.
_INDIFFERENT_OPTIONS = {
    *("actor", "actor_network", "critic", "critic_network", "functional", "device", "kwargs"),
    *("entropy_bonus", "entropy_coeff", "samples_mc_entropy", "log_explained_variance"),
    *("critic_coeff", "loss_critic_type", "clip_value", "separate_losses", "reduction", "gamma"),
    *("normalize_advantage", "normalize_advantage_exclude_dims", "delay_actor", "delay_value"),
    *("advantage_key", "value_target_key", "value_key", "max_importance_ratio", "clip_epsilon"),
    *("dtarg", "beta", "increment", "decrement", "samples_mc_kl"),
}


def reports_absolute_error(loss: nn.Module) -> bool:
    """Whether its "td_error" is absolute. That of most losses is squared."""
    return isinstance(loss, _ABSOLUTE)


def objective_behind(loss: nn.Module, output: str) -> str:
    """The objective that `output` is a step towards, where only that one needs it. Else itself."""
    of_actor = isinstance(loss, objectives.TD3Loss) and output == "state_action_value_actor"
    return "loss_actor" if of_actor else output


def takes_single_steps(loss: nn.Module) -> bool:
    """Whether it is known to keep "steps_to_next_obs" from its estimator."""
    return type(loss) in (objectives.IQLLoss, objectives.DiscreteIQLLoss)


def advantage_key(loss: nn.Module) -> NestedKey | None:
    """Where a policy-gradient loss reads advantages. None for a loss that ranks by replay error."""
    names = getattr(loss, "tensor_keys", None)
    return None if hasattr(names, "priority") else getattr(names, "advantage", None)


def only_calls_its_estimator(loss: nn.Module) -> bool:
    """Whether it is known to do nothing else about a batch that has no advantages."""
    if type(loss) not in _POLICY_GRADIENTS:
        return False
    kinds = [x for x in type(loss).__mro__ if x in _POLICY_GRADIENTS]  # which it passes options to
    options = {name for x in kinds for name in inspect.signature(x.__init__).parameters}  # type: ignore[misc]
    others = options - _INDIFFERENT_OPTIONS
    return all(getattr(loss, name, True) is None for name in others - {"self"})


def mend_keys(loss: nn.Module) -> None:
    """`A2CLoss.in_keys` fails on a composite's list of keys. Their parent means the same."""
    if isinstance(loss, objectives.A2CLoss) and isinstance(loss.tensor_keys.action, list):
        loss.set_keys(action="action")


def estimators(loss: nn.Module) -> list[ValueEstimatorBase]:
    return [module for module in loss.modules() if isinstance(module, ValueEstimatorBase)]


def time_axis(loss: nn.Module) -> int | None:
    """The batch dimension that its estimator sums over, as GAE and TD(lambda) do, if any."""
    axes = [x.time_dim for x in estimators(loss) if hasattr(x, "time_dim")]
    return next((-1 if axis is None else axis for axis in axes), None)


def takes_one_hot(loss: nn.Module) -> bool | None:
    """Whether it expects one-hot actions or indices. None if it doesn't say."""
    forms = [getattr(x, "action_space", None) for x in loss.modules() if _is_loss(x)]
    return next((form == "one_hot" for form in forms if form in ("one_hot", "categorical")), None)


def _is_loss(module: nn.Module) -> bool:
    return isinstance(module, objectives.LossModule)
