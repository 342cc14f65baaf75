"""Acting in environments. Training, evaluation and `check` differ only in what they keep."""

import abc
from typing import NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from trl_agents import random
from trl_agents._agent.agent import Agent, check_is_agent
from trl_agents._agent.traits import Traits
from trl_agents._base.errors import InputError
from trl_agents._base.streams import ACT, ENVS, OF_A_MEMBER, WARM_UP
from trl_agents._envs.batch import Batch, EnvSource
from trl_agents._envs.pure.batch import PureBatch
from trl_agents._envs.spaces import Spaces
from trl_agents._envs.teams import EPISODE_REWARD
from trl_agents._jit import part
from trl_agents._torch import devices, tree
from trl_agents._torch.tree import Nest
from trl_agents.random import Key


class Choice(NamedTuple):
    state: Nest
    taken: Nest  # the observation, the action, and whatever else the agent's update needs
    action: Tensor  # as the environments take it


class Collecting(abc.ABC):
    """One member's step, as the two pure functions on either side of its environments' step.

    The state has "agent", "keys", "steps", "envs" and "carry": what the agent keeps for each
    environment's episode. It is on the device of its keys, but for what a host environment fills.
    """

    explores = True
    warmup = 0
    shares_frames = False  # whether it keeps a frame once for all the stacks that it is in

    def __init__(self, agent: Agent, envs: Batch) -> None:
        assert agent.traits.actions is not None
        self.agent, self.envs, self.actions = agent, envs, agent.traits.actions

    def start(self, agent_state: Nest, key: Key) -> Nest:
        keys, leaves = random.split(key, len(OF_A_MEMBER)), tree.by_path(agent_state)
        traits = self.agent.traits
        first = {path: leaves[path] for path in traits.carried} if self.explores else {}
        first |= {path: blank.to(key.device) for path, blank in traits.recurrent.items()}
        carry = ((path, torch.stack([x] * self.envs.count)) for path, x in first.items())
        home = devices.home(key.device)
        return {
            "agent": agent_state,
            "keys": keys,
            "steps": torch.tensor(0, device=home),
            "envs": self.envs.init(self.episodes_key(keys).to(home)),
            "carry": tree.from_paths(carry),
        }

    def episodes_key(self, keys: Key) -> Key:
        return keys[ENVS]

    @part("acting")
    def act(self, state: Nest) -> Choice:
        keys, envs = state["keys"], state["envs"]
        seen = devices.moved(envs["observation"] | {"is_init": envs["is_init"]}, keys.device)
        # Greedy actions leave the agent's count alone.
        clock = state["agent"]["counters"]["steps"] if self.explores else state["steps"]
        after, step = self.agent.act(
            TensorDict(with_carry(state), []),
            TensorDict(seen, [self.envs.count]),
            random.fold_in(keys[ACT], clock),
            self.explores,
        )
        if self.warmup:
            drawn = self.agent.warm_up_action(step, random.fold_in(keys[WARM_UP], clock))
            for place, x in tree.by_path({"action": drawn}).items():
                step[place] = torch.where(clock < self.warmup, x, step[place])
        kept = tree.as_nest(step.select(*self.agent.traits.stored, strict=False))
        observation = {name: seen[name] for name in envs["observation"]}
        leaves = tree.by_path(kept) | tree.by_path(observation)  # both may have a group's entries
        taken = devices.moved(tree.from_paths(leaves.items()), state["steps"].device)
        action = self.actions.playable(step["action"]).to(envs["is_init"].device)
        return Choice(_with_carry_apart(state, tree.by_path(after)), taken, action)

    @abc.abstractmethod
    def absorb(self, state: Nest, taken: Nest, outcome: Nest) -> Nest:
        """The state once the environments have stepped."""

    def advance(self, state: Nest) -> Nest:
        """The whole step, where the environments are pure."""
        assert isinstance(self.envs, PureBatch)
        state, taken, action = self.act(state)
        with part("the environment's step"):
            envs, outcome = self.envs.step(state["envs"], action)
        return self.absorb(state | {"envs": envs}, taken, outcome)

    def transitions(self, taken: Nest, outcome: Nest) -> TensorDict:
        after = {name: outcome[name] for name in ("next", "collector") if name in outcome}
        leaves = tree.by_path(taken) | tree.by_path(after)  # both may have a "next"
        return TensorDict(tree.from_paths(sorted(leaves.items())), [self.envs.count])


def with_carry(state: Nest) -> Nest:
    """The agent's state with each environment's carry in it, as `agent.act` takes it."""
    leaves = tree.by_path(state["agent"]) | tree.by_path(state.get("carry", {}))
    return tree.from_paths(leaves.items())


def _with_carry_apart(state: Nest, leaves: dict[tree.Path, Tensor]) -> Nest:
    before = tree.by_path(state["agent"])
    carry = {path: leaves[path] for path in tree.by_path(state.get("carry", {}))}
    agent = leaves | {path: before[path] for path in carry}
    return state | {
        "agent": tree.from_paths(agent.items()),
        "carry": tree.from_paths(carry.items()),
    }


def score_names(traits: Traits, spaces: Spaces) -> list[str]:
    """Of the columns of `scores`."""
    of_groups = (f"return/{name}" for name in traits.groups)
    return ["return", *of_groups, *(f"info/{name}" for name in spaces.info)]


def scores(traits: Traits, spaces: Spaces, outcome: Nest) -> Tensor:
    """Where an episode ended, its return, that of each group, and its info: [environments, scores].

    A group's return is the mean over its agents.
    """
    info = [outcome["info"][name] for name in spaces.info]
    if not traits.groups:
        return torch.stack([outcome["score"], *info], 1)
    totals = {name: outcome["next"][name][EPISODE_REWARD] for name in traits.groups}
    means = {name: total.flatten(1).mean(1).double() for name, total in totals.items()}
    judged = torch.stack([means[name] for name in traits.judged]).mean(0)
    return torch.stack([judged, *means.values(), *info], 1)


def check_fit(agent: Agent, source: EnvSource) -> None:
    check_is_agent(agent)
    if agent.traits.spaces is None:
        raise InputError("This agent learns from data, and has no environment to play in.")
    made_for, found = agent.traits.spaces.signature(), source.spaces.signature()
    if made_for != found:
        raise InputError(
            f"The agent was made for {'; '.join(made_for)}. "
            f"This environment has {'; '.join(found)}."
        )
