"""A loop as one operator of torch, so that it can be a node of a graph, and be vmapped."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from trl_agents._jit import backends
from trl_agents._jit.backends import Backend
from trl_agents._jit.plan.planning import Plan
from trl_agents._jit.trace import graphs, tracing
from trl_agents._jit.trace.graphs import BODIES
from trl_agents._torch import context
from trl_agents._torch.private import LazyGraphModule
from trl_agents._torch.tree import Layout

Axes = Sequence[int | None]


def apply(
    body: graphs.Graph, carry: list[Tensor], rows: list[Tensor], length: int, count: Tensor | None
) -> list[Tensor]:
    """The last carry, then the stacked values. What `body` leaves alone is not carried."""
    inputs, results = graphs.placeholders(body.module), graphs.results(body.module)
    given = dict(zip(inputs, [*carry, *rows, *body.placed()], strict=True))
    changing = [k for k in range(len(carry)) if results[k] is not inputs[k]]
    kept = [*changing, *range(len(carry), len(results))]
    if not kept:
        return list(map(Tensor.clone, carry))
    carried = [inputs[k] for k in changing]
    computed = [results[k] for k in kept]
    read = [
        node
        for node in inputs
        if node not in carried and (node in computed or any(x.op != "output" for x in node.users))
    ]
    sliced = [node for node in read if node in inputs[len(carry) : len(carry) + len(rows)]]
    groups = (carried, sliced, [node for node in read if node not in sliced])

    graph, copies = fx.Graph(), {}
    for node in (node for group in groups for node in group):
        copies[node] = graph.node_copy(node)
    for node in body.module.graph.nodes:
        if node.op == "call_function":
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in computed])
    name = _registered(LazyGraphModule({}, graph))
    outputs = _loop(name, length, count, *([given[node] for node in group] for group in groups))
    found = dict(zip(kept, outputs, strict=True))
    return [found[k] if k in found else carry[k].clone() for k in range(len(results))]


def _registered(body: fx.GraphModule) -> str:
    name = graphs.digest(body)
    BODIES.setdefault(name, body)
    return name


@torch.library.custom_op("trl_agents::loop", mutates_args=())
def _loop(
    body: str,
    length: int,
    count: Tensor | None,
    carry: list[Tensor],
    rows: list[Tensor],
    shared: list[Tensor],
) -> list[Tensor]:
    counts = [] if count is None else [count]
    layouts = tuple(tuple(map(Layout.of, group)) for group in (counts, carry, rows, shared))
    backend = "traced" if backends.current_backend() == "eager" else backends.current_backend()
    return list(_plan(body, length, layouts, backend)(*counts, *carry, *rows, *shared))


@functools.lru_cache(maxsize=64)
def _plan(
    body: str, length: int, layouts: tuple[tuple[Layout, ...], ...], backend: Backend
) -> Plan:
    """For a loop that is called outside any graph."""
    groups = [[_shaped(*layout) for layout in group] for group in layouts]

    def loop(counts: list[Tensor], *others: list[Tensor]) -> list[Tensor]:
        return _loop(body, length, next(iter(counts), None), *others)

    module = tracing.trace_nested(loop, *groups)[0].module
    plan = backends.build(backend, functools.partial(Plan, module))[0]
    assert plan is not None
    return plan


@_loop.register_fake
def _(body: str, length: int, count: object, carry: list[Tensor], *_: object) -> list[Tensor]:
    values = [node.meta["val"] for node in graphs.results(BODIES[body])]
    return [
        torch.empty(
            x.shape if k < len(carry) else (length, *x.shape), dtype=x.dtype, device=x.device
        )
        for k, x in enumerate(values)
    ]


@_loop.register_vmap
def _(
    info: Any,
    axes: tuple[None, None, int | None, Axes, Axes, Axes],
    body: str,
    length: int,
    count: Tensor | None,
    carry: list[Tensor],
    rows: list[Tensor],
    shared: list[Tensor],
) -> tuple[list[Tensor], list[int]]:
    def in_front(tensor: Tensor, axis: int | None) -> Tensor:
        if axis is None:
            return tensor.expand(info.batch_size, *tensor.shape)
        return tensor.movedim(axis, 0) if axis else tensor

    def pairs(group: list[Tensor], found: Axes | None) -> list[tuple[Tensor, int | None]]:
        return list(zip(group, found or [None] * len(group), strict=True))

    count = None if count is None else in_front(count, axes[2])
    carry = [in_front(*pair) for pair in pairs(carry, axes[3])]
    by_row, by_shared = pairs(rows, axes[4]), pairs(shared, axes[5])
    rows = [x if axis is None else x.movedim(axis, 1) for x, axis in by_row]
    shared = [x if axis is None else in_front(x, axis) for x, axis in by_shared]
    layouts = (
        *map(Layout.of, carry),
        *(Layout(x.shape[1:], x.dtype, x.device) for x in rows),
        *map(Layout.of, shared),
    )
    mapped = (*[0] * len(carry), *(None if axis is None else 0 for _, axis in by_row + by_shared))
    name, constants = _vmapped(body, layouts, mapped)
    outputs = _loop(name, length, count, carry, rows, shared + constants)
    return outputs, [0 if k < len(carry) else 1 for k in range(len(outputs))]


@functools.lru_cache(maxsize=64)
def _vmapped(body: str, layouts: tuple[Layout, ...], axes: Axes) -> tuple[str, list[Tensor]]:
    graph = tracing.vmapped(graphs.Graph(BODIES[body], []), [_shaped(*x) for x in layouts], axes)
    return _registered(graph.module), graph.placed()


def _shaped(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    with context.outside_transforms():
        return torch.empty((), dtype=dtype, device=device).expand(shape)
