"""Whoever plays a group of a team: an agent that learns, a fixed policy, or chance."""

import abc
from collections.abc import Callable
from dataclasses import dataclass

import torch
from gymnasium.spaces import Discrete
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from trl_agents import random
from trl_agents._agent.agent import Agent, State
from trl_agents._agent.batches import without_absent
from trl_agents._agent.composed import composed
from trl_agents._base.errors import InputError
from trl_agents._envs.spaces import MASK
from trl_agents._envs.teams import OTHERS, PRESENT, Group
from trl_agents.random import Key

Move = tuple[State | None, Tensor]  # a player's next state, if it has one, and its actions
PlayerLike = Agent | tuple[Agent, State] | Callable[[Tensor], Tensor] | str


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
        return state, random.uniform(key, (*seen.batch_size, *low.shape), low, high)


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
        return state, self.as_scores(action).float().clamp(low, high)


@dataclass(frozen=True)
class GroupAgent(Player):
    """An agent that was made for the whole group."""

    agent: Agent

    @property
    def reads_others(self) -> bool:
        loss = composed(self.agent, "A group").learning.loss
        return bool(self.group.others) and OTHERS in getattr(loss, "in_keys", ())

    def init(self, key: Key) -> State:
        return self.agent.init(key)

    def act(self, state: State | None, seen: TensorDictBase, key: Key, explore: bool) -> Move:
        state, step = self.agent.act(state, self.view(seen), key, explore)
        return state, self.action_of(step)

    def update(self, state: State, batch: TensorDictBase, key: Key) -> tuple[State, TensorDict]:
        return self.agent.update(state, batch, key)

    def view(self, seen: TensorDictBase) -> TensorDictBase:
        return seen

    def action_of(self, step: TensorDictBase) -> Tensor:
        return step["action"]


class SharedAgent(GroupAgent):
    """An ordinary agent, which plays each of the group's agents and learns from them all."""

    def init(self, key: Key) -> State:
        state = self.agent.init(key)
        if "noise" in state:
            state["noise"] = torch.stack([state["noise"]] * self.group.size)
        return state

    def update(self, state: State, batch: TensorDictBase, key: Key) -> tuple[State, TensorDict]:
        rows = without_absent(batch).exclude(PRESENT, ("next", PRESENT))
        if isinstance(space := self.group.each.action, Discrete):
            allowed = rows[MASK].bool() if MASK in rows else rows["action"].isfinite()
            played = torch.where(allowed, rows["action"], -torch.inf).argmax(-1)
            rows["action"] = played + int(space.start)
        by_agent = TensorDict(rows.to_dict(), (*batch.batch_size, self.group.size))
        return self.agent.update(state, by_agent.reshape(-1), key)

    def view(self, seen: TensorDictBase) -> TensorDictBase:
        rows = (*seen.batch_size, self.group.size)
        by_agent = TensorDict({key: seen[key] for key in self.group.observed}, rows)
        if "is_init" in seen:
            by_agent["is_init"] = seen["is_init"].reshape(*seen.batch_size, 1, 1).expand(*rows, 1)
        return by_agent

    def action_of(self, step: TensorDictBase) -> Tensor:
        return self.as_scores(step["action"])


@dataclass(frozen=True)
class FrozenAgent(Player):
    """A trained agent, which plays greedily and learns no more."""

    learner: GroupAgent
    state: State

    def act(self, state: State | None, seen: TensorDictBase, key: Key, explore: bool) -> Move:
        frozen_state = self.state.apply(lambda leaf: leaf.to(key.device))
        return state, self.learner.act(frozen_state, seen, key, explore=False)[1]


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
    if agent.traits.experience.on_policy:
        raise InputError(f"A team learns from replay, and the agent for '{name}' is on-policy.")
    if agent.traits.in_sequences:
        raise InputError(f"A team has no recurrent members, and the agent for '{name}' is one.")
    made_for = agent.traits.spaces.signature() if agent.traits.spaces else []
    if made_for == group.signature():
        return GroupAgent(group, agent)
    if made_for == group.each.signature():
        return SharedAgent(group, agent)
    raise InputError(
        f"The agent for '{name}' was made for other spaces. Make it from ta.groups(env)['{name}']."
    )
