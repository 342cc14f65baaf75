"""Environments stepped in worker processes. The results are the same as in one process."""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
import torch

from trl_agents._base.errors import InputError
from trl_agents._envs.hosts.base import Array, EnvError, Envs, Episode, Finished
from trl_agents._envs.source import EnvSource
from trl_agents._runs.machine import PROCESSES


class WorkerEnvs(Envs):
    """Each worker runs `make(slots)`, for its own share of the slots."""

    def __init__(
        self, source: EnvSource, count: int, workers: int, make: Callable[[range], Envs]
    ) -> None:
        super().__init__(source.spaces, count)
        shares = np.array_split(np.arange(count), min(workers, count))
        self._shares = [slice(int(share[0]), int(share[-1]) + 1) for share in shares]
        self._pipes, self._processes = [], []
        try:
            recipe = cloudpickle.dumps((make, source.registration))
        except Exception as error:
            raise InputError(
                f"The environment can't be sent to workers ({error}). Pass its id or a factory."
            ) from error
        for share in self._shares:
            ours, theirs = multiprocessing.Pipe()
            arguments = (theirs, recipe, range(count)[share])
            process = PROCESSES.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def start(self, episodes: list[Episode] | None = None) -> None:
        self._ask("start", [(episodes and episodes[share],) for share in self._shares])

    def step(self, actions: Array) -> list[Finished]:
        answers = self._ask("step", [(actions[share],) for share in self._shares])
        return [
            end._replace(slot=end.slot + share.start)
            for share, finished in zip(self._shares, answers, strict=True)
            for end in finished
        ]

    def episodes(self) -> list[Episode]:
        return [e for answer in self._ask("episodes", [()] * len(self._shares)) for e in answer]

    def abandon(self, slots: list[int]) -> None:
        own = [[slot - s.start for slot in slots if s.start <= slot < s.stop] for s in self._shares]
        self._ask("abandon", [(share,) for share in own])

    def close(self) -> None:
        for pipe in self._pipes:
            with contextlib.suppress(OSError):
                pipe.send(("close", ()))
        for process in self._processes:
            process.join(5)
            process.kill()

    def _ask(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        try:
            for pipe, own in zip(self._pipes, arguments, strict=True):
                pipe.send((method, own))
            replies = [pipe.recv() for pipe in self._pipes]
        except (EOFError, OSError) as error:
            raise EnvError("An environment's worker process died") from error
        for share, (answer, arrays) in zip(self._shares, replies, strict=True):
            if isinstance(answer, Exception):
                raise answer
            for ours, theirs in zip(_arrays(self), arrays, strict=True):
                ours[share] = theirs
        return [answer for answer, _ in replies]


def _arrays(envs: Envs) -> list[Array]:
    return [envs.is_init, *envs.observation.values(), *envs.transition.values()]


def _serve(pipe: Connection, recipe: bytes, slots: range) -> None:
    # These reach the whole process group, and the parent needs us while it saves.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    torch.set_num_threads(1)
    envs, parent = None, os.getppid()
    while os.getppid() == parent:  # a parent that is killed can't tell us
        if not pipe.poll(1):
            continue
        try:
            method, arguments = pipe.recv()
            if envs is None:
                make, registration = cloudpickle.loads(recipe)
                gym.registry.update(registration)
                envs = make(slots)
            answer = getattr(envs, method)(*arguments)
            if method == "close":
                return
            pipe.send((answer, _arrays(envs)))
        except (EOFError, BrokenPipeError):
            return
        except (EnvError, InputError) as error:
            pipe.send((error, None))
