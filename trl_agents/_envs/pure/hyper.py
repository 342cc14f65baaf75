"""An environment's numbers: those that it declares, and those that each copy has in the state."""

import contextlib
from collections.abc import Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from trl_agents._base.errors import InputError, suggestion
from trl_agents._torch import context

Values = dict[str, Tensor]

_IN_FORCE = ContextVar[tuple[object, Values]]("hyper", default=(None, {}))


class _Fixed(dict[str, Tensor]):
    def _refuse(self, *_: object, **__: object) -> Any:
        raise InputError("`hyper` can't be set in a step. Return new values from `adapt`")

    __setitem__ = __ior__ = update = _refuse


class HasHyper:
    """A subclass's `hyper`, or an instance's, adds to what there is, and changes no class's."""

    hyper: dict[str, Any]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if isinstance(vars(cls).get("hyper"), Mapping):
            cls.hyper = declared(cls)

    if not TYPE_CHECKING:  # or any attribute would pass

        def __getattribute__(self, name: str) -> Any:
            if name != "hyper":
                return super().__getattribute__(name)
            env, values = _IN_FORCE.get()
            return values if env is self else vars(self).setdefault(name, declared(self))

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "hyper":
                value = declared(self) | _as_dict(self, value)
            super().__setattr__(name, value)


def declared(env: object) -> dict[str, Any]:
    """Of an environment, or of its class."""
    holders = reversed(env.__mro__ if isinstance(env, type) else (env, *type(env).__mro__))
    return {n: x for h in holders for n, x in _as_dict(env, vars(h).get("hyper", {})).items()}


def in_force(env: object, values: Values) -> contextlib.AbstractContextManager[None]:
    """Meanwhile these are its `hyper`."""
    return context.assigned(_IN_FORCE, (env, _Fixed(values)))


def as_tensors(env: object) -> Values:
    return {name: _tensor(env, name, x).detach().clone() for name, x in declared(env).items()}


def changed(env: object, values: Values, changes: object) -> Values:
    """`values` with some replaced. One number may stand for all entries of a tensor."""
    values = dict(values)
    for name, value in _as_dict(env, changes).items():
        if name not in values:
            advice = f" {suggestion(name, values)}" if values else ""
            raise InputError(f"{_name(env)} has no hyper['{name}'].{advice}")
        old, new = values[name], _tensor(env, name, value, values[name].dtype)
        if new.is_floating_point() and not old.is_floating_point():
            raise InputError(
                f"{_name(env)}'s hyper['{name}'] is {old.dtype}, and can't take {new.dtype}. "
                "Declare it with a decimal point."
            )
        if new.ndim and new.shape != old.shape:
            raise InputError(
                f"{_name(env)}'s hyper['{name}'] has shape {list(old.shape)}, not "
                f"{list(new.shape)}."
            )
        values[name] = old if new is old else new.to(old.device, old.dtype).expand(old.shape)
    return values


def _tensor(env: object, name: str, value: Any, wanted: torch.dtype | None = None) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        found = torch.as_tensor(value)
        if found.is_floating_point():
            found = torch.as_tensor(
                value, dtype=wanted if wanted == torch.float64 else torch.float32
            )
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{_name(env)}'s hyper['{name}'] is {value!r}, not numbers.") from None
    if not context.in_trace() and found.isnan().any():
        raise InputError(f"{_name(env)}'s hyper['{name}'] is NaN.")
    return found


def _as_dict(env: object, values: object) -> dict[str, Any]:
    if not isinstance(values, Mapping) or not all(str(x).isidentifier() for x in values):
        raise InputError(
            f"{_name(env)}'s `hyper`, and what its `adapt` gives, are dicts from plain names to "
            f"numbers, not {values!r}."
        )
    return dict(values)


def _name(env: object) -> str:
    return (env if isinstance(env, type) else type(env)).__name__
