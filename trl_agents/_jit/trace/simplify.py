"""Clean-up of a traced graph that has no mutation left in it."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, fx

from trl_agents._base.hashing import HASH
from trl_agents._jit.trace import aliasing
from trl_agents._jit.trace.graphs import is_loop, is_random
from trl_agents._jit.trace.parts import MARK
from trl_agents._torch.private import OpOverload

aten = torch.ops.aten

_RESHAPES = {aten.view.default, aten._unsafe_view.default}
# These do nothing when they leave the shape and the type as they were.
_MAYBE_NO_OPS = {
    aten.detach.default,
    aten.alias.default,
    aten.lift_fresh_copy.default,
    aten.clone.default,
    aten.reshape.default,
    aten.expand.default,
    aten.squeeze.dim,
    aten.squeeze.default,
    aten.slice.Tensor,
    aten._to_copy.default,
}
_SEE_STRIDES = {aten.view.dtype, aten.view_as_complex.default}
# Besides views and pointwise operators, these are known to take tensors however they lie in memory.
_ANY_STRIDES = {
    getattr(aten, name)
    for name in """
        _assert_async _log_softmax _log_softmax_backward_data _softmax _softmax_backward_data
        _to_copy addmm all amax amin any argmax argmin bmm cat constant_pad_nd convolution
        convolution_backward cumsum flip floor_divide full_like gather index index_add index_fill
        index_put index_select lift_fresh_copy linalg_vector_norm logsumexp max mean min mm
        native_layer_norm new_empty new_full new_ones new_zeros ones_like repeat roll scatter
        scatter_add select_backward select_scatter slice_backward slice_scatter sort stack std sum
        topk var var_mean zeros_like
    """.split()  # noqa: SIM905
}
CHECKS = {aten._assert_async.default, aten._assert_async.msg, aten._linalg_check_errors.default}
_KEPT = {*CHECKS, MARK}


def simplify(graph: fx.Graph, handed_out: bool = False) -> None:
    """Drop no-ops, repeated work and dead code.

    A stock loss repeats itself (a shared trunk runs once for each head) and computes outputs that
    a phase never reads, so this is where most of its cost goes away.

    Args:
        handed_out: Whether a caller gets the very results, and so can tell how they lie in memory.
    """
    owners = set(map(aliasing.base, graph.output_node().all_input_nodes if handed_out else ()))
    owners |= {x.all_input_nodes[0] for x in owners if x.target is operator.getitem}
    keep_strides = set(graph.nodes if handed_out else filter(_sees_strides, graph.nodes))
    for node in reversed(graph.nodes):
        keep_strides.update(node.all_input_nodes if node in keep_strides else ())
    seen: dict[Hashable, fx.Node] = {}
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        _suit_to_vmap(node)
        if node in owners or is_random(node) or _is_foreign(node):  # a loop's body may draw
            continue
        if _is_no_op(node, node in keep_strides):
            same = node.all_input_nodes[0]
        else:
            same = seen.setdefault((node.target, _key(node.args), _key(node.kwargs)), node)
        if same is not node:
            node.replace_all_uses_with(same)
            graph.erase_node(node)
    graph.eliminate_dead_code(
        lambda node: node.op != "call_function" or node.target in _KEPT or is_random(node)
    )


def _suit_to_vmap(node: fx.Node) -> None:
    given: Any = node.args
    if node.target in _RESHAPES:
        node.target = aten.reshape.default  # valid for any strides
    elif node.target is aten._to_copy.default and not node.all_input_nodes:
        node.target = aten.scalar_tensor.default  # how vmap promotes a Python number
    elif node.target is aten.slice_scatter.default:  # its rule takes the bounds as they are
        axis, *bounds = given[2:] + (0, None, None, 1)[len(given) - 2 :]
        span = range(node.meta["val"].shape[axis])[slice(*bounds)]
        node.args = (*given[:2], axis, span.start, max(span.start, span.stop), span.step)
    elif node.target in (aten.roll.default, aten.flip.default) and not node.meta["val"].ndim:
        node.target, node.args = aten.clone.default, given[:1]  # its rule would move the members
    elif node.target is aten.select_scatter.default:
        node.update_arg(3, given[3] % node.meta["val"].shape[given[2]])


def _is_foreign(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", "aten") != "aten" and node.target is not HASH


def _sees_strides(node: fx.Node) -> bool:
    """Whether it may. Some kernels count on the `contiguous()` that torch calls before them."""
    target: Any = node.target
    if target in _SEE_STRIDES or is_random(node):
        return True
    if not isinstance(target, OpOverload) or target is HASH or is_loop(node):
        return False
    is_known = torch.Tag.pointwise in target.tags or target.overloadpacket in _ANY_STRIDES
    return _is_foreign(node) or not (is_known or aliasing.is_view(node))


def _is_no_op(node: fx.Node, keeps_strides: bool) -> bool:
    if node.target not in _MAYBE_NO_OPS or node.kwargs.get("memory_format") is torch.channels_last:
        return False
    before, after = node.all_input_nodes[0].meta.get("val"), node.meta.get("val")
    if not (isinstance(before, Tensor) and isinstance(after, Tensor)):
        return False
    return _kind(before) == _kind(after) and (
        before.stride() == after.stride() or not keeps_strides
    )


def _kind(value: Tensor) -> Hashable:
    return value.shape, value.dtype, value.device


def _key(value: object) -> Hashable:
    if isinstance(value, dict):
        return tuple((name, _key(item)) for name, item in sorted(value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    return value if isinstance(value, fx.Node) else repr(value)  # 1, 1.0 and True must differ
