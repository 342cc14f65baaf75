"""Joins calls on fixed buffers: in machine code where all of them are that, or else in Python."""

import functools
import math
import time
from collections.abc import Callable, Sequence

from torch import Tensor

from trl_agents._transforms.native import routines
from trl_agents._transforms.native.routines import Pairs, Routine

Call = Callable[[], object]


def sequence(calls: Sequence[Call]) -> Call:
    if len(calls) == 1:
        return calls[0]
    if calls and len(native := [x for x in calls if isinstance(x, Routine)]) == len(calls):
        return routines.sequence(native)

    def run() -> None:
        for call in calls:
            call()

    return run


def repeat(call: Call, times: int, seconds: float = math.inf) -> int:
    """Run it that often, or stop once `seconds` are over. Gives how often it ran."""
    if isinstance(call, Routine):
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


def counted(body: Call, count: Tensor, carry: Sequence[Tensor]) -> Call:
    """Under vmap `count` has the members' axes, and those that are done keep what they have."""
    if isinstance(body, Routine):
        return routines.counted(body, count, carry)
    return functools.partial(_counted, body, count, carry)


def _scan(body: Call, length: int, sources: Pairs, sinks: Pairs) -> None:
    for index in range(length):
        for row, table in sources:
            row.copy_(table[index])
        body()
        for row, table in sinks:
            table[index] = row


def _counted(body: Call, count: Tensor, carry: Sequence[Tensor]) -> None:
    counts = count.view(-1).tolist()
    least = min(counts)
    for done in range(max(counts)):
        if done < least:
            body()
            continue
        idle = count <= done
        kept = [tensor[idle.to(tensor.device)] for tensor in carry]
        body()
        for tensor, rows in zip(carry, kept, strict=True):
            tensor[idle.to(tensor.device)] = rows
