"""Fixed rows, which take the place of environments and replay."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from trl_agents import random
from trl_agents._base.errors import InputError
from trl_agents._datasets.source import SAMPLE, DataLike, DataSource, as_floats
from trl_agents._settings.run import RunSettings
from trl_agents._torch import devices, tree
from trl_agents._torch.tree import Nest
from trl_agents.memory._interface import Memory
from trl_agents.memory._placing import Placed
from trl_agents.random import Key
from trl_agents.schedules import Hyper


class Dataset(Memory):
    """One update for each step, on `batch_size` rows that are drawn with replacement.

    The rows never change, so they are no part of the state, and a population shares one copy.
    """

    def __init__(self, data: DataLike | DataSource, batch_size: int = 64) -> None:
        rows = (data if isinstance(data, DataSource) else DataSource(data)).rows
        self._rows, self._size = Placed(tree.as_nest(rows), "The data"), len(rows)
        self.batch_size: int = RunSettings.schema().read("batch_size", batch_size)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._size} rows, batch_size={self.batch_size})"

    def init(self, example: TensorDictBase) -> Nest:
        if tree.by_path(example):
            raise InputError("A Dataset is fixed, so it can't remember an environment's steps.")
        return {}

    def add(self, state: Nest, transitions: TensorDictBase) -> Nest:
        return state

    def sample(self, state: Nest, key: Key, hyper: Hyper) -> TensorDictBase:
        table = self._rows.on(key.device)
        with devices.on(device := devices.of(table)):
            index = random.randint(key, (self.batch_size,), 0, self._size).to(device)
            rows = tree.map_leaves(lambda leaf: _usable(leaf[index]), table)
        if SAMPLE in rows:
            rows[SAMPLE] = as_floats(rows[SAMPLE])
        return TensorDict(rows, [self.batch_size])

    def updates_due(self, state: Nest, before: Tensor, after: Tensor) -> Tensor:
        return after - before


def _usable(leaf: Tensor) -> Tensor:
    return leaf.to(torch.float32) if leaf.is_floating_point() else leaf
