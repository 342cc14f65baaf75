"""Lets an operator that is written in Python have a twin in C, which machine code calls instead."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from trl_agents._jit.compile.native import building
from trl_agents._jit.compile.native.wrapper_calls import Direct, Operation
from trl_agents._torch.private import OpOverload

TWINS: dict[str, Callable[[], Any]] = {}


def in_machine_code(operator: OpOverload, load: Callable[[], Any]) -> None:
    """`load` gives the C function, each time that code which calls it is loaded.

    That takes an array of words: for each argument and then each result, a whole number as it is,
    or a contiguous tensor's address and size. It may throw.
    """
    TWINS[operator._name] = load


def built_library(text: str, flags: Sequence[str]) -> ctypes.CDLL:
    """From C++ and arguments for its compiler. It is cached."""
    return (
        building.cached((text, flags)) or building.library((text, flags), text, False, flags)
    ).result()


def as_twin(call: Operation) -> list[Direct]:
    """No calls, unless it has one."""
    given = [*call.arguments, *call.results]
    if call.operator._name not in TWINS or any(
        isinstance(x, Tensor) and not x.is_contiguous() for x in given
    ):
        return []
    words = [word for x in given for word in ((x, x.numel()) if isinstance(x, Tensor) else (x,))]
    return [Direct(call.operator._name, words)]
