"""Stacks of frames, with each frame stored once. A replay's rows hold the frames' numbers."""

import heapq

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor

from trl_agents._base.errors import InputError
from trl_agents._envs.hosts.base import DONE, Array, Arrays, EnvError

STACKS = (("observation",), ("next", "observation"))
_CHECKED_FRAMES = 1_000


class Frames:
    """A pool for each member, whose slots are freed once no row refers to them.

    A transition adds one frame, or two at the start of an episode, whose first stack repeats one
    frame. The pool has room for the worst case, but the lowest free slot is always taken, so the
    system gives it only the pages that it needs.
    """

    def __init__(self, source: Arrays, capacity: int) -> None:
        members, envs, depth, *shape = source[STACKS[0]].shape
        slots = 2 * (capacity + envs) + depth * envs
        try:
            self.pool = np.zeros((members, slots, *shape), source[STACKS[0]].dtype)
        except MemoryError as error:
            raise InputError(f"Can't reserve memory for buffer_size {capacity:,}.") from error
        self.numbers = {key: np.zeros((members, envs, depth), np.int64) for key in STACKS}
        self._source = source
        self._users = np.zeros((members, slots), np.int32)
        self._free: list[list[int]] = [[] for _ in range(members)]  # heaps
        self._reached = [0] * members

    def add(self, continuing: Array) -> None:
        """Store the source's new frames, and describe its stacks in `numbers`."""
        (stacks, next_stacks), (before, after) = (
            [arrays[key] for key in STACKS] for arrays in (self._source, self.numbers)
        )
        if (
            max(self._reached) < _CHECKED_FRAMES
            and (stacks[:, :, 1:] != next_stacks[:, :, :-1]).any()
        ):
            raise EnvError(
                "The stacked frames change afterwards, as the environment reuses one array. Have "
                "it return copies"
            )
        for member, env in np.ndindex(self._source[DONE].shape[:2]):
            own = member, env
            before[own] = after[own] if continuing[own] else self._store(member, stacks[own][-1])
            after[own] = [*before[own][1:], self._store(member, next_stacks[own][-1])]
            for numbers in (before, after):
                np.add.at(self._users[member], numbers[own], 1)

    def release(self, numbers: Array) -> None:
        """The rows that held these numbers, [members, ...], are gone."""
        for users, free, own in zip(self._users, self._free, numbers, strict=True):
            np.subtract.at(users, own, 1)
            for slot in set(own[users[own] == 0].tolist()):
                heapq.heappush(free, slot)

    def saved(self) -> Arrays:
        return {(str(k),): self.pool[k, :reached] for k, reached in enumerate(self._reached)}

    def restore(self, saved: dict[str, Tensor], rows: list[Array]) -> None:
        """Take the frames back, given the replay's filled rows for both of `STACKS`."""
        for member, users in enumerate(self._users):
            reached = self._reached[member] = len(saved[str(member)])
            self.pool[member, :reached] = saved[str(member)].numpy()
            for numbers in rows:
                np.add.at(users, numbers[member], 1)
            self._free[member] = np.flatnonzero(users[:reached] == 0).tolist()

    def _store(self, member: int, frame: Array) -> int:
        free = self._free[member]
        slot = heapq.heappop(free) if free else self._reached[member]
        self._reached[member] = max(self._reached[member], slot + 1)
        self.pool[member, slot] = frame
        return slot


def with_stacks(rows: TensorDictBase, pool: Tensor) -> TensorDictBase:
    """A shallow copy of `rows` with the stacks that their numbers stand for."""
    rows = rows.copy()
    for key in STACKS:
        rows[key] = pool[rows[key]]
    return rows
