"""Runs a traced graph so that `torch.func` can differentiate it.

A graph has no `detach` left, so these are the derivatives of what it computes, as a finite
difference gives them: those of an update include the way through its own gradient.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from trl_agents._jit.trace import graphs
from trl_agents._jit.trace.graphs import BODIES
from trl_agents._torch import private
from trl_agents._torch.context import layers


def is_tracked(tensor: Tensor) -> bool:
    """Whether `torch.func.grad`, or one of its kin, tracks `tensor`."""
    return any(map(private.is_gradtrackingtensor, layers(tensor)))


def differentiably(graph: graphs.Graph, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    return _Differentiable(graph.module).run(*inputs, *graph.placed())


class _Differentiable(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> object:
        if target is torch.ops.trl_agents.loop.default:
            return _unrolled(args)
        if target is torch.ops.aten.sqrt.default:
            return _root(*args)
        return super().call_function(target, args, kwargs)


def _unrolled(arguments: Any) -> list[Tensor]:
    body, length, count, carry, rows, shared = arguments  # those of a `Loop`, as tensors
    values = []
    for index in range(length if count is None else int(count)):
        results = _Differentiable(BODIES[body]).run(*carry, *(x[index] for x in rows), *shared)
        carry = results[: len(carry)]
        values.append(results[len(carry) :])
    return [*carry, *map(torch.stack, zip(*values, strict=True))]


def _root(value: Tensor) -> Tensor:
    """Its derivative is 0 at 0, where Adam takes it for every weight that has had no gradient."""
    zero = value == 0
    return torch.where(zero, 0.0, torch.where(zero, 1.0, value).sqrt())
