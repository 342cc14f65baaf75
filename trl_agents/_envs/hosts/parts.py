"""A batch that is made of smaller ones, each with its own share of the slots."""

import abc
import itertools
from collections.abc import Sequence
from typing import Any

from trl_agents._envs.hosts.base import Episode, HostBatch
from trl_agents._envs.spaces import Array, Spaces

Reply = tuple[Any, list[Array]]  # what a part's method returned, and its `arrays`


class InParts(HostBatch):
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
            for whole, part in zip(arrays(self), parts, strict=True):
                whole[share] = part
        return replies


class Joined(InParts):
    """A batch for each member, in this process."""

    def __init__(self, parts: list[HostBatch]) -> None:
        super().__init__(parts[0].spaces, parts[0].count, [part.slots for part in parts])
        self._parts, self.seeds_episodes = parts, parts[0].seeds_episodes

    def close(self) -> None:
        for part in self._parts:
            part.close()

    def _call(self, method: str, arguments: Sequence[tuple[object, ...]]) -> list[Reply]:
        pairs = zip(self._parts, arguments, strict=True)
        return [(getattr(part, method)(*given), arrays(part)) for part, given in pairs]


def arrays(batch: HostBatch) -> list[Array]:
    return [batch.is_init, *batch.observation.values(), *batch.outcome.values()]
