"""Large tensors that change a few rows at a time, such as a replay's, without being copied."""

import contextlib
from collections.abc import Iterable, Sequence
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from trl_agents._torch import context, devices

Index = tuple[Tensor, ...]

_DONATED: ContextVar[frozenset[int]] = ContextVar("donated", default=frozenset())


def blank(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros that take no memory, and can only be read."""
    return torch.zeros((), dtype=dtype).expand(*shape)


def dense(tensor: Tensor) -> Tensor:
    """`tensor`, contiguous. A blank gets pages that the system provides only as they fill."""
    if tensor.is_contiguous():
        return tensor
    return _zeros(tensor.shape, tensor.dtype) if _is_blank(tensor) else tensor.contiguous()


def stacked(*tensors: Tensor) -> Tensor:
    if all(map(_is_blank, tensors)):
        return _zeros((len(tensors), *tensors[0].shape), tensors[0].dtype)
    return torch.stack(tensors)


def put(table: Tensor, index: Index, values: Tensor, accumulate: bool = False) -> Tensor:
    """`table.index_put`. A graph does that in place, and eager code if the table is `donated`."""
    write = table.index_put_ if id(table) in _DONATED.get() else table.index_put
    return write(index, values, accumulate)


def donated(tensors: Iterable[Tensor]) -> contextlib.AbstractContextManager[None]:
    """Nothing will read these tensors as they were before a `put`."""
    return context.assigned(_DONATED, frozenset(map(id, tensors)))


def _is_blank(tensor: Tensor) -> bool:
    return (
        tensor.numel() > 1
        and tensor.device.type == "cpu"
        and context.is_plain(tensor)
        and devices.repeats(tensor)
        and not tensor[(0,) * tensor.ndim]
    )


def _zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    # NumPy's come from calloc, where torch's are written one by one.
    return torch.frombuffer(
        np.zeros(torch.Size(shape).numel() * dtype.itemsize, np.uint8), dtype=dtype
    ).view(*shape)
