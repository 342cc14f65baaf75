"""Operations that a graph doesn't hold, in terms of those that it does."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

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
    return source.to(target.device, target.dtype).expand(target.shape).clone()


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
    """Passes and compilers choose how values lie in memory, so only an idle one is sure."""
    steps = zip(shape, strides, value.stride(), strict=False)
    same = tuple(shape) == value.shape and all(size < 2 or a == b for size, a, b in steps)
    if not same or offset not in (None, value.storage_offset()):
        raise NotImplementedError(BY_STRIDES)
    return aten.alias(value)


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
    aten.native_batch_norm.default: _batch_norm,  # type: ignore[dict-item]
    aten.cudnn_batch_norm.default: _cudnn_batch_norm,
    aten.miopen_batch_norm.default: _batch_norm,
    aten.as_strided.default: _as_strided,
    aten.as_strided_.default: _as_strided,
    aten.copy.default: _copy,
    aten.index_put.default: _index_put,
    aten.zero.default: torch.zeros_like,
}
