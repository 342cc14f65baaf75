"""Wrappers and transforms that keep statistics of their own. Only those of rewards may move."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import VectorWrapper
from gymnasium.wrappers import vector
from torchrl.envs import (
    ObservationNorm,
    RewardClipping,
    RewardScaling,
    RewardSum,
    VecNorm,
    VecNormV2,
)

from trl_agents._base.errors import InputError
from trl_agents._envs.hosts.base import Moments
from trl_agents._envs.hosts.contents import attributes, contents, with_remote_contents
from trl_agents._envs.hosts.scores import REWARD_SCALERS, is_monitor

_TORCHRL_SCALERS = (RewardClipping, RewardScaling)
_ALL_SCALERS = (*REWARD_SCALERS, vector.NormalizeReward, vector.ClipReward, *_TORCHRL_SCALERS)
_RECORDERS = (wrappers.RecordEpisodeStatistics, vector.RecordEpisodeStatistics)
_RETURNS = ("discounted_reward", "accumulated_reward")  # of NormalizeReward, and its vector form
_INSTEAD = "give the agent normalize=True (--normalize), whose statistics are part of its state"


@dataclass(frozen=True)
class Statistics:
    """What one environment keeps.

    Attributes:
        fixed: The numbers of the wrappers and transforms whose statistics stay put, by name.
        reward_scalers: The names of those that change rewards to help learning.
        objection: Why it can't be played in, if so.
    """

    fixed: list[tuple[str, list[float]]]
    reward_scalers: list[str]
    objection: str | None

    @classmethod
    def of(cls, env: object) -> "Statistics":
        with with_remote_contents(env) as parts:
            moving = [part for part in parts if _moves(part)]
            fixed = [(type(x).__name__, _numbers(x)) for x in parts if not _moves(x)]
            scalers = [part for part in parts if isinstance(part, _ALL_SCALERS)]
            objection = next(filter(None, (_objection(x, parts) for x in moving + scalers)), None)
        return cls([x for x in fixed if x[1]], [type(x).__name__ for x in scalers], objection)

    def check_same(self, env: object) -> None:
        """A factory that measures statistics gives each environment others."""
        for ours, theirs in zip(self.fixed, Statistics.of(env).fixed, strict=False):
            if ours != theirs:
                raise InputError(
                    f"{ours[0]} has other statistics in each environment that the factory makes, "
                    f"so one observation means different things. Give it fixed numbers, or "
                    f"remove it and {_INSTEAD}."
                )


def saved(env: object) -> Moments:
    arrays = (np.asarray(vars(holder)[name]) for holder, name in _moving_places(env))
    return [(x.dtype.name, x.tolist()) for x in arrays]


def restore(env: object, moments: Moments) -> None:
    for (holder, name), (dtype, values) in zip(_moving_places(env), moments, strict=False):
        setattr(holder, name, np.array(values, dtype))


def _moving_places(env: object) -> Iterator[tuple[object, str]]:
    parts = contents(env, None) if isinstance(env, VectorWrapper) else contents(env)
    for part in filter(_moves, parts):
        yield from ((part, name) for name in _RETURNS if name in vars(part))
        yield from itertools.product(_running_moments(part), ("mean", "var", "count"))


def _moves(part: object) -> bool:
    if isinstance(part, VecNorm | VecNormV2):
        return not part.frozen
    return bool(_running_moments(part)) and getattr(part, "update_running_mean", True)


def _running_moments(part: object) -> list[object]:
    """Gymnasium's wrappers hold them under this name, and so do those modelled on them."""
    held = attributes(part).values() if isinstance(part, gym.Env | VectorWrapper) else ()
    return [value for value in held if type(value).__name__ == "RunningMeanStd"]


def _numbers(part: object) -> list[float]:
    if isinstance(part, ObservationNorm):
        found = [part.loc.cpu(), part.scale.cpu()] if part.initialized else []
    else:
        found = [getattr(x, name, 0) for x in _running_moments(part) for name in ("mean", "var")]
    return [number for array in found for number in np.ravel(array).tolist()]


def _objection(part: object, parts: list[object]) -> str | None:
    name = type(part).__name__
    if not (isinstance(part, _ALL_SCALERS) or "return_rms" in attributes(part)):
        return (
            f"{name} keeps running statistics in each environment. So training and evaluation "
            f"would scale a value differently, and an export would forget them. Remove it, and "
            f"{_INSTEAD}."
        )
    if isinstance(part, _TORCHRL_SCALERS):
        before = itertools.takewhile(lambda x: x is not part, parts)
        is_recorded, advice = any(isinstance(x, RewardSum) for x in before), "RewardSum before"
    else:
        with with_remote_contents(part) as inside:
            is_recorded = any(isinstance(x, _RECORDERS) or is_monitor(x) for x in inside)
        advice = "RecordEpisodeStatistics inside"
    if is_recorded:
        return None
    return (
        f"{name} changes rewards, so returns wouldn't be the task's. Put {advice} it, or use the "
        "agent's normalize_returns or the run's clip_rewards instead."
    )
