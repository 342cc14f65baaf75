"""Refuses the trace of a function that changes Python state, which a graph would freeze."""

import enum
import functools
import hashlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from trl_agents._jit.trace import graphs
from trl_agents._jit.trace.graphs import FlatFunction, Graph, HiddenStateError
from trl_agents._python_state.holders import ABSENT
from trl_agents._python_state.reach import MAKERS, Reach
from trl_agents._python_state.snapshot import (
    Change,
    Snapshot,
    changing,
    frozen_draws,
    is_real,
    same,
    unrecorded,
)

Tracer = Callable[[FlatFunction], Graph]

_OF_A_TYPE = ("aten.new_", "aten.zeros_like", "aten.ones_like", "aten.full_like")


class Source(enum.IntEnum):
    LITERAL = 0
    FIXED = 1  # captured tensors that aren't weights, or the shape and type of a tensor
    VARYING = 2


class Formula(NamedTuple):
    """A hash of how a value is computed, and from what."""

    digest: str
    source: Source


def guarded(function: FlatFunction, trace: Tracer) -> Graph:
    """`trace(function)`, unless its calls depend on each other. A failure leaves no mark."""
    snapshot, keeps = Snapshot(function), False
    reach = snapshot.reach
    if problem := snapshot.unwatchable():  # before the trace, as these can't be put back
        raise HiddenStateError(problem)
    unseen = [name for name in reach.imports if name not in sys.modules]
    settled: list[Change] = []

    def afresh(*inputs: Tensor) -> Sequence[Tensor]:
        snapshot.undo()  # a trace may start again
        return function(*inputs)

    try:
        graph = trace(afresh)
        if problem := snapshot.hidden_state(with_places=False):
            raise HiddenStateError(problem)
        makers = sorted({x.__name__ for x in MAKERS} & (reach.attributes | reach.globals))
        if snapshot.changes() or makers:
            problem = snapshot.hidden_state() or frozen_draws(f"a new {makers[0]}")
            once = _made_once(afresh, function, snapshot, graph, trace)
            if once is None:
                raise HiddenStateError(problem)
            made, settled = once
            keeps = not made  # as after an eager call, but a trace's tensors can't stay
    except HiddenStateError:
        if written := snapshot.written():  # which the trace itself has no name for
            raise HiddenStateError(changing(written[0])) from None
        raise
    finally:
        snapshot.undo(only_caches=keeps)
    for change in settled:
        change.group.holder[change.key] = change.new
    # The state of a module that the trace has only just imported is in no snapshot.
    is_new = settled or any(name in sys.modules for name in unseen)
    return guarded(function, trace) if is_new else graph


def formulas(graph: Graph) -> list[str]:
    """A hash of how each result is computed. Constants count by their values."""
    found = _formulas(graph)
    return [found[node].digest for node in graphs.results(graph.module)]


def _formulas(graph: Graph, captured: Sequence[Tensor] = ()) -> dict[fx.Node, Formula]:
    inputs = graphs.placeholders(graph.module)
    found = {node: Formula(str(k), Source.VARYING) for k, node in enumerate(inputs)}
    for node, value in graphs.by_placeholder(graph.module, graph.constants).items():
        source = Source.FIXED if is_real(value) and not value.requires_grad else Source.VARYING
        is_captured = any(value is x for x in captured)
        found[node] = Formula(_digest(value), source if is_captured else Source.LITERAL)
    for node in graph.module.graph.nodes:
        if node.op == "call_function":
            arguments = fx.node.map_arg((node.args, node.kwargs), lambda x: found[x].digest)
            digest = hashlib.sha256(f"{node.target} {arguments}".encode()).hexdigest()
            source = max((found[x].source for x in node.all_input_nodes), default=Source.LITERAL)
            if str(node.target).startswith(_OF_A_TYPE):
                source = min(source, Source.FIXED)
            found[node] = Formula(digest, Source.VARYING if graphs.is_random(node) else source)
    return found


def _made_once(
    afresh: FlatFunction, function: FlatFunction, snapshot: Snapshot, graph: Graph, trace: Tracer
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
        made[:] = _fakes_in([change.new for change in first])
        between, versions = Snapshot(function), [x._version for x in made]
        outputs = function(*inputs)
        again[:] = [x for x in between.changes() if not same(x.old, x.new, (tuple, list))]
        again.extend(between.written() + between.drawn())
        again.extend(x for x, version in zip(made, versions, strict=True) if x._version != version)
        return [*outputs, *made]

    snapshot.undo()
    second, expected = trace(twice), formulas(graph)
    found, results = _formulas(second, captured=graph.constants), graphs.results(second.module)
    nodes = dict(zip(map(id, made), results[len(expected) :], strict=True))
    source = max((found[x].source for x in nodes.values()), default=Source.LITERAL)
    is_same = [found[x].digest for x in results[: len(expected)]] == expected
    if again or not is_same or source is Source.VARYING:
        return None
    if source is Source.LITERAL:
        return made, []
    is_plain = all(isinstance(x.group.holder, dict) and x.new is not ABSENT for x in first)
    if not is_plain or _fakes_in([x.new for x in first if id(x.new) not in nodes]):
        return None
    constants = graphs.by_placeholder(second.module, second.constants)

    @functools.cache
    def real(node: fx.Node) -> Any:
        if node in constants:
            return constants[node].to(node.meta["val"].device)
        if found[node].source is Source.VARYING:  # only its type is used
            return graphs.empty_like(node)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), real)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    with unrecorded():
        values = {key: real(node) for key, node in nodes.items()}
    memory = {x.untyped_storage().data_ptr() for x in graph.constants if is_real(x)}
    if any(x.untyped_storage().data_ptr() in memory for x in values.values()):
        return None  # a graph doesn't tell a view from a copy
    return made, [x._replace(new=values.get(id(x.new), x.new)) for x in first]


def _fakes_in(values: list[object]) -> list[Tensor]:
    leaves = (x for x, _, _ in Reach(values, everything=True).leaves)
    return list({id(x): x for x in leaves if isinstance(x, Tensor) and not is_real(x)}.values())


def _digest(constant: Tensor) -> str:
    if not is_real(constant):
        return f"the tensor {id(constant)}"
    with unrecorded():
        dense = torch.empty(constant.shape, dtype=constant.dtype).copy_(constant)
        numbers = dense.view(-1).view(torch.uint8).numpy()
    return f"{constant.shape} {constant.dtype} {hashlib.sha256(numbers.data).hexdigest()}"
