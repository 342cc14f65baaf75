"""Numbers that change as training goes on. Any function of a count will do in their place."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, Unpack

import numpy as np
import torch
from torch import Tensor

from trl_agents._base.errors import InputError
from trl_agents._settings.fields import Limits, checked
from trl_agents._settings.shares import Share, as_share

__all__ = ["cosine", "exponential", "linear"]

Clock = Literal["step", "update"]
Hyper = Mapping[str, Tensor]  # the present values of hyperparameters, by name


@dataclass(frozen=True)
class Schedule:
    """Goes from `start` to `end` in `steps`, then stays there."""

    curve: Literal["linear", "cosine", "exponential"]
    start: float
    end: float
    steps: int | Share
    per: Clock | None

    def __post_init__(self) -> None:
        if self.per not in (None, "step", "update"):
            raise InputError(f"A schedule counts per 'step' or per 'update', not {self.per!r}.")

    @property
    def usual_steps(self) -> int:
        return self.steps.of(self.steps.usual) if isinstance(self.steps, Share) else self.steps


Scalar = float | Schedule | Callable[[Tensor], Tensor | float]  # a function takes a count


def linear(start: float, end: float, steps: int | str, per: Clock | None = None) -> Schedule:
    """`start + (end - start) * t`, where `t` goes from 0 to 1 in `steps`, and stays there.

    `steps` counts an optimizer's own gradient steps in a learning rate, and environment steps in
    exploration. `per="step"` counts environment steps, and `per="update"` calls of `update`.

    A share, such as "100%", is of each run that the agent is given to. Outside a run, a learning
    rate with a share stays at `start`.

    Example:
        >>> explore = ta.explore.epsilon_greedy(ta.schedules.linear(1.0, 0.05, "10%"))
    """
    return Schedule("linear", start, end, _length(steps), per)


def cosine(start: float, end: float, steps: int | str, per: Clock | None = None) -> Schedule:
    """`end + (start - end) * (1 + cos(pi * t)) / 2`, with `t` as in `linear`."""
    return Schedule("cosine", start, end, _length(steps), per)


def exponential(start: float, end: float, steps: int | str, per: Clock | None = None) -> Schedule:
    """`start * (end / start) ** t`, with `t` as in `linear`."""
    start, end = (checked("An exponential schedule's value", x, above=0) for x in (start, end))
    return Schedule("exponential", start, end, _length(steps), per)


def _length(steps: int | str) -> int | Share:
    return as_share(steps) or checked("A schedule's steps", steps, int, low=1)


def check(name: str, scalar: Scalar, **limits: Unpack[Limits]) -> Scalar:
    if callable(scalar):
        checked(f"{name} at step 0", _value_of(name, scalar, torch.tensor(0)).item(), **limits)
        return scalar
    if not isinstance(scalar, Schedule):
        return checked(name, scalar, **limits)
    for value in (scalar.start, scalar.end):
        checked(name, value, **limits)
    return scalar


def as_numbers(scalars: Mapping[str, Scalar], prefix: str) -> dict[str, float]:
    """The entries of the state's `hyper` that stand for `scalars`."""
    numbers: dict[str, float] = {}
    for name, scalar in scalars.items():
        if isinstance(scalar, Schedule):
            parts = {"": scalar.start, "_end": scalar.end, "_steps": scalar.usual_steps}
            if isinstance(scalar.steps, Share):  # a run sets these two
                parts |= {"_from": 0} | ({"_steps": math.inf} if name == "lr" else {})
        else:
            parts = {} if callable(scalar) else {"": scalar}
        numbers |= {f"{prefix}.{name}{suffix}": value for suffix, value in parts.items()}
    return numbers


def current(
    scalars: Mapping[str, Scalar],
    prefix: str,
    hyper: Hyper,
    counters: Mapping[str, Tensor],
    own_clock: Tensor,
) -> dict[str, Tensor]:
    """The present value of each of `scalars`."""
    values = {}
    for name, scalar in scalars.items():
        if callable(scalar):
            values[name] = _value_of(name, scalar, own_clock)
            continue
        value = hyper[f"{prefix}.{name}"]
        if isinstance(scalar, Schedule):
            clock = counters[f"{scalar.per}s"] if scalar.per else own_clock
            end, steps = hyper[f"{prefix}.{name}_end"], hyper[f"{prefix}.{name}_steps"]
            if (first := hyper.get(f"{prefix}.{name}_from")) is not None:
                clock = clock - first
            value = _between(scalar.curve, value, end, (clock / steps).clamp(0, 1))
        values[name] = value.clone()  # a user's part may change it in place
    return values


def _value_of(name: str, function: Callable[[Tensor], Tensor | float], count: Tensor) -> Tensor:
    value = function(count.clone())
    if not isinstance(value, Tensor | int | float) or np.ndim(value):
        raise InputError(f"The schedule of {name} must give one number, not {value!r}.")
    return torch.as_tensor(value, dtype=torch.float32, device=count.device)


def _between(curve: str, start: Tensor, end: Tensor, progress: Tensor) -> Tensor:
    if curve == "exponential":
        return start * (end / start) ** progress
    if curve == "cosine":
        progress = (1 - torch.cos(math.pi * progress)) / 2
    return start * (1 - progress) + end * progress
