"""The last few steps of every environment, for an on-policy agent."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from trl_agents._envs.batch import DONE, TRUNCATED
from trl_agents._settings.run import RunSettings
from trl_agents._torch import devices, tables, tree
from trl_agents._torch.tree import Nest
from trl_agents.memory._interface import Memory
from trl_agents.random import Key
from trl_agents.schedules import Hyper


class Rollout(Memory):
    """An update after every `length` steps, on those steps: [environments, time]."""

    def __init__(self, length: int) -> None:
        self.period = RunSettings.schema().read("rollout", length)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.period})"

    def init(self, example: TensorDictBase) -> Nest:
        def table(leaf: Tensor) -> Tensor:
            return tables.blank((len(leaf), self.period, *leaf.shape[1:]), leaf.dtype)

        rows = tree.as_nest(example)
        state = {"rows": tree.map_leaves(table, rows), "time": torch.tensor(0)}
        return devices.moved(state, devices.of(rows))

    def add(self, state: Nest, transitions: TensorDictBase) -> Nest:
        index = torch.arange(len(transitions), device=state["time"].device), state["time"][None]
        rows = tree.map_leaves(
            lambda table, x: tables.put(table, index, x), state["rows"], tree.as_nest(transitions)
        )
        return state | {"rows": rows, "time": (state["time"] + 1) % self.period}

    def sample(self, state: Nest, key: Key, hyper: Hyper) -> TensorDictBase:
        return TensorDict(state["rows"], state["rows"]["next"]["done"].shape[:2])

    def updates_due(self, state: Nest, before: Tensor, after: Tensor) -> Tensor:
        return (state["time"] == 0).long()

    def cut(self, state: Nest, envs: Tensor) -> Nest:
        last = torch.arange(self.period, device=envs.device) == (state["time"] - 1) % self.period
        rows, ended = tree.by_path(state["rows"]), (envs[:, None] & last)[..., None]
        rows |= {flag: rows[flag] | ended for flag in (DONE, TRUNCATED)}
        return state | {"rows": tree.from_paths(rows.items())}
