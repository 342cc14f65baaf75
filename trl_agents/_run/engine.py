"""A population's training, under way: the pure functions, and the state that they advance."""

import torch
from torchrl.data import TensorDictReplayBuffer

from trl_agents import random
from trl_agents._jit import Backend
from trl_agents._run import population
from trl_agents._run.population import Member
from trl_agents._run.steppers import stepper
from trl_agents._run.user_replay import UserReplayStepper
from trl_agents._torch import tables, tree
from trl_agents._torch.threads import ThreadPool
from trl_agents._torch.tree import Nest
from trl_agents._training.assembly import Process
from trl_agents._training.collecting import with_carry
from trl_agents._training.online import Online
from trl_agents.memory._replay import Replay, follow
from trl_agents.memory._user_replay import UserReplay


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
            states.append(population.with_run_values(process.start(agent_state, key), member))
        self.stepper = stepper(process, tree.map_leaves(tables.stacked, *states))
        if isinstance(process, Online) and isinstance(process.memory, UserReplay):
            self.stepper = UserReplayStepper(process, process.memory, self.stepper)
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
