"""Compares new machine code with its traced graph, on the first real values that it is given.

A tie, or a gradient near 0, turns one rounding into a large difference. So the graph is run again
with a little noise on every value, and machine code may differ by as much as that does.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from trl_agents._base.errors import notify
from trl_agents._jit.compile import cache, compiling
from trl_agents._jit.compile.calls import Call
from trl_agents._jit.compile.compiling import InPython, Kernel
from trl_agents._jit.compile.native import building, routines
from trl_agents._jit.trace import aliasing, graphs

aten = torch.ops.aten

_ROUNDS = 4  # a history of zeros shows no wrong shift until it has filled a little
_PATIENCE = 2_000  # calls, for an event that may never come
_AGREES = "agrees"
_WRITES = (aten.copy_.default, aten.index_put_.default)
_NOISE = {torch.float64: 2**-46, torch.float32: 2**-17, torch.float16: 2**-9, torch.bfloat16: 2**-6}
_TRIALS = 32  # each tips a tie with even odds
_MARGIN = 4
_LARGEST_PERTURBED = 2**22  # numbers. More are a table, whose rows get noise when they are read.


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
        repeats = checks.repeats and not isinstance(kernel, InPython)
        self._events = [
            k for k, number in enumerate(buffers) if repeats and number in checks.events
        ]
        self._rounds, self._calls, self._lock = _ROUNDS if repeats else 1, 0, threading.RLock()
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
        if self._calls > self._rounds and (self._can_repeat or not (sets_flags or is_awaited())):
            run()
            if not is_awaited():
                return None
        if (position := _first_difference(self._module, run, tensors)) is not None:
            return str(position)
        return _AGREES if self._calls >= self._rounds and is_awaited() else None

    @functools.cached_property
    def _can_repeat(self) -> bool:
        return _is_repeatable(self._module)

    def _accept(self, verdict: str) -> None:
        if verdict == _AGREES:
            self.trusted.fill_(True)
            return
        name, self._wrong = self._names[int(verdict)], True
        notify(
            f"Machine code gave other values than the traced graph{f' for {name!r}' * bool(name)}. "
            "Using the traced backend for that part, which is slower."
        )


class _Write(NamedTuple):
    position: int
    rows: Sequence[Tensor | None] | None  # of a table. No table is ever copied.
    old: Tensor
    new: Tensor

    def read(self, tensors: Sequence[Tensor]) -> Tensor:
        tensor = tensors[self.position]
        return tensor.clone() if self.rows is None else aten.index.Tensor(tensor, self.rows)

    def write(self, tensors: Sequence[Tensor], value: Tensor) -> None:
        tensor = tensors[self.position]
        tensor.copy_(value) if self.rows is None else aten.index_put_(tensor, self.rows, value)


def _first_difference(module: fx.GraphModule, run: Call, tensors: Sequence[Tensor]) -> int | None:
    """Call `run`. If it gets one of `tensors` wrong, give its position, and put all right."""
    writes = _Reference(module, tensors).writes()
    run()
    found = [write.read(tensors) for write in writes]
    errors = {k: _distance(found[k], write.new) for k, write in enumerate(writes)}
    errors = {k: error for k, error in errors.items() if error > _rounding(writes[k].new)}
    if not errors:
        return None
    _restore(writes, tensors)
    for trial in range(_TRIALS):
        try:
            perturbed = _Reference(module, tensors, torch.Generator().manual_seed(trial)).writes()
        except (RuntimeError, IndexError):  # the noise has tipped an index out of range
            continue
        errors = {k: x for k, x in errors.items() if x > _MARGIN * _spread(perturbed[k], writes[k])}
        if not errors:
            break
    for write, value in zip(writes, found, strict=True):
        write.write(tensors, write.new if errors else value)
    return writes[min(errors)].position if errors else None


def _is_repeatable(module: fx.GraphModule) -> bool:
    """Whether a second call would change nothing, as it reads nothing that it writes."""
    return all(
        node.args[3:] != (True,)  # which adds to the rows
        and len(node.all_input_nodes[0].users) == 1
        and all(user.target in _WRITES for user in node.users)
        for node in module.graph.nodes
        if node.target in _WRITES
    )


class _Reference(fx.Interpreter):
    """Runs a kernel's graph, and leaves its tensors as they were."""

    def __init__(
        self,
        module: fx.GraphModule,
        tensors: Sequence[Tensor],
        noise: torch.Generator | None = None,
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._tensors, self._noise, self._writes = tensors, noise, list[_Write]()
        self._positions = {node: k for k, node in enumerate(graphs.placeholders(module))}

    def writes(self) -> list[_Write]:
        try:
            with torch.no_grad():
                self.run(*self._tensors)
            return [
                x if x.rows is None else x._replace(new=x.read(self._tensors)) for x in self._writes
            ]
        finally:
            _restore([x for x in self._writes if x.rows is not None], self._tensors)

    def run_node(self, node: fx.Node) -> Any:
        if node.target not in _WRITES:
            value = super().run_node(node)
            if self._noise is None or aliasing.is_view(node) or _is_table(node):
                return value
            return _perturbed(value, self._noise, _roundings(node))
        position = self._positions[node] = self._positions[node.all_input_nodes[0]]
        given: Any = self.fetch_args_kwargs_from_env(node)[0]
        if node.target is aten.copy_.default:
            self._writes.append(
                _Write(position, None, self._tensors[position].clone(), given[1].clone())
            )
            return None
        rows = [x if x is None else x.clone() for x in given[1]]
        old = aten.index.Tensor(given[0], rows)
        self._writes.append(_Write(position, rows, old, old))
        return super().run_node(node)


def _is_table(node: fx.Node) -> bool:
    if node.op != "placeholder":
        return False
    puts = (user for user in node.users if user.target is aten.index_put_.default)
    return node.meta["val"].numel() > _LARGEST_PERTURBED or any(x.args[0] is node for x in puts)


def _roundings(node: fx.Node) -> float:
    """How much more noise it gets. In a long sum of equal numbers, the errors all go one way."""
    if torch.Tag.reduction not in getattr(node.target, "tags", ()):
        return 1
    terms, sums = (getattr(x.meta["val"], "nbytes", 1) for x in (node.all_input_nodes[0], node))
    return min(max(terms / max(sums, 1) / 128, 1), 512)


def _perturbed(value: Any, generator: torch.Generator, factor: float) -> Any:
    if isinstance(value, tuple):
        return tuple(_perturbed(x, generator, factor) for x in value)
    if not isinstance(value, Tensor) or value.dtype not in _NOISE:
        return value
    noise = torch.empty(value.shape, dtype=value.dtype, device="cpu")
    size = min(_NOISE[value.dtype] * factor, _NOISE[torch.bfloat16])
    noise.uniform_(1 - size, 1 + size, generator=generator)
    return value.clone().mul_(noise.to(value.device))  # with the same strides


def _distance(first: Tensor, second: Tensor) -> float:
    """The largest difference. Whole numbers, NaN and infinity are the same or infinitely far."""
    differs = (first != second) & ~(first.isnan() & second.isnan())
    if not differs.any():
        return 0
    if not (first.is_floating_point() or first.is_complex()):
        return math.inf
    return float((first - second)[differs].abs().nan_to_num(math.inf, math.inf).max())


def _rounding(value: Tensor) -> float:
    """What needs no explaining."""
    if not (value.numel() and (value.is_floating_point() or value.is_complex())):
        return 0
    scale = float(value.abs().nan_to_num(0, 0).max())
    return scale * _NOISE.get(value.real.dtype, 0) + torch.finfo(value.dtype).tiny


def _spread(perturbed: _Write, plain: _Write) -> float:
    pairs = zip(perturbed.rows or (), plain.rows or (), strict=True)
    same_rows = all(a is None or torch.equal(a, b) for a, b in pairs)  # type: ignore[arg-type]
    return _distance(perturbed.new, plain.new) if same_rows else math.inf


def _restore(writes: Sequence[_Write], tensors: Sequence[Tensor]) -> None:
    for write in reversed(writes):
        write.write(tensors, write.old)
