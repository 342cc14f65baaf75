"""A population's training, under way: the pure functions, and the state that they advance."""

import math
from collections.abc import Callable

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import TensorDictReplayBuffer

from trl_agents import random
from trl_agents._agent.agent import State
from trl_agents._base import streams
from trl_agents._base.errors import InputError
from trl_agents._jit import Backend
from trl_agents._run import population
from trl_agents._run.population import Member
from trl_agents._run.steppers import stepper
from trl_agents._torch import tables, tree
from trl_agents._torch.randomness import KeyedRandomness
from trl_agents._torch.threads import ThreadPool
from trl_agents._torch.tree import Nest
from trl_agents._training.assembly import Process
from trl_agents._training.collecting import with_carry
from trl_agents.memory._replay import Replay, follow
from trl_agents.random import Key

Revise = Callable[[State, Tensor, Key], State]


class Engine:
    """Every tensor of `state` has a leading member axis, and changes in place.

    Attributes:
        agent_state: The agent's part of it as users get it, with each environment's carry.
    """

    def __init__(
        self, process: Process, members: list[Member], agent_states: list[Nest], pool: ThreadPool
    ) -> None:
        self._pool = pool
        self.process, self.agent, self.members = process, process.agent, members
        self.envs = process.envs.count if process.envs else 1
        states = []
        for member, agent_state in zip(members, agent_states, strict=True):
            key = random.key(member.seed, agent_state["counters"]["steps"].device)
            states.append(
                population.with_run_values(process, process.start(agent_state, key), member)
            )
        self.stepper = stepper(process, tree.map_leaves(tables.stacked, *states))
        self.state = self.stepper.state
        self.agent_state = with_carry(self.state)
        memory = self.state["memory"]
        self._memory = memory if len(members) > 1 else tree.first_row(memory)
        self._buffer = self._as_buffer() if isinstance(process.memory, Replay) else None
        self._steps = self.state["steps"]
        self._episodes = self.state["tally"].get("episodes", torch.zeros(len(members)).long())

    @property
    def steps(self) -> int:
        return self._steps.tolist()[0]

    @property
    def episodes(self) -> list[int]:
        return self._episodes.tolist()

    @property
    def replay(self) -> TensorDictReplayBuffer | None:
        """The buffer whose storage the steps write to."""
        if self._buffer is None:
            return self._as_buffer()
        follow(self._buffer, self._memory)
        return self._buffer

    def prepare(self, backend: Backend) -> Backend:
        """Trace and compile the step. Gives the backend that it runs on."""
        width = population.call_width(self.agent, self.agent_state)
        return self.stepper.prepare(backend, width, self._pool)

    def _as_buffer(self) -> TensorDictReplayBuffer | None:
        return self.process.memory.as_buffer(self._memory, self.members[0].seed)


def revise_members(engine: Engine, revise: Revise, scores: list[float | None]) -> list[int]:
    """A score of None is a diverged member's. Gives the members whose weights were changed."""
    state, device = engine.agent_state, engine.state["keys"].device
    ranked = torch.tensor([-math.inf if x is None else x for x in scores], device=device)
    key = random.fold_in(random.key(engine.members[0].seed, device), engine.steps)
    with torch.no_grad(), KeyedRandomness(random.fold_in(key, streams.IMPLICIT)):
        result = revise(TensorDict(state, [len(scores)]).clone(), ranked, key)
        if not isinstance(result, TensorDictBase):
            raise InputError(f"revise must return the state, not {type(result).__name__}.")
        leaves, structure = tree.flatten(state)
        template = tree.Template(leaves, structure, "The state that revise returns")
        revised = tree.unflatten(template.leaves_of(result), structure)
        old, new = (engine.agent.traits.entries(x, "params") for x in (state, revised))
        same = [x.isclose(new[p], 0, 0, True).reshape(len(x), -1).all(1) for p, x in old.items()]
        tree.map_leaves(Tensor.copy_, state, revised)
    changed: list[int] = (~torch.stack(same).all(0)).nonzero()[:, 0].tolist() if same else []
    return changed
