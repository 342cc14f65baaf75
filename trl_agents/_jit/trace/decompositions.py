"""Operations that a graph doesn't hold, in terms of those that it does."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trl_agents._torch.private import get_decompositions

aten = torch.ops.aten

BY_STRIDES = "as_strided depends on how a tensor lies in memory: use unfold, a view or an index"


def _batch_norm(
    value: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor,
    training: bool,
    *rest: float,
) -> tuple[Tensor, ...]:
    """BatchNorm with its change to the running statistics spelt out: its schema hides it."""
    if mean is None:
        return _NORMS[aten._native_batch_norm_legit.no_stats](value, weight, bias, training, *rest)
    *outputs, new_mean, new_variance = _NORMS[aten._native_batch_norm_legit_functional.default](
        value, weight, bias, mean, variance, training, *rest
    )
    if training:
        mean.copy_(new_mean)
        variance.copy_(new_variance)
    return tuple(outputs)


def _cudnn_batch_norm(value: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return *_batch_norm(value, *rest), value.new_empty(0, dtype=torch.uint8)  # and a workspace


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """With the target's strides, which later views count on."""
    value = source.to(target.device, target.dtype).expand(target.shape)
    if target.is_contiguous():
        return value.clone(memory_format=torch.contiguous_format)
    order = _memory_order(target)
    value = value.permute(order).clone(memory_format=torch.contiguous_format)
    return value.permute([order.index(axis) for axis in range(target.ndim)])


def _memory_order(value: Tensor) -> list[int]:
    return sorted(range(value.ndim), key=value.stride, reverse=True)


def _index_put(
    table: Tensor, index: Sequence[Tensor | None], value: Tensor, accumulate: bool = False
) -> Tensor:
    """`table[mask] = number` is a choice. As an index, the mask would have no fixed shape."""
    *skipped, mask = index
    is_alone = value.numel() == 1 and all(x is None for x in skipped)
    if mask is None or mask.dtype != torch.bool or not is_alone:
        return NotImplemented
    mask = mask.reshape(*mask.shape, *[1] * (table.ndim - len(skipped) - mask.ndim))
    value = value.reshape(()).to(table.device)
    return torch.where(mask, table + value if accumulate else value, table)


def _as_strided(
    value: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None = None
) -> Tensor:
    """As plain views, since passes and compilers choose how values lie in memory."""
    start = 0 if offset is None else offset - int(value.storage_offset())
    steps = [step if size > 1 else 0 for size, step in zip(shape, strides, strict=True)]
    order = sorted(range(len(shape)), key=steps.__getitem__, reverse=True)
    span = 1 + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
    view = value.permute(_memory_order(value))
    if not (view.is_contiguous() and 0 <= start <= value.numel() - span):
        raise NotImplementedError(BY_STRIDES)
    view = view.view(-1)[start : start + span]
    for axis in (axis for axis in order if steps[axis]):
        span -= (shape[axis] - 1) * steps[axis]
        if span == 1:
            view = view[..., :: steps[axis], None]
        elif span == steps[axis]:
            view = view.unflatten(-1, (shape[axis], span))
        else:
            view = view.unfold(-1, span, steps[axis])
    view = view.view([shape[axis] if steps[axis] else 1 for axis in order])
    return view.permute([order.index(axis) for axis in range(len(shape))]).expand(shape)


def _one_by_one(operator: Any, *args: Any, **kwargs: Any) -> list[Tensor]:
    count = next(len(x) for x in args if isinstance(x, list | tuple))
    columns = (x if isinstance(x, list | tuple) else [x] * count for x in args)
    return [operator(*row, **kwargs) for row in zip(*columns, strict=True)]


# A TensorDict does its arithmetic on lists of tensors.
_ON_LISTS = "abs add clamp_max clamp_min div exp log mul neg pow sqrt sub"
_NORMS = get_decompositions(
    [aten._native_batch_norm_legit, aten._native_batch_norm_legit_functional]
)
# Operations that vmap has no rule for, or a wrong one, in terms of those that it has.
DECOMPOSITIONS: dict[Any, Callable[..., object]] = {
    **get_decompositions(
        [
            aten.mse_loss,
            aten.mse_loss_backward,
            aten.smooth_l1_loss,
            aten.smooth_l1_loss_backward,
            aten.huber_loss,
            aten.huber_loss_backward,
            aten.native_batch_norm_backward,
            aten.cudnn_batch_norm_backward,
            aten.miopen_batch_norm_backward,
            aten.native_layer_norm_backward,
            aten.softplus_backward,
            aten.elu_backward,
            aten.mish_backward,
            aten.silu_backward,
            aten.fill,
            aten.take,
            aten.unfold_backward,
        ]
    ),
    **{
        getattr(packet, overload): functools.partial(_one_by_one, getattr(aten, name))
        for name in _ON_LISTS.split()
        for packet in [getattr(aten, f"_foreach_{name}")]
        for overload in packet.overloads()
        if not overload.endswith("out")
    },
    aten.native_batch_norm.default: _batch_norm,  # type: ignore[dict-item]
    aten.cudnn_batch_norm.default: _cudnn_batch_norm,
    aten.miopen_batch_norm.default: _batch_norm,
    aten.as_strided.default: _as_strided,
    aten.as_strided_.default: _as_strided,
    aten.copy.default: _copy,
    aten.index_put.default: _index_put,
    aten.unsafe_split.Tensor: aten.split.Tensor,  # whose results are known to be views
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
    aten.zero.default: torch.zeros_like,
}
