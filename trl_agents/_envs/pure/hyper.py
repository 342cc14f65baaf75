"""An environment's numbers: those that it declares, and those that each copy has in the state."""

import contextlib
import functools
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


class _First(dict[str, Any]):
    """An instance's first values. A new one keeps the kind of the old."""

    def __setitem__(self, name: str, value: object) -> None:
        if name not in self:
            raise InputError(
                f"There is no hyper['{name}']. {suggestion(name, self)} To declare one, assign a "
                "dict to `hyper`."
            )
        super().__setitem__(name, _merged(self, {name: value})[name])

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __reduce__(self) -> tuple[object, ...]:
        return _First, (dict(self),)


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
            if env is not None:
                return values if env is self else _inside(env, self, values)
            if name not in vars(self):
                vars(self)[name] = _First(declared(self))
            return vars(self)[name]

        def __setattr__(self, name: str, value: Any) -> None:
            if name == "hyper":
                value = _First(_merged(declared(self), _as_dict(self, value)))
            super().__setattr__(name, value)


def declared(env: object) -> dict[str, Any]:
    """Of an environment, or of its class."""
    holders = reversed(env.__mro__ if isinstance(env, type) else (env, *type(env).__mro__))
    return functools.reduce(_merged, (_as_dict(env, vars(x).get("hyper", {})) for x in holders))


def adapts(env: object) -> bool:
    """Whether it has an `adapt` besides that of `Env`."""
    return sum("adapt" in vars(x) for x in (env, *type(env).__mro__)) > 1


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
        if old.dtype == torch.bool != new.dtype:
            raise InputError(f"{_name(env)}'s hyper['{name}'] is true or false, not {new.dtype}.")
        if new.ndim and new.shape != old.shape:
            raise InputError(
                f"{_name(env)}'s hyper['{name}'] has shape {list(old.shape)}, not "
                f"{list(new.shape)}."
            )
        values[name] = old if new is old else new.to(old.device, old.dtype).expand(old.shape)
    return values


def _merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    def like(old: object, new: Any) -> object:
        if isinstance(old, Tensor) and isinstance(new, int | float):
            return torch.full_like(old, new) if old.is_floating_point() else new
        return float(new) if type(old) is float and type(new) is int else new

    return {**old, **{name: like(old.get(name), x) for name, x in new.items()}}


def _inside(outer: object, inner: object, values: Values) -> Values:
    """The numbers of an environment that another one calls. Those of the same name are shared."""
    if adapts(inner) and not adapts(outer):
        raise InputError(
            f"{_name(inner)}.adapt would never run. {_name(outer)} must take its `hyper` as its "
            "own, and have an `adapt` that calls that one"
        )
    return _Fixed({name: values.get(name, x) for name, x in as_tensors(inner).items()})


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
