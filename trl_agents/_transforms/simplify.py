"""Clean-up of a traced graph that has no mutation left in it."""

from collections.abc import Hashable

import torch
from torch import Tensor, fx

aten = torch.ops.aten

_COPIES = {aten.detach.default, aten.alias.default, aten.lift_fresh_copy.default}
_RESHAPES = {aten.view.default, aten._unsafe_view.default}
# These do nothing when they leave the shape and the type as they were.
_MAYBE_IDLE = {
    aten.reshape.default,
    aten.expand.default,
    aten.squeeze.dim,
    aten.squeeze.default,
    aten.slice.Tensor,
    aten._to_copy.default,
}


def simplify(graph: fx.Graph) -> None:
    """Drop idle operations, repeated work and dead code.

    A stock loss repeats itself (a shared trunk runs once for each head) and computes outputs that
    a phase never reads, so this is where most of its cost goes away.
    """
    seen: dict[Hashable, fx.Node] = {}
    for node in list(graph.nodes):
        if node.op != "call_function":
            continue
        if node.target in _RESHAPES:
            node.target = aten.reshape.default  # valid for any strides, as vmap needs
        if node.target is aten._to_copy.default and not node.all_input_nodes:
            node.target = aten.scalar_tensor.default  # how vmap promotes a Python number
        if _is_idle(node):
            twin = node.all_input_nodes[0]
        elif is_random(node) or is_loop(node):  # whose body may be
            continue
        else:
            twin = seen.setdefault((node.target, _frozen(node.args), _frozen(node.kwargs)), node)
        if twin is not node:
            node.replace_all_uses_with(twin)
            graph.erase_node(node)
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))


def _is_idle(node: fx.Node) -> bool:
    if node.target in _COPIES:
        return True
    if node.target is aten.clone.default:
        return node.kwargs.get("memory_format") is not torch.channels_last
    if node.target not in _MAYBE_IDLE:
        return False
    before, after = node.all_input_nodes[0].meta.get("val"), node.meta.get("val")
    return (
        isinstance(before, Tensor) and isinstance(after, Tensor) and _kind(before) == _kind(after)
    )


def _kind(value: Tensor) -> Hashable:
    return value.shape, value.dtype, value.device


def is_loop(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) == "trl_agents"


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _frozen(value: object) -> Hashable:
    if isinstance(value, dict):
        return tuple((name, _frozen(item)) for name, item in sorted(value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return value if isinstance(value, fx.Node) else repr(value)  # 1, 1.0 and True must differ
