"""Contenders in processes of their own, which take turns: a machine's speed drifts."""

import contextlib
import multiprocessing
import os
import sys
import time
import warnings
from collections.abc import Callable, Generator
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch

from trl_agents._base.errors import summary
from trl_agents._benchmark.workloads import Tick, UnsupportedError

T = TypeVar("T")


class Apart:
    """Runs `job(pipe)` in a forked process, which leaves the caller's modules untouched."""

    def __init__(self, job: Callable[[Connection], object], threads: int) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=_work, args=(job, theirs, threads))
        self._process.start()
        theirs.close()

    def ask(self, seconds: float) -> tuple[float, float]:
        """Give a job from `in_turns` a turn."""
        self._pipe.send(seconds)
        return self.answer()

    def answer(self) -> Any:
        try:
            reply = self._pipe.recv()
        except EOFError:
            raise UnsupportedError("its process died") from None
        if isinstance(reply, UnsupportedError):
            raise reply
        return reply

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._pipe.send(None)
        self._process.join(20)
        self._process.kill()


def _work(job: Callable[[Connection], object], pipe: Connection, threads: int) -> None:
    os.dup2(2, 1)  # standard output may be promised to JSON
    sys.stdout = sys.stderr
    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)
    try:
        pipe.send(job(pipe))
    except UnsupportedError as error:
        pipe.send(error)
    except Exception as error:
        pipe.send(UnsupportedError(f"it failed with {summary(error)}"))


def once(job: Callable[[], T], threads: int) -> T:
    with contextlib.closing(Apart(lambda _: job(), threads)) as process:
        return process.answer()


def in_turns(contender: Callable[[Tick], object], warmup: int) -> Callable[[Connection], None]:
    """A job that warms up, then trains on for as many seconds as it is asked, again and again.

    It answers each time with its steps a second, and its peak memory in megabytes.
    """

    def turns(pipe: Connection) -> Generator[bool, int, None]:
        steps = yield False
        while steps < warmup:
            steps = yield False
        pipe.send("ready")
        while seconds := pipe.recv():
            first, start = steps, time.perf_counter()
            while (spent := time.perf_counter() - start) < seconds:
                steps = yield False
            pipe.send(((steps - first) / spent, _peak_megabytes()))
        yield True

    def job(pipe: Connection) -> None:
        clock = turns(pipe)
        next(clock)
        contender(clock.send)

    return job


def _peak_megabytes() -> float:
    import resource  # only where there is fork

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
