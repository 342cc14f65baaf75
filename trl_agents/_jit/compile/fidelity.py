"""Where Inductor's code would differ from eager torch, and what keeps it from that."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from trl_agents._jit.trace import aliasing
from trl_agents._torch import private
from trl_agents._torch.private import LazyGraphModule

aten = torch.ops.aten

_IS_OLD = torch.__version__ < "2.13"
_HALVES = (torch.float16, torch.bfloat16)
# The position of the index of operators that refuse a negative one, which Inductor would wrap.
_FROM_ZERO = {
    aten.embedding: 1,
    aten.gather: 2,
    aten.index_add: 2,
    aten.index_copy: 2,
    aten.index_reduce: 2,
    aten.index_select: 2,
    aten.scatter: 2,
    aten.scatter_add: 2,
    aten.scatter_reduce: 2,
}
_ADDING = (aten.index_add, aten.scatter_add, aten.scatter_reduce)
_CLAMPS = (aten.clamp.default, aten.clamp_min.default, aten.clamp_max.default, aten.sign.default)
_NARROW = (torch.uint8, torch.int8, torch.int16, torch.int32)
_EXTREMES = (aten.amax, aten.amin, aten.aminmax, aten.max, aten.min, aten.argmax, aten.argmin)
# The types in which each reduction goes wrong.
_TOO_NARROW = {
    **dict.fromkeys((*_EXTREMES, aten.prod), (torch.bool, *_NARROW[:-1])),
    **dict.fromkeys((aten.sum, aten.any, aten.all), _NARROW[:-1]),
}
# Inductor fails to compare flags whose range it knows.
_OF_FLAGS: dict[object, Callable[[Tensor, Tensor], Tensor]] = {
    aten.eq.Tensor: lambda a, b: ~(a ^ b),
    aten.ne.Tensor: lambda a, b: a ^ b,
    aten.lt.Tensor: lambda a, b: ~a & b,
    aten.le.Tensor: lambda a, b: ~a | b,
    aten.gt.Tensor: lambda a, b: a & ~b,
    aten.ge.Tensor: lambda a, b: a | ~b,
}
_SCATTERS = {
    aten.index_put.default,
    aten._unsafe_index_put.default,
    aten.select_scatter.default,
    aten.slice_scatter.default,
    aten.diagonal_scatter.default,
    aten.as_strided_scatter.default,
}


def as_eager(module: fx.GraphModule) -> fx.GraphModule:
    """A copy that overflows as eager code does, and fails where that does."""
    graph = copy.deepcopy(module.graph)
    for node in list(graph.nodes):
        given: Any = node.args
        kind: Any = getattr(node.target, "overloadpacket", None)
        if position := _FROM_ZERO.get(kind):
            with graph.inserting_before(node):
                node.update_arg(position, _call(graph, _unless_negative, given[position]))
        adds = kind in _ADDING or (kind is aten.index_put and given[3:] == (True,))
        if adds and node.meta["val"].dtype == torch.bool:
            node.target = _counting(node.target)
        elif kind is aten.nll_loss_forward or kind is aten.nll_loss2d_forward:
            with graph.inserting_before(node):
                node.update_arg(1, _call(graph, _unless_negative, given[1], given[4]))
        elif kind is aten.arange and not node.meta["val"].is_floating_point():
            with graph.inserting_before(node):
                node.args, node.kwargs = (graph.node_copy(node), 0), {}
            node.target = aten.bitwise_or.Scalar  # hides it from algebra that knows no overflow
        elif node.target in _CLAMPS and node.meta["val"].dtype in _NARROW:
            # Inductor wraps a bound that lies outside the type, and widens a sign.
            limits = torch.iinfo(dtype := node.meta["val"].dtype)
            ends = torch.tensor([limits.min, limits.max], dtype=dtype, device="cpu")
            node.args = (given[0], *node.target(ends, *given[1:], **node.kwargs).tolist())
            node.target, node.kwargs = aten.clamp.default, {}
        elif kind in _TOO_NARROW and len(node.all_input_nodes) == 1:
            if given[0].meta["val"].dtype in _TOO_NARROW[kind]:
                node.target = _widened(node.target, node.meta["val"])
        elif node.target in _OF_FLAGS and all(x.meta["val"].dtype == torch.bool for x in given):
            node.target = _OF_FLAGS[node.target]
        elif _IS_OLD and kind is aten._to_copy and node.meta["val"].dtype in _HALVES:
            node.target = _rounded
        elif kind is aten.expm1:
            node.target = _expm1
        elif (rounding := node.kwargs.get("rounding_mode") or kind) in _DIVISIONS:
            of_floats = node.meta["val"].is_floating_point()
            if _IS_OLD and not of_floats and isinstance(given[1], fx.Node):
                with graph.inserting_before(node):
                    node.update_arg(1, _call(graph, _unless_zero, given[1]))
            ours = (_OF_FLOATS if of_floats else _OF_INTEGERS).get(rounding)
            if ours and isinstance(given[0], fx.Node):
                node.target, node.kwargs = ours, {}
    return LazyGraphModule({}, graph)


def _call(graph: fx.Graph, function: Callable[..., Tensor], *given: Any) -> fx.Node:
    node = graph.call_function(function, given)
    node.meta["val"] = given[0].meta["val"]
    return node


def _unless_negative(index: Tensor, ignored: int = 0) -> Tensor:
    """One that is too large is caught."""
    wrong = (index < 0) & (index != ignored) if ignored else index < 0
    return torch.where(wrong, torch.iinfo(index.dtype).max, index)


def _unless_zero(divisor: Tensor) -> Tensor:
    """Older code divides by 0, which ends the process. An index that is too large is caught."""
    return torch.stack([divisor, divisor]).gather(0, 2 * (divisor[None] == 0))[0]


def _counting(scatter: Any) -> Callable[..., Tensor]:
    """Inductor's code for adding into flags doesn't compile."""

    def counted(*args: Any, **kwargs: Any) -> Tensor:
        numbers = (x.int() if getattr(x, "dtype", None) == torch.bool else x for x in args)
        counts: Tensor = scatter(*numbers, **kwargs)
        return counts != 0

    return counted


def _widened(reduction: Any, like: Any) -> Callable[..., Any]:
    """Inductor fills only part of a vector of a narrow type, and then reduces all of it."""

    def widened(value: Tensor, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Any:
        if dtype in (torch.bool, *_NARROW):
            value, dtype = value.to(dtype), torch.int32
        found = reduction(value.int(), *args, **kwargs, **{"dtype": dtype} if dtype else {})
        if isinstance(found, Tensor):
            return found.to(like.dtype)
        return tuple(x.to(y.dtype) for x, y in zip(found, like, strict=True))

    return widened


def _truncated(above: Tensor, below: Tensor) -> Tensor:
    """By way of the floor, whose code raises for 0 where that of this would end the process."""
    floor = torch.div(above, below, rounding_mode="floor")
    return floor + ((floor < 0) & (floor * below != above))


def _fmod(above: Tensor, below: Tensor) -> Tensor:
    return above - _truncated(above, below) * below


def _remainder(above: Tensor, below: Tensor) -> Tensor:
    """From `fmod`, which is exact. Inductor floors a rounded quotient, so 1 // 0.1 is 10."""
    rest = torch.fmod(above, below)
    return torch.where((rest != 0) & ((rest < 0) ^ (below < 0)), rest + below, rest)


def _floored(above: Tensor, below: Tensor) -> Tensor:
    rest = torch.fmod(above, below)
    whole = ((above - rest) / below).round() - ((rest != 0) & ((rest < 0) ^ (below < 0))).int()
    return torch.where(torch.ones_like(rest) * below == 0, above / below, whole)


_OF_FLOATS = {"floor": _floored, aten.floor_divide: _floored, aten.remainder: _remainder}
_OF_INTEGERS = {"trunc": _truncated, aten.fmod: _fmod}
_DIVISIONS = _OF_FLOATS | _OF_INTEGERS


def _rounded(value: Tensor, **options: Any) -> Tensor:
    """Older code drops a cast to 16 bits that is followed by one back."""
    half: Tensor = aten._to_copy.default(value, **options)
    return (half.view(torch.int16) | 0).view(half.dtype)


def _expm1(value: Tensor) -> Tensor:
    """Inductor's is `exp(x) - 1`, which has no digits left near 0."""
    half = torch.tanh(value / 2)
    return torch.where(value.abs() < 1, 2 * half / (1 - half), value.expm1())


def _read_before_scattering(graph: fx.Graph) -> None:
    """Inductor scatters in place, and may work out the indices and values only as it goes.

    So those that come from the table are first stored apart.
    """
    for node in [node for node in graph.nodes if node.target in _SCATTERS]:
        derived = aliasing.reached(graph, [aliasing.base(node.all_input_nodes[0])])
        rest = fx.node.map_arg(node.args[1:], functools.partial(_stored_apart, node, derived))
        node.args = (node.args[0], *rest)


def _stored_apart(user: fx.Node, derived: set[fx.Node], operand: fx.Node) -> fx.Node:
    if operand not in derived:
        return operand

    def then(target: Any, node: fx.Node, *rest: Any) -> fx.Node:
        result = user.graph.call_function(target, (node, *rest))
        result.meta["val"] = target(node.meta["val"], *rest)
        return result

    shape = operand.meta["val"].shape
    is_single = shape.numel() == 1  # which fits any strides, and so wouldn't be stored
    with user.graph.inserting_before(user):
        copied = then(aten.expand.default, operand, [2, *shape]) if is_single else operand
        strides = copied.meta["val"].clone(memory_format=torch.contiguous_format).stride()
        stored = then(private.force_stride_order, then(aten.clone.default, copied), strides)
        return then(aten.select.int, stored, 0, 0) if is_single else stored


OPTIONS: dict[str, object] = {
    "post_grad_custom_post_pass": _read_before_scattering,
    "emulate_precision_casts": True,  # or a cast to fewer digits and back would be dropped
    "fallback_random": True,  # the same draws from torch's generator
}
