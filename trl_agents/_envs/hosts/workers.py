"""Environments stepped in worker processes. The results are the same as in one process."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec, load_env_creator

from trl_agents._base.errors import InputError
from trl_agents._base.processes import CONTEXT, end_with, kill_with_children, start_without_script
from trl_agents._envs.batch import EnvError, Seeds
from trl_agents._envs.hosts.base import BLAME_ENV, HostBatch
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
        self._waiting = self._answered = False
        try:
            specs = {name: _self_contained(spec) for name, spec in registration.items()}
            recipe = cloudpickle.dumps((make, specs))
        except Exception as error:
            raise InputError(
                f"The environment can't be sent to workers ({error}). Pass its id or a factory."
            ) from error
        for share in self._shares:
            ours, theirs = multiprocessing.Pipe()
            arguments = (theirs, recipe, range(self.slots)[share], os.getpid())
            process = CONTEXT.Process(target=_serve, args=arguments, daemon=True)
            start_without_script(process)
            theirs.close()
            self._pipes.append(ours)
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
            if not self._answered and CONTEXT.get_start_method() == "spawn":
                raise EnvError(
                    "A worker died as it started. On this system it imports your script, so keep "
                    'all that trains under `if __name__ == "__main__":`. The run stopped'
                ) from error
            raise EnvError("An environment's worker process died") from error
        self._waiting, self._answered = False, True
        for answer, _ in replies:
            if isinstance(answer, Exception):
                raise answer
        return replies


def _self_contained(spec: EnvSpec) -> EnvSpec:
    """A class of the user's script goes along, since a worker may not have that script."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        creator: Any = load_env_creator(spec.entry_point)
        return dataclasses.replace(spec, entry_point=creator)
    return spec


def _serve(pipe: Connection, recipe: bytes, slots: range, parent: int) -> None:
    end_with(parent)
    # These reach the whole process group, and the parent needs us while it saves.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    torch.set_num_threads(1)
    envs = None
    while True:
        try:
            method, arguments = pipe.recv()
            if envs is None:
                with BLAME_ENV:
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
