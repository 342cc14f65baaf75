"""The pure agent that `compose` returns."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn

from trl_agents._base import keys
from trl_agents._base.errors import InputError
from trl_agents._base.keys import Key
from trl_agents._compose import weights
from trl_agents._compose.acting import Acting, Nest
from trl_agents._compose.learning import Learning
from trl_agents._compose.phases import module_tensors
from trl_agents._compose.policy import Policy
from trl_agents._envs.spaces import Spaces
from trl_agents._parts import schedules
from trl_agents._parts.optim import Tensors
from trl_agents._settings.agents import AgentSettings
from trl_agents._transforms import tree
from trl_agents._transforms.binding import bound, evaluating
from trl_agents._transforms.jit import jit, vmap_by_loop
from trl_agents._transforms.randomness import KeyedRandomness

State: TypeAlias = TensorDict


@dataclass(frozen=True)
class Recipe:
    """How a shipped agent was made, so that a run can record it and vary it."""

    name: str
    settings: AgentSettings
    make: Callable[..., "Agent"]


class Agent:
    """Pure functions over a state. Made by `compose`, or by a recipe such as `dqn`.

    A state is a TensorDict of tensors only: weights, targets, optimizer moments, noise, counters
    and hyperparameters. No function changes its arguments or uses a global generator, and
    `ta.jit` and `torch.vmap` apply to `act` and `update`.
    """

    def __init__(
        self,
        policy: nn.Module,
        acting: Acting,
        learning: Learning,
        initializer: weights.Initializer,
        greedy_names: dict[str, str],
    ) -> None:
        self._policy, self._acting, self._learning = policy, acting, learning
        self._initializer, self._greedy_names = initializer, greedy_names
        self._template = weights.Template(policy, learning.inventory)
        self._recipe: Recipe | None = None
        # A stock loss can't be vmapped, but its graph can, and an eager `jit` traces only for that.
        self._mappable_act = jit(self._act, "eager")
        self._mappable_update = jit(self._update, "eager")

    def __repr__(self) -> str:
        if self._recipe is None:
            return f"Agent({type(self._learning.loss).__name__})"
        return f"Agent({self._recipe.name}, {self._recipe.settings})"

    def __deepcopy__(self, memo: object) -> "Agent":
        return self  # it holds nothing that changes

    def __reduce__(self) -> tuple[Any, ...]:
        if self._recipe is None:
            raise InputError(
                "A composed agent can't be pickled. Compose it again where it is needed, and send "
                "its state, or agent.policy(state)."
            )
        return functools.partial(self._recipe.make, **self._recipe.settings.as_dict()), (
            self._spaces,
        )

    def init(self, key: Key) -> State:
        """A new state, on the device of `key`. `torch.vmap` over keys gives a population."""
        return vmap_by_loop(self._init)(keys.check(key))

    def act(
        self, state: State, observation: TensorDictBase, key: Key, explore: bool = True
    ) -> tuple[State, TensorDictBase]:
        """The next state, and `observation` with "action" and the policy's other outputs added.

        An `is_init` entry marks the rows where an episode starts. With `explore=False` the action
        is greedy, and the state doesn't change.
        """
        return self._mappable_act(state, observation, key, explore)

    def update(self, state: State, batch: TensorDictBase, key: Key) -> tuple[State, TensorDict]:
        """One step of every phase and of the targets, on transitions under TorchRL's keys.

        An on-policy agent takes a rollout, whose last batch dimension is time. The metrics are
        the loss's scalar outputs and, where the loss gives one, each sample's "td_error".
        """
        return self._mappable_update(state, batch, key)

    def policy(self, state: State) -> TensorDictModule:
        """A module with its own copy of the weights, for collectors and `env.rollout`.

        It is greedy, and explores only under `ExplorationType.RANDOM`, which collectors set.
        """
        nest = self._opened(state)
        online = self._template.holding(module_tensors(nest))
        greedy = self._template.holding(self._greedy_tensors(nest)) if self._greedy_names else None
        return Policy(online, greedy, self._acting, nest)

    def write_back(self, state: State) -> None:
        """Copy the state's weights into the modules and the loss that were composed.

        A module that the loss made an ensemble of gets the ensemble's first member.
        """
        weights.write_back(self._learning.inventory, module_tensors(self._opened(state)))

    @property
    def _spaces(self) -> Spaces | None:
        return self._acting.spaces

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
        nest = self._opened(state)
        values = module_tensors(nest) if explore else self._greedy_tensors(nest)

        def run_policy(seen: TensorDictBase) -> TensorDictBase:
            inventory = self._learning.inventory
            with bound(inventory, values), evaluating(self._policy), KeyedRandomness(key):
                return self._policy(seen.clone())

        with torch.no_grad():
            changes, step = self._acting(run_policy, nest, observation, keys.check(key), explore)
        return TensorDict(nest | changes, []), step

    def _update(self, state: State, batch: TensorDictBase, key: Key) -> tuple[State, TensorDict]:
        with torch.no_grad():
            nest, metrics = self._learning(self._opened(state), batch, keys.check(key))
        return TensorDict(nest, []), TensorDict(metrics, [])

    def _greedy_tensors(self, state: Nest) -> Tensors:
        values = module_tensors(state)
        return values | {online: values[target] for online, target in self._greedy_names.items()}

    def _opened(self, state: State) -> Nest:
        """`state` as nested dicts, once it is known to be one of this agent's."""
        if not isinstance(state, TensorDictBase) or "counters" not in state:
            raise InputError(f"Expected a state from agent.init, not {type(state).__name__}.")
        if state["counters", "steps"].ndim:
            raise InputError(
                "This state is a population. Take one member with state[k], or use torch.vmap."
            )
        nest = tree.from_paths(tree.by_path(state).items())
        values = module_tensors(nest)
        for name, original in self._learning.inventory.originals.items():
            if name not in values or values[name].shape != original.shape:
                raise InputError(
                    f"This state is another agent's: it has no '{name}' of shape "
                    f"{list(original.shape)}."
                )
        return nest
