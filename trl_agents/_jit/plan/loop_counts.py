"""Works out on the host how often a step's loops will run, so that a device needn't be asked.

Those counts nearly always follow from a few counters. The host keeps its own copy of these, and
repeats the little of the graph that leads from them to the counts.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from trl_agents._jit.compile.calls import Counts, unless_idle
from trl_agents._jit.trace import graphs
from trl_agents._jit.trace.graphs import BODIES, Loop, is_loop, is_random


class LoopCounts:
    """For a graph whose results replace some of these `inputs`.

    Attributes:
        possible: False if a count depends on more than counters.
    """

    def __init__(
        self, module: fx.GraphModule, replaced: Sequence[int], inputs: Sequence[Tensor]
    ) -> None:
        self._part = _Part(module, dict(enumerate(replaced)), ())
        self._counters = {k: inputs[k] for k in self._part.inputs}
        self._known: dict[int, Tensor] = {}
        self.possible = self._part.is_light and not any(
            x.is_floating_point() for x in self._counters.values()
        )

    def refresh(self) -> None:
        """Read the counters, which anything may have changed since the last step."""
        self._known = {k: x.to("cpu", copy=True) for k, x in self._counters.items()}

    def step(self) -> list[Counts]:
        """Those of each loop with a count, in the order in which the next step comes to them."""
        counts: list[Counts] = []
        self._known = self._part.run(self._known, counts)
        return counts


class _Part:
    """What a graph needs for its loops' counts and its `wanted` results, call after call.

    Args:
        carried: For each result that is an input of the next call, the position of that.
    """

    def __init__(
        self, module: fx.GraphModule, carried: Mapping[int, int], wanted: Collection[int]
    ) -> None:
        inputs, results = graphs.placeholders(module), graphs.results(module)
        needed, size = {results[k] for k in wanted}, -1
        self._bodies: dict[fx.Node, _Part] = {}
        while size < len(needed):
            size = len(needed)
            for node in reversed(module.graph.nodes):
                if is_loop(node):
                    needed |= self._of_loop(node, needed)
                elif node in needed:
                    needed.update(node.all_input_nodes)
            needed |= {results[k] for k, position in carried.items() if inputs[position] in needed}
        self.inputs = {k: node for k, node in enumerate(inputs) if node in needed}
        self._outputs = {
            position: results[k]
            for k, position in carried.items()
            if position in self.inputs or k in wanted
        }
        self._nodes = [x for x in module.graph.nodes if x in needed and x.op == "call_function"]
        self.has_counts: bool = any(
            x.args[2] is not None or body.has_counts for x, body in self._bodies.items()
        )
        self.is_light: bool = (
            set(wanted) <= carried.keys()
            and not any(map(is_random, self._nodes))
            and all(body.is_light for body in self._bodies.values())
        )

    def _of_loop(self, node: fx.Node, needed: set[fx.Node]) -> set[fx.Node]:
        loop = Loop.of(node)
        wanted: Any = [user.args[1] for user in node.users if user in needed]
        body = _Part(BODIES[loop.body], {k: k for k in range(len(loop.carry))}, wanted)
        if not (wanted or body.has_counts or loop.count):
            return set()
        self._bodies[node] = body
        # A loop that doesn't run gives what it was given.
        read = {loop.given[k] for k in [*body.inputs, *wanted] if k < len(loop.given)}
        return {node, *read, *([loop.count] if loop.count else [])}

    def run(self, known: Mapping[int, Tensor], counts: list[Counts]) -> dict[int, Tensor]:
        """From the inputs of this call, by position, to those of the next."""
        values: dict[fx.Node, Any] = {node: known[k] for k, node in self.inputs.items()}
        for node in self._nodes:
            if node in self._bodies:
                values[node] = self._looped(node, values, counts)
                continue
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            on_host = {"device": torch.device("cpu")} if "device" in kwargs else {}
            values[node] = node.target(*args, **{**kwargs, **on_host})  # type: ignore[operator]
        return {**known, **{position: values[node] for position, node in self._outputs.items()}}

    def _looped(
        self, node: fx.Node, values: Mapping[fx.Node, Any], counts: list[Counts]
    ) -> dict[int, Tensor]:
        loop, body = Loop.of(node), self._bodies[node]
        known = {k: values[x] for k, x in enumerate(loop.given) if x in values}
        if loop.count is None:
            rows = known.keys() & range(len(loop.carry), len(loop.carry) + len(loop.rows))
            tables = {k: known[k] for k in rows}
            for index in range(loop.length):
                known = body.run(known | {k: x[index] for k, x in tables.items()}, counts)
            return known
        count = values[loop.count]
        counts.append(each := tuple(count.flatten().tolist()))
        for done in range(max(each)):
            after = body.run(known, counts)
            if done >= min(each):
                moved = {k: x for k, x in after.items() if x is not known[k]}
                after |= {k: unless_idle(count <= done, x, known[k]) for k, x in moved.items()}
            known = after
        return known
