"""A ring of transitions for each member, sampled inside the compiled step."""

import functools

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import TensorDictReplayBuffer, TensorStorage

from trl_agents import random
from trl_agents._agent.phases import PRIORITY
from trl_agents._base.errors import InputError
from trl_agents._envs.hosts.base import DONE, Array, Arrays
from trl_agents._runs.storage.checkpoint import Checkpoint
from trl_agents._settings.run import RunSettings
from trl_agents._transforms import tree
from trl_agents._transforms.torchrl_internals import set_filled
from trl_agents._transforms.tree import Nest
from trl_agents.memory import _sampling as sampling
from trl_agents.memory._base import Memory, allocate, as_tensors, check_room
from trl_agents.memory._frames import STACKS, Frames, with_stacks

_SUCCESSOR, _PRIORITY = ("successor",), ("priority",)


class Replay(Memory):
    """Rows are one-step transitions. Longer returns follow each row's link to the next.

    Args:
        stacked: Observations are stacks of the latest frames, so each frame is stored once.
    """

    def __init__(
        self, source: Arrays, settings: RunSettings, exponents: Nest, stacked: bool = False
    ) -> None:
        members, envs = source[DONE].shape[:2]
        self.source, self._settings, self._capacity = source, settings, settings.buffer_size
        if self._capacity < envs * (2 if settings.n_step > 1 else 1):
            raise InputError(f"buffer_size {self._capacity} is too small for {envs} environments.")
        rows, advice = (members, self._capacity), f"A replay with buffer_size {self._capacity:,}"
        self._frames = None
        if stacked:
            check_room(members * self._capacity * source[STACKS[0]][0, 0, 0].nbytes, advice)
            self._frames = Frames(source, self._capacity)
            source = source | self._frames.numbers
        layout = {("rows", *key): ((*rows, *x.shape[2:]), x.dtype) for key, x in source.items()}
        if settings.n_step > 1:
            layout[_SUCCESSOR] = rows, np.int64
        if settings.prioritized:
            layout[_PRIORITY] = (members, sampling.padded(self._capacity)), np.float32
        self._arrays = allocate(layout, advice)
        self._pairs = [(self._arrays["rows", *key], array) for key, array in source.items()]
        # One member's rows are contiguous, and copying bytes takes a fifth of NumPy's time.
        self._bytes = [
            (target.data.cast("B"), array.data.cast("B"), array.nbytes // envs)
            for target, array in self._pairs
            if members == 1
        ]
        self._envs = envs
        self._cursor = self._size = 0
        self._sizes = np.zeros(members, np.int64)
        self._highest = np.ones(members, np.float32)  # the priority that new rows get
        self._open = np.full((members, envs), -1)  # each environment's last row, in mid-episode
        extras: Arrays = {("size",): self._sizes, ("highest",): self._highest}
        extras |= {("frames",): self._frames.pool} if self._frames else {}
        self.buffers = as_tensors(self._arrays | extras) | exponents

    def add(self, valid: Array | None) -> None:
        count = self._envs if valid is None else int(valid.sum())
        start, stop = self._cursor, self._cursor + count
        rows = slice(start, stop) if stop <= self._capacity else self._wrapped(count)
        if self._frames:
            self._exchange_frames(self._frames)
        if self._bytes and valid is None and stop <= self._capacity:
            for memory, fresh, width in self._bytes:
                memory[start * width : stop * width] = fresh
        else:
            for target, array in self._pairs:
                target[:, rows] = array if valid is None else array[:, valid]
        if self._settings.prioritized:
            self._arrays[_PRIORITY][:, rows] = self._highest[:, None]
        if self._settings.n_step > 1 or self._frames:
            self._link(self._wrapped(count), slice(None) if valid is None else valid)
        self._cursor = stop % self._capacity
        if self._size < self._capacity:
            self._size = min(self._size + count, self._capacity)
            self._sizes.fill(self._size)

    def updates_due(self, before: int, after: int) -> int:
        s = self._settings
        rounds = after // s.update_every - max(before, s.warmup) // s.update_every
        return rounds * s.updates if rounds > 0 else 0

    def batch(self, own: Nest, hyper: Nest, key: random.Key) -> TensorDict:
        count, extra = self._settings.batch_size, {}
        if self._settings.prioritized:
            index, extra["priority_weight"] = sampling.by_priority(own, count, key)
        else:
            index = random.randint(key, (count,), 0, own["size"].clamp(min=1))
        rows = tree.map_leaves(lambda leaf: leaf[index], own["rows"])
        if self._settings.n_step > 1:
            gamma = hyper["gamma"].cpu()
            rows |= sampling.looking_ahead(own, index, self._settings.n_step, gamma)
        batch = TensorDict(rows | extra | {"index": index}, [count])
        return with_stacks(batch, own["frames"]) if self._frames else batch

    def revised(self, own: Nest, batch: TensorDict, metrics: TensorDict) -> Nest:
        if not self._settings.prioritized:
            return {}
        if PRIORITY not in metrics:
            raise InputError(f"Prioritized replay needs a loss that writes '{PRIORITY}'.")
        return sampling.with_priorities(own, batch["index"], metrics[PRIORITY].cpu())

    def cut(self, member: int, env: int) -> None:
        self._open[member, env] = -1

    def saved(self) -> Checkpoint:
        """Only the filled rows, and without copying them."""
        filled = {
            (*key, str(member)): array[member, : self._size]
            for key, array in self._arrays.items()
            for member in range(len(array))
        }
        facts = {"cursor": self._cursor, "size": self._size, "open": self._open.tolist()}
        tensors = as_tensors(filled | {("highest",): self._highest})
        if self._frames:
            tensors["frames"] = as_tensors(self._frames.saved())
        return Checkpoint(tensors, facts)

    def restore(self, saved: Checkpoint) -> None:
        self._cursor, self._size = saved.facts["cursor"], saved.facts["size"]
        self._sizes[:], self._open[:] = self._size, saved.facts["open"]
        tensors = dict(saved.tensors)
        frames = tensors.pop("frames", None)
        if (frames is None) != (self._frames is None):
            raise InputError("The environment must stack frames as it did when it was saved.")
        for (*key, member), rows in tree.by_path(tensors).items():
            target = self._arrays[tuple(key)][int(member), : self._size] if key else self._highest
            target[...] = rows.numpy()
        if self._frames:
            numbers = [self._arrays["rows", *key] for key in STACKS]
            self._frames.restore(frames, [array[:, : self._size] for array in numbers])
            members = np.arange(len(self._sizes))[:, None]
            self._frames.numbers[STACKS[1]][...] = numbers[1][members, self._open]

    def as_replay_buffer(self, seed: int) -> TensorDictReplayBuffer:
        """The same memory behind TorchRL's interface. A population's is [time, members]."""
        rows = TensorDict(self.buffers["rows"], [len(self._sizes), self._capacity])
        if self._frames:  # one pool for all, in which each member's numbers start further on
            pool = self.buffers["frames"]
            starts = torch.arange(len(pool)).reshape(-1, 1, 1) * pool.shape[1]
            rows.update({key: rows[key] + starts for key in STACKS})
        rows = rows[0] if len(rows) == 1 else rows.transpose(0, 1)
        buffer = TensorDictReplayBuffer(
            storage=TensorStorage(rows, ndim=rows.ndim),
            generator=torch.Generator().manual_seed(seed),
        )
        set_filled(buffer, self._size * len(self._sizes), self._cursor)
        if self._frames:
            buffer.append_transform(functools.partial(with_stacks, pool=pool.flatten(0, 1)))
        return buffer

    def _wrapped(self, count: int) -> Array:
        return (self._cursor + np.arange(count)) % self._capacity

    def _exchange_frames(self, frames: Frames) -> None:
        """Store the new rows' frames, and give up those of the rows that they will replace."""
        frames.add(continuing=self._open >= 0)
        rows = self._wrapped(self._envs)
        for key in STACKS:
            frames.release(self._arrays["rows", *key][:, rows[rows < self._size]])

    def _link(self, rows: Array, envs: Array | slice) -> None:
        """A row points at itself until the next one of its episode arrives."""
        if self._settings.n_step > 1:
            successor, previous = self._arrays[_SUCCESSOR], self._open[:, envs]
            members, columns = np.nonzero(previous >= 0)
            successor[members, previous[members, columns]] = rows[columns]
            successor[:, rows] = rows
        self._open[:, envs] = np.where(self.source[DONE][:, envs, 0], -1, rows)
