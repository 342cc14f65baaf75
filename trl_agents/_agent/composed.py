"""The agent that `compose` returns: one policy, and one loss."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModule
from torch import nn

from trl_agents import random, schedules
from trl_agents._agent import weights
from trl_agents._agent.acting import Acting
from trl_agents._agent.agent import Agent, State
from trl_agents._agent.batches import UNCLIPPED
from trl_agents._agent.learning import Learning
from trl_agents._agent.phases import module_tensors
from trl_agents._agent.policy import Policy
from trl_agents._base.errors import InputError
from trl_agents._transforms import tree
from trl_agents._transforms.binding import bound, evaluating
from trl_agents._transforms.randomness import KeyedRandomness
from trl_agents._transforms.tree import Nest
from trl_agents.optim import Tensors
from trl_agents.random import Key


class Composed(Agent):
    def __init__(
        self,
        policy: nn.Module,
        acting: Acting,
        learning: Learning,
        initializer: weights.Initializer,
        greedy_names: dict[str, str],
    ) -> None:
        super().__init__()
        self._policy, self._acting, self._learning = policy, acting, learning
        self._initializer, self._greedy_names = initializer, greedy_names
        self._template = weights.Template(policy, learning.inventory)
        self._actions = acting.actions
        self._diet = "rollouts" if learning.on_policy else "replay" if acting.actions else "data"
        self._objectives = {name for runner in learning.phases for name in runner.phase.objectives}
        of_sampling = [
            UNCLIPPED,
            *getattr(policy, "log_prob_keys", ()),
            *_distribution_keys(policy),
        ]
        self._stored_outputs = ["action", *(of_sampling if learning.on_policy else ())]

    def policy(self, state: State) -> TensorDictModule:
        nest = self.unpacked(state)
        online = self._template.holding(module_tensors(nest))
        greedy = self._template.holding(self._greedy_tensors(nest)) if self._greedy_names else None
        return Policy(online, greedy, self._acting, nest)

    def write_back(self, state: State) -> None:
        weights.write_back(self._learning.inventory, module_tensors(self.unpacked(state)))

    @property
    def _name(self) -> str:
        return self._recipe.name if self._recipe else type(self._learning.loss).__name__

    def _init(self, key: Key) -> State:
        acting = self._acting
        state = self._learning.init(self._initializer(key))
        if acting.exploration is not None:
            numbers = schedules.as_numbers(acting.exploration.hyper, "explore")
            state["hyper"] |= {name: torch.tensor(float(x)) for name, x in numbers.items()}
        if acting.remembers_noise and acting.actions is not None:
            state["noise"] = torch.zeros(acting.actions.shape)
        return TensorDict(tree.map_leaves(lambda x: x.to(key.device), state), [])

    def _act(
        self, state: State, observation: TensorDictBase, key: Key, explore: bool
    ) -> tuple[State, TensorDictBase]:
        nest, key = self.unpacked(state), _beside(state, key)
        values = module_tensors(nest) if explore else self._greedy_tensors(nest)

        def run_policy(seen: TensorDictBase) -> TensorDictBase:
            inventory = self._learning.inventory
            with bound(inventory, values), evaluating(self._policy), KeyedRandomness(key):
                return self._policy(seen.clone())

        with torch.no_grad():
            changes, step = self._acting(run_policy, nest, observation, key, explore)
        return TensorDict(nest | changes, []), step

    def _update(self, state: State, batch: TensorDictBase, key: Key) -> tuple[State, TensorDict]:
        with torch.no_grad():
            nest, metrics = self._learning(self.unpacked(state), batch, _beside(state, key))
        return TensorDict(nest, []), TensorDict(metrics, [])

    def _greedy_tensors(self, state: Nest) -> Tensors:
        values = module_tensors(state)
        return values | {online: values[target] for online, target in self._greedy_names.items()}

    def unpacked(self, state: State) -> Nest:
        nest = super().unpacked(state)
        values = module_tensors(nest)
        for name, original in self._learning.inventory.originals.items():
            if name not in values or values[name].shape != original.shape:
                raise InputError(
                    f"This state is another agent's: it has no '{name}' of shape "
                    f"{list(original.shape)}."
                )
        return nest


def _beside(state: State, key: Key) -> Key:
    """Draws are made on the key's device."""
    return random.check(key).to(state["counters", "steps"].device)


def _distribution_keys(policy: nn.Module) -> list[Any]:
    """The outputs that a policy's distribution is made from, for a loss that compares two."""
    samplers = [x for x in policy.modules() if isinstance(x, ProbabilisticTensorDictModule)]
    return [key for sampler in samplers for key in sampler.in_keys if key in policy.out_keys]  # type: ignore[operator]


def composed(agent: Agent, user: str) -> Composed:
    if not isinstance(agent, Composed):
        raise InputError(f"{user} takes an agent from compose or a single-agent recipe.")
    return agent
