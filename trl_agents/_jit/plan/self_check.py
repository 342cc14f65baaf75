"""Compares new machine code with its traced graph, on the first real values that it is given."""

import contextlib
import functools
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx

from trl_agents._base.errors import notify
from trl_agents._jit.compile import cache, compiling
from trl_agents._jit.compile.calls import Call
from trl_agents._jit.compile.compiling import InPython, Kernel
from trl_agents._jit.compile.native import building, routines
from trl_agents._jit.plan import reference
from trl_agents._jit.trace import graphs

_ROUNDS = 4  # a history of zeros shows no wrong shift until it has filled a little
_PATIENCE = 2_000  # calls, for an event that may never come
_AGREES = "agrees"


class Checks(NamedTuple):
    """What to look for in a kernel.

    Attributes:
        names: What the user knows each written buffer as.
        events: Buffers of flags. A call in which one is set is compared too.
        repeats: Whether it is a step of a loop or a run, and so has more than a first call.
    """

    names: Mapping[int, str]
    events: Collection[int]
    repeats: bool


def checked(
    kernel: Kernel, module: fx.GraphModule, buffers: Sequence[int], checks: Checks
) -> Kernel:
    """`kernel`, which takes these buffers, if it is known to be right, or one that finds out."""
    if graphs.draws(module):  # a second call would draw other numbers
        return kernel
    found = _Checked(kernel, module, buffers, checks)
    return kernel if found.trusted else found


def _entry_of(module: fx.GraphModule) -> cache.Entry:
    """That of its code. Building that anew empties it."""
    return building.entry_for(compiling.identity(module))


class _Checked:
    """Where the two agree, the machine code's values stand, so the check changes no result."""

    def __init__(
        self, kernel: Kernel, module: fx.GraphModule, buffers: Sequence[int], checks: Checks
    ) -> None:
        self._kernel, self._module, self.scratch_bytes = kernel, module, kernel.scratch_bytes
        self._names = [checks.names.get(number) for number in buffers]
        # Elsewhere the second call may be recorded as a CUDA graph, which can't wait for values.
        lingers = checks.repeats and not isinstance(kernel, InPython)
        self._events = [
            k for k, number in enumerate(buffers) if lingers and number in checks.events
        ]
        self._rounds, self._calls, self._lock = _ROUNDS if lingers else 1, 0, threading.RLock()
        self._entry = _entry_of(module)
        self._wrong, self.trusted = False, torch.tensor(False, device="cpu")
        with contextlib.suppress(OSError, ValueError, IndexError):
            self._accept((self._entry.path / "verdict").read_text())

    def on(self, tensors: list[Tensor], scratch: Tensor) -> Call:
        run = self._kernel.on(tensors, scratch)
        watched = functools.partial(self._call, run, tensors)
        if isinstance(run, routines.Routine):
            return routines.Either(self.trusted, run, watched)
        return run if self.trusted else watched

    def _call(self, run: Call, tensors: list[Tensor]) -> None:
        with self._lock:
            if self._wrong:
                self._module.forward(*tensors)
            elif self.trusted:
                run()
            elif verdict := self._examine(run, tensors):
                with contextlib.suppress(OSError), self._entry.locked():
                    (self._entry.path / "verdict").write_text(verdict)
                self._accept(verdict)

    def _examine(self, run: Call, tensors: list[Tensor]) -> str | None:
        """Make the call. Gives the verdict, if there is one by now."""

        def is_awaited() -> bool:
            flags = [tensors[k].any() for k in self._events]
            return not flags or any(flags) or self._calls >= _PATIENCE

        self._calls += 1
        sets_flags = any(self._names[k] is not None for k in self._events)
        if self._calls > self._rounds and (self._is_repeatable or not (sets_flags or is_awaited())):
            run()
            if not is_awaited():
                return None
        if (position := reference.first_difference(self._module, run, tensors)) is not None:
            return str(position)
        return _AGREES if self._calls >= self._rounds and is_awaited() else None

    @functools.cached_property
    def _is_repeatable(self) -> bool:
        return reference.is_repeatable(self._module)

    def _accept(self, verdict: str) -> None:
        if verdict == _AGREES:
            self.trusted.fill_(True)
            return
        name, self._wrong = self._names[int(verdict)], True
        notify(
            f"Machine code gave other values than the traced graph{f' for {name!r}' * bool(name)}. "
            "Using the traced backend for that part, which is slower."
        )
