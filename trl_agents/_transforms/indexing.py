"""Lets `table[index]` be traced for an integer scalar, whose value torch would read."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class ScalarIndexing(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func is not Tensor.__getitem__ and func is not Tensor.__setitem__:
            return func(*args, **kwargs or {})
        table, index, *values = args
        parts = index if isinstance(index, tuple) else (index,)
        rest = tuple(part for part in parts if not _is_scalar(part))
        picks_more = any(isinstance(part, Tensor | list) for part in rest)
        if len(rest) == len(parts) or (values and picks_more):
            return func(*args)
        axes = _axes(parts, table.ndim)
        if axes != (front := tuple(range(len(axes)))):
            table = table.movedim(axes, front)
        rows = tuple(part[None] for part in parts if _is_scalar(part))
        return func(table, rows + rest, *values) if values else table[rows][0][rest]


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
