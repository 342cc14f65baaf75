"""Training on fixed data, with no environment. A step is one update."""

import math
from pathlib import Path

import torch
from tensordict import TensorDict

from trl_agents import random
from trl_agents._agent.agent import Agent
from trl_agents._agent.composed import composed
from trl_agents._envs import images
from trl_agents._envs.datasets import SAMPLE, DataSource, SampleForm, as_floats
from trl_agents._envs.hosts.base import Finished
from trl_agents._runs.population import Member, as_nest
from trl_agents._runs.storage.files import replacing
from trl_agents._runs.trainer import Trainer, first_member
from trl_agents._settings.run import RunSettings
from trl_agents._transforms import tree
from trl_agents._transforms.tree import Nest
from trl_agents.memory._base import Batches

_GRID = 64


class DataTrainer(Trainer):
    def __init__(
        self, agent: Agent, members: list[Member], state: Nest, data: DataSource, s: RunSettings
    ) -> None:
        super().__init__(agent, members, state, s)
        self.signature = data.signature
        phases = composed(agent, "Training on data").learning.phases
        # Every minibatch of a phase gets `batch_size` fresh rows.
        count = s.batch_size * math.lcm(*(runner.phase.minibatches for runner in phases))
        batches = _Draws(data, len(members), count)
        self._learn_from(batches, first_member(batches.buffers))

    @property
    def _width(self) -> int:
        return 1  # members share the data, and a vmapped call would need a copy for each

    def step(self) -> list[Finished]:
        self.steps += 1
        self.state["counters"]["steps"].fill_(self.steps)
        self._learn()
        return []

    def illustrate(self, folder: Path) -> None:
        """If the policy makes pictures out of nothing, draw a grid: the same draws each time."""
        if composed(self.agent, "Drawing").policy_module.in_keys:
            return
        key = random.key(0).to(self.state["counters"]["steps"].device)
        for index, state in enumerate(TensorDict(self.state, [len(self.members)])):
            made = self.agent.act(state, TensorDict({}, [_GRID]), key, explore=False)[1]
            samples = made.get(SAMPLE, torch.empty(0))
            if (pictures := SampleForm(samples.shape[1:], True).as_pictures(samples)) is not None:
                member = f"-member-{index}" if len(self.members) > 1 else ""
                with replacing(folder / "samples" / f"step-{self.steps:09d}{member}.png") as file:
                    images.grid(pictures).save(file, "png")


class _Draws(Batches):
    def __init__(self, data: DataSource, members: int, count: int) -> None:
        self._rows, self._count = len(data.rows), count
        self.buffers = tree.map_leaves(lambda x: x.expand(members, *x.shape), as_nest(data.rows))

    def batch(self, own: Nest, hyper: Nest, key: random.Key) -> TensorDict:
        index = random.randint(key, (self._count,), 0, self._rows)
        rows = tree.map_leaves(lambda leaf: _usable(leaf[index]), own)
        if SAMPLE in rows:
            rows[SAMPLE] = as_floats(rows[SAMPLE])
        return TensorDict(rows, [self._count])


def _usable(leaf: torch.Tensor) -> torch.Tensor:
    return leaf.float() if leaf.is_floating_point() else leaf
