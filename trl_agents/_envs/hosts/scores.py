"""An episode's true return, where a wrapper changes rewards and one inside it has recorded them."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import (
    ClipReward,
    NormalizeReward,
    RecordEpisodeStatistics,
)

from trl_agents._envs.batch import EnvError
from trl_agents._envs.hosts.base import Episode
from trl_agents._envs.spaces import GymEnv

REWARD_SCALERS = (ClipReward, NormalizeReward)  # these change rewards only to help learning


class Scores:
    """Reads `info["episode"]["r"]` at the end of an episode."""

    def __init__(self) -> None:
        self._some_differ = self._some_lack = False

    def of(self, episode: Episode, info: object, slot: int | None = None) -> float:
        """The recorded return, or else the sum of its rewards. `slot` is its row in `info`."""
        summed, recorded = episode.score, _recorded(info, slot, episode.length)
        if recorded is None:
            self._some_lack = True
        else:
            self._some_differ |= not np.isclose(recorded, summed, rtol=1e-4, atol=1e-4)
        if self._some_differ and self._some_lack:
            raise EnvError(
                "Only some episodes end with their true return in info['episode'], so returns "
                "would be of two kinds. Use single environments, with Gymnasium's "
                "RecordEpisodeStatistics inside the wrappers that change rewards"
            )
        return summed if recorded is None else recorded


class Recorder:
    """The running total of a `RecordEpisodeStatistics`.

    Unlike its info, that is there when something outside it ends the episode: a time limit, a lost
    life, or we.
    """

    def __init__(self, wrapper: "RecordEpisodeStatistics[Any, Any]") -> None:
        self._wrapper, self._before = wrapper, 0.0

    @classmethod
    def innermost(cls, env: GymEnv) -> "Recorder | None":
        found = [layer for layer in _layers(env) if isinstance(layer, RecordEpisodeStatistics)]
        return cls(found[-1]) if found else None

    def begin(self) -> None:
        self._before = self._total()

    def score(self) -> float:
        return self._total() - self._before

    def _total(self) -> float:
        return float(np.sum(self._wrapper.episode_returns))


def _recorded(info: Any, slot: int | None, length: int) -> float | None:
    """None for a total of fewer steps: resetting some of a vector clears all of its totals."""
    if slot is not None and isinstance(info, list):  # from DictInfoToList
        info, slot = info[slot], None
    if not isinstance(info, Mapping):
        return None
    if (final := _recorded(info.get("final_info"), slot, length)) is not None:  # in same-step mode
        return final
    episode = info.get("episode")
    if not (isinstance(episode, Mapping) and "r" in episode):
        return None
    if slot is not None:
        if "_episode" in info and not info["_episode"][slot]:
            return None
        episode = {name: episode[name][slot] for name in episode.keys() & {"r", "l"}}
    return float(np.sum(episode["r"])) if np.sum(episode.get("l", length)) >= length else None


def with_true_returns(env: Any) -> Any:
    """`env`, with a recorder inside the wrappers that scale its rewards."""
    if scalers := [layer for layer in _layers(env) if isinstance(layer, REWARD_SCALERS)]:
        inside = _layers(scalers[-1])
        if not any(isinstance(x, RecordEpisodeStatistics) or is_monitor(x) for x in inside):
            scalers[-1].env = RecordEpisodeStatistics(scalers[-1].env, stats_key="true_episode")
    return env


def without_reward_scalers(env: Any) -> Any:
    """Changes `env`, so it mustn't be the user's own instance."""
    if isinstance(env, gym.Wrapper):
        env.env = without_reward_scalers(env.env)
    return env.env if isinstance(env, REWARD_SCALERS) else env


def is_monitor(part: object) -> bool:
    """Stable-Baselines3's recorder."""
    return isinstance(part, gym.Wrapper) and type(part).__name__ == "Monitor"


def _layers(env: object) -> list[Any]:
    """Its wrappers, from the outside in."""
    return [env, *_layers(env.env)] if isinstance(env, gym.Wrapper) else []
