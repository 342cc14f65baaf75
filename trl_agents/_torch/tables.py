"""Large tensors that change a few rows at a time, such as a replay's, without being copied."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from trl_agents._torch import context, devices, private, tree

Index = tuple[Tensor, ...]

_DONATED: ContextVar[frozenset[int]] = ContextVar("donated", default=frozenset())
# The tensors that the eager loop under way has made, each with whether `put` made it.
_SCRATCH: ContextVar[WeakIdKeyDictionary | None] = ContextVar("scratch", default=None)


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
    """`table.index_put`. A traced program does that in place, and this does so in an eager one."""
    if id(table) in _DONATED.get():
        return table.index_put_(index, values, accumulate)
    scratch = _SCRATCH.get()
    if scratch is None or not context.is_plain(table):
        return table.index_put(index, values, accumulate)
    if table in scratch and not _has_views(table):
        undo = (index, table[index])
        result = table.detach().index_put_(index, values, accumulate)
        table.data = table.new_empty(0)
        vars(table)["undo"] = (result, *undo)
        table.__class__ = _Overwritten
    else:
        result = table.index_put(index, values, accumulate)
    scratch[result] = True
    return result


def donated(tensors: Iterable[Tensor]) -> contextlib.AbstractContextManager[None]:
    """Nothing will read these tensors as they were before a `put`."""
    return context.assigned(_DONATED, frozenset(map(id, tensors)))


@contextlib.contextmanager
def eager_loop() -> Iterator[None]:
    """The first `put` into a table copies it, and later ones write into that copy."""
    outer = _SCRATCH.get()
    with context.assigned(_SCRATCH, WeakIdKeyDictionary() if outer is None else outer):
        yield


def loops_copy(tensor: Tensor) -> Tensor:
    """A copy that an `eager_loop` may change. A table that it has written to is one already."""
    scratch = _SCRATCH.get()
    assert scratch is not None
    if not scratch.get(tensor):
        scratch[tensor := tensor.clone(memory_format=torch.contiguous_format)] = False
    return tensor


class _Overwritten(Tensor):
    """A table whose memory went to a newer one. If it is used after all, the write is undone."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        for table in tree.flatten((args, kwargs))[0]:
            writes, newest = [], table
            while type(newest) is cls:
                newest, *write = vars(newest)["undo"]
                writes.append(write)
            if writes:
                table.__class__ = Tensor
                vars(table).clear()
                table.data = newest.clone()
                for write in reversed(writes):
                    table.index_put_(*write)
        return func(*args, **kwargs or {})


def _has_views(table: Tensor) -> bool:
    storage = table.untyped_storage()  # which is a user too
    return bool(private.storage_use_count(private.identity(storage)) > 2)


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
