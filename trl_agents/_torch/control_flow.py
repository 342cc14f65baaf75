"""Runs torch's control flow operators, such as `torch.cond` and its `scan`, as plain Python.

Each hands its functions to Dynamo, where neither a key's draws nor a trace of ours can follow.
"""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trl_agents._torch.context import is_fake, layers
from trl_agents._torch.patches import Function, Patches
from trl_agents._torch.private import HigherOrderOperator, higher_order_utils, pytree

Tensors = Sequence[Tensor]

_PLAIN = Patches()


def in_python() -> contextlib.AbstractContextManager[None]:
    """Loops of a known length are unrolled. What depends on a value can't be traced."""
    return _PLAIN.applied()


def refusal(operator: HigherOrderOperator) -> NotImplementedError:
    return NotImplementedError(
        f"torch's higher-order operator {operator.name()} isn't supported: write it with plain "
        "operations"
    )


def _called(_: Function, function: Function, args: Sequence[object], kwargs: Any = None) -> object:
    return function(*args, **kwargs or {})


def _compiled(stock: Function, *args: Any, **kwargs: Any) -> object:
    operators = higher_order_utils.__package__
    by_operator = args and getattr(args[0], "__module__", "").startswith(operators)
    return args[0] if by_operator else stock(*args, **kwargs)


def _holds(condition: Tensor | bool, operator: str, instead: str) -> bool:
    if isinstance(condition, Tensor) and is_fake(layers(condition)[-1]):
        raise NotImplementedError(f"{operator} depends on a tensor's value: use {instead}")
    return bool(condition)


def _cond(condition: Tensor, if_true: Function, if_false: Function, operands: Tensors) -> object:
    return (if_true if _holds(condition, "torch.cond", "torch.where") else if_false)(*operands)


def _while_loop(goes_on: Function, body: Function, carry: Tensors, shared: Tensors) -> object:
    result = tuple(carry)
    while _holds(goes_on(*carry, *shared), "torch.while_loop", "ta.scan"):
        carry = pytree.tree_leaves(result := body(*carry, *shared))
    return result


def _scan(body: Function, carry: Tensors, xs: Tensors, shared: Tensors) -> object:
    ys = []
    for row in _rows(xs):
        carry, y = body(*pytree.tree_leaves(carry), *row, *shared)
        ys.append(y)
    return carry, _stacked(ys)


def _associative_scan(combine: Function, xs: Tensors, shared: Tensors) -> object:
    first, *rest = _rows(xs)
    totals = [pytree.tree_unflatten(first, pytree.tree_structure(combine(*first, *first, *shared)))]
    for row in rest:
        totals.append(combine(*pytree.tree_leaves(totals[-1]), *row, *shared))
    return _stacked(totals)


def _map(body: Function, xs: Tensors, shared: Tensors) -> object:
    return _stacked([body(*row, *shared) for row in _rows(xs)])


def _rows(xs: Tensors) -> list[Tensors]:
    if not len(xs[0]):
        raise NotImplementedError("torch's scan over no rows isn't supported: use ta.scan")
    return list(zip(*(x.unbind() for x in xs), strict=True))


def _stacked(nests: list[object]) -> object:
    return pytree.tree_map(lambda *xs: None if xs[0] is None else torch.stack(xs), *nests)


def _replace(name: str, plain: Function) -> None:
    def call(stock: Function, *args: object, **kwargs: object) -> object:
        return plain(*inspect.signature(stock).bind(*args, **kwargs).args[1:])

    _PLAIN.replace(type(getattr(torch.ops.higher_order, name)), "__call__", call)


_replace("cond", _cond)
_replace("while_loop", _while_loop)
_replace("scan", _scan)
_replace("associative_scan", _associative_scan)
_replace("map_impl", _map)
if hasattr(higher_order_utils, "_hop_compile_and_call"):
    _PLAIN.replace(higher_order_utils, "_hop_compile_and_call", _called)
else:  # in torch 2.11, each operator calls this itself
    _PLAIN.replace(torch, "compile", _compiled)
