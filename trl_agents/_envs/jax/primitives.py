"""JAX's primitives in torch. They follow XLA where torch differs, as in overflow and indexing."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trl_agents._base.hashing import hashed

Start = Tensor | int  # where a window starts along one axis

# Torch can't compute with wide unsigned numbers, so they lie in int64. A key is one of ours.
DTYPES = {name: getattr(torch, name) for name in ("bool", "uint8", "int8", "int16", "int32")}
DTYPES |= {"float16": torch.float16, "float32": torch.float32}
DTYPES |= dict.fromkeys(("uint16", "uint32", "key"), torch.int64)
# Hints to XLA, and what the type of the result says too.
IGNORED = {"sharding", "out_sharding", "accuracy", "precision", "weak_type", "unroll", "linear"}
IGNORED |= {"indices_are_sorted", "unique_indices", "is_stable", "impl", "update_consts"}
IGNORED |= {"shape", "new_sizes", "new_dtype", "index_dtype", "bit_width", "preferred_element_type"}


class Type(NamedTuple):
    """An array's shape, and JAX's name for its dtype."""

    shape: tuple[int, ...]
    dtype: str

    def holding(self, x: Tensor) -> Tensor:
        """A rule may compute in a wider type. This wraps its result around."""
        x = x if x.dtype == DTYPES[self.dtype] else x.to(DTYPES[self.dtype])
        return x & np.iinfo(self.dtype).max if self.dtype in ("uint16", "uint32") else x


def _converted(out: Type, x: Tensor) -> Tensor:
    if x.is_floating_point() and "int" in out.dtype:  # it saturates, and NaN gives 0
        limits = np.iinfo(out.dtype)
        return (
            x.float().nan_to_num().clamp(-(2.0**40), 2.0**40).long().clamp(limits.min, limits.max)
        )
    return x


def _bitcast(out: Type, x: Tensor) -> Tensor:
    whole = getattr(torch, f"int{8 * np.dtype(out.dtype).itemsize}")
    x = x.view(whole) if x.is_floating_point() else x.to(whole)
    return x.view(DTYPES[out.dtype]) if "float" in out.dtype else x


def _div(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return a / b
    return torch.where(b == 0, -1, a.long().div(b.long() | (b == 0), rounding_mode="trunc"))


def _rem(a: Tensor, b: Tensor) -> Tensor:
    return a.fmod(b) if a.is_floating_point() else a - _div(a, b) * b


def _shift(kind: str, out: Type, x: Tensor, by: Tensor) -> Tensor:
    bits = np.iinfo(out.dtype).bits
    word, by = x.long() & 2**bits - 1, (by.long() & 2**bits - 1).clamp(max=bits)
    if kind == "arithmetic":
        word = (word ^ 2 ** (bits - 1)) - 2 ** (bits - 1)
    return (torch.bitwise_left_shift if kind == "left" else torch.bitwise_right_shift)(word, by)


def _integer_pow(x: Tensor, y: int) -> Tensor:
    if y < 2:
        return x if y == 1 else 1 / _integer_pow(x, -y) if y else torch.ones_like(x)
    half = _integer_pow(x * x, y // 2)
    return half * x if y % 2 else half


def _round(x: Tensor, rounding_method: str) -> Tensor:
    if rounding_method == "TO_NEAREST_EVEN":
        return x.round()
    return torch.where((x - x.trunc()).abs() == 0.5, x.trunc() + x.sign(), x.round())


def _in_total_order(x: Tensor) -> Tensor:
    """Whole numbers that compare as sorting does: -0 is below 0, and NaN beyond infinity."""
    if not x.is_floating_point():
        return x
    word = x.float().view(torch.int32)
    return torch.where(word < 0, word ^ 2**31 - 1, word)


def select(which: Tensor, *cases: Tensor) -> Tensor:
    if which.dtype == torch.bool:
        return torch.where(which, cases[-1], cases[0])
    chosen = cases[0]
    for k, case in enumerate(cases[1:], 1):
        chosen = torch.where(which >= k, case, chosen)
    return chosen


def _reduction(name: str) -> Callable[..., Tensor]:
    def reduced(x: Tensor, axes: Sequence[int]) -> Tensor:
        x = x.int() if x.dtype == torch.bool else x  # torch has no argmax of flags
        if not axes:  # which to torch means all
            return x
        return getattr(x.movedim(sorted(axes), _last(len(axes))).flatten(-len(axes)), name)(-1)

    return reduced


def _any(x: Tensor, axes: Sequence[int]) -> Tensor:
    """By counting, for which Inductor writes quicker code."""
    if x.dtype != torch.bool:
        raise NotImplementedError("it takes only booleans")
    return x.int().sum(list(axes), dtype=torch.int32) != 0 if axes else x


def _running(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    return lambda x, axis, reverse: (
        function(x.flip(axis), axis).flip(axis) if reverse else function(x, axis)
    )


def _sort(*xs: Tensor, dimension: int, num_keys: int) -> tuple[Tensor, ...]:
    for k in reversed(range(num_keys)):
        order = xs[k].sort(dim=dimension, stable=True).indices
        xs = tuple(x.gather(dimension, order) for x in xs)
    return xs


def _top_k(x: Tensor, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    order = _in_total_order(x).sort(dim=axis, descending=True, stable=True)[1].narrow(axis, 0, k)
    return x.gather(axis, order), order


def _dot(out: Type, a: Tensor, b: Tensor, dimension_numbers: Any) -> Tensor:
    def stacked(x: Tensor, summed: Sequence[int], batch: Sequence[int]) -> Tensor:
        groups = batch, [k for k in range(x.ndim) if k not in (*batch, *summed)], summed
        shape = [math.prod(x.shape[k] for k in group) for group in groups]
        return (
            x.permute([k for group in groups for k in group]).reshape(shape).to(DTYPES[out.dtype])
        )

    a, b = map(stacked, (a, b), *dimension_numbers)
    product = a @ b.mT if a.is_floating_point() else (a[:, :, None] * b[:, None]).sum(-1)
    return product.reshape(out.shape)


def _pad(out: Type, x: Tensor, value: Tensor, padding_config: Any) -> Tensor:
    if not x.numel():
        return value.expand(out.shape)
    for axis, (low, _, between) in enumerate(padding_config):
        offsets = torch.arange(out.shape[axis]) - low
        nearest = (offsets // (between + 1)).clamp(0, x.shape[axis] - 1)
        inside = (nearest * (between + 1) == offsets).reshape(-1, *[1] * (x.ndim - axis - 1))
        x = torch.where(inside, x.index_select(axis, nearest), value)
    return x


def _broadcast(out: Type, x: Tensor, broadcast_dimensions: Sequence[int]) -> Tensor:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = x.permute(np.argsort(broadcast_dimensions).tolist()) if x.ndim > 1 else x
    return x.reshape([sizes.get(k, 1) for k in range(len(out.shape))]).expand(out.shape)


def _last(count: int) -> list[int]:
    return list(range(-count, 0))


def _clamped(start: Start, most: int) -> Start:
    if isinstance(start, int):
        return min(max(start, 0), most)
    return (start.int() if start.element_size() < 4 else start).clamp(0, most)


def _located(
    shape: Sequence[int], sizes: Sequence[int], starts: dict[int, Start], clip: bool
) -> tuple[Start, Tensor | bool]:
    """Where a window starts in the flat array, once clamped, and whether it may be used."""
    terms, tests = [], []
    for axis, start in starts.items():
        clamped, stride = _clamped(start, shape[axis] - sizes[axis]), math.prod(shape[axis + 1 :])
        terms.append(clamped if stride == 1 else clamped * stride)
        tests.append(clip or clamped == start)
    return _joined(operator.add, terms, 0), _joined(operator.and_, tests, True)


def _joined(function: Callable[..., Any], values: list[Any], neutral: object) -> Any:
    """With no operation that does nothing, as each takes time to trace and to compile."""
    values = [x for x in values if isinstance(x, Tensor) or x != neutral]
    return functools.reduce(function, values) if values else neutral


def _windows(
    x: Tensor, batch: Sequence[int], sizes: Sequence[int], starts: Any, numbers: Any, clip: bool
) -> tuple[Tensor, Tensor | bool]:
    """The flat positions in `x` of a batch of windows, as [*batch, window], and which to use."""
    _, _, axes, mapped, along = numbers
    starts = dict(zip(axes, starts, strict=True))
    for axis, k in zip(mapped, along, strict=True):
        starts[axis] = torch.arange(batch[k]).reshape(-1, *[1] * (len(batch) - k - 1))
    first, inside = _located(x.shape, sizes, starts, clip)
    window = torch.arange(x.numel()).reshape(x.shape)[tuple(map(slice, sizes))].flatten()
    first = first if isinstance(first, int) else first[..., None]
    return (first + window).expand(*batch, -1), inside


def _unless_outside(inside: Tensor | bool, value: Tensor, other: Any) -> Tensor:
    if isinstance(inside, bool):
        return value if inside else torch.full_like(value, other)
    return torch.where(inside[..., None], value, other)


def _gather(
    out: Type,
    x: Tensor,
    *starts: Start,
    dimension_numbers: Any,
    slice_sizes: Sequence[int],
    mode: str,
    fill_value: Any = None,
) -> Tensor:
    offsets, clip = list(dimension_numbers.offset_dims), mode != "FILL_OR_DROP"
    batch = [size for k, size in enumerate(out.shape) if k not in offsets]
    positions, inside = _windows(x, batch, slice_sizes, starts, dimension_numbers, clip)
    found = _unless_outside(inside, x.flatten()[positions], np.asarray(fill_value).item())
    found = found.reshape([*batch, *(out.shape[k] for k in offsets)])
    return found.movedim(_last(len(offsets)), offsets)


def _scatter(
    kind: str | None, x: Tensor, new: Tensor, *starts: Start, dimension_numbers: Any, mode: str
) -> Tensor:
    offsets, inserted, axes, mapped, _ = dimension_numbers
    new, clip = new.movedim(list(offsets), _last(len(offsets))), mode == "CLIP"
    batch, window = new.shape[: new.ndim - len(offsets)], iter(new.shape[new.ndim - len(offsets) :])
    sizes = [1 if k in (*inserted, *mapped) else next(window) for k in range(x.ndim)]
    if x.dtype == torch.bool and (
        kind or new.numel() > 1
    ):  # Inductor is slow to load and store flags
        x, new = x.int(), new.int()
    if not (batch or kind) and all(a in (1, b) for a, b in zip(sizes, x.shape, strict=True)):
        return _updated(x, new.reshape(sizes), dict(zip(axes, starts, strict=True)), clip)
    positions, inside = _windows(x, batch, sizes, starts, dimension_numbers, clip)
    positions = _unless_outside(inside, positions, x.numel()).flatten()  # to a spare place
    table = x.flatten() if inside is True else torch.cat([x.flatten(), x.new_zeros(1)])
    if kind is None:
        table = table.scatter(0, positions, new.flatten())
    else:
        table = table.scatter_reduce(0, positions, new.flatten(), kind)
    return table[: x.numel()].reshape(x.shape)


def _updated(x: Tensor, new: Tensor, starts: dict[int, Start], clip: bool) -> Tensor:
    """A window whose sides are 1 or whole is written as a choice, which fuses with other code."""
    grid = [size if side == 1 else 1 for side, size in zip(new.shape, x.shape, strict=True)]
    first, inside = _located(grid, [1] * x.ndim, starts, clip)
    if isinstance(first, Tensor):
        first = (first if inside is True else torch.where(torch.as_tensor(inside), first, -1)).int()
    elif not inside:
        return x
    places = torch.arange(math.prod(grid), dtype=torch.int32).reshape(grid)
    return torch.where(places == first, new, x)


def _update_slice(x: Tensor, new: Tensor, *starts: Start) -> Tensor:
    numbers = range(x.ndim), (), range(x.ndim), (), ()
    return _scatter(None, x, new, *starts, dimension_numbers=numbers, mode="CLIP")


def _dynamic_slice(x: Tensor, *starts: Start, slice_sizes: Sequence[int]) -> Tensor:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        if isinstance(start := _clamped(start, x.shape[axis] - size), int):
            x = x.narrow(axis, start, size)
        else:
            x = x.index_select(axis, start + torch.arange(size))
    return x


def _drawn(out: Type, key: Tensor, first: int = 0) -> Tensor:
    """Bits, splits and folds each hash the key with positions of their own."""
    positions = torch.arange(first, first + math.prod(out.shape[key.ndim :]))
    return hashed(key[..., None], positions).reshape(out.shape)


# These have the same name in torch.
_SAME = (
    "abs acos acosh add asin asinh atan atan2 atanh ceil cos cosh eq erf erfc exp exp2 expm1 floor "
    "ge gt le lgamma log log1p lt mul ne neg rsqrt sin sinh sqrt square sub tan tanh"
)
_REDUCTIONS = {"sum": "sum", "prod": "prod", "max": "amax", "min": "amin"}
_SCATTERS = {"": None, "-add": "sum", "-mul": "prod", "-max": "amax", "-min": "amin"}

RULES: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _SAME.split()},
    **{name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    **{f"reduce_{name}": _reduction(x) for name, x in _REDUCTIONS.items()},
    **{f"scatter{name}": functools.partial(_scatter, x) for name, x in _SCATTERS.items()},
    "max": torch.maximum,
    "min": torch.minimum,
    "erf_inv": torch.erfinv,
    "logistic": torch.sigmoid,
    "is_finite": torch.isfinite,
    "sign": lambda x: torch.where((x > 0) | (x < 0), x.sign(), x),
    "clamp": lambda low, x, high: x.maximum(low).minimum(high),
    "div": _div,
    "rem": _rem,
    "pow": lambda x, y: x.pow(y.to(x.dtype)),
    "integer_pow": _integer_pow,
    "round": _round,
    "lt_to": lambda a, b: _in_total_order(a) < _in_total_order(b),
    "le_to": lambda a, b: _in_total_order(a) <= _in_total_order(b),
    "select_n": select,
    "reduce_or": _any,
    "reduce_and": lambda x, axes: ~_any(~x, axes),
    "argmax": _reduction("argmax"),
    "argmin": _reduction("argmin"),
    "cumsum": _running(torch.cumsum),
    "cumprod": _running(torch.cumprod),
    "cummax": _running(lambda x, axis: x.cummax(axis).values),
    "cummin": _running(lambda x, axis: x.cummin(axis).values),
    "sort": _sort,
    "top_k": _top_k,
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, permutation: x.permute(permutation),
    "rev": lambda x, dimensions: x.flip(dimensions),
    "tile": lambda x, reps: x.tile(reps),
    "concatenate": lambda *xs, dimension: torch.cat(xs, dimension),
    "stack": lambda *xs, axis: torch.stack(xs, axis),
    "unstack": lambda x, axis: x.unbind(axis),
    "split": lambda x, sizes, axis: x.split(list(map(int, sizes)), axis),
    "slice": lambda x, start_indices, limit_indices, strides=None: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
    "element": lambda x, position: x.flatten()[position],  # ours
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _update_slice,
    "random_seed": lambda seed: hashed(seed.long(), torch.full((), 2**34)),
    "random_fold_in": lambda key, data: hashed(key, data + 2**33),
    "random_wrap": lambda words: words[..., 0] * 2**32 + words[..., 1],
    "random_unwrap": lambda key: torch.stack([torch.bitwise_right_shift(key, 32), key], -1),
}
# These take the type of their result first.
TYPED_RULES: dict[str, Callable[..., Tensor]] = {
    "convert_element_type": _converted,
    "bitcast_convert_type": _bitcast,
    "shift_left": functools.partial(_shift, "left"),
    "shift_right_logical": functools.partial(_shift, "logical"),
    "shift_right_arithmetic": functools.partial(_shift, "arithmetic"),
    "reshape": lambda out, x, dimensions=(): (x.permute(dimensions) if dimensions else x).reshape(
        out.shape
    ),
    "broadcast_in_dim": _broadcast,
    "pad": _pad,
    "dot_general": _dot,
    "gather": _gather,
    "random_bits": _drawn,
    "random_split": functools.partial(_drawn, first=2**32),
}
