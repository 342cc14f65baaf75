"""Batches that are made of smaller ones: one for each member, or one in each worker process.

The results are the same as those of a single batch in one process.
"""

import abc
import contextlib
import functools
import itertools
import signal
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np
import torch
from gymnasium.utils.env_checker import data_equivalence

from trl_agents._base.errors import InputError, summary
from trl_agents._base.processes import kill_with_children, start
from trl_agents._envs.batch import EnvError, Seeds
from trl_agents._envs.hosts.base import BLAME_ENV, Episode, HostBatch
from trl_agents._envs.hosts.contents import SteppingParts
from trl_agents._envs.hosts.copying import played_randomly
from trl_agents._envs.spaces import Array, GymEnv, Spaces
from trl_agents._python_state import imported_state

Reply = tuple[Any, list[Array]]  # what a part's method returned, and its `_arrays`


class SplitBatch(HostBatch):
    """Each part has its own share of the slots."""

    def __init__(self, spaces: Spaces, count: int, sizes: Sequence[int]) -> None:
        super().__init__(spaces, count, sum(sizes))
        ends = itertools.accumulate(sizes, initial=0)
        self._shares = [slice(start, stop) for start, stop in itertools.pairwise(ends)]

    def start(self, episodes: list[Episode] | None = None) -> None:
        self._ask("start", [(episodes and episodes[share],) for share in self._shares])

    def step(self, actions: Array) -> None:
        self._ask("step", [(actions[share],) for share in self._shares])

    def episodes(self) -> list[Episode]:
        replies = self._ask("episodes", [()] * len(self._shares))
        return [episode for episodes, _ in replies for episode in episodes]

    def abandon(self, slots: list[int]) -> None:
        self._ask("abandon", self._shared_out(slots))

    def rest_all_but(self, slots: list[int]) -> None:
        self._ask("rest_all_but", self._shared_out(slots))

    def _shared_out(self, slots: list[int]) -> list[tuple[object, ...]]:
        return [([k - s.start for k in slots if s.start <= k < s.stop],) for s in self._shares]

    @abc.abstractmethod
    def _call(self, method: str, arguments: Sequence[tuple[object, ...]]) -> list[Reply]:
        """Call a method of each part, with its own arguments."""

    def _ask(self, method: str, arguments: Sequence[tuple[object, ...]]) -> list[Reply]:
        replies = self._call(method, arguments)
        for share, (_, parts) in zip(self._shares, replies, strict=True):
            for whole, part in zip(_arrays(self), parts, strict=True):
                whole[share] = part
        return replies


class MemberBatches(SplitBatch):
    """A batch for each member, in this process."""

    def __init__(self, parts: list[HostBatch]) -> None:
        super().__init__(parts[0].spaces, parts[0].count, [part.slots for part in parts])
        self._parts, self.seeds_episodes = parts, parts[0].seeds_episodes

    def close(self) -> None:
        for part in self._parts:
            part.close()

    def _call(self, method: str, arguments: Sequence[tuple[object, ...]]) -> list[Reply]:
        pairs = zip(self._parts, arguments, strict=True)
        return [(getattr(part, method)(*given), _arrays(part)) for part, given in pairs]


def _arrays(batch: HostBatch) -> list[Array]:
    return [batch.is_init, *batch.observation.values(), *batch.outcome.values()]


class WorkerBatch(SplitBatch):
    """Each worker runs `make(slots)`, for its own share of the slots."""

    def __init__(
        self, spaces: Spaces, seeds: Seeds, workers: int, make: Callable[[range], HostBatch]
    ) -> None:
        shares = np.array_split(np.arange(len(seeds)), min(workers, len(seeds)))
        super().__init__(spaces, seeds.per_member, [len(share) for share in shares])
        self._pipes, self._processes = [], []
        self._waiting, pickled = False, cloudpickle.dumps(make)
        for share in self._shares:
            process, pipe = start(functools.partial(_serve, pickled, range(self.slots)[share]))
            self._pipes.append(pipe)
            self._processes.append(process)

    def close(self) -> None:
        # A worker that still owes an answer may never give one.
        deadline = time.monotonic() + (1 if self._waiting else 5)
        try:
            for pipe in self._pipes:
                with contextlib.suppress(OSError):
                    pipe.send(("close", ()))
            for process in self._processes:
                process.join(max(0, deadline - time.monotonic()))
        finally:
            for process in self._processes:
                kill_with_children(process)

    def _call(self, method: str, arguments: Sequence[tuple[object, ...]]) -> list[Reply]:
        self._waiting = True
        try:
            for pipe, given in zip(self._pipes, arguments, strict=True):
                pipe.send((method, given))
            replies = [pipe.recv() for pipe in self._pipes]
        except (EOFError, OSError) as error:
            raise EnvError("An environment's worker process died") from error
        self._waiting = False
        for answer, _ in replies:
            if isinstance(answer, Exception):
                raise answer
        return replies


def objection(make: Callable[[], GymEnv]) -> str | None:
    """Why workers won't do, if so. They import modules anew, without changes made here."""
    try:
        pickled = cloudpickle.dumps(make)
    except Exception as error:
        return f"the environment can't be pickled ({summary(error)})"
    process, pipe = start(functools.partial(_try_out, pickled))
    try:
        ours = _played(make)[0]
        answer = cloudpickle.loads(pipe.recv())
    except (EOFError, ConnectionError):
        return "a process that tried the environment died"
    finally:
        kill_with_children(process)
    if isinstance(answer, str):
        return f"a new process can't make the environment ({answer})"
    theirs, digests = answer
    if name := imported_state.first_difference(digests):
        return f"{name} is different in a new process"
    if not data_equivalence(ours, theirs) and data_equivalence(ours, _played(make)[0]):
        return "the environment plays differently in a new process"
    return None


def _played(make: Callable[[], GymEnv]) -> tuple[tuple[object, ...], set[str]]:
    """Also gives the modules that it is written in."""
    with contextlib.closing(make()) as env:
        return played_randomly(env), {
            base.__module__ for part in SteppingParts(env) for base in type(part).__mro__
        }


def _try_out(pickled: bytes, pipe: Connection) -> None:
    _ignore_stops()
    try:
        played, modules = _played(cloudpickle.loads(pickled))
        digests = imported_state.digests({*modules, *imported_state.users_modules()})
        answer = cloudpickle.dumps((played, digests))
    except Exception as error:
        answer = cloudpickle.dumps(summary(error))
    pipe.send(answer)  # as bytes: a tensor would need this process to stay


def _ignore_stops() -> None:
    # These reach the whole process group, and the parent needs us while it saves.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)


def _serve(pickled: bytes, slots: range, pipe: Connection) -> None:
    _ignore_stops()
    torch.set_num_threads(1)
    envs = None
    while True:
        try:
            method, arguments = pipe.recv()
            if envs is None:
                with BLAME_ENV:
                    make = cloudpickle.loads(pickled)
                envs = make(slots)
            answer = getattr(envs, method)(*arguments)
            if method == "close":
                return
            pipe.send((answer, _arrays(envs)))
        except (EOFError, BrokenPipeError):
            return
        except (EnvError, InputError) as error:
            pipe.send((error, None))
