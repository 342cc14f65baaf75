"""Refuses the trace of a function that changes Python state, which a graph would freeze."""

import enum
import functools
import hashlib
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, fx

from trl_agents._jit.trace.simplify import is_random
from trl_agents._python_state.code_names import Owner
from trl_agents._python_state.holders import ABSENT
from trl_agents._python_state.reach import MAKERS, STREAMS, Reach
from trl_agents._python_state.snapshot import Change, Snapshot, is_real, same, unrecorded

FlatFunction = Callable[..., Sequence[Tensor]]

_OF_A_TYPE = ("aten.new_", "aten.zeros_like", "aten.ones_like", "aten.full_like")
_KEEP = "Keep what changes in a buffer or in the state, and report numbers as metrics."
_READ = "Read it beforehand, and keep it in a tensor or pass it in."
_DRAW = "Draw with torch, or from the key with ta.random."


class Traced(Protocol):
    @property
    def module(self) -> fx.GraphModule: ...

    @property
    def constants(self) -> list[Tensor]: ...


G = TypeVar("G", bound=Traced)


class Source(enum.IntEnum):
    LITERAL = 0
    FIXED = 1  # captured tensors that aren't weights, or the shape and type of a tensor
    VARYING = 2


class Formula(NamedTuple):
    """A hash of how a value is computed, and from what."""

    digest: str
    source: Source


def guarded(
    function: FlatFunction, trace: Callable[[FlatFunction], G], error: type[Exception]
) -> G:
    """`trace(function)`, or `error` if its calls depend on each other. A failure leaves no mark."""
    snapshot, keeps = Snapshot(function), False
    reach = snapshot.reach
    for value, label, owner in reach.leaves:  # before the trace, as these can't be put back
        if owner is Owner.USER and isinstance(value, STREAMS):
            kind = "iterator" if isinstance(value, Iterator) else "queue"
            raise error(f"A trace would freeze what the {kind} '{label}' gives. {_KEEP}")
        if isinstance(value, random.SystemRandom):
            raise error(f"A trace would freeze the draws from the generator '{label}'. {_DRAW}")
    for what in reach.unwatchable:
        raise error(f"A trace would freeze {what}. {_READ}")
    unseen = [name for name in reach.imports if name not in sys.modules]
    settled: list[Change] = []

    def afresh(*inputs: Tensor) -> Sequence[Tensor]:
        snapshot.undo()  # a trace may start again
        return function(*inputs)

    try:
        graph = trace(afresh)
        if problem := hidden_state(snapshot, with_places=False):
            raise error(problem)
        makers = sorted({x.__name__ for x in MAKERS} & (reach.attributes | reach.globals))
        if snapshot.changes() or makers:
            problem = hidden_state(snapshot) or (
                f"A trace would freeze the draws from a new {makers[0]}. {_DRAW}"
            )
            once = _made_once(afresh, function, snapshot, graph, trace)
            if once is None:
                raise error(problem)
            made, settled = once
            keeps = not made  # as after an eager call, but a trace's tensors can't stay
    except error:
        if written := snapshot.written():  # which the trace itself has no name for
            raise error(_changing(written[0])) from None
        raise
    finally:
        snapshot.undo(only_caches=keeps)
    for change in settled:
        change.table.holder[change.key] = change.new
    # The state of a module that the trace has only just imported is in no snapshot.
    is_new = settled or any(name in sys.modules for name in unseen)
    return guarded(function, trace, error) if is_new else graph


def hidden_state(snapshot: Snapshot, with_places: bool = True) -> str | None:
    """What has changed since, and the way out."""
    if drawn := snapshot.drawn():
        return f"A trace would freeze the draws from {drawn[0]}. {_DRAW}"
    changed = snapshot.written() + [x.label for x in snapshot.changes() if with_places]
    if changed:
        return _changing(changed[0])
    return None


def _changing(label: str) -> str:
    return f"'{label}' is hidden state: it changes in a call, but not in a graph. {_KEEP}"


def formulas(graph: Traced) -> list[str]:
    """A hash of how each result is computed. Constants count by their values."""
    found = _formulas(graph)
    return [found[node].digest for node in _results(graph)]


def _formulas(graph: Traced, captured: Sequence[Tensor] = ()) -> dict[fx.Node, Formula]:
    nodes = graph.module.graph
    inputs = nodes.find_nodes(op="placeholder")
    found = {node: Formula(str(k), Source.VARYING) for k, node in enumerate(inputs)}
    for node, value in _constants(graph).items():
        source = Source.FIXED if is_real(value) and not value.requires_grad else Source.VARYING
        is_captured = any(value is x for x in captured)
        found[node] = Formula(_digest(value), source if is_captured else Source.LITERAL)
    for node in nodes.nodes:
        if node.op == "call_function":
            arguments = fx.node.map_arg((node.args, node.kwargs), lambda x: found[x].digest)
            digest = hashlib.sha256(f"{node.target} {arguments}".encode()).hexdigest()
            source = max((found[x].source for x in node.all_input_nodes), default=Source.LITERAL)
            if str(node.target).startswith(_OF_A_TYPE):
                source = min(source, Source.FIXED)
            found[node] = Formula(digest, Source.VARYING if is_random(node) else source)
    return found


def _made_once(
    afresh: FlatFunction,
    function: FlatFunction,
    snapshot: Snapshot,
    graph: G,
    trace: Callable[[FlatFunction], G],
) -> tuple[list[Tensor], list[Change]] | None:
    """The tensors of a constant that the first call makes lazily. None if it is more than that.

    So the second call must change nothing and compute the same, and what the first has kept must
    come from neither an input's values, a weight nor a draw. What isn't literal has to stay as the
    first call made it, so it comes with that call's changes, with real tensors.
    """
    made: list[Tensor] = []
    first: list[Change] = []
    again: list[object] = []

    def twice(*inputs: Tensor) -> list[Tensor]:
        afresh(*(x.clone() for x in inputs))
        first[:] = snapshot.changes()
        made[:] = _stand_ins([change.new for change in first])
        between, versions = Snapshot(function), [x._version for x in made]
        outputs = function(*inputs)
        again[:] = [x for x in between.changes() if not same(x.old, x.new, (tuple, list))]
        again.extend(between.written() + between.drawn())
        again.extend(x for x, version in zip(made, versions, strict=True) if x._version != version)
        return [*outputs, *made]

    snapshot.undo()
    second, expected = trace(twice), formulas(graph)
    found, results = _formulas(second, captured=graph.constants), _results(second)
    nodes = dict(zip(map(id, made), results[len(expected) :], strict=True))
    source = max((found[x].source for x in nodes.values()), default=Source.LITERAL)
    is_same = [found[x].digest for x in results[: len(expected)]] == expected
    if again or not is_same or source is Source.VARYING:
        return None
    if source is Source.LITERAL:
        return made, []
    is_plain = all(isinstance(x.table.holder, dict) and x.new is not ABSENT for x in first)
    if not is_plain or _stand_ins([x.new for x in first if id(x.new) not in nodes]):
        return None
    constants = _constants(second)

    @functools.cache
    def real(node: fx.Node) -> Any:
        like = node.meta.get("val")
        if node in constants:
            return constants[node].to(like.device)  # type: ignore[union-attr]
        if found[node].source is Source.VARYING:  # only its type is used
            return torch.empty(like.shape, dtype=like.dtype, device=like.device)  # type: ignore[union-attr]
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), real)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    with unrecorded():
        values = {key: real(node) for key, node in nodes.items()}
    memory = {x.untyped_storage().data_ptr() for x in graph.constants if is_real(x)}
    if any(x.untyped_storage().data_ptr() in memory for x in values.values()):
        return None  # a graph doesn't tell a view from a copy
    return made, [x._replace(new=values.get(id(x.new), x.new)) for x in first]


def _stand_ins(values: list[object]) -> list[Tensor]:
    leaves = (x for x, _, _ in Reach(values, everything=True).leaves)
    return list({id(x): x for x in leaves if isinstance(x, Tensor) and not is_real(x)}.values())


def _constants(graph: Traced) -> dict[fx.Node, Tensor]:
    inputs = graph.module.graph.find_nodes(op="placeholder")
    return dict(zip(reversed(inputs), reversed(graph.constants), strict=False))


def _results(graph: Traced) -> list[fx.Node]:
    return list(graph.module.graph.output_node().args[0])  # type: ignore[arg-type]


def _digest(constant: Tensor) -> str:
    if not is_real(constant):
        return f"the tensor {id(constant)}"
    with unrecorded():
        dense = torch.empty(constant.shape, dtype=constant.dtype).copy_(constant)
        numbers = dense.view(-1).view(torch.uint8).numpy()
    return f"{constant.shape} {constant.dtype} {hashlib.sha256(numbers.data).hexdigest()}"
