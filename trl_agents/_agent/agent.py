"""What every agent offers: pure functions over a state."""

import abc
from typing import Any, Self, TypeAlias

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase

from trl_agents import random
from trl_agents._agent.acting import PlainPolicy
from trl_agents._agent.traits import Traits
from trl_agents._base.errors import InputError
from trl_agents._envs.spaces import MASK
from trl_agents._jit import transformable
from trl_agents._torch import tree
from trl_agents._torch.context import vmap_by_loop
from trl_agents._torch.precision import networks_in_bfloat16
from trl_agents._torch.tree import Nest
from trl_agents.random import Key

State: TypeAlias = TensorDict
"""All that changes in an agent, as a TensorDict of tensors. A population's has a leading axis."""


class Agent(abc.ABC):
    """Pure functions over a state. Made by `compose`, `team`, or a recipe such as `dqn`.

    A state is a TensorDict of tensors only: weights, targets, optimizer moments, noise, counters
    and hyperparameters. No function changes its arguments or uses a global generator, and
    `ta.jit` and `torch.vmap` apply to `act` and `update`.
    """

    def __init__(self, traits: Traits) -> None:
        self.traits = traits
        # A stock loss can't be vmapped or differentiated twice, but its graph can.
        self._mappable_act = transformable(self._act)
        self._mappable_update = transformable(self._update)

    def __repr__(self) -> str:
        origin = self.traits.origin
        return f"Agent({self.traits.name}{f', {origin.settings}' if origin else ''})"

    def __deepcopy__(self, memo: object) -> "Agent":
        return self  # it holds nothing that changes

    def __reduce__(self) -> tuple[object, ...]:
        if (origin := self.traits.origin) is None:
            raise InputError(
                "A composed agent can't be pickled. Compose it again where it is needed, and send "
                "its state, or agent.policy(state)."
            )
        return origin.recipe.made, (origin.subject, origin.values, origin.of_run, origin.given)

    def init(self, key: Key) -> State:
        """A new state, on the device of `key`. `torch.vmap` over keys gives a population."""
        return vmap_by_loop(self._init)(random.check(key))

    def act(
        self, state: State, observation: TensorDictBase, key: Key, explore: bool = True
    ) -> tuple[State, TensorDictBase]:
        """The next state, and `observation` with "action" and the policy's other outputs added.

        An `is_init` entry marks the rows where an episode starts. With `explore=False` the action
        is greedy, and only a recurrent policy's memory changes in the state.
        """
        return self._mappable_act(state, observation, key, explore)

    def update(self, state: State, batch: TensorDictBase, key: Key) -> tuple[State, TensorDict]:
        """One step of every phase and of the targets, on transitions under TorchRL's keys.

        An on-policy agent takes a rollout, whose last batch dimension is time. The metrics are
        the loss's scalar outputs, statistics of its others, each phase's gradient norm and, where
        the loss gives one, each sample's squared "td_error".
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

    @abc.abstractmethod
    def as_plain(self, state: State) -> PlainPolicy:
        """The greedy policy from tensors to tensors, as it is exported."""

    @abc.abstractmethod
    def read_once(self) -> dict[str, object]:
        """What its parts hold now, of the values that a state has its own copy of.

        Those that came from a state, through `write_back`, are left out.
        """

    @abc.abstractmethod
    def parts(self) -> tuple[list[object], list[object]]:
        """The classes and functions that it is made of: its policy's, and the others."""

    def in_bfloat16(self) -> Self:
        """The same agent, but `act` and `update` run its networks' products in bfloat16."""
        twin = object.__new__(type(self))  # `copy` would make it anew, as a pickle does
        rounded = networks_in_bfloat16()
        vars(twin).update(
            vars(self),
            _mappable_act=transformable(rounded(self._act)),
            _mappable_update=transformable(rounded(self._update)),
        )
        return twin

    def burned_in(
        self, state: State, batch: TensorDictBase, steps: int, key: Key
    ) -> TensorDictBase:
        """Sequences without their first `steps`, which only bring recurrent states up to date."""
        return batch[:, steps:]

    def warm_up_action(self, step: TensorDictBase, key: Key) -> Any:
        """What is played before learning starts, in place of the action in `step`."""
        assert self.traits.actions is not None
        return self.traits.actions.drawn(key, step["action"], step.get(MASK, None))

    def unpacked(self, state: State) -> Nest:
        """`state` as nested dicts, once it is known to be one of this agent's."""
        check_is_state(state)
        if state["counters", "steps"].ndim:
            raise InputError(
                "This state is a population. Take one member with state[k], or use torch.vmap."
            )
        return tree.as_nest(state)


def check_is_agent(agent: object) -> None:
    if not isinstance(agent, Agent):
        raise InputError(f"Expected an agent, such as ta.dqn(env), not {type(agent).__name__}.")


def check_is_state(state: object) -> None:
    if isinstance(state, TensorDictBase) and "counters" in state:
        return
    if isinstance(state, TensorDictBase) and "agent" in state:
        raise InputError("This is the state of a whole run. The agent's is state['agent'].")
    raise InputError(f"Expected a state from agent.init, or run.state, not {type(state).__name__}.")
