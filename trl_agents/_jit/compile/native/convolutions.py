"""Writes plain convolutions as the products of `convolutions.cpp`.

oneDNN multiplies as fast, but plans anew in each call, and gives a result that must be copied.
A matrix here is a tensor with three axes for its rows, and three for its columns.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from trl_agents._jit.compile.native import small
from trl_agents._jit.compile.native.wrapper_calls import Direct, Operation, tensors_of

aten = torch.ops.aten

ONE = torch.ones(1, dtype=torch.float32, device="cpu")  # a bias is a product with it


def as_products(call: Operation) -> list[Direct]:
    """No calls, unless it is a convolution in float32, channels last, without padding or groups."""
    given: Any = call.arguments
    results: Any = call.results
    if call.operator is aten.convolution.default:
        pictures, filters, bias, strides, *options = given
        outputs, products = results[0], _forward(pictures, filters, bias, strides, results[0])
    elif call.operator is aten.convolution_backward.default:
        outputs, pictures, filters, _, strides, *options, wanted = given
        results = [x if is_wanted else None for x, is_wanted in zip(results, wanted, strict=True)]
        products = _backward(outputs, pictures, filters, strides, *results)
        if wanted[0] and filters.shape[1] * filters.shape[-1] % small.LANES:
            return []
    else:
        return []
    padding, dilation, transposed, _, groups = options
    is_plain = not (any(padding) or transposed) and {*dilation, groups} == {1}
    suits = pictures.ndim == 4 and all(map(_is_dense, tensors_of(call)))
    if not (is_plain and suits and len(filters) % small.LANES == 0):
        return []
    sides = outputs[:, 0].numel(), filters[0].numel(), len(filters)
    return list(products) if small.takes(*sides) else []


def _forward(
    pictures: Tensor, filters: Tensor, bias: Tensor | None, strides: Sequence[int], outputs: Tensor
) -> Iterator[Direct]:
    rows = _in_rows(filters)
    yield small.turned(rows.mT, columns := torch.empty(rows.mT.shape, dtype=rows.dtype))
    target = _pixels(outputs)
    if bias is not None:
        yield _product(ONE.expand(*target.shape[:3], 1, 1, 1), bias, target)
    yield _product(_patches(pictures, filters, strides), columns, target, adds=bias is not None)


def _backward(
    outputs: Tensor,
    pictures: Tensor,
    filters: Tensor,
    strides: Sequence[int],
    of_pictures: Tensor | None,
    of_filters: Tensor | None,
    of_bias: Tensor | None,
) -> Iterator[Direct]:
    """From the gradient of its outputs to the others."""
    pixels = _pixels(outputs)
    if of_pictures is not None:
        yield Direct("convolutions.clear", [of_pictures, of_pictures.nbytes])
        yield _product(pixels, filters, _patches(of_pictures, filters, strides), adds=True)
    if of_filters is not None:
        rows = _in_rows(of_filters)
        columns = torch.empty(rows.mT.shape, dtype=rows.dtype)
        patches = _patches(pictures, filters, strides).permute(3, 4, 5, 0, 1, 2)
        yield _product(patches, outputs, columns.view(1, 1, -1, 1, 1, len(filters)))
        yield small.turned(columns.mT, rows)
    if of_bias is not None:
        yield _product(
            ONE.expand(1, 1, 1, *pixels.shape[:3]), outputs, of_bias.view(1, 1, 1, 1, 1, -1)
        )


def _product(left: Tensor, right: Tensor, result: Tensor, adds: bool = False) -> Direct:
    words: list[object] = [int(adds), right]
    for matrix in (left, result):
        axes = zip(matrix.shape, matrix.stride(), strict=True)
        words += [matrix, *(number for axis in axes for number in axis)]
    return Direct("convolutions.product_of_patches", words)


def _patches(pictures: Tensor, filters: Tensor, strides: Sequence[int]) -> Tensor:
    height, width = filters.shape[2:]
    return pictures.unfold(2, height, strides[0]).unfold(3, width, strides[-1]).movedim(1, -1)


def _pixels(pictures: Tensor) -> Tensor:
    return pictures.movedim(1, -1)[:, :, :, None, None]


def _in_rows(filters: Tensor) -> Tensor:
    return filters.movedim(1, -1).view(1, len(filters), -1)


def _is_dense(tensor: Tensor) -> bool:
    ordered = tensor.movedim(1, -1) if tensor.ndim == 4 else tensor
    return tensor.dtype == torch.float32 and tensor.numel() > 0 and ordered.is_contiguous()
