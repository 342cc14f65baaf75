"""Lets code that names no device run on one, and says how much data fits there."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from trl_agents._torch import tree
from trl_agents._torch.context import assigned
from trl_agents._torch.patches import Function, FunctionMode
from trl_agents._torch.private import tree_leaves, tree_map_only
from trl_agents._torch.tree import Nest

CPU = torch.device("cpu")

_CURRENT: ContextVar[torch.device] = ContextVar("device", default=CPU)
_WITHOUT_DOUBLES = ("mps",)
_SHARE_FOR_DATA = 0.5  # of what is free. Networks and batches need the rest.


def home(device: torch.device) -> torch.device:
    """Where a run keeps what isn't its agent's. Scores and priorities add up in float64."""
    return CPU if device.type in _WITHOUT_DOUBLES else device


def bytes_for_data(device: torch.device) -> float:
    """The bytes that stored experience may take there: any number, if it doesn't say."""
    report = getattr(getattr(torch, device.type, None), "mem_get_info", None)
    return float("inf") if report is None else _SHARE_FOR_DATA * report(device)[0]


def of(tensors: Nest, otherwise: torch.device = CPU) -> torch.device:
    return next((leaf.device for leaf in tree.by_path(tensors).values()), otherwise)


def moved(tensors: Nest, device: torch.device) -> Nest:
    """`tensors` on `device`. One that only repeats a number, as a blank table does, still does."""

    def move(tensor: Tensor) -> Tensor:
        if tensor.device == device or tensor.numel() < 2 or not repeats(tensor):
            return tensor.to(device)
        return tensor[(0,) * tensor.ndim].to(device).expand(tensor.shape)

    return tree.map_leaves(move, tensors)


def repeats(tensor: Tensor) -> bool:
    """Whether all its entries are one number in memory."""
    return not any(
        step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1
    )


@contextlib.contextmanager
def on(device: torch.device) -> Iterator[None]:
    """New tensors go to `device`, and so do the CPU's constants. A trace moves them only once."""
    with assigned(_CURRENT, device), resumed():
        yield


def resumed() -> contextlib.AbstractContextManager[object]:
    """The `on` that is under way, for a trace that has stepped out of all modes."""
    device = _CURRENT.get()
    return contextlib.nullcontext() if device.type == "cpu" else _Moving(device)


class _Moving(FunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def call(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        if _CURRENT.get() != self._device:  # an inner `on` has the say
            return func(*args, **kwargs)
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if not all(x.device.type == "cpu" for x in given):
            kept = int(_writes(func))  # a write into a copy would be lost
            rest, kwargs = tree_map_only(Tensor, self._moved, (args[kept:], kwargs))
            args = (*args[:kept], *rest)
        result = func(*args, **kwargs)
        is_stray = any(isinstance(x, Tensor) and x.is_cpu for x in tree_leaves(result))
        return tree_map_only(Tensor, self._moved, result) if is_stray else result

    def _moved(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device)


def _writes(func: Callable[..., object]) -> bool:
    name = getattr(func, "__name__", "")
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
