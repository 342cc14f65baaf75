"""The captured tensors that Python reads in a trace. The graph holds only for their values."""

import contextlib
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trl_agents._python_state.snapshot import is_real, unrecorded
from trl_agents._torch import tree
from trl_agents._torch.context import assigned
from trl_agents._torch.patches import Function, FunctionMode
from trl_agents._torch.private import TorchDispatchMode, tree_leaves

_CONVERSIONS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_FROM_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


class Reading(NamedTuple):
    tensor: Tensor
    value: Tensor

    def holds(self) -> bool:
        with unrecorded():
            return self.tensor.shape == self.value.shape and tree.equal(self.tensor, self.value)


_FOUND: ContextVar[dict[int, Reading] | None] = ContextVar("readings", default=None)


def collected(found: dict[int, Reading]) -> contextlib.AbstractContextManager[None]:
    return assigned(_FOUND, found)


def add(readings: Iterable[Reading]) -> None:
    """To those of the trace that is under way, if there is one."""
    if (found := _FOUND.get()) is not None:
        found.update((id(x.tensor), x) for x in readings)


def _note(values: object) -> None:
    with unrecorded():
        add([Reading(x, x.clone()) for x in tree_leaves(values) if is_real(x)])


class Conversions(FunctionMode):
    def call(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        if func in _CONVERSIONS and is_real(args[0]):
            _note(args[0])
            with unrecorded():  # or NumPy would get the memory of a fake tensor, which has none
                return func(*args, **kwargs)
        if func in _FROM_LISTS:
            _note([x for x in args if isinstance(x, list | tuple)])
        return func(*args, **kwargs)


class Scalars(TorchDispatchMode):
    """For `item`, `bool`, `equal`, and a tensor that is given in place of a number."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._operands: list[object] = []  # a fake knows its value if it came from these alone

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[object] = (), kwargs: Any = None
    ) -> object:
        if torch.Tag.data_dependent_output in getattr(func, "tags", ()):
            _note([args, () if is_real(args[0]) else self._operands])
        result = func(*args, **kwargs or {})
        if getattr(result, "constant", None) is not None:
            self._operands += filter(is_real, args)
        return result
