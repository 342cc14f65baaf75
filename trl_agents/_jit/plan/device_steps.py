"""Steps on a device that never wait for it, replayed as CUDA graphs where those prove right."""

import collections
import math
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from trl_agents._base.capacity import free_bytes
from trl_agents._base.errors import notify, summary
from trl_agents._jit.compile.calls import Call, Counts
from trl_agents._jit.compile.native.routines import Repeating
from trl_agents._jit.plan.loop_counts import LoopCounts
from trl_agents._jit.plan.planning import Plan, Workspace

Capture = Callable[[Call, torch.device], Call]

_MOST_GRAPHS = 8
_PIECE = 2**22  # numbers
_MOST_QUEUED = 16  # steps. Ctrl-C has to wait for those.


def is_accelerator(device: torch.device) -> bool:
    """Whether reading a number from it means waiting for all the work that it was given."""
    return device.type != "cpu"


def capture_for(device: torch.device, compiled: bool) -> Capture | None:
    return _as_cuda_graph if compiled and device.type == "cuda" else None


def _as_cuda_graph(call: Call, device: torch.device) -> Call:
    """What replays the work of `call`, none of which is done now."""
    graph = torch.cuda.CUDAGraph()
    # Torch's own stream for captures is on the first device that had one.
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        call()
    return graph.replay


def bound(plan: Plan, inputs: Sequence[Tensor], workspace: Workspace) -> Call:
    """What runs `plan` on these tensors of a device, if possible without waiting for it."""
    loop_counts = LoopCounts(plan.module, plan.replaced, inputs)
    if loop_counts.possible:
        return _DeviceSteps(plan, inputs, loop_counts)
    notify("Each step waits for the device, as its updates depend on more than counts.")
    return plan.bound(inputs, workspace)[0]


class _DeviceSteps(Repeating):
    """There is a CUDA graph for each way in which the plan's loops can go."""

    def __init__(self, plan: Plan, inputs: Sequence[Tensor], loop_counts: LoopCounts) -> None:
        self._changed, self._loop_counts = [inputs[k] for k in plan.replaced], loop_counts
        self._device, self._counts = inputs[0].device, collections.deque[Counts]()
        self._capture = capture_for(self._device, plan.compiled)
        workspace = plan.workspace()
        workspace.read_count = lambda _: self._counts.popleft()
        self._call = plan.bound(inputs, workspace)[0]
        self._graphs: dict[tuple[Counts, ...], Call | None] = {}

    def __call__(self, times: int = 1, seconds: float = math.inf) -> int:
        end = time.perf_counter() + seconds
        self._loop_counts.refresh()
        for done in range(1, times + 1):
            self._step(tuple(self._loop_counts.step()))
            if done % _MOST_QUEUED == 0 and self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
            if time.perf_counter() >= end:
                return done
        return times

    def _step(self, counts: tuple[Counts, ...]) -> None:
        def plainly() -> None:
            self._counts.clear()
            self._counts.extend(counts)
            self._call()

        if replay := self._graphs.get(counts):
            replay()
        elif counts in self._graphs and self._capture:  # its kernels are loaded and tuned by now
            self._graphs[counts] = self._checked(plainly, self._capture)
        else:
            plainly()
            if len(self._graphs) < _MOST_GRAPHS:
                self._graphs[counts] = None

    def _checked(self, plainly: Call, capture: Capture) -> Call | None:
        """Take the step in both ways. The plain one stands."""
        if 2 * sum(tensor.nbytes for tensor in self._changed) > free_bytes():
            plainly()
            self._give_up("the host lacks the memory to check one")
            return None
        before = [tensor.to("cpu", copy=True) for tensor in self._changed]
        # Most of a replay stays as it was, and needn't be kept a second time.
        pieces = [x for pair in zip(self._changed, before, strict=True) for x in _pieces(*pair)]

        def rewind() -> None:
            for now, old in pieces:
                now.copy_(old)

        try:
            replay = capture(plainly, self._device)
            rewind()  # work that escaped the capture has really run, and is missing from the graph
            replay()
        except RuntimeError as error:
            problem = f"capturing one failed ({summary(error)})"
        else:
            problem = ""
        replayed = [old if torch.equal(x := now.cpu(), old) else x.clone() for now, old in pieces]
        rewind()
        plainly()
        found = zip(pieces, replayed, strict=True)
        if not problem and all(_agrees(old, other, now) for (now, old), other in found):
            return replay
        self._give_up(problem or "one gave other results than the plain step")
        return None

    def _give_up(self, problem: str) -> None:
        self._capture = None
        notify(f"Going on without CUDA graphs, which is slower: {problem}.")


def _pieces(tensor: Tensor, copy: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(tensor.view(-1).split(_PIECE), copy.view(-1).split(_PIECE), strict=True)


def _agrees(before: Tensor, replayed: Tensor, plain: Tensor) -> bool:
    """Sums on a device round differently each time, so it need only be small beside the change."""
    plain = plain.cpu()
    if not (plain.is_floating_point() and plain.numel()):
        return torch.equal(replayed, plain)
    error, change = ((x - plain).nan_to_num().norm() for x in (replayed, before))
    return torch.equal(replayed.isnan(), plain.isnan()) and bool(error <= 0.05 * change)
