"""The spaces of an environment with several agents, which fall into groups."""

import functools
import math
from dataclasses import dataclass, field, replace

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, flatdim

from trl_agents._base.errors import InputError
from trl_agents._envs.spaces import MASK, OF_A_STEP, Spaces
from trl_agents._torch.tree import Path

PRESENT = "present"
OTHERS = "others"
STATE = "state"  # what a group gets of the whole environment
OWN_STATE = "global_state"  # the entry of a team's observation that has the environment's own
EPISODE_REWARD = "episode_reward"


@dataclass(frozen=True, kw_only=True)
class Group(Spaces):
    """Agents with equal spaces, as one. Every entry has an axis for them, after the batch's.

    Its actions are a Box. For a discrete one they are scores, and the highest is played.

    Attributes:
        each: The spaces of one agent, which may act in a Discrete.
        others: How many numbers the other groups' observations and actions come to.
        state: How many numbers are in the "state" that its loss may read: the environment's global
            state if it has one, and otherwise all its agents' observations.
    """

    each: Spaces
    others: int = 0
    state: int = 0

    @classmethod
    def of(cls, size: int, seen: Box, actions: Box | Discrete, masked: bool) -> "Group":
        each_sees = (
            Dict({"observation": seen, MASK: MultiBinary(flatdim(actions))}) if masked else seen
        )
        scores = actions if isinstance(actions, Box) else Box(0, 1, (int(actions.n),))
        whole = Dict({"observation": _repeated(seen, size), PRESENT: _flags(size)})
        return cls(whole, _repeated(scores, size), each=Spaces(each_sees, actions))

    @functools.cached_property
    def observed(self) -> dict[str, Box | MultiBinary]:
        """Its agents' observations, and their action masks if they have any."""
        assert isinstance(self.observation, Dict)
        seen = self.observation["observation"]
        assert isinstance(seen, Box)
        found: dict[str, Box | MultiBinary] = {"observation": seen}
        return found | {
            x.name: MultiBinary((self.size, *x.shape)) for x in self.each.fields if x.key == (MASK,)
        }

    @functools.cached_property
    def direct(self) -> "Group":
        """The same, with masks, and with each agent's Discrete action in place of its scores."""
        if not isinstance(own := self.each.action, Discrete):
            return self
        seen = Dict(self.observed | {PRESENT: _flags(self.size)})
        actions = MultiDiscrete([own.n] * self.size, start=[own.start] * self.size)
        return replace(self, observation=seen, action=actions)

    @functools.cached_property
    def central(self) -> Spaces:
        """Like `each`, for a critic that also observes the "state"."""
        state = Box(-np.inf, np.inf, (self.state,))
        return Spaces(
            Dict({"observation": self.each.inputs[0].space, STATE: state}), self.each.action
        )

    @property
    def mask_shape(self) -> tuple[int, ...] | None:
        return self.each.mask_shape and (self.size, *self.each.mask_shape)

    @property
    def size(self) -> int:
        """The number of its agents."""
        return self.outcome_shape[0]

    @property
    def outcome_shape(self) -> tuple[int, ...]:
        assert self.action.shape
        return self.action.shape[0], 1

    @functools.cached_property
    def each_continuous(self) -> Spaces:
        """Like `each`, with a Box of scores in place of discrete actions."""
        assert isinstance(self.action, Box)
        scores = Box(self.action.low[0, ...], self.action.high[0, ...])
        return Spaces(self.each.inputs[0].space, scores)


@dataclass(frozen=True, kw_only=True)
class TeamSpaces(Spaces):
    """All groups, as one environment.

    An observation also carries each agent's reward and flags, so a transition has them under
    ("next", group), where TorchRL does. An action is every group's, flattened and joined.

    Attributes:
        state: How many numbers the environment's own global state has, if it has one.
    """

    groups: dict[str, Group] = field(hash=False)
    state: int = 0

    @classmethod
    def of(cls, groups: dict[str, Group], state: int = 0) -> "TeamSpaces":
        widths = {
            name: flatdim(group.observed["observation"]) + flatdim(group.action)
            for name, group in groups.items()
        }
        whole = state or sum(flatdim(group.observed["observation"]) for group in groups.values())
        groups = {
            n: replace(g, others=sum(widths.values()) - widths[n], state=whole)
            for n, g in groups.items()
        }
        observation = Dict({name: _observed(group) for name, group in groups.items()})
        low, high = (
            np.concatenate([group.bounds()[side].flatten() for group in groups.values()])
            for side in (0, 1)
        )
        return cls(observation, Box(low, high), groups=groups, state=state)

    def with_state(self) -> "TeamSpaces":
        """With the environment's own state in the observation. Only runs that read it store it."""
        if OWN_STATE in self.groups:
            raise InputError(f"A group can't be named '{OWN_STATE}'. Rename it in group_map.")
        seen = {name: _observed(group) for name, group in self.groups.items()}
        state = Box(-np.inf, np.inf, (self.state,))
        return replace(self, observation=Dict(seen | {OWN_STATE: state}))

    def signature(self) -> list[str]:
        """A policy doesn't read the state."""
        return [line for line in super().signature() if not line.startswith(f"{OWN_STATE}:")]

    @functools.cached_property
    def columns(self) -> dict[str, slice]:
        """Where each group's part of the joint action lies."""
        found, start = {}, 0
        for name, group in self.groups.items():
            found[name] = slice(start, start := start + math.prod(group.action.shape or ()))
        return found

    @property
    def reward_keys(self) -> list[Path]:
        return [("next", name, "reward") for name in self.groups]

    def _key_of(self, name: str) -> str:
        if name in OF_A_STEP:
            raise InputError(
                f"A group can't be named '{name}', which TorchRL uses for something else. Give it "
                "another name in group_map."
            )
        return name


def _observed(group: Group) -> Dict:
    amounts = Box(-np.inf, np.inf, group.outcome_shape)
    return Dict(
        group.observed
        | dict.fromkeys(("reward", EPISODE_REWARD), amounts)
        | dict.fromkeys(("done", "terminated"), _flags(group.size))
    )


def _repeated(box: Box, count: int) -> Box:
    return Box(np.stack([box.low] * count), np.stack([box.high] * count), dtype=box.dtype.type)


def _flags(count: int) -> MultiBinary:
    return MultiBinary((count, 1))
