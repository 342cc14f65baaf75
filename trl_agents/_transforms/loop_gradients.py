"""The backward pass of a scan inside a trace: a second loop, from the last step to the first.

One step is traced along with its gradient. The first loop stacks the carries and the results of
products, and the second works the cheap rest out again from those.
"""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from trl_agents._transforms import loop_operator, tracing
from trl_agents._transforms.aliasing import reached
from trl_agents._transforms.simplify import is_loop, is_random

aten = torch.ops.aten

_COSTLY = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.convolution.default)


def is_possible(weights: list[Tensor]) -> bool:
    """Whether a scan that starts now, and closes over `weights`, can have such a pass."""
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    if not tracing.in_trace() or tracing.in_transform() or tracing.unrolls() or forward_mode:
        return False
    return not _derive_from_one_another(weights)


def scan(
    step: tracing.FlatFunction,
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
    def forward(context: Any, passes: "_Passes", *inputs: Tensor) -> tuple[Tensor, ...]:
        context.passes = passes
        results, context.stacks = passes.forward()
        context.mark_non_differentiable(*(x for x in results if not x.is_floating_point()))
        return tuple(results)

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise tracing.SecondDerivative
        return None, *context.passes.backward(context.stacks, slopes)


class _Passes:
    """Both loops. Their bodies are traced at once, since `backward` may run on another thread."""

    def __init__(
        self,
        step: tracing.FlatFunction,
        outputs: Sequence[Tensor],
        carry: list[Tensor],
        rows: list[Tensor],
        weights: list[Tensor],
        length: int,
    ) -> None:
        self._carry, self._rows, self._weights, self._length = carry, rows, weights, length
        row = [x.new_empty(x.shape[1:]) for x in rows]
        # Positions, among the step's inputs and its outputs, of those that have slopes.
        self._sloped = [k for k, x in enumerate([*carry, *row]) if _has_slope(k, x, carry, rows)]
        self._seeded = [k for k, x in enumerate(outputs) if x.is_floating_point()]
        self._outputs, given = len(outputs), len(carry) + len(rows)
        seeds = [outputs[k] for k in self._seeded]
        joint = tracing.trace_closure(self._with_gradients(step), [*carry, *row, *seeds])

        graph, nodes = joint.module.graph, tracing.placeholders(joint.module)
        inputs, of_seeds = nodes[:given], nodes[given : given + len(seeds)]
        constants = dict(zip(nodes[given + len(seeds) :], joint.placed(), strict=True))
        results = tracing.results(joint.module)
        values, slopes = results[: len(outputs)], results[len(outputs) :]
        of_inputs, of_weights = slopes[: len(self._sloped)], slopes[len(self._sloped) :]
        self._factors = [_factors(node) for node in of_weights]
        summed = [node for node, pair in zip(of_weights, self._factors, strict=True) if not pair]
        factors = [node for pair in self._factors if pair for node, _ in pair]

        backward = reached(graph, of_seeds)
        varying = reached(graph, [*inputs, *filter(is_random, graph.nodes)]) - backward
        kept = {*inputs[: len(carry)], *filter(_is_worth_keeping, varying)}
        read = _needed(graph, [*of_inputs, *summed, *factors], kept)
        stacked = [node for node in graph.nodes if node in kept and node in read]
        self._carried = sum(k < len(carry) for k in self._sloped)

        def forward_step(*leaves: Tensor) -> list[Tensor]:
            known = constants | dict(zip(inputs, leaves, strict=True))
            return _evaluated(graph, known, [*values, *stacked])

        def backward_step(*leaves: Tensor) -> list[Tensor]:
            sums, rest = leaves[: len(summed)], leaves[len(summed) :]
            known = dict(zip([*of_seeds, *stacked, *inputs[len(carry) :]], rest, strict=True))
            found = _evaluated(graph, constants | known, [*summed, *of_inputs, *factors])
            return [*map(torch.add, sums, found), *found[len(summed) :]]

        with torch.no_grad():
            self._forward = tracing.trace_closure(forward_step, [*carry, *row])
            sums, saved = ([node.meta["val"] for node in group] for group in (summed, stacked))
            self._backward = tracing.trace_closure(backward_step, [*sums, *seeds, *saved, *row])

    def forward(self) -> tuple[list[Tensor], list[Tensor]]:
        """The results, and what `backward` needs."""
        found = loop_operator.apply(self._forward, self._carry, self._rows, self._length, None)
        return [x.clone() for x in found[: self._outputs]], found[self._outputs :]

    def backward(self, stacks: list[Tensor], slopes: Sequence[Tensor]) -> list[Tensor | None]:
        """The gradients of the carry, the rows and the weights."""
        seeds = [slopes[k] for k in self._seeded]
        pairs = zip(self._weights, self._factors, strict=True)
        sums = [torch.zeros_like(weight) for weight, factors in pairs if not factors]
        carry = [*sums, *seeds[: self._carried]]
        rows = [x.flip(0) for x in (*seeds[self._carried :], *stacks, *self._rows)]
        found = iter(loop_operator.apply(self._backward, carry, rows, self._length, None))
        totals = iter([next(found) for _ in sums])
        gradients: list[Tensor | None] = [None] * (len(self._carry) + len(self._rows))
        for k in self._sloped:
            gradients[k] = next(found) if k < len(self._carry) else next(found).flip(0)
        for factors in self._factors:
            if not factors:
                gradients.append(next(totals))
                continue
            left, right = (next(found).mT if turned else next(found) for _, turned in factors)
            gradients.append(left.mT.flatten(0, 1).T @ right.flatten(0, 1))
        return gradients

    def _with_gradients(self, step: tracing.FlatFunction) -> tracing.FlatFunction:
        given = len(self._carry) + len(self._rows)

        def joint(*leaves: Tensor) -> list[Tensor]:
            inputs = [x.detach() for x in leaves[:given]]
            sources = [inputs[k].requires_grad_() for k in self._sloped] + self._weights
            outputs = step(*(x.clone() for x in inputs))  # which it may change in place
            seeds = dict(zip(self._seeded, leaves[given:], strict=True))
            live = [k for k in seeds if outputs[k].requires_grad]
            slopes = torch.autograd.grad(
                [outputs[k] for k in live], sources, [seeds[k] for k in live], allow_unused=True
            )
            pairs = zip(sources, slopes, strict=True)
            return [*outputs, *(torch.zeros_like(x) if g is None else g for x, g in pairs)]

        return joint


def _has_slope(position: int, value: Tensor, carry: list[Tensor], rows: list[Tensor]) -> bool:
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
    return costly and isinstance(node.meta.get("val"), Tensor)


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
