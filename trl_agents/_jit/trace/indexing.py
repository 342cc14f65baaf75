"""Calls that a trace would get wrong, above all `table[index]` for an integer scalar."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trl_agents._jit.trace.decompositions import BY_STRIDES
from trl_agents._torch import tree
from trl_agents._torch.context import layers
from trl_agents._torch.patches import SET_DATA, Function, FunctionMode
from trl_agents._torch.private import DisableTorchFunction

_BY_STRIDES = [
    getattr(owner, f"as_strided{ending}")
    for owner in (torch, Tensor)
    for ending in ("", "_", "_scatter")
]


class _Read(NamedTuple):
    """Rows that were copied here, where torch would give a view of their table."""

    rows: Tensor
    table: Tensor
    versions: tuple[int, int]  # of both, at that time


class Indexing(FunctionMode):
    """Torch would read a scalar's value. This copies its row, and refuses code that could tell."""

    def __init__(self) -> None:
        super().__init__()
        self._reads: dict[int, _Read] = {}

    def check(self, results: Sequence[Tensor]) -> None:
        """At the end of a trace."""
        self._check_current(results)
        if any(_version(read.rows) != read.versions[0] for read in self._reads.values()):
            raise NotImplementedError("a write into table[index][...] would be lost")

    def call(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        if self._reads:
            self._check_current(tree.flatten((args, kwargs))[0])
        if func in _BY_STRIDES:  # an argument's fake tensor doesn't have its strides
            raise NotImplementedError(BY_STRIDES)
        if func == SET_DATA:
            raise NotImplementedError("it assigns to a tensor's .data: compute a new tensor")
        if func is torch.lstm:
            return _lstm(*args, **kwargs)
        if func is torch.nn.functional.one_hot:
            return _one_hot(*args, **kwargs)
        if func is not Tensor.__getitem__ and func is not Tensor.__setitem__:
            return func(*args, **kwargs)
        table, index, *values = args
        parts = index if isinstance(index, tuple) else (index,)
        rest = tuple(part for part in parts if not _is_scalar(part))
        picks_more = any(isinstance(part, Tensor | list) for part in rest)
        if len(rest) == len(parts) or (values and picks_more):
            return func(*args)
        if values and (read := self._reads.get(id(values[0]))) and read.table is table:
            del self._reads[id(read.rows)]  # `table[index] += 1` writes its rows back
        axes = _axes(parts, table.ndim)
        if axes != (front := tuple(range(len(axes)))):
            table = table.movedim(axes, front)
        rows = tuple(part[None] for part in parts if _is_scalar(part))
        if values:
            return func(table, rows + rest, *values)
        result = table[rows][0][rest]
        if not picks_more:
            self._reads[id(result)] = _Read(result, args[0], (_version(result), _version(table)))
        return result

    def _check_current(self, tensors: Sequence[Tensor]) -> None:
        reads = [self._reads[id(tensor)] for tensor in tensors if id(tensor) in self._reads]
        if any(_version(read.table) != read.versions[1] for read in reads):
            raise NotImplementedError("table[index] is used after its table changed: clone it")


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """On fake tensors it only compares, and so would give zeros for a class that there isn't."""
    if num_classes > 0 and tensor.dtype == torch.int64:
        classes = torch.arange(num_classes, device=tensor.device)
        tensor = classes.index_select(0, tensor.flatten()).view(tensor.shape)
    return torch.nn.functional.one_hot(tensor, num_classes)


def _lstm(*args: Any, **kwargs: Any) -> object:
    """Not by oneDNN, whose backward pass needs what it keeps only while gradients are on."""
    with torch.backends.mkldnn.flags(False, None, None, None):  # type: ignore[arg-type]
        return torch.lstm(*args, **kwargs)


def _version(tensor: Tensor) -> int:
    with DisableTorchFunction():
        return layers(tensor)[-1]._version


def _is_scalar(part: object) -> bool:
    return isinstance(part, Tensor) and not part.ndim and part.dtype in (torch.int64, torch.int32)


def _axes(parts: tuple[object, ...], ndim: int) -> tuple[int, ...]:
    """Those that the scalars among `parts` index."""

    def width(part: object) -> int:
        if isinstance(part, Tensor) and part.dtype == torch.bool:
            return part.ndim
        return 0 if part is None or part is ... or isinstance(part, bool) else 1

    widths = [ndim - sum(map(width, parts)) if part is ... else width(part) for part in parts]
    return tuple(sum(widths[:k]) for k, part in enumerate(parts) if _is_scalar(part))
