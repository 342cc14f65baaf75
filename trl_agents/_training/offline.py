"""Training on fixed data, with no environment. A step is one update."""

import torch
from tensordict import TensorDict

from trl_agents import random
from trl_agents._agent.agent import Agent
from trl_agents._base.streams import OF_A_MEMBER
from trl_agents._base.trials import trial
from trl_agents._jit import repeat
from trl_agents._torch import devices, tree
from trl_agents._torch.tree import Nest
from trl_agents._training.updates import Learner, due_updates
from trl_agents.memory import Memory
from trl_agents.memory._placing import Placed
from trl_agents.random import Key


class Offline:
    """Its state is like that of `Online`, without environments and episodes."""

    envs = None

    @trial("Trying an update, whose result is dropped")
    def __init__(self, agent: Agent, memory: Memory, example: Nest) -> None:
        self.agent, self.memory = agent, memory
        self.episode_columns: list[str] = []
        self._blank = Placed(tree.as_nest(memory.init(TensorDict({}, [0]))), "The memory")
        key = random.key(0, example["counters"]["steps"].device)
        self.learner = Learner(agent, memory, self._untallied(example, key))

    def start(self, agent_state: Nest, key: Key) -> Nest:
        return self._untallied(agent_state, key) | {"tally": self.learner.blank_tally(key.device)}

    def advance(self, state: Nest) -> Nest:
        agent, before = state["agent"], state["steps"]
        counters = agent["counters"] | {"steps": agent["counters"]["steps"] + 1}
        state = state | {"agent": agent | {"counters": counters}, "steps": before + 1}
        return repeat(self.learner.learn, state, due_updates(self.memory, state, before))

    def _untallied(self, agent_state: Nest, key: Key) -> Nest:
        return {
            "agent": agent_state,
            "keys": random.split(key, len(OF_A_MEMBER)),
            "steps": torch.tensor(0, device=devices.home(key.device)),
            "memory": self._blank.on(key.device),
        }
