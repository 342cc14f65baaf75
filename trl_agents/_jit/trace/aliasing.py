"""Which values of a graph share memory, and which buffers are sure to be safe to write in place.

Any other new value goes to a buffer of its own, and is copied once its kernel has finished.
"""

import functools
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from trl_agents._jit.trace.decompositions import DECOMPOSITIONS
from trl_agents._torch import schemas, tree
from trl_agents._torch.private import OpOverload

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default)
_FUSED_SIDE = 16  # a product with a shorter side may be rewritten so that it fuses
_WORTH_IN_PLACE = 2**14  # bytes


def in_place(
    nodes: Sequence[fx.Node], old: Mapping[int, fx.Node], new: Mapping[int, fx.Node], fused: bool
) -> list[int]:
    """Of the buffers that `nodes` both read and write, those that need no copy, in a safe order.

    Args:
        old: The value that each buffer holds before, if it is read.
        new: The value that each is to get.
        fused: Whether a compiler may put off any operation until its result is written.
    """
    both = [number for number in new if number in old]
    safe = [n for n in both if puts(nodes, old[n], new[n], new.values())]
    rest = [n for n in both if n not in safe]
    if not fused:
        viewed = set(map(base, new.values()))
        return safe + [n for n in rest if old[n] not in viewed]
    # Copying the small ones costs little, and a kernel that fails then leaves them as they were.
    large = [n for n in rest if old[n].meta["val"].nbytes >= _WORTH_IN_PLACE]
    readers = {n: _read_in_step(old[n], set(nodes), set(new.values())) for n in large}
    left = {n: found for n, found in readers.items() if found is not None}
    while left:  # a buffer is written after the others whose new values read it
        ready = [n for n in left if not any(new[m] in left[n] for m in left if m != n)]
        safe += ready
        for number in ready or [next(iter(left))]:
            del left[number]
    return safe


def puts(
    nodes: Sequence[fx.Node], old: fx.Node, new: fx.Node, written: Collection[fx.Node]
) -> list[fx.Node]:
    """The writes of rows that make `new` out of `old`, if nothing needs what they replace."""
    found, order = [], {node: position for position, node in enumerate(nodes)}
    while new in order and new.target is aten.index_put.default:
        table = new.all_input_nodes[0]
        for view in _views(table):
            late = [user for user in view.users if order.get(user, -1) >= order[new]]
            if view in written or late != ([new] if view is table else []):
                return []
        if any(x is table for x in (*new.args[1], new.args[2])):  # type: ignore[misc]
            return []
        found.append(new)
        new = table
    return found if new is old else []


def table_of(node: fx.Node) -> fx.Node:
    """What `node` is with some rows replaced, or else `node`."""
    while node.target is aten.index_put.default:
        node = node.all_input_nodes[0]
    return node


def base(node: fx.Node) -> fx.Node:
    """The value whose memory `node` may be a view of."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def viewed(node: fx.Node, tensor: Tensor) -> Tensor:
    """The value of `node`, where `tensor` is that of its base."""
    if not is_view(node):
        return tensor
    view: Any = node.target
    return view(viewed(node.all_input_nodes[0], tensor), *node.args[1:], **node.kwargs)


def overwritten(graph: fx.Graph) -> set[fx.Node]:
    """The values that a graph with mutation writes into, and those that they are views of."""
    found: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        is_operator = isinstance(node.target, OpOverload)
        if is_operator and (written := schemas.written(node.target, node.args, node.kwargs)):  # type: ignore[arg-type]
            fx.node.map_arg(written, found.add)
        elif node in found and is_view(node):
            found.add(node.all_input_nodes[0])
    return found


def replace_private_writes(graph: fx.Graph) -> None:
    """Compute a new value in place of each write into a tensor that nothing else can show.

    These are the usual ones, and they would cost a second trace.
    """
    for node in graph.nodes:
        if node.kwargs or not (pure := _without_writing(node.target)):
            continue
        given: Any = node.args
        old, args = given[0], given[1:2] if pure is aten.clone.default else given
        is_own = getattr(old.target, "namespace", "") == "aten" and not _is_alias(old)
        is_seen = any(x > node or _is_alias(x) for x in old.users if x is not node)
        if is_own and not is_seen and all(isinstance(x, fx.Node) for x in args[:1]):
            new = pure(*fx.node.map_arg(args, lambda x: x.meta["val"]))
            if _layout(new) == _layout(old.meta["val"]):
                node.target, node.args = pure, args


def may_overlap(node: fx.Node) -> bool:
    """Whether it is a view that may show one number in several places."""
    if node.target is aten.expand.default:
        return bool(node.meta["val"].numel() > node.all_input_nodes[0].meta["val"].numel())
    return node.target is aten.unfold.default


def reached(graph: fx.Graph, sources: Iterable[fx.Node]) -> set[fx.Node]:
    """These, and all that depends on them."""
    found = set(sources)
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def _is_alias(node: fx.Node) -> bool:
    """Whether it may share memory with something that it was given."""
    returns = getattr(getattr(node.target, "_schema", None), "returns", ())
    return is_view(node) or any(x.alias_info for x in returns)


@functools.cache
def _without_writing(write: Any) -> Any:
    """For `copy_` or a pointwise operator that writes into its first argument."""
    if write is aten.copy_.default:
        return aten.clone.default
    if torch.Tag.pointwise not in getattr(write, "tags", ()) or not write._schema.is_mutable:
        return None
    name, _, overload = write.__name__.partition("_.")
    pure: Any = getattr(getattr(aten, name, None), overload, None)
    # The overloads of `pow` are named otherwise than those of `pow_`.
    ours, its = ([(x.name, x.type) for x in op._schema.arguments] for op in (write, pure or write))
    return pure if ours == its and pure not in DECOMPOSITIONS else None


def _layout(value: Tensor) -> object:
    return tree.Layout.of(value), value.stride()


def _read_in_step(old: fx.Node, nodes: set[fx.Node], written: set[fx.Node]) -> set[fx.Node] | None:
    """The values that read `old` at their own position alone. None if it may be read otherwise.

    A call of the library may read it anywhere: it is never fused, so it has ended before a write.
    """
    in_step, pending, seen = set(), [(old, True)], set()
    while pending:
        node, aligned = reached = pending.pop()
        if reached in seen:
            continue
        seen.add(reached)
        if aligned:
            in_step.add(node)
        elif node in written:
            return None
        for user in (x for x in node.users if x in nodes and not _library_reads(node, x)):
            if _is_pointwise(user):
                same = user.meta["val"].shape == node.meta["val"].shape
                pending.append((user, aligned and same))
            elif is_view(user):
                pending.append((user, False))
            else:
                return None
    return in_step


def _is_pointwise(node: fx.Node) -> bool:
    tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    single = isinstance(node.meta.get("val"), Tensor)
    return single and (tagged or node.target is aten._to_copy.default)


def _library_reads(node: fx.Node, user: fx.Node) -> bool:
    """A bias doesn't count, as it may be added afterwards."""
    given: Any = user.args
    if user.target is aten.convolution.default:
        return node is not given[2]
    if user.target not in _PRODUCTS:
        return user.target is aten.convolution_backward.default
    *bias, left, right = given
    sides = (*left.meta["val"].shape[-2:], right.meta["val"].shape[-1])
    return node not in bias and min(sides) >= _FUSED_SIDE


def _views(node: fx.Node) -> Iterator[fx.Node]:
    yield node
    for user in node.users:
        if is_view(user) and user.all_input_nodes[0] is node:
            yield from _views(user)
