"""Playing a number of episodes without learning, to evaluate a policy or to record it."""

import contextlib
from collections.abc import Iterator

import numpy as np

from trl_agents._envs.hosts.base import HostBatch
from trl_agents._jit import Backend, TraceError
from trl_agents._run.steppers import stepper
from trl_agents._torch.threads import ThreadPool
from trl_agents._torch.tree import Nest
from trl_agents._training.collecting import Collecting


class Player:
    """`state["last"]["length"]` must be that of each episode which the last step ended, or 0."""

    def __init__(self, process: Collecting, state: Nest) -> None:
        self.stepper, self._envs = stepper(process, state), process.envs

    def prepare(self, backend: Backend, width: int = 1) -> None:
        """Only a pure environment's step is compiled: a host's own would take most of the time."""
        if not self._envs.traceable:
            backend = "eager"
        elif backend == "eager" or isinstance(self._envs, HostBatch):
            backend = "traced"
        with self._or_eager():
            self.stepper.prepare(backend, width, ThreadPool(1))

    def refresh(self) -> None:
        with self._or_eager():
            self.stepper.refresh()

    def play(self, episodes: int) -> Iterator[dict[int, int]]:
        """So many for each member. After each step, yields the slots that have ended one, with
        its number.

        Each slot plays a fixed share. Taking the first to finish would favour short episodes.
        """
        envs, count = self._envs, self._envs.count
        view = self.stepper.state["last"]["length"].flatten(0, 1)
        lengths = view.cpu().numpy()
        playing = {s: s % count for s in range(len(lengths)) if s % count < episodes}
        waiting = set[int]()
        self.stepper.start()
        envs.rest_all_but(list(playing))
        while playing:
            self.stepper.step()
            if not view.is_cpu:
                lengths = view.cpu().numpy()
            if not (slots := np.flatnonzero(lengths).tolist()):
                yield {}
                continue
            ended = {s: playing[s] for s in slots if s in playing and s not in waiting}
            yield ended
            for slot in ended:
                playing[slot] += count
                if playing[slot] >= episodes:
                    del playing[slot]
            waiting.update(() if envs.seeds_episodes else ended)
            envs.rest_all_but(list(playing))
            waiting -= self._new_rounds(set(playing), waiting)
        self.stepper.check()

    def _new_rounds(self, unfinished: set[int], waiting: set[int]) -> set[int]:
        """A vector environment can't restart one episode that we cut off, so it plays in rounds."""
        count = self._envs.count
        ready = {slot // count for slot in unfinished & waiting}
        ready -= {slot // count for slot in unfinished - waiting}
        slots = {member * count + k for member in ready for k in range(count)}
        if slots:
            assert isinstance(self._envs, HostBatch)
            self._envs.abandon(sorted(slots))
        return slots

    @contextlib.contextmanager
    def _or_eager(self) -> Iterator[None]:
        try:
            yield
        except TraceError:
            self.stepper.prepare("eager", 1, ThreadPool(1))
