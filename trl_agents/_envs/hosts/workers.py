"""Environments stepped in worker processes. The results are the same as in one process."""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

import cloudpickle
import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec

from trl_agents._base.errors import InputError
from trl_agents._base.processes import PROCESSES
from trl_agents._envs.batch import EnvError, Seeds
from trl_agents._envs.hosts.base import HostBatch
from trl_agents._envs.hosts.parts import InParts, Reply, arrays
from trl_agents._envs.spaces import Spaces


class WorkerBatch(InParts):
    """Each worker runs `make(slots)`, for its own share of the slots.

    Args:
        registration: Entries of Gymnasium's registry, which another process may lack.
    """

    def __init__(
        self,
        spaces: Spaces,
        seeds: Seeds,
        workers: int,
        make: Callable[[range], HostBatch],
        registration: dict[str, EnvSpec],
    ) -> None:
        shares = np.array_split(np.arange(len(seeds)), min(workers, len(seeds)))
        super().__init__(spaces, seeds.per_member, [len(share) for share in shares])
        self._pipes, self._processes = [], []
        try:
            recipe = cloudpickle.dumps((make, registration))
        except Exception as error:
            raise InputError(
                f"The environment can't be sent to workers ({error}). Pass its id or a factory."
            ) from error
        for share in self._shares:
            ours, theirs = multiprocessing.Pipe()
            arguments = (theirs, recipe, range(self.slots)[share])
            process = PROCESSES.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def close(self) -> None:
        for pipe in self._pipes:
            with contextlib.suppress(OSError):
                pipe.send(("close", ()))
        for process in self._processes:
            process.join(5)
            process.kill()

    def _call(self, method: str, arguments: Sequence[tuple[object, ...]]) -> list[Reply]:
        try:
            for pipe, given in zip(self._pipes, arguments, strict=True):
                pipe.send((method, given))
            replies = [pipe.recv() for pipe in self._pipes]
        except (EOFError, OSError) as error:
            raise EnvError("An environment's worker process died") from error
        for answer, _ in replies:
            if isinstance(answer, Exception):
                raise answer
        return replies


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
            pipe.send((answer, arrays(envs)))
        except (EOFError, BrokenPipeError):
            return
        except (EnvError, InputError) as error:
            pipe.send((error, None))
