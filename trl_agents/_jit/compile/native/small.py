"""Sends small matrix products, and the sorts of shuffles, to the routines of `small.cpp`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from trl_agents._jit.compile.native.wrapper_calls import Direct, Operation

aten = torch.ops.aten

LANES = 16  # the most numbers in a vector, on any processor
_CACHED = 2**17  # numbers in a matrix that stays in a core's own cache
_WORTH_THREADS = 2**23  # multiplications in a product
_FEW_ROWS = 8  # for more, it pays to transpose the other factor first


def takes(rows: int, inner: int, columns: int, batches: int = 1) -> bool:
    """Whether a float32 product of this size is one for it."""
    alone = torch.get_num_threads() == 1 or batches * rows * inner * columns < _WORTH_THREADS
    fits = 0 < inner * (columns if columns >= LANES else rows) <= _CACHED
    return alone and fits and min(rows, columns) > 0 and max(rows, columns) >= LANES


def as_routines(call: Operation) -> list[Direct]:
    """No calls, unless it is one for them."""
    given: Any = call.arguments
    if call.operator in (aten.mm.out, aten.bmm.out) and given[2].dtype == torch.float32:
        left, right, result = (x if x.ndim == 3 else x[None] for x in given)
        is_dense = all(_in_rows(x) or _in_rows(x.mT) for x in (left, right)) and _in_rows(result)
        if is_dense and takes(left.shape[1], left.shape[2], right.shape[2], len(left)):
            return list(_product(left, right, result))
    if call.operator in (aten.sort.default, aten.sort.stable):
        words, *_, axis, descending = given
        tensors: Any = [words, *call.results]
        is_plain = words.dtype == torch.int64 and all(x.is_contiguous() for x in tensors)
        if is_plain and words.numel() > 1 and axis in (-1, words.ndim - 1) and not descending:
            sides = words.shape[:-1].numel(), words.shape[-1]
            return [Direct("small.sort_words", [*sides, *tensors])]
    return []


def _product(left: Tensor, right: Tensor, result: Tensor) -> Iterator[Direct]:
    """Of batches of matrices. Vectors run along the result's longer side if its rows are short."""
    if right.shape[2] < LANES:
        left, right, result = right.mT, left.mT, result.mT
    (_, rows, inner), target = left.shape, result
    by_dots = not _in_rows(right) and inner >= LANES and rows <= _FEW_ROWS
    if by_dots and not _in_rows(left):
        yield turned(left, left := torch.empty(left.shape, dtype=left.dtype))
    if not by_dots and not _in_rows(right):
        yield turned(right, right := torch.empty(right.shape, dtype=right.dtype))
    if not by_dots and not _in_rows(result):
        target = torch.empty(result.shape, dtype=result.dtype)
    name = "small.product_by_dots" if by_dots else "small.product_by_rows"
    yield Direct(name, [*result.shape, inner, *_words(left), *_words(right), *_words(target)])
    if target is not result:
        yield turned(target.mT, result.mT)


def turned(source: Tensor, target: Tensor) -> Direct:
    return Direct("small.turn", [*source.shape, *_words(source), *_words(target)])


def _words(matrices: Tensor) -> list[object]:
    return [matrices, *matrices.stride()]


def _in_rows(matrices: Tensor) -> bool:
    """Whether the numbers of each row lie side by side."""
    return matrices.stride(2) == 1 or matrices.shape[2] == 1
