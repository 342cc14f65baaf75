"""`jit` with its arguments donated: a pure step over buffers that it updates in place.

Nothing is allocated, flattened or rebuilt between calls, which is most of what a `jit` call on a
small network costs.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection

from torch import Tensor

from trl_agents._jit import backends
from trl_agents._jit.backends import Backend
from trl_agents._jit.compile import calls, compiling
from trl_agents._jit.compile.calls import Call
from trl_agents._jit.compile.native import routines
from trl_agents._jit.plan import device_steps
from trl_agents._jit.plan.planning import Plan, Workspace
from trl_agents._jit.trace import graphs, tracing
from trl_agents._jit.trace.hidden_state import formulas
from trl_agents._jit.trace.simplify import simplify
from trl_agents._torch import tables, tree
from trl_agents._torch.threads import ThreadPool
from trl_agents._torch.tree import Nest

MOMENT = 0.25  # seconds: the longest that Ctrl-C should wait for
_COPIED_BYTES = 1_024


class Program:
    """`step` for every member of a population, with its results written back.

    In machine code on a CPU, each member runs the code of a single one. Elsewhere calls cost more,
    so members go through the vmapped step in groups.

    Args:
        step: From one member's buffers, as nested dicts, to new values for some of them.
        buffers: Contiguous tensors with a leading member axis, which share no memory.
        width: The most members in a group.
        pool: The threads that members in machine code are spread over.
        events: Flags among the buffers. New machine code is checked on a step that sets one too.

    Attributes:
        backend: The one that it runs on.
        read: The buffers that the step may depend on.
        once: Takes one step.
    """

    def __init__(
        self,
        step: Callable[[Nest], Nest],
        buffers: Nest,
        backend: Backend,
        width: int = 1,
        pool: ThreadPool | None = None,
        events: Collection[tree.Path] = (),
    ) -> None:
        self._events = events
        # Each captured tensor, its address, and what the plan reads: that memory, or a copy.
        self._captured: list[tuple[Tensor, int, Tensor]] = []
        self._step, self._width, self._pool = step, width, pool or ThreadPool(1)
        self._buffers = tree.by_path(buffers)
        self._members = len(next(iter(self._buffers.values())))
        self.read = set(self._buffers)
        shares, self.backend = backends.build(backend, self._planned)
        if shares is None:
            rows = map(self._inputs, range(self._members))
            shares = [[functools.partial(self._eagerly, inputs) for inputs in rows]]
        else:
            inputs = zip(self._buffers, graphs.placeholders(self._graph[0].module), strict=False)
            self.read = {path for path, node in inputs if node.users}
        self._shares = shares
        wholes = [calls.in_sequence(share) for share in shares]
        self.once = wholes[0] if len(wholes) == 1 else functools.partial(self._pool.run, wholes)

    def run(self, steps: int) -> int:
        """Take that many steps, or as many as fit in a moment. Gives how many those were.

        A member takes all of them before the next one starts, so it stays in the processor's cache.
        """
        seconds = MOMENT / len(self._shares[0])
        paces = self._pool.run(
            [
                functools.partial(calls.call_repeatedly, share[0], steps, seconds)
                for share in self._shares
            ]
        )
        steps = max(paces)

        def catch_up(share: list[Call], done: int) -> None:
            calls.call_repeatedly(share[0], steps - done)
            for call in share[1:]:
                calls.call_repeatedly(call, steps)

        if self._members > 1:
            pairs = zip(self._shares, paces, strict=True)
            self._pool.run([functools.partial(catch_up, *pair) for pair in pairs])
        return steps

    def refresh(self) -> bool:
        """Take in the present values of captured tensors. False if it needs a new trace."""
        if self.backend != "eager" and not self._graph[0].is_current():
            return False
        if any(tensor.data_ptr() != address for tensor, address, _ in self._captured):
            return False
        for tensor, _, held in self._captured:
            if held.data_ptr() != tensor.data_ptr():  # its layout or its device called for a copy
                held.copy_(tensor.detach())
        return True

    def failure(self) -> tuple[int, Exception] | None:
        """After an error: the first member whose step raises when it is eager, and what."""
        for member in range(self._members):
            try:
                with (
                    backends.using_backend("eager"),
                    tables.donated(inputs := self._inputs(member)),
                ):
                    self._changes(*inputs)
            except Exception as error:
                return member, error
        return None

    def is_stale(self) -> bool:
        """Whether a new trace of the step would compute anything else."""
        (old, before), (new, now) = self._graph, self._trace()
        return before != now or formulas(old) != formulas(new)

    def _planned(self, compiled: bool) -> list[list[Call]]:
        """For each thread, the calls of its members or groups."""
        devices = {buffer.device for buffer in self._buffers.values()}
        if native := compiled and all(map(compiling.has_native_loops, devices)):
            compiling.prepare()
        width = 1 if native else self._width
        groups = [range(self._members)[k : k + width] for k in range(0, self._members, width)]
        graph, replaced = self._graph
        paths = list(self._buffers)
        names = [".".join(paths[position]) for position in replaced]
        events = [position for position, path in enumerate(paths) if path in self._events]
        plans, constants, self._captured = {}, {}, []
        for size in set(map(len, groups)):
            sized = graph if size == 1 else tracing.vmapped(graph, self._inputs(0, size))
            plans[size] = Plan(sized.module, compiled, replaced, names, events)
            constants[size] = [tables.dense(x.detach()) for x in sized.placed()]
            pairs = zip(sized.constants, constants[size], strict=True)
            self._captured += [(tensor, tensor.data_ptr(), held) for tensor, held in pairs]

        def bound(group: range, workspace: Workspace, on_copies: bool) -> Call:
            plan = plans[len(group)]
            inputs = self._inputs(group.start, len(group)) + constants[len(group)]
            if on_copies:
                return _on_copies(plan, inputs, workspace)
            if len(devices) == 1 and device_steps.is_accelerator(inputs[0].device):
                return device_steps.bound(plan, inputs, workspace)
            return plan.bound(inputs, workspace)[0]

        def share(groups: list[range], on_copies: bool = False) -> list[Call]:
            workspaces = {size: plan.workspace() for size, plan in plans.items()}
            return [bound(group, workspaces[len(group)], on_copies) for group in groups]

        threads = min(self._pool.size, len(groups))
        if threads == 1 or not isinstance(share(groups[:1])[0], routines.Routine):
            return [share(groups)]  # only machine code leaves Python's lock to other threads
        cuts = [math.ceil(k * len(groups) / threads) for k in range(threads + 1)]
        return [share(groups[a:b], on_copies=True) for a, b in itertools.pairwise(cuts)]

    def _inputs(self, member: int, width: int = 1) -> list[Tensor]:
        rows = member if width == 1 else slice(member, member + width)
        return [buffer[rows].detach() for buffer in self._buffers.values()]

    def _changes(self, *inputs: Tensor) -> dict[tree.Path, Tensor]:
        return tree.by_path(self._step(tree.from_paths(zip(self._buffers, inputs, strict=True))))

    def _eagerly(self, inputs: list[Tensor]) -> None:
        buffers = dict(zip(self._buffers, inputs, strict=True))
        with backends.using_backend("eager"), tables.donated(inputs):
            changes = self._changes(*inputs)
        copies = {path: x.detach().clone() for path, x in changes.items() if x is not buffers[path]}
        for path, value in copies.items():
            buffers[path].copy_(value)

    @functools.cached_property
    def _graph(self) -> tuple[graphs.Graph, list[int]]:
        """One member's graph, and for each of its results the input that it replaces."""
        return self._trace()

    def _trace(self) -> tuple[graphs.Graph, list[int]]:
        replaced: list[int] = []

        def flat(*inputs: Tensor) -> list[Tensor]:
            changes = self._changes(*inputs)
            replaced[:] = map(list(self._buffers).index, changes)
            return list(changes.values())

        graph = tracing.trace(flat, self._inputs(0))
        inputs, results = graphs.placeholders(graph.module), graphs.results(graph.module)
        changed = [k for k, result in enumerate(results) if result is not inputs[replaced[k]]]
        graph.module.graph.output_node().args = ([results[k] for k in changed],)
        simplify(graph.module.graph)
        graph.module.recompile()
        return graph, [replaced[k] for k in changed]


def _on_copies(plan: Plan, inputs: list[Tensor], workspace: Workspace) -> Call:
    """For a member's small tensors. Neighbours share lines of the cache with them."""
    nodes = graphs.placeholders(plan.module)
    small = [k for k in plan.replaced if 0 < inputs[k].nbytes <= _COPIED_BYTES]
    own = {k: workspace.buffer(k, nodes[k]) for k in small}
    call = plan.bound([own.get(k, x) for k, x in enumerate(inputs)], workspace)[0]
    return routines.OnCopies(call, [(x, inputs[k]) for k, x in own.items()])
