"""Runs torch's control flow operators, such as `torch.cond` and its `scan`, as plain Python.

Each hands its functions to Dynamo, where neither a key's draws nor a trace of ours can follow.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree

from trl_agents._transforms.captures import layers

Function = Callable[..., Any]
Tensors = Sequence[Tensor]

_WANTED = ContextVar("control flow in Python", default=False)
_LOCK = threading.Lock()
_stock: list[tuple[Function, Function]] = []  # what was in place, for each thread that is inside
_STOCK_CALL, _STOCK_COMPILE = HigherOrderOperator.__call__, torch.compile


@contextlib.contextmanager
def in_python() -> Iterator[None]:
    """Loops of a known length are unrolled. What depends on a value can't be traced."""
    if _WANTED.get():
        yield
        return
    with _LOCK:
        _stock.append((HigherOrderOperator.__call__, torch.compile))
        _install(_call, _compile)
    token = _WANTED.set(True)
    try:
        yield
    finally:
        _WANTED.reset(token)
        with _LOCK:
            _install(*_stock.pop())


def refusal(operator: HigherOrderOperator) -> NotImplementedError:
    return NotImplementedError(
        f"torch's higher-order operator {operator.name()} isn't supported: write it with plain "
        "operations"
    )


def _install(call: Function, compile: Function) -> None:
    HigherOrderOperator.__call__, torch.compile = call, compile  # type: ignore[method-assign]


def _compile(*args: Any, **kwargs: Any) -> object:
    by_operator = args and getattr(args[0], "__module__", "").startswith("torch._higher_order_ops")
    return args[0] if by_operator and _WANTED.get() else _STOCK_COMPILE(*args, **kwargs)


def _call(operator: HigherOrderOperator, /, *args: Any, **kwargs: Any) -> object:
    if _WANTED.get() and (plain := _PLAIN.get(operator.name())):
        return plain(*args)
    return _STOCK_CALL(operator, *args, **kwargs)


def _holds(condition: Tensor | bool, operator: str, instead: str) -> bool:
    if isinstance(condition, Tensor) and isinstance(layers(condition)[-1], FakeTensor):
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


_PLAIN: dict[str, Function] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "associative_scan": _associative_scan,
    "map_impl": _map,
}
