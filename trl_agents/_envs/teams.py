"""The spaces of an environment with several agents, which fall into groups."""

import functools
import math
from dataclasses import dataclass, field

import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary

from trl_agents._envs.spaces import Path, Spaces

PRESENT = "present"
EPISODE_REWARD = "episode_reward"


@dataclass(frozen=True, kw_only=True)
class Group(Spaces):
    """Agents with equal spaces, as one. Every entry has an axis for them, after the batch's.

    Its actions are always a Box. For a discrete one they are scores, and the highest is played.
    """

    each: Spaces  # of one agent, which may act in a Discrete

    @classmethod
    def of(cls, size: int, each: Spaces, scores: Box) -> "Group":
        assert isinstance(each.observation, Box)
        entries = {"observation": _repeated(each.observation, size), PRESENT: _flags(size)}
        return cls(Dict(entries), _repeated(scores, size), each=each)

    @property
    def size(self) -> int:
        return self.outcome_shape[0]

    @property
    def outcome_shape(self) -> tuple[int, ...]:
        assert isinstance(self.action, Box)
        return self.action.shape[0], 1

    @functools.cached_property
    def each_continuous(self) -> Spaces:
        assert isinstance(self.action, Box)
        return Spaces(self.each.observation, Box(self.action.low[0], self.action.high[0]))


@dataclass(frozen=True, kw_only=True)
class TeamSpaces(Spaces):
    """All groups, as one environment.

    An observation also carries each agent's reward and flags, so a transition has them under
    ("next", group), where TorchRL does. An action is every group's, flattened and joined.
    """

    groups: dict[str, Group] = field(hash=False)

    @classmethod
    def of(cls, groups: dict[str, Group]) -> "TeamSpaces":
        observation = Dict({name: _observed(group) for name, group in groups.items()})
        low, high = (
            np.concatenate([group.bounds()[side].flatten() for group in groups.values()])
            for side in (0, 1)
        )
        return cls(observation, Box(low, high), groups=groups)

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


def _observed(group: Group) -> Dict:
    assert isinstance(group.observation, Dict)
    amounts = Box(-np.inf, np.inf, group.outcome_shape)
    return Dict(
        {"observation": group.observation["observation"]}
        | dict.fromkeys(("reward", EPISODE_REWARD), amounts)
        | dict.fromkeys(("done", "terminated"), _flags(group.size))
    )


def _repeated(box: Box, count: int) -> Box:
    return Box(np.stack([box.low] * count), np.stack([box.high] * count), dtype=box.dtype.type)


def _flags(count: int) -> MultiBinary:
    return MultiBinary((count, 1))
