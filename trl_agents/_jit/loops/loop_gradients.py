"""The backward pass of a scan inside a trace: a second loop, from the last step to the first.

One step is traced along with its gradient. The first loop stacks the carries and the results of
products, and the second works the cheap rest out again from those.

Like autograd, it leaves out what no gradient reaches. One of 0 wouldn't do in its place: times an
infinite derivative, that is NaN.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from trl_agents._jit.loops import loop_operator
from trl_agents._jit.trace import graphs, tracing
from trl_agents._jit.trace.aliasing import reached
from trl_agents._jit.trace.graphs import is_loop, is_random
from trl_agents._torch import context, private

aten = torch.ops.aten

_COSTLY = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.convolution.default)


def is_possible(weights: list[Tensor]) -> bool:
    """Whether a scan that starts now, and closes over `weights`, can have such a pass."""
    forward_mode = private.in_forward_mode()
    if not context.in_trace() or context.in_transform() or tracing.unrolls() or forward_mode:
        return False
    return not _derive_from_one_another(weights)


def scan(
    step: graphs.FlatFunction,
    outputs: Sequence[Tensor],
    carry: list[Tensor],
    rows: list[Tensor],
    weights: list[Tensor],
    length: int,
) -> list[Tensor]:
    """The last carry, then the stacked values. `outputs` are like those of one step."""
    passes = _Passes(step, outputs, carry, rows, weights, length)
    return list(_Scan.apply(passes, *carry, *rows, *weights))


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: "_Passes", *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.passes = passes
        ctx.set_materialize_grads(False)
        results, ctx.stacks = passes.forward()
        ctx.mark_non_differentiable(*(x for x in results if not x.is_floating_point()))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise tracing.Unroll
        return None, *ctx.passes.backward(ctx.stacks, grads)


class _Passes:
    """Both loops, cut from one graph of a step and its gradient."""

    def __init__(
        self,
        step: graphs.FlatFunction,
        outputs: Sequence[Tensor],
        carry: list[Tensor],
        rows: list[Tensor],
        weights: list[Tensor],
        length: int,
    ) -> None:
        self._carry, self._rows, self._weights, self._length = carry, rows, weights, length
        row = [x.new_empty(x.shape[1:]) for x in rows]
        # Positions, among the step's inputs and its outputs, of those that have gradients.
        self._sources = [k for k, x in enumerate([*carry, *row]) if _has_grad(k, x, carry, rows)]
        self._seeded = [k for k, x in enumerate(outputs) if x.is_floating_point()]
        self._carried = sum(k < len(carry) for k in self._sources)
        self._outputs, given = len(outputs), len(carry) + len(rows)
        seeds = [outputs[k] for k in self._seeded]
        unused: list[bool] = []
        joint = tracing.trace_closure(self._with_gradients(step, unused), [*carry, *row, *seeds])

        self._graph = graph = joint.module.graph
        nodes, results = graphs.placeholders(joint.module), graphs.results(joint.module)
        inputs, self._seeds = nodes[:given], nodes[given : given + len(seeds)]
        self._constants = dict(zip(nodes[given + len(seeds) :], joint.placed(), strict=True))
        values, grads = results[: len(outputs)], results[len(outputs) :]
        self._unused = set(itertools.compress(grads, unused))
        self._of_inputs, self._of_weights = (
            grads[: len(self._sources)],
            grads[len(self._sources) :],
        )
        self._summed = [node for node in self._of_weights if not _factors(node)]
        self._sides = [(node, side) for node in self._of_weights for side, _ in _factors(node)]

        varying = reached(graph, [*inputs, *filter(is_random, graph.nodes)])
        varying -= reached(graph, self._seeds)
        kept = {*inputs[: len(carry)], *filter(_is_worth_keeping, varying)}
        read = _needed(graph, [*self._of_inputs, *self._summed, *(x for _, x in self._sides)], kept)
        stacked = [node for node in graph.nodes if node in kept and node in read]
        self._given = [*self._seeds, *stacked, *inputs[len(carry) :]]

        def forward_step(*leaves: Tensor) -> list[Tensor]:
            known = self._constants | dict(zip(inputs, leaves, strict=True))
            return _evaluated(graph, known, [*values, *stacked])

        with torch.no_grad():
            self._forward = tracing.trace_closure(forward_step, [*carry, *row])

    def forward(self) -> tuple[list[Tensor], list[Tensor]]:
        """The results, and what `backward` needs."""
        found = loop_operator.apply(self._forward, self._carry, self._rows, self._length, None)
        return [x.clone() for x in found[: self._outputs]], found[self._outputs :]

    def backward(self, stacks: list[Tensor], grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradients of the carry, the rows and the weights."""
        seeds = [grads[k] for k in self._seeded]
        idle = list(self._idle(tuple(x is not None for x in seeds)))
        carry, stacked = self._backward_loops(stacks, seeds, idle)
        totals, of_carry = iter(carry), iter(carry[len(self._summed) :])
        never = frozenset.intersection(*idle)
        gradients: list[Tensor | None] = [None] * (len(self._carry) + len(self._rows))
        for k, node in zip(self._sources, self._of_inputs, strict=True):
            carried = k < len(self._carry)
            grad = next(of_carry) if carried else next(stacked).flip(0)
            gradients[k] = None if node in (idle[-1] if carried else never) else grad
        for node in self._of_weights:
            if factors := _factors(node):
                left, right = (next(stacked).mT if flag else next(stacked) for _, flag in factors)
                grad = left.mT.flatten(0, 1).T @ right.flatten(0, 1)
            else:
                grad = next(totals)
            gradients.append(None if node in never else grad)
        return gradients

    def _backward_loops(
        self, stacks: list[Tensor], seeds: list[Tensor | None], idle: list[frozenset[fx.Node]]
    ) -> tuple[list[Tensor], Iterator[Tensor]]:
        """A loop for each run of steps that leave out the same work. Most scans have one."""
        leading = [()] * self._carried + [(self._length,)] * (len(seeds) - self._carried)
        filled = [
            _zeros(node, *axes) if seed is None else seed
            for node, axes, seed in zip(self._seeds, leading, seeds, strict=True)
        ]
        carry = [*map(_zeros, self._summed), *filled[: self._carried]]
        rows = [x.flip(0) for x in (*filled[self._carried :], *stacks, *self._rows)]
        sums = self._graph.find_nodes(op="call_function", target=aten.add.Tensor)
        zero_anyway = {*self._seeds, *(x for x in sums if {*x.args} <= {*self._seeds})}
        start, parts = 0, []
        for skipped, steps in itertools.groupby(nodes - zero_anyway for nodes in idle):
            count = len(list(steps))
            some = [x[start : start + count] for x in rows]
            ends = loop_operator.apply(self._backward_step(skipped), carry, some, count, None)
            carry, start = ends[: len(carry)], start + count
            parts.append(ends[len(carry) :])
        return carry, map(torch.cat, zip(*parts, strict=True))

    def _idle(self, live: tuple[bool, ...]) -> Iterator[frozenset[fx.Node]]:
        """For each step from the last, the nodes that no gradient reaches from the `live` seeds."""

        @functools.cache
        def idle(live: tuple[bool, ...]) -> frozenset[fx.Node]:
            busy = reached(self._graph, itertools.compress(self._seeds, live))
            found = reached(self._graph, self._seeds) - busy
            if any(is_loop(user) and user in busy for node in found for user in node.users):
                raise tracing.Unroll  # that inner loop was cut for all its seeds
            return frozenset(found | self._unused)

        for _ in range(self._length):
            yield (found := idle(live))
            carried = (node not in found for node in self._of_inputs[: self._carried])
            live = (*carried, *live[self._carried :])

    def _backward_step(self, idle: frozenset[fx.Node]) -> graphs.Graph:
        def step(*leaves: Tensor) -> list[Tensor]:
            sums, rest = leaves[: len(self._summed)], leaves[len(self._summed) :]
            known = {x: _zeros(x) for x in self._graph.nodes if x in idle and _is_tensor(x)}
            known |= self._constants | dict(zip(self._given, rest, strict=True))
            wanted = [*self._summed, *self._of_inputs, *(side for _, side in self._sides)]
            found = _evaluated(self._graph, known, wanted)
            for k, (node, side) in enumerate(self._sides, len(wanted) - len(self._sides)):
                found[k] = _zeros(side) if node in idle else found[k]
            return [*map(torch.add, sums, found), *found[len(sums) :]]

        return tracing.trace_closure(step, [x.meta["val"] for x in (*self._summed, *self._given)])

    def _with_gradients(self, step: graphs.FlatFunction, unused: list[bool]) -> graphs.FlatFunction:
        given = len(self._carry) + len(self._rows)

        def joint(*leaves: Tensor) -> list[Tensor]:
            inputs = [x.detach() for x in leaves[:given]]
            sources = [inputs[k].requires_grad_() for k in self._sources] + self._weights
            outputs = step(*(x.clone() for x in inputs))  # which it may change in place
            seeds = dict(zip(self._seeded, leaves[given:], strict=True))
            live = [k for k in seeds if outputs[k].requires_grad]
            grads = torch.autograd.grad(
                [outputs[k] for k in live], sources, [seeds[k] for k in live], allow_unused=True
            )
            unused[:] = [grad is None for grad in grads]
            pairs = zip(sources, grads, strict=True)
            return [*outputs, *(torch.zeros_like(x) if g is None else g for x, g in pairs)]

        return joint


def _has_grad(position: int, value: Tensor, carry: list[Tensor], rows: list[Tensor]) -> bool:
    """A carry that starts without a gradient may take one on."""
    if position < len(carry):
        return value.is_floating_point()
    return rows[position - len(carry)].requires_grad


def _factors(node: fx.Node) -> list[tuple[fx.Node, bool]]:
    """The two sides of a weight's gradient, if it is a product, and whether each is transposed.

    One product over all steps is much faster than a thin one for each.
    """
    source, turned = _untransposed(node)
    if source.target is not aten.mm.default:
        return []
    sides = [_untransposed(side) for side in source.args]  # type: ignore[arg-type]
    return [(side, not flag) for side, flag in reversed(sides)] if turned else sides


def _untransposed(node: fx.Node) -> tuple[fx.Node, bool]:
    turned = False
    while node.target is aten.t.default:
        node, turned = node.all_input_nodes[0], not turned
    return node, turned


def _is_worth_keeping(node: fx.Node) -> bool:
    """A draw must be kept, as it would come out otherwise the second time."""
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    costly = maker.target in _COSTLY or is_loop(maker) or is_random(maker)
    return costly and _is_tensor(node)


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


def _zeros(node: fx.Node, *leading: int) -> Tensor:
    like = node.meta["val"]
    return torch.zeros((*leading, *like.shape), dtype=like.dtype, device=like.device)


def _needed(graph: fx.Graph, wanted: Iterable[fx.Node], known: Iterable[fx.Node]) -> set[fx.Node]:
    found, known = set(wanted), set(known)
    for node in reversed(graph.nodes):
        if node in found and node not in known:
            found.update(node.all_input_nodes)
    return found


def _evaluated(
    graph: fx.Graph, known: Mapping[fx.Node, Tensor], wanted: list[fx.Node]
) -> list[Tensor]:
    values, missing = dict(known), _needed(graph, wanted, known) - known.keys()
    for node in (node for node in graph.nodes if node in missing):
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = node.target(*args, **kwargs)
    return [values[node] for node in wanted]


def _derive_from_one_another(weights: list[Tensor]) -> bool:
    """Then the way from one to the other would count inside the loop, and again after it."""
    nodes = {torch.autograd.graph.get_gradient_edge(weight).node for weight in weights}
    seen, pending = set(), list(nodes)
    while pending:
        for parent, _ in pending.pop().next_functions:
            if parent in nodes:
                return True
            if parent is not None and parent not in seen:
                seen.add(parent)
                pending.append(parent)
    return False
