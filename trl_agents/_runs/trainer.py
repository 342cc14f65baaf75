"""The mutable shell around an agent's pure steps."""

import abc
import functools
from pathlib import Path

import torch

from trl_agents._agent.agent import Agent
from trl_agents._base.errors import InputError
from trl_agents._envs.hosts.base import Envs, Finished
from trl_agents._runs import population, steps
from trl_agents._runs.population import Member
from trl_agents._runs.storage.checkpoint import Checkpoint
from trl_agents._settings.run import RunSettings
from trl_agents._transforms import tree
from trl_agents._transforms.program import Program
from trl_agents._transforms.tree import Nest
from trl_agents.memory._base import Batches, copy_into


class Trainer(abc.ABC):
    """One member or many. Every tensor has a leading member axis, and changes in place."""

    envs: Envs | None = None
    signature: list[str]  # of what it trains on
    read: set[tree.Path]  # the buffers that its steps may depend on, once they are prepared

    def __init__(
        self, agent: Agent, members: list[Member], state: Nest, settings: RunSettings
    ) -> None:
        self.agent, self.members, self.state, self._settings = agent, members, state, settings
        self.steps = 0
        self._device = state["counters"]["steps"].device
        self._keys = torch.stack([steps.member_keys(m.seed) for m in members]).to(self._device)

    @abc.abstractmethod
    def step(self) -> list[Finished]: ...

    def start(self) -> None:  # noqa: B027
        """Get ready for the first step of a new run."""

    def illustrate(self, folder: Path) -> None:  # noqa: B027
        """Write whatever shows the progress better than numbers do."""

    def prepare(self) -> str:
        """Trace and compile the steps. Gives the backend that they run on."""
        learn = functools.partial(steps.learn_and_tally, self.agent, self.batches)
        self._learn = Program(learn, self._learning, self._settings.backend, self._width)
        self.read = self._learn.read
        return self._learn.backend

    def saved(self) -> Checkpoint:
        return Checkpoint({"state": self.state, "tally": self.tally}, {"steps": self.steps})

    def restore(self, saved: Checkpoint) -> None:
        if _shapes(saved.tensors["state"]) != _shapes(self.state):
            raise InputError(
                "The checkpoint is of another agent, or of other settings, than these."
            )
        copy_into(self.state, saved.tensors["state"])
        copy_into(self.tally, saved.tensors["tally"])
        self.steps = saved.facts["steps"]

    @property
    def _width(self) -> int:
        return population.call_width(self.state)

    def _learn_from(self, batches: Batches, example: Nest) -> None:
        """A first update, on one member's `example`, names the metrics and reports a misfit."""
        self.batches, own = batches, {"state": self.state, "keys": self._keys}
        trial = first_member(own) | {"memory": example}
        self.metric_names = list(steps.learn(self.agent, batches, trial)[1])
        shape = (len(self.members), len(self.metric_names))
        self.tally = {
            "totals": torch.zeros(shape, device=self._device),
            "broke_at": torch.zeros(shape, dtype=torch.int64, device=self._device),
        }
        self._learning = own | {"memory": batches.buffers, "tally": self.tally}


def first_member(buffers: Nest) -> Nest:
    return tree.map_leaves(lambda leaf: leaf[0], buffers)


def _shapes(nest: Nest) -> dict[tree.Path, torch.Size]:
    return {path: leaf.shape for path, leaf in tree.by_path(nest).items()}
