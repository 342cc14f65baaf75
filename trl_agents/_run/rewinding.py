"""Takes a run's steps so that it can go back over the last of them, and return unchanged.

It keeps a copy of the state from a moment ago. Of a memory's tables, that has only the rows which
were about to be overwritten. What came from Python since then is on the stepper's tape.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from trl_agents._python_state.snapshot import Snapshot
from trl_agents._run.steppers import Stepper
from trl_agents._torch import tree
from trl_agents._torch.copies import Copy
from trl_agents._torch.tables import Index
from trl_agents._training.updates import SUMS
from trl_agents.memory import Memory
from trl_agents.memory._at_risk import is_foreseeable, rows_at_risk

_BYTES = 2**23  # for the rows and the tape, unless the rest of the copy is larger
_OWN_MEMORY_BYTES = 2**26  # a user's memory may change anywhere, so all of it is copied
_SECONDS = 1.0  # between copies. Going back takes a few times as long.
_SHARE = 0.002  # of the time, at most, goes into copies that are due by the clock


class Rewinder:
    """One for a whole population.

    Attributes:
        taken: The steps of each environment since the copy.
        position: How many of them the state has taken, while it is `rewound`.
    """

    def __init__(self, stepper: Stepper, memory: Memory) -> None:
        self._stepper, self._memory = stepper, memory
        self._leaves = tree.by_path(stepper.state)
        self._copy: Copy | None = None
        self.taken = self.position = self._covered = 0
        self._due, self._in_mid_step = -math.inf, False
        size = tree.size_in_bytes(stepper.state["memory"])
        self.is_possible = is_foreseeable(memory) or size <= _OWN_MEMORY_BYTES
        rows = self._at_risk(1)
        whole = sum(x.nbytes for path, x in self._leaves.items() if path not in rows)
        each = sum(self._leaves[path][index].nbytes for path, index in rows.items())
        self._bytes = max(_BYTES, whole)
        self._longest = max(1, self._bytes // max(1, each + stepper.taped_each_step))

    @property
    def has_moved(self) -> bool:
        """Whether there are steps to go back over."""
        return self.taken > 0 or self._in_mid_step

    def run(self, steps: int, before_forgetting: Callable[[], object]) -> None:
        """Take that many steps, or fewer."""
        if not self.is_possible:
            self._stepper.run(steps)
            return
        is_full = self.taken >= self._covered or self._stepper.taped_batches > self._bytes
        if is_full or time.monotonic() >= self._due:
            before_forgetting()
            self._keep(max(steps, 2 * self.taken) if self._copy else self._longest)
        self._in_mid_step = True
        self.taken += self._stepper.run(min(steps, self._covered - self.taken))
        self._in_mid_step = False

    def forget(self) -> None:
        """Take a new copy before the next step."""
        self._due, self.taken = -math.inf, 0

    @contextlib.contextmanager
    def rewound(self) -> Iterator[list[bool]]:
        """Meanwhile the state is the copy's. Gives whether each member's steps can be repeated."""
        assert self._copy is not None
        stepper = self._stepper
        if self._in_mid_step:  # an environment has raised
            self.taken = len(stepper.tape or ())
        with contextlib.ExitStack() as stack:
            stack.callback(Copy(self._leaves, self._copy.rows).put_back)
            stack.enter_context(stepper.set_aside())
            stack.enter_context(torch.random.fork_rng([]))
            if stepper.backend == "eager":  # which allows steps that change Python's objects
                stack.callback(Snapshot(stepper.process).undo)
            present = [x.clone() for x in self._telling()]
            self.to_start()
            self.forward(self.taken)
            pairs = zip(present, self._telling(), strict=True)
            alike = [_is_close(a, b)[..., None].flatten(1).all(1).cpu() for a, b in pairs]
            self.to_start()
            yield torch.stack(alike).all(0).tolist()

    def to_start(self) -> None:
        assert self._copy is not None
        self._copy.put_back()
        self.position = 0

    def forward(self, steps: int) -> None:
        self._stepper.again(range(self.position, self.position + steps))
        self.position += steps

    def before(self, is_reached: Callable[[], object], limit: int) -> bool:
        """Go on to just before a step after which `is_reached`. False if none is, by `limit`."""
        size, growth = 1, 2
        while size := min(size, limit - self.position):
            undo = self.undoing(size)
            self.forward(size)
            if not is_reached():
                size *= growth
                continue
            undo()
            if size == 1:
                return True
            size, growth = size // 2, 1
        return False

    def undoing(self, steps: int) -> Callable[[], None]:
        """What comes back to here, from up to so many steps on."""
        copy, position = Copy(self._leaves, self._at_risk(steps)), self.position

        def undo() -> None:
            copy.put_back()
            self.position = position

        return undo

    def _keep(self, steps: int) -> None:
        start = time.monotonic()
        self.taken, self._covered = 0, min(steps, self._longest)
        self._copy = Copy(self._leaves, self._at_risk(self._covered), self._copy)
        self._stepper.new_tape()
        self._due = start + max(_SECONDS, (time.monotonic() - start) / _SHARE)

    def _at_risk(self, steps: int) -> dict[tree.Path, Index]:
        rows = rows_at_risk(self._memory, self._stepper.state["memory"], steps)
        return {("memory", *path): index for path, index in rows.items()}

    def _telling(self) -> list[Tensor]:
        """The entries that show whether the same steps were taken."""
        if self._in_mid_step:
            return [self._leaves["tally", "broke_at"]]
        cleared = [("tally", name) for name in SUMS]
        return [x for p, x in self._leaves.items() if p[0] != "memory" and p not in cleared]


def _is_close(first: Tensor, second: Tensor) -> Tensor:
    if first.is_cpu or not first.is_floating_point():
        return (first == second) | (first.isnan() & second.isnan())
    return first.isclose(second, 1e-3, 1e-5, equal_nan=True)  # its sums round differently each time
