"""The least time that a step could take: its matrix work at the best rate, and the environment's.

Both are best cases, taken in every round of the race, and a contender's turn is an average.
"""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from trl_agents._agent.composed import Composed
from trl_agents._store.metrics import Row
from trl_agents._tools.benchmark.contenders import endless
from trl_agents._tools.benchmark.results import Floor
from trl_agents._tools.benchmark.workloads import UnsupportedError, Workload

_LONGEST_LOOK = 0.15  # seconds, at each of the two


class Best(NamedTuple):
    """What one turn saw."""

    flops: float  # in a step
    rate: float  # of one thread, in operations a second
    env: float  # seconds


def take_turns(workload: Workload, pipe: Connection) -> None:
    """A job for one thread, which answers each turn with a `Best`."""
    if torch.device(workload.settings.device).type != "cpu":
        raise UnsupportedError("it is known only for a CPU")
    flops = _flops(workload)
    dtypes = {torch.float32, getattr(torch, workload.precision)}
    products = [product for dtype in dtypes for product in _products(dtype)]
    with contextlib.ExitStack() as stack:
        env = None if workload.is_pure else workload.host.make()
        if env is not None:
            stack.callback(env.close)
            env.reset(seed=0)
        pipe.send("ready")
        while seconds := pipe.recv():
            look = min(seconds, _LONGEST_LOOK)
            rate = max(work / _least(call, look / len(products)) for work, call in products)
            pipe.send(Best(flops, rate, 0.0 if env is None else _quickest_step(env, look)))


def of(turns: Sequence[Best], threads: int) -> Floor:
    flops, rate = turns[0].flops, max(turn.rate for turn in turns) * threads
    env = min(turn.env for turn in turns)
    return {"flops": flops, "gflops": rate / 1e9, "matrix": flops / rate, "env": env}


def seconds(turns: Sequence[Best], workload: Workload) -> float:
    """The floor of one contender. A pure environment's own work isn't counted."""
    floor, workers = of(turns, workload.settings.threads), workload.settings.workers
    return floor["matrix"] + (0 if workload.is_pure else floor["env"] / max(1, workers))


def _flops(workload: Workload) -> float:
    """Operations in the matrix products and convolutions of a step, over a cycle of the phases."""
    counter, marks = FlopCounterMode(display=False), []

    def mark(rows: list[Row]) -> bool:
        marks.append(rows[0]["step"])
        if len(marks) == 1:
            counting.enter_context(counter)
        else:
            counting.close()
        return len(marks) == 2

    agent, s = workload.agent, workload.settings
    phases = agent.learning.phases if isinstance(agent, Composed) else ()
    period = workload.period if workload.on_policy else math.lcm(s.envs, s.update_every)
    cycle = period * math.lcm(*(runner.phase.every for runner in phases))
    extra = {} if workload.on_policy else {"warmup": 0}
    # The traced backend runs the same operations, where they can be counted.
    with contextlib.ExitStack() as counting:
        endless(workload, backend="traced", threads=1, log_every=cycle, callback=mark, **extra)
    return counter.get_total_flops() / (marks[1] - marks[0])


def _products(dtype: torch.dtype) -> Iterator[tuple[int, Callable[[], object]]]:
    """Calls that keep a core busy, with their operations. Convolutions use another library."""
    for side in (64, 128, 256, 512):
        matrix, result = torch.ones(2, side, side, dtype=dtype)
        yield 2 * side**3, functools.partial(torch.mm, matrix, matrix, out=result)
    images, filters = (
        torch.ones(count, 64, side, side, dtype=dtype).to(memory_format=torch.channels_last)
        for count, side in ((4, 30), (64, 3))
    )
    yield 2 * filters.numel() * 4 * 28 * 28, functools.partial(torch.conv2d, images, filters)


def _least(call: Callable[[], object], seconds: float) -> float:
    times, end = list[float](), time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < 3:
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def _quickest_step(env: Any, seconds: float) -> float:
    """Under random actions. Resets depend on skill, so are left out."""
    times, end = list[float](), time.perf_counter() + seconds
    while time.perf_counter() < end or len(times) < 3:
        action = env.action_space.sample()
        action = action.item() if isinstance(action, np.integer) else action
        start = time.perf_counter()
        _, _, terminated, truncated, _ = env.step(action)
        times.append(time.perf_counter() - start)
        if terminated or truncated:
            env.reset()
    return min(times)
