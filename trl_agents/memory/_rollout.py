"""The last few steps of every environment, for an on-policy agent."""

from tensordict import TensorDict

from trl_agents._envs.hosts.base import DONE, TRUNCATED, Array, Arrays
from trl_agents._runs.storage.checkpoint import Checkpoint
from trl_agents._transforms.tree import Nest
from trl_agents.memory._base import Memory, allocate, as_tensors, copy_into
from trl_agents.random import Key

_REAL = ("collector", "mask")  # TorchRL's losses leave out the rows where this is false


class Rollout(Memory):
    def __init__(self, source: Arrays, length: int, has_gaps: bool) -> None:
        members, envs = source[DONE].shape[:2]
        self.source, self._shape, self._time = source, (envs, length), 0
        layout = {k: ((members, envs, length, *x.shape[2:]), x.dtype) for k, x in source.items()}
        if has_gaps:
            layout[_REAL] = ((members, envs, length), bool)
        self._arrays = allocate(layout, "A rollout of this length")
        self._copies = [
            [(self._arrays[key][:, :, time], array) for key, array in source.items()]
            for time in range(length)
        ]
        self.buffers = as_tensors(self._arrays)

    def add(self, valid: Array | None) -> None:
        time = self._time
        for target, array in self._copies[time]:
            target[...] = array
        if valid is not None:
            self._arrays[_REAL][:, :, time] = valid
        self._time = (time + 1) % self._shape[1]

    def updates_due(self, before: int, after: int) -> int:
        return self._time == 0

    def batch(self, own: Nest, hyper: Nest, key: Key) -> TensorDict:
        return TensorDict(own, self._shape)

    def cut(self, member: int, env: int) -> None:
        for flag in (DONE, TRUNCATED):
            self._arrays[flag][member, env, self._time - 1] = True

    def saved(self) -> Checkpoint:
        return Checkpoint(self.buffers, {"time": self._time})

    def restore(self, saved: Checkpoint) -> None:
        copy_into(self.buffers, saved.tensors)
        self._time = saved.facts["time"]
