"""Turns whatever the user calls an environment into Gymnasium instances."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, MultiBinary
from gymnasium.vector import SyncVectorEnv, VectorEnv
from gymnasium.wrappers import (
    FrameStackObservation,
    NormalizeReward,
    RecordEpisodeStatistics,
    TimeLimit,
)
from torchrl.envs import EnvBase

from trl_agents._base.errors import InputError, install_advice, location, summary
from trl_agents._envs.hosts import atari, pettingzoo_adapter
from trl_agents._envs.hosts.pettingzoo_adapter import TeamEnv, is_parallel_env
from trl_agents._envs.hosts.torchrl_adapter import from_torchrl
from trl_agents._envs.spaces import MASK, Spaces
from trl_agents._settings.config import is_atari

GymEnv = gym.Env[Any, Any]
Instance = GymEnv | VectorEnv[Any, Any, Any]
EnvLike: TypeAlias = str | Instance | EnvBase | Callable[..., Instance | EnvBase]

_EXTRAS = {"box2d": "box2d", "mujoco": "mujoco"}  # a word in Gymnasium's complaint, and our extra


class EnvSource:
    """An id, an instance or a factory, with its keyword arguments."""

    def __init__(
        self, env: EnvLike, kwargs: Mapping[str, Any] | None = None, mask_from_info: bool = False
    ) -> None:
        self.given = env
        self.kwargs, self.mask_from_info = dict(kwargs or {}), mask_from_info
        self.is_instance = isinstance(env, gym.Env | VectorEnv | EnvBase) or is_parallel_env(env)
        if not (self.is_instance or isinstance(env, str) or callable(env)):
            raise InputError(
                "An environment is an id, a gymnasium.Env, a vector environment, a TorchRL "
                "EnvBase, a PettingZoo ParallelEnv, or a function that makes one, not "
                f"{type(env).__name__}."
            )
        if self.is_instance and self.kwargs:
            raise InputError(
                "env_kwargs need an id or a factory: this environment is already made."
            )
        sample = self._adapted(env) if self.is_instance else self.make()
        try:
            self.num_envs = sample.num_envs if isinstance(sample, VectorEnv) else None
            self.spaces = _spaces(sample)
            self.time_limit = sample.spec.max_episode_steps if sample.spec else None
        finally:
            if not self.is_instance:
                sample.close()

    @property
    def id(self) -> str | None:
        """A name by which the command line makes this very environment, if there is one."""
        if isinstance(self.given, str):
            return self.given
        spec = self.given.spec if isinstance(self.given, gym.Env) else None
        if spec is None or spec.id not in gym.registry or is_atari(spec.id):
            return None
        registered = gym.registry[spec.id]
        unchanged = (spec.kwargs, spec.max_episode_steps, spec.additional_wrappers) == (
            registered.kwargs,
            registered.max_episode_steps,
            registered.additional_wrappers,
        )
        return spec.id if unchanged else None

    @property
    def registration(self) -> dict[str, Any]:
        """The id's entry in Gymnasium's registry, which another process may lack."""
        name = self.given if isinstance(self.given, str) else None
        return {name: gym.registry[name]} if name in gym.registry else {}

    def make(self, borrow: bool = False) -> Instance:
        """A new instance. With `borrow`, the user's own if they gave one: don't close that."""
        if self.is_instance:
            return self._adapted(self.given if borrow else self._copy())
        name = self.given if isinstance(self.given, str) else "of the factory"
        try:
            if isinstance(self.given, str):
                return self._adapted(_make(self.given, self.kwargs))
            return self._adapted(self.given(**self.kwargs))  # type: ignore[operator]
        except InputError:
            raise
        except (gym.error.Error, ImportError) as error:
            extra = next((x for word, x in _EXTRAS.items() if word in str(error).lower()), None)
            cause = f"it needs the extra '{extra}'. {install_advice(extra)}" if extra else error
            raise InputError(f"Can't make the environment {name}: {cause}") from error
        except Exception as error:
            raise InputError(
                f"Can't make the environment {name}: {summary(error)}, at {location(error)}."
            ) from error

    def _copy(self) -> Any:
        try:
            return copy.deepcopy(self.given)
        except Exception as error:
            raise InputError(
                f"More than one environment is needed, and this one can't be copied "
                f"({summary(error)}). Pass its id, or a function that makes it."
            ) from error

    def _adapted(self, env: Any) -> Instance:
        env = from_torchrl(env) if isinstance(env, EnvBase) else env
        env = TeamEnv(env) if is_parallel_env(env) else env
        if not isinstance(env, gym.Env | VectorEnv):
            raise InputError(f"The factory returned a {type(env).__name__}, not an environment.")
        return MaskFromInfo(env) if self.mask_from_info else env  # type: ignore[arg-type]


class MaskFromInfo(gym.Wrapper[Any, Any, Any, Any]):
    """Moves `info["action_mask"]` into the observation, where agents look for it."""

    def __init__(self, env: GymEnv) -> None:
        if not isinstance(env, gym.Env) or not isinstance(env.action_space, gym.spaces.Discrete):
            raise InputError("Masks from info need a single environment with Discrete actions.")
        super().__init__(env)
        mask = MultiBinary(int(env.action_space.n))
        self.observation_space = Dict({"observation": env.observation_space, MASK: mask})

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        return self._with_mask(observation, info), info

    def step(self, action: Any) -> Any:
        observation, *outcome, info = self.env.step(action)
        return self._with_mask(observation, info), *outcome, info

    @staticmethod
    def _with_mask(observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        if MASK not in info:
            raise InputError(f"This environment puts no '{MASK}' in its info.")
        return {"observation": observation, MASK: np.asarray(info[MASK], np.int8)}


def spaces_of(env: EnvLike | Spaces) -> Spaces:
    return env if isinstance(env, Spaces) else EnvSource(env).spaces


def _make(name: str, kwargs: dict[str, Any]) -> Any:
    if make := pettingzoo_adapter.maker(name):
        return make(**kwargs)
    if is_atari(name):
        return atari.make(name, kwargs)
    # We check what environments return ourselves, at every step.
    return gym.make(name, **{"disable_env_checker": True, **kwargs})


def _spaces(env: Instance) -> Spaces:
    if isinstance(env.unwrapped, TeamEnv):
        return env.unwrapped.spaces
    one_hot = getattr(env, "one_hot_actions", False)
    if isinstance(env, VectorEnv):
        stacked = type(env) is SyncVectorEnv and all(map(_stacks_frames, env.envs))
        return Spaces(env.single_observation_space, env.single_action_space, one_hot, stacked)  # type: ignore[arg-type]
    return Spaces(env.observation_space, env.action_space, one_hot, _stacks_frames(env))  # type: ignore[arg-type]


def _stacks_frames(env: GymEnv) -> bool:
    while isinstance(env, gym.Wrapper) and (
        type(env) in (TimeLimit, RecordEpisodeStatistics, NormalizeReward)
        or type(env).step in (gym.RewardWrapper.step, gym.ActionWrapper.step)
    ):
        env = env.env  # these leave observations alone
    return (
        type(env) is FrameStackObservation
        and env.padding_type == "reset"
        and isinstance(env.observation_space, gym.spaces.Box)
    )
