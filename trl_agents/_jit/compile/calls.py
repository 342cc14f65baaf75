"""Joins calls on fixed buffers: in machine code where all of them are that, or else in Python."""

import functools
import math
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trl_agents._jit.compile.native import routines
from trl_agents._jit.compile.native.routines import Pairs, Repeating, Routine

Call = Callable[[], object]
Counts = tuple[int, ...]  # how often a loop runs, for each member
ReadCount = Callable[[Tensor], Counts]


def in_sequence(calls: Sequence[Call]) -> Call:
    if len(calls) == 1:
        return calls[0]
    if calls and len(native := [x for x in calls if isinstance(x, Routine)]) == len(calls):
        return routines.sequence(native)

    def run() -> None:
        for call in calls:
            call()

    return run


def call_repeatedly(call: Call, times: int, seconds: float = math.inf) -> int:
    """Run it that often, or stop once `seconds` are over. Gives how often it ran."""
    if isinstance(call, Repeating):
        return call(times, seconds)
    end = time.perf_counter() + seconds
    for done in range(1, times + 1):
        call()
        if time.perf_counter() >= end:
            return done
    return times


def scan(body: Call, length: int, sources: Pairs, sinks: Pairs) -> Call:
    """Each pair is a buffer of the body's, and the table that has a row of it for each step."""
    if isinstance(body, Routine):
        return routines.scan(body, length, sources, sinks)
    return functools.partial(_scan, body, length, sources, sinks)


def counted(body: Call, count: Tensor, carry: Sequence[Tensor], read: ReadCount) -> Call:
    """Under vmap `count` has the members' axes, and those that are done keep what they have."""
    if isinstance(body, Routine):
        return routines.counted(body, count, carry)
    return functools.partial(_counted, body, count, carry, read)


def read_count(count: Tensor) -> Counts:
    return tuple(count.view(-1).tolist())


def unless_idle(idle: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return torch.where(
        idle.to(new.device).reshape(*idle.shape, *[1] * (new.ndim - idle.ndim)), old, new
    )


def _scan(body: Call, length: int, sources: Pairs, sinks: Pairs) -> None:
    for index in range(length):
        for row, table in sources:
            row.copy_(table[index])
        body()
        for row, table in sinks:
            table[index] = row


def _counted(body: Call, count: Tensor, carry: Sequence[Tensor], read: ReadCount) -> None:
    counts = read(count)
    least = min(counts)
    for done in range(max(counts)):
        if done < least:
            body()
            continue
        kept = [tensor.clone() for tensor in carry]
        body()
        for tensor, old in zip(carry, kept, strict=True):
            tensor.copy_(unless_idle(count <= done, tensor, old))
