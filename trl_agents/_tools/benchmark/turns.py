"""Contenders in processes of their own, which take turns: a machine's speed drifts."""

import contextlib
import functools
import io
import os
import pickle
import sys
import time
import types
import warnings
from collections.abc import Callable, Generator, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import cloudpickle
import psutil
import torch

from trl_agents._agent.agent import Agent
from trl_agents._base.errors import InputError, Notice, summary
from trl_agents._base.processes import kill_with_children, start
from trl_agents._python_state import imported_state
from trl_agents._recipe.recipe import Recipe
from trl_agents._run.machine import cores
from trl_agents._tools.benchmark.workloads import Tick, UnsupportedError

T = TypeVar("T")
Job = Callable[[Connection], object]


class Apart:
    """Runs `job(pipe)` in a clean process, which leaves the caller's modules untouched."""

    def __init__(self, job: Job, threads: int) -> None:
        digests = imported_state.digests(imported_state.users_modules())
        work = functools.partial(_work, _pickled(job), digests, threads)
        self._process, self.pipe = start(work)
        self._listening = False

    def ask(self, seconds: float) -> Any:
        """Give a turn to a job that has said that it is ready."""
        self._listening = False
        with contextlib.suppress(OSError):  # `answer` says that it died
            self.pipe.send(seconds)
        return self.answer()

    def answer(self) -> Any:
        try:
            reply = self.pipe.recv()
        except (EOFError, OSError):
            raise UnsupportedError("its process died") from None
        self._listening = True
        if isinstance(reply, UnsupportedError):
            raise reply
        return reply

    def close(self) -> None:
        if self._listening:
            with contextlib.suppress(OSError):
                self.pipe.send(None)
            self._process.join(20)
        kill_with_children(self._process)
        self.pipe.close()


def _work(sent: bytes, digests: imported_state.Digests, threads: int, pipe: Connection) -> None:
    os.dup2(2, 1)  # standard output may be promised to JSON
    sys.stdout = sys.stderr
    warnings.simplefilter("ignore")
    warnings.simplefilter("default", Notice)  # such as a fallback to a slower backend
    torch.set_num_threads(threads)
    try:
        job = torch.load(io.BytesIO(sent), weights_only=False)
        if name := imported_state.first_difference(digests):
            raise UnsupportedError(
                f"{name} is different in a new process. Keep what your program changes in the "
                "agent's parts, or in the environment"
            )
        reply = job(pipe)
    except UnsupportedError as error:
        reply = error
    except Exception as error:
        reply = UnsupportedError(f"it failed with {summary(error)}")
    except KeyboardInterrupt:
        return
    with contextlib.suppress(OSError):
        pipe.send(reply)


def once(job: Callable[[], T], threads: int) -> T:
    with contextlib.closing(Apart(lambda _: job(), threads)) as process:
        return process.answer()


def prepared(
    jobs: Mapping[str, tuple[Job, int]], stack: contextlib.ExitStack
) -> dict[str, Apart | UnsupportedError]:
    """Start each job with its threads, as many at once as there are cores, and wait for all."""
    queue, busy = list(jobs), dict[object, str]()
    processes: dict[str, Apart] = {}
    failures: dict[str, UnsupportedError] = {}
    while queue or busy:
        while queue and len(busy) < cores():
            name = queue.pop(0)
            processes[name] = stack.enter_context(contextlib.closing(Apart(*jobs[name])))
            busy[processes[name].pipe] = name
        for pipe in wait([processes[name].pipe for name in busy.values()]):
            name = busy.pop(pipe)
            try:
                processes[name].answer()
            except UnsupportedError as reason:
                failures[name] = reason
    return processes | failures


def in_turns(
    contender: Callable[[Tick], object], warmup: int, period: int, in_child: bool = False
) -> Job:
    """A job that warms up, then trains on for as many seconds as it is asked, again and again.

    It answers each time with its steps a second, and its peak memory in megabytes.

    Args:
        period: Steps between rounds of updates. A turn holds whole periods, or it could be all
            acting and no learning.
        in_child: The training is done by a process that the job starts.
    """

    def turns(pipe: Connection) -> Generator[bool, int, None]:
        steps = yield False
        while steps < warmup:
            steps = yield False
        steps = yield from _to_next_period(steps, period)
        pipe.send("ready")
        while seconds := pipe.recv():
            first, began = steps, time.perf_counter()
            while (spent := time.perf_counter() - began) < seconds or steps == first:
                steps = yield from _to_next_period(steps, period)
            pipe.send(((steps - first) / spent, _peak_megabytes(in_child)))
        yield True

    def job(pipe: Connection) -> None:
        clock = turns(pipe)
        next(clock)
        contender(lambda steps, _: clock.send(steps))

    return job


def _to_next_period(steps: int, period: int) -> Generator[bool, int, int]:
    goal = (steps // period + 1) * period
    while steps < goal:
        steps = yield False
    return steps


def _peak_megabytes(in_child: bool) -> float:
    import resource  # Windows has none

    if in_child:  # RLtools, which allocates all that it needs at its start
        return sum(child.memory_info().rss for child in psutil.Process().children()) / 1e6
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def _pickled(job: object) -> bytes:
    """With its very agent, of which `pickle` would keep only the recipe."""
    module, file = types.SimpleNamespace(__name__=__name__, Pickler=_Pickler), io.BytesIO()
    try:
        # Unlike a plain pickle, this keeps tensors that share memory tied.
        torch.save(job, file, module, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise InputError(
            f"The benchmark sends the agent and the environment to processes of their own, and "
            f"can't pickle them ({summary(error)}). Make that object in a module that can be "
            "imported, or in the function that uses it."
        ) from error
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Agent) or (isinstance(value, Recipe) and not _can_be_imported(value)):
            return object.__new__, (type(value),), vars(value)
        return super().reducer_override(value)


def _can_be_imported(recipe: Recipe) -> bool:
    module = None if recipe.__module__ == "__main__" else sys.modules.get(recipe.__module__)
    return getattr(module, recipe.__reduce__(), None) is recipe
