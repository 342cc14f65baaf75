"""What a kernel's graph would write, and whether rounding explains machine code's other values.

A tie, or a gradient near 0, turns one rounding into a large difference. So the graph is run again
with a little noise on every value, and machine code may differ by as much as that does.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from trl_agents._jit.compile.calls import Call
from trl_agents._jit.trace import aliasing, graphs

aten = torch.ops.aten

_WRITES = (aten.copy_.default, aten.index_put_.default)
_NOISE = {torch.float64: 2**-46, torch.float32: 2**-17, torch.float16: 2**-9, torch.bfloat16: 2**-6}
_TRIALS = 32  # each tips a tie with even odds
_MARGIN = 4
_LARGEST_SHAKEN = (
    2**22
)  # numbers. A larger input is a table, whose rows get noise when they are read.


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


def first_difference(module: fx.GraphModule, run: Call, tensors: Sequence[Tensor]) -> int | None:
    """Call `run`. If it gets one of `tensors` wrong, give its position, and put all right."""
    writes = _Traced(module, tensors).writes()
    run()
    found = [write.read(tensors) for write in writes]
    errors = {k: _distance(found[k], write.new) for k, write in enumerate(writes)}
    errors = {k: error for k, error in errors.items() if error > _rounding(writes[k].new)}
    if not errors:
        return None
    _restore(writes, tensors)
    for trial in range(_TRIALS):
        try:
            shaken = _Traced(module, tensors, torch.Generator().manual_seed(trial)).writes()
        except (RuntimeError, IndexError):  # the noise has tipped an index out of range
            continue
        errors = {k: x for k, x in errors.items() if x > _MARGIN * _spread(shaken[k], writes[k])}
        if not errors:
            break
    for write, value in zip(writes, found, strict=True):
        write.write(tensors, write.new if errors else value)
    return writes[min(errors)].position if errors else None


def is_repeatable(module: fx.GraphModule) -> bool:
    """Whether a second call would change nothing, as it reads nothing that it writes."""
    return all(
        node.args[3:] != (True,)  # which adds to the rows
        and len(node.all_input_nodes[0].users) == 1
        and all(user.target in _WRITES for user in node.users)
        for node in module.graph.nodes
        if node.target in _WRITES
    )


class _Traced(fx.Interpreter):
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
            return _shaken(value, self._noise, _roundings(node))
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
    return node.meta["val"].numel() > _LARGEST_SHAKEN or any(x.args[0] is node for x in puts)


def _roundings(node: fx.Node) -> float:
    """How much more noise it gets. In a long sum of equal numbers, the errors all go one way."""
    if torch.Tag.reduction not in getattr(node.target, "tags", ()):
        return 1
    terms, sums = (getattr(x.meta["val"], "nbytes", 1) for x in (node.all_input_nodes[0], node))
    return min(max(terms / max(sums, 1) / 128, 1), 512)


def _shaken(value: Any, generator: torch.Generator, factor: float) -> Any:
    if isinstance(value, tuple):
        return tuple(_shaken(x, generator, factor) for x in value)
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


def _spread(shaken: _Write, plain: _Write) -> float:
    pairs = zip(shaken.rows or (), plain.rows or (), strict=True)
    same_rows = all(a is None or torch.equal(a, b) for a, b in pairs)  # type: ignore[arg-type]
    return _distance(shaken.new, plain.new) if same_rows else math.inf


def _restore(writes: Sequence[_Write], tensors: Sequence[Tensor]) -> None:
    for write in reversed(writes):
        write.write(tensors, write.old)
