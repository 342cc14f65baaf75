"""`jit` with its arguments donated: a pure step over buffers that it updates in place.

Nothing is allocated, flattened or rebuilt between calls, which is most of what a `jit` call on a
small network costs.
"""

import functools
from collections.abc import Callable

from torch import Tensor

from trl_agents._transforms import backends, tables, tracing, tree
from trl_agents._transforms.backends import Backend
from trl_agents._transforms.plan import Call, Plan
from trl_agents._transforms.tree import Nest


class Program:
    """`step` for every member of a population, with its results written back.

    Args:
        step: From one member's buffers, as nested dicts, to new values for some of them.
        buffers: Contiguous tensors with a leading member axis, which share no memory.
        width: How many members one vmapped call takes. It must divide their number.

    Attributes:
        backend: The one that it runs on.
        read: The buffers that the step may depend on.
    """

    def __init__(
        self, step: Callable[[Nest], Nest], buffers: Nest, backend: Backend, width: int
    ) -> None:
        self._step, self._width = step, width
        self._buffers = tree.by_path(buffers)
        self.read = set(self._buffers)
        plan, self.backend = backends.build(backend, self._plan)
        self._calls: list[Call]
        if plan is None:
            self._calls = [functools.partial(self._eagerly, x) for x in self._groups(1)]
        else:
            graph = self._graph[0]
            self._calls = [
                plan.bound(inputs + graph.constants)[0] for inputs in self._groups(width)
            ]
            inputs = zip(self._buffers, tracing.placeholders(graph.module), strict=False)
            self.read = {path for path, node in inputs if node.users}

    def __call__(self) -> None:
        for call in self._calls:
            call()

    def _changes(self, *inputs: Tensor) -> dict[tree.Path, Tensor]:
        return tree.by_path(self._step(tree.from_paths(zip(self._buffers, inputs, strict=True))))

    def _groups(self, width: int) -> list[list[Tensor]]:
        starts = range(0, len(next(iter(self._buffers.values()))), width)
        rows = [start if width == 1 else slice(start, start + width) for start in starts]
        return [[buffer[row].detach() for buffer in self._buffers.values()] for row in rows]

    def _eagerly(self, inputs: list[Tensor]) -> None:
        buffers = dict(zip(self._buffers, inputs, strict=True))
        with backends.using("eager"), tables.donated(inputs):
            changes = self._changes(*inputs)
        copies = {path: x.detach().clone() for path, x in changes.items() if x is not buffers[path]}
        for path, value in copies.items():
            buffers[path].copy_(value)

    def _plan(self, compiled: bool) -> Plan:
        graph, replaced = self._graph
        return Plan(graph.module, compiled, replaced)

    @functools.cached_property
    def _graph(self) -> tuple[tracing.Graph, list[int]]:
        """The step's graph, and for each of its results the input that it replaces."""
        replaced: list[int] = []

        def flat(*inputs: Tensor) -> list[Tensor]:
            changes = self._changes(*inputs)
            replaced[:] = map(list(self._buffers).index, changes)
            return list(changes.values())

        graph = tracing.trace(flat, self._groups(1)[0])
        inputs, results = tracing.placeholders(graph.module), tracing.results(graph.module)
        changed = [k for k, result in enumerate(results) if result is not inputs[replaced[k]]]
        graph = graph.giving(changed)
        if self._width > 1:
            graph = graph.vmapped(self._groups(self._width)[0])
        return graph, [replaced[k] for k in changed]
