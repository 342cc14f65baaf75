"""Refuses the trace of a function that changes Python state, which a graph would freeze."""

import hashlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, fx

from trl_agents._transforms.code_names import Owner
from trl_agents._transforms.reach import Reach
from trl_agents._transforms.simplify import is_random
from trl_agents._transforms.snapshot import Snapshot, is_real, unrecorded

FlatFunction = Callable[..., Sequence[Tensor]]

# A generator that is made in the call is in no snapshot, and without a seed it draws anew.
_MAKE_GENERATORS = {"default_rng", "RandomState", "Generator", "Random", "SystemRandom"}
_KEEP = "Keep what changes in a buffer or in the state, and report numbers as metrics."
_DRAW = "Draw with torch, or from the key with ta.random."


class Traced(Protocol):
    @property
    def module(self) -> fx.GraphModule: ...

    @property
    def constants(self) -> list[Tensor]: ...


G = TypeVar("G", bound=Traced)


class Formula(NamedTuple):
    """A hash of how a value is computed, and whether that is from literal numbers alone."""

    digest: str
    is_literal: bool


def guarded(
    function: FlatFunction, trace: Callable[[FlatFunction], G], error: type[Exception]
) -> G:
    """`trace(function)`, or `error` if its calls depend on each other. A failure leaves no mark."""
    snapshot, keeps = Snapshot(function), False
    reach = snapshot.reach
    for value, label, owner in reach.leaves:  # before the trace, as these can't be put back
        if owner is Owner.USER and isinstance(value, Iterator) and "next" in reach.globals:
            raise error(f"A trace would freeze what the iterator '{label}' gives. {_KEEP}")
        if isinstance(value, random.SystemRandom):
            raise error(f"A trace would freeze the draws from the generator '{label}'. {_DRAW}")

    def afresh(*inputs: Tensor) -> Sequence[Tensor]:
        snapshot.undo()  # a trace may start again
        return function(*inputs)

    try:
        graph = trace(afresh)
        if problem := hidden_state(snapshot, with_places=False):
            raise error(problem)
        makers = sorted(_MAKE_GENERATORS & (reach.attributes | reach.globals))
        if snapshot.changes() or makers:
            problem = hidden_state(snapshot) or (
                f"A trace would freeze the draws from a new {makers[0]}. {_DRAW}"
            )
            made = _made_once(afresh, function, snapshot, graph, trace)
            if made is None:
                raise error(problem)
            keeps = not made  # as after an eager call, but a trace's tensors can't stay
        return graph
    finally:
        snapshot.undo(only_caches=keeps)


def hidden_state(snapshot: Snapshot, with_places: bool = True) -> str | None:
    """What has changed since, and the way out."""
    if drawn := snapshot.drawn():
        return f"A trace would freeze the draws from {drawn[0]}. {_DRAW}"
    changed = snapshot.written() + [x.label for x in snapshot.changes() if with_places]
    if changed:
        return f"'{changed[0]}' is hidden state: it changes in a call, but not in a graph. {_KEEP}"
    return None


def formulas(graph: Traced, captured: Sequence[Tensor] = ()) -> list[Formula]:
    """For each result. Constants count by their values, and are literal unless `captured`."""
    nodes = graph.module.graph
    inputs = list(nodes.find_nodes(op="placeholder"))
    count = len(inputs) - len(graph.constants)
    found = {node: Formula(str(k), False) for k, node in enumerate(inputs[:count])}
    for node, value in zip(inputs[count:], graph.constants, strict=True):
        found[node] = Formula(_digest(value), all(value is not x for x in captured))
    for node in nodes.nodes:
        if node.op == "call_function":
            arguments = fx.node.map_arg((node.args, node.kwargs), lambda x: found[x].digest)
            digest = hashlib.sha256(f"{node.target} {arguments}".encode()).hexdigest()
            is_literal = all(found[x].is_literal for x in node.all_input_nodes)
            found[node] = Formula(digest, is_literal and not is_random(node))
    return [found[node] for node in nodes.output_node().args[0]]  # type: ignore[index,union-attr]


def _made_once(
    afresh: FlatFunction,
    function: FlatFunction,
    snapshot: Snapshot,
    graph: G,
    trace: Callable[[FlatFunction], G],
) -> list[Tensor] | None:
    """The tensors of a constant that the first call makes lazily. None if it is more than that.

    So the second call must change nothing and compute the same, and what the first has kept must
    come from neither an input, a captured tensor nor a draw.
    """
    made: list[Tensor] = []
    again: list[object] = []

    def twice(*inputs: Tensor) -> list[Tensor]:
        afresh(*(x.clone() for x in inputs))
        kept = Reach(*(change.new for change in snapshot.changes()), everything=True).leaves
        made[:] = [x for x, _, _ in kept if isinstance(x, Tensor) and not is_real(x)]
        between, versions = Snapshot(function), [x._version for x in made]
        outputs = function(*inputs)
        again[:] = between.changes() + between.written() + between.drawn()
        again.extend(x for x, version in zip(made, versions, strict=True) if x._version != version)
        return [*outputs, *made]

    snapshot.undo()
    second, expected = trace(twice), [x.digest for x in formulas(graph)]
    found = formulas(second, captured=graph.constants)
    is_same = [x.digest for x in found[: len(expected)]] == expected
    is_constant = all(x.is_literal for x in found[len(expected) :])
    return made if is_same and is_constant and not again else None


def _digest(constant: Tensor) -> str:
    if not is_real(constant):
        return f"the tensor {id(constant)}"
    with unrecorded():
        dense = torch.empty(constant.shape, dtype=constant.dtype).copy_(constant)
        numbers = dense.view(-1).view(torch.uint8).numpy()
    return f"{constant.shape} {constant.dtype} {hashlib.sha256(numbers.data).hexdigest()}"
