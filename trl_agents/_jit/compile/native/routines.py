"""Machine code that is tied to its memory, and the loops of `loops.cpp` around it."""

import abc
import array
import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trl_agents._jit.compile.native import building
from trl_agents._jit.compile.native.custom import TWINS

Library = ctypes.PyDLL
Pairs = Sequence[tuple[Tensor, Tensor]]


class Repeating(abc.ABC):
    """A call that has its own loop."""

    @abc.abstractmethod
    def __call__(self, times: int = 1, seconds: float = math.inf) -> int:
        """Run it that often, or stop once `seconds` are over. Gives how often it ran."""


class Routine(Repeating):
    """A function in C with its arguments. It keeps alive the memory that they point to."""

    def __init__(self, function: int, *arguments: "int | Tensor | Routine") -> None:
        self._arguments, self._run = arguments, _entry()
        self._words = array.array("q", [function, *map(_word, arguments)])
        self.address = self._words.buffer_info()[0]

    def __call__(self, times: int = 1, seconds: float = math.inf) -> int:
        return self._run(self.address, times, seconds)


class OnCopies(Routine):
    """A routine on copies, which are made once for all its repeats, and then written back.

    Args:
        pairs: Each copy, and its original.
    """

    def __init__(self, body: Callable[[], object], pairs: Pairs) -> None:
        assert isinstance(body, Routine)
        self._parts = _copying(pairs), body, _copying([pair[::-1] for pair in pairs])
        super().__init__(_loop("sequence"), len(self._parts), *self._parts)

    def __call__(self, times: int = 1, seconds: float = math.inf) -> int:
        load, body, store = self._parts
        load()
        try:
            return body(times, seconds)
        finally:
            store()


class Either(Routine):
    """`routine` once `flag` is set, and until then a function of Python's."""

    def __init__(self, flag: Tensor, routine: Routine, function: Callable[[], object]) -> None:
        self._function = function
        super().__init__(_loop("either"), flag, routine, id(function))


class Segment:
    """The library that `source_of` is built into."""

    def __init__(self, library: Library) -> None:
        self._function = _address(library.segment)
        self.scratch_bytes = ctypes.c_int64.in_dll(library, "scratch_bytes").value
        needs = (ctypes.c_char_p.in_dll(library, "needs").value or b"").decode().split()
        self._routines = [
            _address(TWINS[x]()) if x in TWINS else _shipped(*x.split(".")) for x in needs
        ]

    def on(self, tensors: Sequence[Tensor], scratch: Tensor) -> Routine:
        return Routine(self._function, *tensors, scratch, *self._routines)


class Copies:
    scratch_bytes = 0

    def on(self, tensors: Sequence[Tensor], scratch: Tensor) -> Routine:
        return _copying(list(zip(tensors[::2], tensors[1::2], strict=True)))


def _copying(pairs: Pairs) -> Routine:
    return sequence([Routine(_loop("copy"), *pair, pair[0].nbytes) for pair in pairs])


def sequence(routines: Sequence[Routine]) -> Routine:
    return Routine(_loop("sequence"), len(routines), *routines)


def scan(body: Routine, length: int, sources: Pairs, sinks: Pairs) -> Routine:
    rows = (word for row, table in [*sources, *sinks] for word in (row, table, row.nbytes))
    return Routine(_loop("scan"), body, length, len(sources), len(sinks), *rows)


def counted(body: Routine, count: Tensor, carry: Sequence[Tensor]) -> Routine:
    assert count.dtype == torch.int64
    if not (members := count.numel()):
        return sequence([])
    parts = (word for tensor in carry for word in (tensor, tensor.nbytes // members))
    return Routine(_loop("counted"), body, count, members, len(carry), *parts)


def _word(argument: int | Tensor | Routine) -> int:
    if isinstance(argument, Tensor):
        return argument.data_ptr()
    return argument if isinstance(argument, int) else argument.address


@functools.cache
def _entry() -> Callable[[int, int, float], int]:
    run = building.shipped("loops").result().run
    run.argtypes, run.restype = (ctypes.c_int64, ctypes.c_int64, ctypes.c_double), ctypes.c_int64
    return run


@functools.cache
def _shipped(file: str, name: str) -> int:
    return _address(building.shipped(file).result()[name])


_loop = functools.partial(_shipped, "loops")


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
