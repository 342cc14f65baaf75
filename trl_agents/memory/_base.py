"""What the training loop asks of a replay or a rollout."""

import abc
import math
from typing import Any

import numpy as np
import psutil
import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import TensorDictReplayBuffer

from trl_agents._base.errors import InputError
from trl_agents._envs.hosts.base import Array, Arrays
from trl_agents._runs.storage.checkpoint import Checkpoint
from trl_agents._transforms import tree
from trl_agents._transforms.tree import Nest
from trl_agents.random import Key


class Batches(abc.ABC):
    """Where an update's batch comes from.

    `buffers` are tensors with a leading member axis. `batch` and `revised` are pure functions of
    one member's share of them.
    """

    buffers: Nest

    @abc.abstractmethod
    def batch(self, own: Nest, hyper: Nest, key: Key) -> TensorDict: ...

    def revised(self, own: Nest, batch: TensorDict, metrics: TensorDict) -> Nest:
        """The buffers that change because of an update on `batch`."""
        return {}

    def as_replay_buffer(self, seed: int) -> TensorDictReplayBuffer | None:
        return None


class Memory(Batches):
    """Holds copies of `source`, whose arrays are [members, environments, ...]."""

    source: Arrays

    @abc.abstractmethod
    def add(self, valid: Array | None) -> None:
        """Store what `source` holds now. `valid` marks the environments whose row is real."""

    @abc.abstractmethod
    def updates_due(self, before: int, after: int) -> int:
        """How many updates to run, now that the step count has gone from `before` to `after`."""

    @abc.abstractmethod
    def cut(self, member: int, env: int) -> None:
        """This environment's next transition won't follow from its last."""

    @abc.abstractmethod
    def saved(self) -> Checkpoint: ...

    @abc.abstractmethod
    def restore(self, saved: Checkpoint) -> None: ...


def allocate(layout: dict[tree.Path, tuple[tuple[int, ...], Any]], advice: str) -> Arrays:
    """Zeros of these shapes and types, if they will fit. Pages are taken only as they fill."""
    size = sum(math.prod(shape) * np.dtype(kind).itemsize for shape, kind in layout.values())
    check_room(size, advice)
    return {key: np.zeros(shape, kind) for key, (shape, kind) in layout.items()}


def check_room(size: int, advice: str) -> None:
    if size > (free := _free_memory()):
        raise InputError(
            f"{advice} would take {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of memory is free."
        )


def as_tensors(arrays: Arrays) -> Nest:
    """Nested tensors that share the memory of `arrays`."""
    return tree.from_paths((key, torch.from_numpy(array)) for key, array in arrays.items())


def copy_into(targets: Nest, values: Nest) -> None:
    tree.map_leaves(Tensor.copy_, targets, values)


def _free_memory() -> int:
    free = psutil.virtual_memory().available
    try:
        with open("/sys/fs/cgroup/memory.max") as limit:  # a container may allow less
            return min(free, int(limit.read()))
    except (OSError, ValueError):
        return free
