"""Loops that stay loops when they are traced, so that a body is compiled only once."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from trl_agents import random
from trl_agents._base.errors import InputError
from trl_agents._jit import backends
from trl_agents._jit.loops import loop_gradients, loop_operator
from trl_agents._jit.trace import graphs, tracing
from trl_agents._torch import context, tables, tree
from trl_agents._torch.randomness import KeyedRandomness

Carry = TypeVar("Carry")

_NOUN = "The carry of a scan"


def scan(
    f: Callable[[Carry, Any], tuple[Carry, object]],
    init: Carry,
    xs: object = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Carry, Any]:
    """Run `carry, y = f(carry, x)` for each row of `xs`. Gives the last carry, and the stacked `y`.

    As in JAX, `f` is traced once, so it must be pure. It may close over tensors, and contain more
    scans. What it writes into a large tensor of the carry with `index_put`, as a replay does, is
    written in place. Under `ta.jit` it runs on that backend, and otherwise as a traced graph. If it
    can't be traced, it runs as a Python loop. Gradients pass through it: under `ta.jit` and in a
    loss by a second loop, and elsewhere by running it in Python.

    Example:
        >>> ta.scan(lambda total, x: (total + x, total), 0, torch.tensor([1, 2, 3]))
        (tensor(6), tensor([0, 1, 3]))

    Args:
        init: A nest of tensors and numbers, whose structure, shapes and types `f` must keep.
        xs: A nest of tensors with one leading axis, or None.
        length: The number of steps. Needed if there is no `xs`.
        reverse: Go from the last row to the first.
    """
    length = _length(tree.flatten(xs, numbers=True)[0], length)
    if keyed := KeyedRandomness.active():
        return _with_keyed_draws(f, init, xs, random.split(keyed.next_key(), length), reverse)
    return unkeyed_scan(f, init, xs, length, reverse)


def _with_keyed_draws(
    f: Callable[..., object], init: Carry, xs: object, keys: random.Key, reverse: bool
) -> tuple[Carry, object]:
    """Inside a loss or an environment, torch's draws come from a key. Each step needs its own."""

    def step(carry: Carry, row: tuple[object, random.Key]) -> object:
        with KeyedRandomness(row[1]):
            return f(carry, row[0])

    return unkeyed_scan(step, init, (xs, keys), len(keys), reverse)


def unkeyed_scan(
    f: Callable[..., object], init: Carry, xs: object, length: int, reverse: bool = False
) -> tuple[Carry, Any]:
    """For a function that draws nothing. It takes no key, so later draws are as without it."""
    rows, structure = tree.flatten(xs, numbers=True)
    rows = [leaf.flip(0) for leaf in rows] if reverse else rows
    body = _Body(f, init, structure.resized(lambda size: size[1:]))
    carry, stacks = _run(body, rows, length, None)
    stacks = [leaf.flip(0) for leaf in stacks] if reverse else stacks
    return carry, tree.unflatten(stacks, body.y.resized(lambda size: (length, *size)))


def repeat(f: Callable[[Carry], Carry], init: Carry, count: Tensor) -> Carry:
    """Apply `f` as often as the tensor `count` says. Work that isn't due isn't done."""
    body = _Body(lambda carry, _: (f(carry), None), init, tree.flatten(None)[1])
    return _run(body, [], 0, count)[0]


class _Body:
    """A loop's function, from the flat carry and row to the flat carry and `y`."""

    y: tree.Structure

    def __init__(self, f: Callable[..., object], init: object, row: tree.Structure) -> None:
        self._f, self._row = f, row
        self.first, self.carry = tree.flatten(init, numbers=True)
        self._template = tree.Template(self.first, self.carry, _NOUN)
        # A Python number has no type of its own, so it takes that which `f` gives it.
        constants = tree.flatten(init)[1].constants().items()
        self._untyped = {path: x for path, x in constants if isinstance(x, int | float)}

    def __call__(self, *leaves: Tensor) -> list[Tensor]:
        size = len(self.first)
        carry, row = tree.unflatten(leaves, self.carry), tree.unflatten(leaves[size:], self._row)
        result = self._f(carry, row)
        if not isinstance(result, tuple) or len(result) != 2:
            raise InputError(
                f"scan's function must return (carry, y), not {type(result).__name__}."
            )
        after = self._template.leaves_of(result[0], self._untyped)
        pairs = zip(self._template.layouts.items(), after, strict=True)
        if changed := {path: new.dtype for (path, old), new in pairs if old.dtype != new.dtype}:
            raise _RetypedError(changed)
        ys, self.y = tree.flatten(result[1], numbers=True)
        if found := self.y.first_object() or self.carry.first_object(self.carry):
            raise InputError(f"scan's function can't return {found}. {tree.ADVICE}")
        return after + ys

    def retype(self, dtypes: dict[tree.Path, torch.dtype]) -> None:
        for position, path in enumerate(self.carry.paths()):
            if path in dtypes:
                number = self._untyped.pop(path)
                if dtypes[path].is_floating_point or not isinstance(number, float):
                    self.first[position] = torch.tensor(number, dtype=dtypes[path])
        self._template = tree.Template(self.first, self.carry, _NOUN)


class _RetypedError(InputError):
    """A number in the carry came back as another type, and the loop must start again with that.

    As an `InputError` it passes through a trace as it is.
    """


def _run(
    body: _Body, rows: list[Tensor], length: int, count: Tensor | None
) -> tuple[Any, list[Tensor]]:
    try:
        results = _as_graph(body, rows, length, count)
        if results is None and count is None:
            results = _scan_in_python(body, rows, length)
        elif results is None:
            results = body.first
            for _ in range(int(count)):  # type: ignore[arg-type]
                results = body(*results)
    except _RetypedError as change:
        body.retype(*change.args)
        return _run(body, rows, length, count)
    return tree.unflatten(results, body.carry), results[len(body.first) :]


def _as_graph(
    body: _Body, rows: list[Tensor], length: int, count: Tensor | None
) -> list[Tensor] | None:
    """None if the loop is to run in Python. One without steps has only a graph to give shapes."""

    def trace() -> graphs.Graph:
        row = [leaf.new_empty(leaf.shape[1:]) for leaf in rows]
        return tracing.trace_closure(body, [*body.first, *row])

    if length == 0 and count is None:
        return loop_operator.apply(trace(), body.first, rows, length, count)
    traced, mapped = context.in_trace(), context.in_transform()
    if backends.current_backend() == "eager" and not (traced or mapped):
        return None
    differentiated = context.is_differentiated([*body.first, *rows])
    if differentiated and not loop_gradients.is_possible([]):
        return None
    try:
        graph = trace()
    except graphs.TraceError:
        if traced and not mapped:  # unrolled, it would fail in the same way
            raise
        return None
    if mapped and graphs.draws(graph.module):  # each row needs its own
        return None
    # A trace gives no gradients for the weights of a module that it merely closes over.
    captured = [x for x in graph.constants if not traced or context.is_fake(context.layers(x)[-1])]
    if not (differentiated or context.is_differentiated(captured)):
        return loop_operator.apply(graph, body.first, rows, length, count)
    weights = [x for x in captured if x.requires_grad]
    if count is not None or not loop_gradients.is_possible(weights):
        return None
    outputs = [node.meta["val"] for node in graphs.results(graph.module)]
    try:
        return loop_gradients.scan(body, outputs, body.first, rows, weights, length)
    except graphs.TraceError:  # it has no derivative by some carry, which may not be asked for
        return None


def _scan_in_python(body: _Body, rows: list[Tensor], length: int) -> list[Tensor]:
    """It works on copies, as a trace does, so that `carry += x` changes nothing of the caller's."""
    with tables.eager_loop():
        carry, ys = list(map(tables.loops_copy, body.first)), []
        for index in range(length):
            results = body(*carry, *(tables.loops_copy(leaf[index]) for leaf in rows))
            # What came back as it was is a copy already, but a backward pass may need its values.
            pairs, may_stay = zip(carry, results, strict=False), not torch.is_grad_enabled()
            carry = [x if x is old and may_stay else tables.loops_copy(x) for old, x in pairs]
            ys.append([y.clone() for y in results[len(carry) :]])
    return carry + [torch.stack(column) for column in zip(*ys, strict=True)]


def _length(rows: list[Tensor], length: int | None) -> int:
    if length is not None and (not hasattr(length, "__index__") or length < 0):
        raise InputError(f"The length of a scan is a whole number from 0, not {length!r}.")
    if any(not leaf.ndim for leaf in rows):
        raise InputError("Each tensor in scan's xs needs a leading axis.")
    lengths = {len(leaf) for leaf in rows} | (set() if length is None else {operator.index(length)})
    if len(lengths) != 1:
        found = f"these disagree: {sorted(lengths)}" if lengths else "got neither"
        raise InputError(f"scan takes its number of steps from xs or length, but {found}.")
    return lengths.pop()
