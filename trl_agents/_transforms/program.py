"""Runs a pure step over buffers that it updates in place, for the training loop.

Nothing is allocated, flattened or rebuilt between calls, which is most of what a `jit` call on a
small network costs. The step is still the same pure function.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from trl_agents._transforms import backends, compiling, loops, tracing, tree

Buffers = dict[str, Any]
Call = Callable[[], Any]


class Program:
    """`step` for every member of a population, with its results written back.

    Args:
        step: From one member's buffers, as nested dicts, to new values for some of them.
        buffers: Contiguous tensors with a leading member axis, which share no memory.
        width: How many members one vmapped call takes. It must divide their number.
    """

    def __init__(
        self, step: Callable[[Buffers], Buffers], buffers: Buffers, backend: str, width: int
    ) -> None:
        self._step, self._width = step, width
        self._buffers = tree.by_path(buffers)
        self._members = len(next(iter(self._buffers.values())))
        self.read = set(self._buffers)  # those that the step may depend on
        self._calls, self.backend = backends.build(
            backend, {"eager": self._eager, "traced": self._traced, "compiled": self._compiled}
        )

    def __call__(self) -> None:
        for call in self._calls:
            call()

    def _changes(self, *inputs: Tensor) -> dict[tree.Path, Tensor]:
        return tree.by_path(self._step(tree.from_paths(zip(self._buffers, inputs, strict=True))))

    def _groups(self, width: int) -> list[list[Tensor]]:
        starts = range(0, self._members, width)
        rows = [start if width == 1 else slice(start, start + width) for start in starts]
        return [[buffer[row] for buffer in self._buffers.values()] for row in rows]

    def _eager(self) -> list[Call]:
        def call(inputs: list[Tensor]) -> None:
            own = dict(zip(self._buffers, inputs, strict=True))
            changes = self._changes(*inputs)
            changed = [path for path in changes if changes[path] is not own[path]]
            _write([own[path] for path in changed], [changes[path].clone() for path in changed])

        return [functools.partial(call, inputs) for inputs in self._groups(1)]

    @functools.cached_property
    def _graph(self) -> tuple[tracing.Graph, list[int]]:
        """The step's graph, and for each of its results the input that it replaces."""
        replaced: list[int] = []

        def flat(*inputs: Tensor) -> list[Tensor]:
            changes = self._changes(*inputs)
            replaced.extend(map(list(self._buffers).index, changes))
            return list(changes.values())

        graph = tracing.trace(flat, self._groups(1)[0])
        if self._width > 1:
            graph = graph.vmapped(self._groups(self._width)[0])
        return graph, replaced

    def _traced(self) -> list[Call]:
        return self._calls_of(lambda module: lambda inputs: module.forward(*inputs))

    def _compiled(self) -> list[Call]:
        if not loops.has_loops(self._graph[0].module):
            return self._calls_of(compiling.compile_kernel)

        def with_compiled_bodies(module: fx.GraphModule) -> compiling.Kernel:
            function = loops.with_bodies(module, compiling.compile_function)
            return lambda inputs: function(*inputs)

        return self._calls_of(with_compiled_bodies)

    def _calls_of(self, convert: Callable[[fx.GraphModule], compiling.Kernel]) -> list[Call]:
        graph, replaced = self._graph
        module, used = _writing_back(graph.module, replaced)
        kernel = convert(module)
        self.read = {path for index, path in enumerate(self._buffers) if index in used}
        groups = [inputs + graph.constants for inputs in self._groups(self._width)]
        arguments = [[inputs[index].detach() for index in used] for inputs in groups]
        # A view is a second owner in C++. Without one, each call takes the GIL for every tensor.
        self._owners = [tensor.view_as(tensor) for inputs in arguments for tensor in inputs]
        return [functools.partial(kernel, inputs) for inputs in arguments]


def _write(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for target, value in zip(targets, values, strict=True):
        target.copy_(value)


def _writing_back(module: fx.GraphModule, replaced: list[int]) -> tuple[fx.GraphModule, list[int]]:
    """A graph that copies its results into its inputs, and the positions of those that it needs."""
    graph = fx.Graph()
    results: Any = graph.graph_copy(module.graph, {})
    inputs = list(graph.find_nodes(op="placeholder"))
    writes = [
        # A view of an input must be read before any input changes.
        (inputs[index], compiling.own_memory(graph, result) if _views_input(result) else result)
        for index, result in zip(replaced, results, strict=True)
        if result is not inputs[index]
    ]
    for write in writes:
        graph.call_function(torch.ops.aten.copy_.default, write)
    graph.output([])
    used = [index for index, node in enumerate(inputs) if node.users]
    for node in inputs:
        if not node.users:
            graph.erase_node(node)
    return fx.GraphModule(module, graph), used


def _views_input(node: fx.Node) -> bool:
    while (
        getattr(node.target, "is_view", False) or getattr(node.target, "__name__", "") == "getitem"
    ):
        node = node.all_input_nodes[0]
    return node.op == "placeholder"
