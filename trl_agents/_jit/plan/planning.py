"""Runs a graph over fixed buffers: kernels for its loop-free segments, and loops around them.

Each value that outlives a segment gets a buffer. Where it can, that is the buffer that the value
ends up in, or that of the table which it is a new version of, so nothing large is ever copied.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor, fx

from trl_agents._jit.compile import calls, compiling
from trl_agents._jit.compile.calls import Call
from trl_agents._jit.compile.compiling import InPython, Kernel
from trl_agents._jit.plan import self_check
from trl_agents._jit.plan.cutting import Segment, cut
from trl_agents._jit.plan.self_check import Checks
from trl_agents._jit.trace import aliasing, graphs
from trl_agents._jit.trace.graphs import BODIES, Loop
from trl_agents._torch import context, tables
from trl_agents._torch.private import FakeTensorMode, LazyGraphModule

aten = torch.ops.aten

_COPIES = Segment([], [])
Binder = Callable[[list[Tensor], "Workspace"], Call]  # from the plan's buffers to what runs on them


class Workspace:
    """The memory that a plan needs while it runs. Calls that never overlap may share one."""

    def __init__(self, scratch_bytes: int) -> None:
        self.scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device="cpu")
        self.read_count: calls.ReadCount = calls.read_count
        self._buffers: dict[object, Tensor] = {}

    def buffer(self, name: object, like: fx.Node) -> Tensor:
        if name not in self._buffers:
            self._buffers[name] = graphs.empty_like(like)
        return self._buffers[name]


class Plan:
    """A graph, ready to run.

    Args:
        compiled: Whether its kernels are machine code.
        replaced: For each of its first results, the position of the input that it is written over.
        names: What to call each result, should machine code get it wrong.
        events: The positions of flags among the inputs. Machine code is checked when one is set.
        outer: The plan that this is a loop's body in. All their kernels are built side by side.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        compiled: bool,
        replaced: Sequence[int] = (),
        names: Iterable[str] = (),
        events: Collection[int] = (),
        outer: "Plan | None" = None,
    ) -> None:
        self.module, self.compiled, self.replaced = module, compiled, replaced
        if between_parts := compiled and _are_native(graphs.placeholders(module)):
            graph = fx.Graph()  # such cuts add nodes, and other plans may share the module
            graph.output(graph.graph_copy(module.graph, {}))
            module = LazyGraphModule({}, graph)
        inputs, results = graphs.placeholders(module), graphs.results(module)
        labels = dict(zip(results, names, strict=False))
        self._views = {} if replaced or outer else _sharing(results)
        results = [aliasing.base(x) if k in self._views else x for k, x in enumerate(results)]
        segments = cut(module, between_parts)
        loops = [segment.loop for segment in segments if segment.loop]
        destinations = dict(zip(replaced, results, strict=False))
        self._inputs = len(inputs)
        self._direct = None if compiled or loops or replaced else self.module.forward
        self._binders: list[Binder] = []
        self._batch: compiling.Batch = outer._batch if outer else compiling.Batch()
        self._awaited: list[Callable[[], Kernel]] = outer._awaited if outer else []
        self._kernels: list[Kernel] = outer._kernels if outer else []
        # Buffers are numbered, the inputs first. A value stays in its place until its last use,
        # and a writable buffer is free for another once that of its occupant has passed.
        self._places = {node: number for number, node in enumerate(inputs)}
        self._occupants, self._writable = list(inputs), set(replaced)
        self._last_use = _last_uses(module.graph, segments, results)
        self._preferred = _final_buffers(destinations, loops)
        self._names = _names(module.graph, labels)
        self._events, self._repeats = set(events), bool(replaced or outer)

        for k, segment in enumerate(segments[:-1]):
            outliving = [node for node in segment.nodes if self._last_use[node] > 2 * k]
            self._add_kernel(segment, self._buffers_for(outliving, 2 * k))
            if segment.loop:
                self._add_loop(segment.loop, 2 * k + 1)
        writes = {n: node for n, node in destinations.items() if self._places.get(node) != n}
        numbers = {}
        for node in dict.fromkeys(results[len(replaced) :]):
            number = self._places.get(node)
            if number is None or number in writes:
                writes[number := self._new_buffer(node)] = node
            numbers[node] = number
        self._results = [numbers[node] for node in results[len(replaced) :]]
        self._add_kernel(segments[-1], writes)
        if outer is None:
            self._batch.start()
            self._kernels += [wait() for wait in self._awaited]

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Run once, with new buffers."""
        dense = [tables.dense(x.detach() if x.requires_grad else x) for x in inputs]
        with torch.no_grad():
            if self._direct is not None:
                return self._direct(*dense)
            call, results = self.bound(dense, self.workspace())
            call()
        for position, node in self._views.items():
            results[position] = aliasing.viewed(node, results[position])
        return results

    def workspace(self) -> Workspace:
        return Workspace(max((kernel.scratch_bytes for kernel in self._kernels), default=0))

    def bound(self, inputs: Sequence[Tensor], workspace: Workspace) -> tuple[Call, list[Tensor]]:
        """What runs it on these contiguous tensors, and the buffers of its further results."""
        own = enumerate(self._occupants[self._inputs :])
        buffers = [*inputs, *(workspace.buffer((self, number), node) for number, node in own)]
        call = calls.in_sequence([bind(buffers, workspace) for bind in self._binders])
        return call, [buffers[n] for n in self._results]

    def _buffers_for(self, values: list[fx.Node], time: int) -> dict[int, fx.Node]:
        writes: dict[int, fx.Node] = {}
        for node in values:
            choices = (self._places.get(aliasing.table_of(node)), self._preferred.get(node))
            free = [n for n in choices if n is not None and n not in writes and self._free(n, time)]
            writes[free[0] if free else self._new_buffer(node)] = node
        return writes

    def _free(self, number: int, time: int) -> bool:
        return number in self._writable and self._last_use[self._occupants[number]] <= time

    def _new_buffer(self, node: fx.Node) -> int:
        self._occupants.append(node)
        self._writable.add(len(self._occupants) - 1)
        return len(self._occupants) - 1

    def _add_kernel(self, segment: Segment, writes: Mapping[int, fx.Node]) -> None:
        """The buffers get their values as if all else had been read before."""
        if not writes:
            return
        nodes = segment.nodes
        used = [*(value for node in nodes for value in node.all_input_nodes), *writes.values()]
        reads = {node: self._places[node] for node in used if node in self._places}
        old = {number: node for node, number in reads.items()}
        safe = aliasing.in_place(nodes, old, writes, fused=self.compiled and bool(nodes))
        spare = {n: self._new_buffer(writes[n]) for n in writes if n in old and n not in safe}
        first = {spare.get(n, n): node for n, node in writes.items() if n not in safe}
        self._add_call(segment, reads, first | {n: writes[n] for n in safe}, spare)
        if spare:
            sources = {writes[n]: source for n, source in spare.items()}
            self._add_call(_COPIES, sources, {n: writes[n] for n in spare}, {})
        for number, node in writes.items():
            self._occupants[number] = node
            self._places.setdefault(node, number)

    def _add_call(
        self,
        segment: Segment,
        reads: Mapping[fx.Node, int],
        writes: Mapping[int, fx.Node],
        spare: Mapping[int, int],
    ) -> None:
        names = {number: self._names.get(node, "") for number, node in writes.items()}
        events = self._events | {spare[n] for n in self._events & spare.keys()}
        checks = Checks(names, events, self._repeats)
        wait, numbers = _kernel(
            segment, reads, writes, checks if self.compiled else None, self._batch
        )
        position = len(self._awaited)
        self._awaited.append(wait)

        def bind(buffers: list[Tensor], workspace: Workspace) -> Call:
            return self._kernels[position].on([buffers[n] for n in numbers], workspace.scratch)

        self._binders.append(bind)

    def _add_loop(self, node: fx.Node, time: int) -> None:
        loop, results = Loop.of(node), _results_of(node)
        given = [loop.count, *loop.given]
        numbers, copies = [], {}
        for value in loop.carry:
            number = self._places[value]
            if given.count(value) > 1 or not self._free(number, time):
                copies[number := self._new_buffer(value)] = value
            numbers.append(number)
        self._add_kernel(_COPIES, copies)
        stacked = {k: self._new_buffer(x) for k, x in results.items() if k >= len(loop.carry)}
        outputs = range(len(graphs.results(BODIES[loop.body])))
        names = [self._names.get(results.get(k, node), "") for k in outputs]
        body = Plan(BODIES[loop.body], self.compiled, range(len(loop.carry)), names, outer=self)
        row_nodes = graphs.placeholders(BODIES[loop.body])[len(loop.carry) :]
        count = None if loop.count is None else self._places[loop.count]
        rows, shared = ([self._places[x] for x in group] for group in (loop.rows, loop.shared))

        def bind(buffers: list[Tensor], workspace: Workspace) -> Call:
            carry = [buffers[n] for n in numbers]
            pairs = zip(row_nodes, rows, strict=False)
            sources = [(workspace.buffer((body, row), row), buffers[n]) for row, n in pairs]
            inputs = [*carry, *(row for row, _ in sources), *(buffers[n] for n in shared)]
            call, values = body.bound(inputs, workspace)
            if count is not None:
                return calls.counted(call, buffers[count], carry, workspace.read_count)
            sinks = [(values[k - len(carry)], buffers[n]) for k, n in stacked.items()]
            return calls.scan(call, loop.length, sources, sinks)

        self._binders.append(bind)
        for position, result in results.items():
            number = stacked[position] if position in stacked else numbers[position]
            self._places[result], self._occupants[number] = number, result


def _last_uses(
    graph: fx.Graph, segments: list[Segment], results: list[fx.Node]
) -> dict[fx.Node, int]:
    """Segment k runs at time 2k, any loop after it at 2k + 1, and the results leave after all."""
    times = {node: 2 * k for k, segment in enumerate(segments) for node in segment.nodes}
    for k, (*_, loop) in enumerate(segments):
        times |= dict.fromkeys([loop, *loop.users] if loop else [], 2 * k + 1)
    last = {x: max((times.get(user, -1) for user in x.users), default=-1) for x in graph.nodes}
    return last | dict.fromkeys(results, 2 * len(segments) - 1)


def _sharing(results: list[fx.Node]) -> dict[int, fx.Node]:
    """Those that are views of an input or of another one. They are made after the kernels."""
    bases = list(map(aliasing.base, results))
    return {
        k: node
        for k, (node, base) in enumerate(zip(results, bases, strict=True))
        if node is not base and (base.op == "placeholder" or bases.count(base) > 1)
    }


def _final_buffers(destinations: Mapping[int, fx.Node], loops: list[fx.Node]) -> dict[fx.Node, int]:
    """The buffer that each value ends up in, as it is or after being carried through loops."""
    preferred = {node: number for number, node in destinations.items()}
    for node in reversed(loops):
        carry = Loop.of(node).carry
        for position, result in _results_of(node).items():
            if position < len(carry) and result in preferred:
                preferred.setdefault(carry[position], preferred[result])
    return preferred


def _names(graph: fx.Graph, of_results: Mapping[fx.Node, str]) -> dict[fx.Node, str]:
    """Any other value is called after a result that depends on it."""
    names = dict(of_results)
    for node in (node for node in reversed(graph.nodes) if node in names):
        names |= {x: names[node] for x in node.all_input_nodes if x not in names}
    return names


def _results_of(loop: fx.Node) -> dict[int, fx.Node]:
    return {user.args[1]: user for user in loop.users}  # type: ignore[misc]


def _are_native(nodes: Iterable[fx.Node]) -> bool:
    return all(compiling.has_native_loops(node.meta["val"].device) for node in nodes)


def _kernel(
    segment: Segment,
    reads: Mapping[fx.Node, int],
    writes: Mapping[int, fx.Node],
    checks: Checks | None,
    batch: compiling.Batch,
) -> tuple[Callable[[], Kernel], list[int]]:
    """Compute a segment, and leave some values in buffers.

    Gives a function that waits for the kernel to be built, and the buffers that the kernel takes.

    Args:
        reads: The buffer of each value that was computed earlier.
        writes: The value for each buffer, in an order in which it is safe to write them.
        checks: How its machine code is checked. None for none.
    """
    if not (nodes := segment.nodes):
        native = checks is not None and _are_native(writes.values())
        pairs = [n for number, node in writes.items() for n in (number, reads[node])]
        return lambda: compiling.copies(native), pairs

    graph, fake_mode = fx.Graph(), FakeTensorMode()
    old = {number: node for node, number in reads.items()}
    buffers: dict[int, fx.Node] = {}
    for number, node in (dict(writes) | old).items():  # Inductor writes in the order of its inputs
        buffers[number] = graph.placeholder(f"buffer_{len(buffers)}")
        with context.outside_transforms(), fake_mode:  # and takes its strides from this
            buffers[number].meta["val"] = graphs.empty_like(node)
    copies = {node: buffers[number] for node, number in reads.items()}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    for number, node in writes.items():
        puts = aliasing.puts(nodes, old[number], node, writes.values()) if number in old else []
        for put in puts:
            copies[put].target = aten.index_put_.default
        if not puts:
            graph.call_function(aten.copy_.default, (buffers[number], copies[node]))
    graph.output([])

    if checks is None:
        return lambda: InPython(fx.GraphModule({}, graph).forward), list(buffers)
    wait = batch.add(module := LazyGraphModule({}, graph), segment.parts)
    return lambda: self_check.checked(wait(), module, list(buffers), checks), list(buffers)
