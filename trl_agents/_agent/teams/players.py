"""Whoever plays a group of a team: an agent that learns, a fixed policy, or chance."""

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from gymnasium.spaces import Discrete
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import expand_as_right
from torch import Tensor

from trl_agents import random
from trl_agents._agent.agent import Agent, State
from trl_agents._agent.batches import without_absent
from trl_agents._agent.composed import composed
from trl_agents._base.errors import InputError
from trl_agents._envs.spaces import MASK
from trl_agents._envs.teams import PRESENT, Group
from trl_agents._torch.tree import Path, path_of
from trl_agents.random import Key

PlayerLike = Agent | tuple[Agent, State] | Callable[[Tensor], Tensor] | str


class Move(NamedTuple):
    """A player's next state if it has one, its actions, and what else its update needs."""

    state: State | None
    action: Tensor
    kept: Mapping[Path, Tensor] = {}


@dataclass(frozen=True)
class Player(abc.ABC):
    group: Group

    @abc.abstractmethod
    def act(self, state: State | None, seen: TensorDictBase, key: Key, explore: bool) -> Move:
        """Its actions are in the group's Box."""

    def as_scores(self, action: Tensor) -> Tensor:
        """Each agent's own action, in the group's Box."""
        space = self.group.each.action
        if not isinstance(space, Discrete):
            return action
        values = torch.arange(int(space.n), device=action.device) + int(space.start)
        return (action.unsqueeze(-1) == values).float()


class RandomPlayer(Player):
    def act(self, state: State | None, seen: TensorDictBase, key: Key, explore: bool) -> Move:
        low, high = (bound.to(key.device) for bound in self.group.bounds())
        return Move(state, random.uniform(key, (*seen.batch_size, *low.shape), low, high))


@dataclass(frozen=True)
class FixedPolicy(Player):
    function: Callable[[Tensor], Tensor]

    def act(self, state: State | None, seen: TensorDictBase, key: Key, explore: bool) -> Move:
        action = self.function(seen["observation"])
        expected = [*seen.batch_size, self.group.size, *(self.group.each.action.shape or ())]
        if not isinstance(action, Tensor) or list(action.shape) != expected:
            found = list(action.shape) if isinstance(action, Tensor) else type(action).__name__
            raise InputError(f"A fixed policy must give a tensor of shape {expected}, not {found}.")
        low, high = (bound.to(key.device) for bound in self.group.bounds())
        return Move(state, self.as_scores(action).float().clamp(low, high))


@dataclass(frozen=True)
class GroupAgent(Player):
    """An agent that was made for the whole group."""

    agent: Agent

    @property
    def kept(self) -> list[Path]:
        return [key for key in map(path_of, self.agent.traits.stored) if key != ("action",)]

    def reads(self, key: str) -> bool:
        return key in getattr(composed(self.agent, "A group").learning.loss, "in_keys", ())

    def init(self, key: Key) -> State:
        return self.agent.init(key)

    def act(self, state: State | None, seen: TensorDictBase, key: Key, explore: bool) -> Move:
        return self.move(*self.agent.act(state, self.view(seen), key, explore))

    def move(self, state: State | None, step: TensorDictBase) -> Move:
        return Move(state, self.action_of(step), {x: step[x] for x in self.kept if x in step})

    def view(self, seen: TensorDictBase) -> TensorDictBase:
        if not self.kept:
            return seen
        # Its loss sees zeros for the absent, and compares its outputs with those that it gives now.
        shown = expand_as_right(seen[PRESENT][..., 0], seen["observation"])
        return seen.copy().set("observation", seen["observation"].masked_fill(~shown, 0))

    def action_of(self, step: TensorDictBase) -> Tensor:
        return step["action"]

    def rows(self, batch: TensorDictBase) -> TensorDictBase:
        """The group's transitions, as the agent's update takes them."""
        return batch


class DirectAgent(GroupAgent):
    """One that gives each agent's own action, and so no scores."""

    def action_of(self, step: TensorDictBase) -> Tensor:
        return self.as_scores(step["action"])

    def rows(self, batch: TensorDictBase) -> TensorDictBase:
        if not isinstance(space := self.group.each.action, Discrete):
            return batch
        allowed = batch[MASK].bool() if MASK in batch else batch["action"].isfinite()
        played = torch.where(allowed, batch["action"], -torch.inf).argmax(-1)
        return batch.copy().set("action", played + int(space.start))


class SharedAgent(DirectAgent):
    """An ordinary agent, which plays each of the group's agents and learns from them all."""

    def init(self, key: Key) -> State:
        state = self.agent.init(key)
        if "noise" in state:
            state["noise"] = torch.stack([state["noise"]] * self.group.size)
        return state

    def rows(self, batch: TensorDictBase) -> TensorDictBase:
        rows = super().rows(without_absent(batch).exclude(PRESENT, ("next", PRESENT)))
        by_agent = TensorDict(rows.to_dict(), (*batch.batch_size, self.group.size))
        if self.agent.traits.experience.on_policy:  # each agent's rollout is one of its own
            return by_agent.transpose(-1, -2).reshape(-1, batch.shape[-1])
        return by_agent.reshape(-1)

    def view(self, seen: TensorDictBase) -> TensorDictBase:
        seen, rows = super().view(seen), (*seen.batch_size, self.group.size)
        by_agent = TensorDict({key: seen[key] for key in self.group.observed}, rows)
        if "is_init" in seen:
            by_agent["is_init"] = seen["is_init"].reshape(*seen.batch_size, 1, 1).expand(*rows, 1)
        return by_agent


@dataclass(frozen=True)
class FrozenAgent(Player):
    """A trained agent, which plays greedily and learns no more."""

    learner: GroupAgent
    state: State

    def act(self, state: State | None, seen: TensorDictBase, key: Key, explore: bool) -> Move:
        frozen_state = self.state.apply(lambda leaf: leaf.to(key.device))
        return Move(state, self.learner.act(frozen_state, seen, key, explore=False).action)


def player(name: str, group: Group, choice: PlayerLike) -> Player:
    if isinstance(choice, Agent):
        return _learner(name, group, choice)
    if isinstance(choice, tuple) and len(choice) == 2 and isinstance(choice[0], Agent):
        choice[0].unpacked(choice[1])
        return FrozenAgent(group, _learner(name, group, choice[0]), choice[1].clone())
    if callable(choice):
        return FixedPolicy(group, choice)
    if choice == "random":
        return RandomPlayer(group)
    raise InputError(
        f"The group '{name}' takes an agent, (agent, state), a function or 'random', "
        f"not {choice!r}."
    )


def _learner(name: str, group: Group, agent: Agent) -> GroupAgent:
    if agent.traits.in_sequences:
        raise InputError(f"A team has no recurrent members, and the agent for '{name}' is one.")
    made_for = agent.traits.spaces.signature() if agent.traits.spaces else []
    if made_for == group.signature():
        return GroupAgent(group, agent)
    if made_for == group.direct.signature():
        return DirectAgent(group, agent)
    if made_for == group.each.signature():
        return SharedAgent(group, agent)
    raise InputError(
        f"The agent for '{name}' was made for other spaces. Make it from ta.groups(env)['{name}']."
    )
