"""What every agent offers: pure functions over a state."""

import abc
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from trl_agents import random
from trl_agents._base.errors import InputError
from trl_agents._envs.spaces import MASK, Spaces
from trl_agents._parts.actions import Actions
from trl_agents._settings.agents import AgentSettings
from trl_agents._settings.run import Diet
from trl_agents._transforms import tree
from trl_agents._transforms.jit import jit, vmap_by_loop
from trl_agents.random import Key

State: TypeAlias = TensorDict


@dataclass(frozen=True)
class Recipe:
    """How a shipped agent was made, so that a run can record it and vary it."""

    name: str
    settings: AgentSettings
    make: Callable[..., "Agent"]
    subject: Any  # what `make` takes before the settings: spaces, or the form of the data

    def remade(self, **changes: Any) -> "Agent":
        return self.make(self.subject, **self.settings.as_dict() | self.settings.expand(changes))


class Agent(abc.ABC):
    """Pure functions over a state. Made by `compose`, `team`, or a recipe such as `dqn`.

    A state is a TensorDict of tensors only: weights, targets, optimizer moments, noise, counters
    and hyperparameters. No function changes its arguments or uses a global generator, and
    `ta.jit` and `torch.vmap` apply to `act` and `update`.
    """

    # All that the training loop knows of an agent, besides its public functions.
    _actions: Actions | None  # None for an agent without an environment
    _diet: Diet
    _objectives: set[str]  # the metrics that are minimised
    _stored_outputs: list[Any]  # what `update` needs of the results of `act`
    _recipe: Recipe | None = None
    _run_defaults: Mapping[str, Any] = {}

    def __init__(self) -> None:
        # A stock loss can't be vmapped, but its graph can, and an eager `jit` traces only for that.
        self._mappable_act = jit(self._act, "eager")
        self._mappable_update = jit(self._update, "eager")

    def __repr__(self) -> str:
        settings = f", {self._recipe.settings}" if self._recipe else ""
        return f"Agent({self._name}{settings})"

    def __deepcopy__(self, memo: object) -> "Agent":
        return self  # it holds nothing that changes

    def __reduce__(self) -> tuple[Any, ...]:
        if self._recipe is None:
            raise InputError(
                "A composed agent can't be pickled. Compose it again where it is needed, and send "
                "its state, or agent.policy(state)."
            )
        make = functools.partial(self._recipe.make, **self._recipe.settings.as_dict())
        return make, (self._recipe.subject,)

    def init(self, key: Key) -> State:
        """A new state, on the device of `key`. `torch.vmap` over keys gives a population."""
        return vmap_by_loop(self._init)(random.check(key))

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
        the loss's scalar outputs and, where the loss gives one, each sample's squared "td_error".
        """
        return self._mappable_update(state, batch, key)

    @abc.abstractmethod
    def policy(self, state: State) -> TensorDictModuleBase:
        """A module with its own copy of the weights, for collectors and `env.rollout`.

        It is greedy, and explores only under `ExplorationType.RANDOM`, which collectors set.
        """

    @abc.abstractmethod
    def write_back(self, state: State) -> None:
        """Copy the state's weights into the modules and the loss that were composed.

        A module that the loss made an ensemble of gets the ensemble's first member.
        """

    @abc.abstractmethod
    def _init(self, key: Key) -> State: ...

    @abc.abstractmethod
    def _act(
        self, state: State, observation: TensorDictBase, key: Key, explore: bool
    ) -> tuple[State, TensorDictBase]: ...

    @abc.abstractmethod
    def _update(
        self, state: State, batch: TensorDictBase, key: Key
    ) -> tuple[State, TensorDict]: ...

    @property
    def _name(self) -> str:
        return self._recipe.name if self._recipe else type(self).__name__

    @property
    def _spaces(self) -> Spaces | None:
        return self._actions.spaces if self._actions else None

    def _warm_up_action(self, step: TensorDictBase, key: Key) -> Tensor:
        """What is played before learning starts, in place of the action in `step`."""
        assert self._actions is not None
        drawn = self._actions.random(key, step["action"], step.get(MASK, None))
        return self._actions.in_space(drawn)

    def unpacked(self, state: State) -> dict[str, Any]:
        """`state` as nested dicts, once it is known to be one of this agent's."""
        if not isinstance(state, TensorDictBase) or "counters" not in state:
            raise InputError(f"Expected a state from agent.init, not {type(state).__name__}.")
        if state["counters", "steps"].ndim:
            raise InputError(
                "This state is a population. Take one member with state[k], or use torch.vmap."
            )
        return tree.from_paths(tree.by_path(state).items())
