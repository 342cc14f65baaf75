"""Stops a recipe before it makes networks that the machine can't hold."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from trl_agents._base.capacity import check_capacity
from trl_agents._settings.fields import SettingValues, described
from trl_agents._settings.schema import Schema
from trl_agents._torch.patches import Function, FunctionMode

# The modules' own weights, the agent's copies of them, a state, its gradients and its optimizer.
_COPIES = 8


class WeightBudget(FunctionMode):
    """A layer asks `torch.empty` for its weights, so they can be counted before they exist."""

    def __init__(self, name: str, schema: Schema, values: SettingValues) -> None:
        super().__init__()
        sizes = {
            setting: value
            for setting, value in values.items()
            if _is_whole(value)
            and not schema.can_vary(setting)
            and value != schema.defaults[setting]
        }
        self._noun = f"The networks of {name}" + (f" with {described(sizes)}" if sizes else "")
        self._granted = 0

    def call(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        if func is torch.empty and torch.device(kwargs.get("device") or "cpu").type == "cpu":
            shape = args[0] if args and isinstance(args[0], Sequence) else kwargs.get("size", args)
            itemsize = (kwargs.get("dtype") or torch.get_default_dtype()).itemsize
            size = math.prod(map(int, shape)) * itemsize
            # What was granted before has left the free memory already.
            check_capacity({self._noun: _COPIES * (self._granted + size) - self._granted})
            self._granted += size
        return func(*args, **kwargs)


def _is_whole(value: object) -> bool:
    return all(type(x) is int for x in (value if isinstance(value, tuple | list) else [value]))
