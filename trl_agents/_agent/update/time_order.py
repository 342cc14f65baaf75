"""Keeps a loss that reads time from getting rows that aren't in time order."""

from collections.abc import Sequence

from tensordict import TensorDictBase
from torch import nn

from trl_agents._agent.update.phase import Phase
from trl_agents._base.errors import InputError
from trl_agents._bind.attributes import is_of_library
from trl_agents.losses._stock_facts import advantage_key, time_axis


def is_unknown(loss: nn.Module) -> bool:
    """Whether it is the user's, and so may read the time of a rollout."""
    return not is_of_library(loss) and not type(loss).__module__.startswith("trl_agents.")


def check_has_time(axis: int | None, batch: TensorDictBase, sampled: bool) -> None:
    """Rows that weren't `sampled` by a run may be one trajectory, but nothing says so."""
    if axis is None or batch.ndim > 1:
        return
    replay = "Use TD(0), with n_step for longer returns, or compose with on_policy=True."
    raise InputError(
        "This loss's value estimator sums over time, and would take single rows for it. "
        + (replay if sampled else "If they are in time order, give them as batch[None].")
    )


def check_sequences(loss: nn.Module, batch: TensorDictBase, phases: Sequence[Phase]) -> None:
    if any(phase.sequences for phase in phases):
        check_time_is_last(time_axis(loss), batch, "A phase's sequences")


def check_minibatches(loss: nn.Module, batch: TensorDictBase, phases: Sequence[Phase]) -> None:
    """For a loss that calls its estimator itself."""
    choices = {phase.sequences for phase in phases if phase.minibatches > 1}
    if not choices or time_axis(loss) is None:
        return
    if False in choices or (None in choices and advantage_key(loss) is not None):
        raise InputError(
            "This loss estimates its advantages or returns itself, so shuffled minibatches would "
            "be taken for time. Use sequences=True, or put advantages in the batch, as a ta.Stage "
            "before the first phase can."
        )
    check_time_is_last(time_axis(loss), batch, "A phase's sequences")


def check_time_is_last(axis: int | None, batch: TensorDictBase, noun: str) -> None:
    if axis not in (None, -1, batch.ndim - 1):
        raise InputError(
            f"{noun} have time as their last dimension, but the value estimator has "
            f"time_dim={axis}. Leave time_dim out."
        )
