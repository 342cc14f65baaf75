"""A loop that stays a loop when it is traced, so that its body is compiled only once."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, fx

from trl_agents._transforms import tracing, tree

Carry = TypeVar("Carry")

_BODIES: dict[str, fx.GraphModule] = {}  # by digest, as an operator can't take a function


def scan(
    body: Callable[[Carry, Any, Any], tuple[Carry, Any]], carry: Carry, rows: Any, shared: Any
) -> tuple[Carry, Any]:
    """Run `carry, result = body(carry, row, shared)` for each row, and stack the results.

    `rows` is a dict of tensors with one leading axis. `body` must get every tensor that it uses
    from its arguments, and return a carry that is built like the one it was given.
    """
    row_leaves = tree.flatten(rows)[0]
    if not tracing.is_stand_in(row_leaves[0]):
        results = []
        for index in range(len(row_leaves[0])):
            carry, result = body(carry, {name: x[index] for name, x in rows.items()}, shared)
            results.append(result)
        return carry, tree.map_leaves(lambda *xs: torch.stack(xs), *results)

    graph, structure = tracing.trace_nested(body, carry, {n: x[0] for n, x in rows.items()}, shared)
    carried, constants = tree.flatten(carry)[0], [*tree.flatten(shared)[0], *graph.constants]
    return tree.unflatten(_loop(_register(graph), carried, row_leaves, constants), structure)


def has_loops(module: fx.GraphModule) -> bool:
    return bool(_loop_nodes(module))


def with_bodies(
    module: fx.GraphModule, convert: Callable[[fx.GraphModule], tracing.FlatFunction]
) -> tracing.FlatFunction:
    """A function like `module`, whose loops call `convert(body)` in place of each body."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    copy = fx.GraphModule(module, graph)
    for node in _loop_nodes(copy):
        node.target, node.args = _runner(convert(_BODIES[str(node.args[0])])), node.args[1:]
    copy.recompile()
    return copy.forward


def _loop_nodes(module: fx.GraphModule) -> list[fx.Node]:
    return list(
        module.graph.find_nodes(op="call_function", target=torch.ops.trl_agents.loop.default)
    )


def _register(graph: tracing.Graph) -> str:
    name = tracing.digest(graph.module)
    _BODIES[name] = graph.module
    return name


def _runner(body: tracing.FlatFunction) -> Callable[..., list[Tensor]]:
    def run_loop(carry: Sequence[Tensor], rows: list[Tensor], shared: list[Tensor]) -> list[Tensor]:
        results = []
        for row in zip(*rows, strict=True):
            outputs = body(*carry, *row, *shared)
            carry = outputs[: len(carry)]
            results.append(outputs[len(carry) :])
        stacked = [torch.stack(column) for column in zip(*results, strict=True)]
        return [tensor.clone(memory_format=torch.contiguous_format) for tensor in carry] + stacked

    return run_loop


@torch.library.custom_op("trl_agents::loop", mutates_args=())
def _loop(body: str, carry: list[Tensor], rows: list[Tensor], shared: list[Tensor]) -> list[Tensor]:
    return _runner(_BODIES[body].forward)(carry, rows, shared)


@_loop.register_fake
def _(body: str, carry: list[Tensor], rows: list[Tensor], shared: list[Tensor]) -> list[Tensor]:
    values = [node.meta["val"] for node in tracing.results(_BODIES[body])]
    shapes = [x.shape if i < len(carry) else (len(rows[0]), *x.shape) for i, x in enumerate(values)]
    return [
        torch.empty(shape, dtype=value.dtype, device=value.device)
        for shape, value in zip(shapes, values, strict=True)
    ]


@_loop.register_vmap
def _(info: Any, axes: Any, body: str, *groups: list[Tensor]) -> tuple[list[Tensor], list[int]]:
    def in_front(tensor: Tensor, axis: int | None) -> Tensor:
        return (
            tensor.expand(info.batch_size, *tensor.shape)
            if axis is None
            else tensor.movedim(axis, 0)
        )

    carry, rows, shared = (
        [in_front(*pair) for pair in zip(group, group_axes or [None] * len(group), strict=True)]
        for group, group_axes in zip(groups, axes[1:], strict=True)
    )
    rows = [tensor.movedim(0, 1) for tensor in rows]
    graph = tracing.Graph(_BODIES[body], []).vmapped([*carry, *(x[0] for x in rows), *shared])
    outputs = _loop(_register(graph), carry, rows, shared + graph.constants)
    return outputs, [0 if index < len(carry) else 1 for index in range(len(outputs))]
