"""Which values of a graph share memory, and what that means for writing into its inputs."""

from collections.abc import Iterator

import torch
from torch import fx

from trl_agents._transforms import older_inductor

aten = torch.ops.aten

_SCATTERS = {
    aten.index_put.default,
    aten._unsafe_index_put.default,
    aten.select_scatter.default,
    aten.slice_scatter.default,
    aten.diagonal_scatter.default,
    aten.as_strided_scatter.default,
}


def write_back(graph: fx.Graph, values: dict[fx.Node, fx.Node]) -> None:
    """End `graph` by writing each value into its input. Rows are put in place where they can be."""
    order = {node: position for position, node in enumerate(graph.nodes)}
    for buffer, value in values.items():
        others = {x for other, x in values.items() if other is not buffer}
        if puts := _puts_in_place(buffer, value, order, others):
            for put in puts:
                put.target = aten.index_put_.default
        else:
            graph.call_function(aten.copy_.default, (buffer, value))
    graph.output([])
    _read_before_writing(graph)


def guard_inputs(graph: fx.Graph) -> None:
    """Keep Inductor from two wrong assumptions about an input that is overwritten at the end.

    It drops as idle a copy that saves the input. And it takes the input for scratch space, so it
    would leave a new version of it there even if another value is to follow.
    """
    older_inductor.keep_order_of_writes()
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    final = {write.all_input_nodes[0]: write.all_input_nodes[-1] for write in writes}
    for node in [node for node in graph.nodes if node.target in _SCATTERS]:
        table = node.all_input_nodes[0]
        if (buffer := _base(table)) in final and node not in _versions(final[buffer]):
            _copy_argument(node, 0)
    _read_before_writing(graph)


def table_of(node: fx.Node) -> fx.Node:
    """What `node` is with some rows replaced, or else `node`."""
    while node.target is aten.index_put.default:
        node = node.all_input_nodes[0]
    return node


def _puts_in_place(
    buffer: fx.Node, value: fx.Node, order: dict[fx.Node, int], kept: set[fx.Node]
) -> list[fx.Node]:
    """The writes of rows that make `value` out of `buffer`, if nothing needs what they replace."""
    puts = []
    while value.target is aten.index_put.default:
        table = value.all_input_nodes[0]
        for view in _views(table):
            late = [user for user in view.users if order.get(user, -1) >= order[value]]
            if view in kept or late != ([value] if view is table else []):
                return []
        if any(x is table for x in (*value.args[1], value.args[2])):  # type: ignore[misc]
            return []
        puts.append(value)
        value = table
    return puts if value is buffer else []


def _read_before_writing(graph: fx.Graph) -> None:
    """Copy each value that is written somewhere, if it views an input that is overwritten."""
    writes = list(graph.find_nodes(op="call_function", target=aten.copy_.default))
    overwritten = {write.all_input_nodes[0] for write in writes}
    for write in writes:
        buffer, value = write.all_input_nodes[0], write.all_input_nodes[-1]
        if value is not buffer and _base(value) in overwritten:
            _copy_argument(write, 1)


def _copy_argument(node: fx.Node, position: int) -> None:
    """The copy is made as early as it can be."""
    graph, value = node.graph, node.args[position]
    assert isinstance(value, fx.Node)
    inputs = list(graph.find_nodes(op="placeholder"))
    with graph.inserting_after(inputs[-1] if value in inputs else value):
        copy = graph.call_function(aten.clone.default, (value,))
    copy.meta["val"] = value.meta["val"].clone()
    node.update_arg(position, copy)


def _versions(node: fx.Node) -> Iterator[fx.Node]:
    """`node`, and the earlier versions of the table that it is."""
    while node.target in _SCATTERS:
        yield node
        node = node.all_input_nodes[0]


def _views(node: fx.Node) -> Iterator[fx.Node]:
    yield node
    for user in node.users:
        if _is_view(user) and user.all_input_nodes[0] is node:
            yield from _views(user)


def _base(node: fx.Node) -> fx.Node:
    while _is_view(node):
        node = node.all_input_nodes[0]
    return node


def _is_view(node: fx.Node) -> bool:
    target = node.target
    return getattr(target, "is_view", False) or getattr(target, "__name__", "") == "getitem"
