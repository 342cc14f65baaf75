"""Gymnasium wrappers: `MaskFromInfo`, those that a setting names, and stacks of frames."""

import ast
import functools
from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, MultiBinary
from gymnasium.wrappers import (
    FrameStackObservation,
    NormalizeReward,
    RecordEpisodeStatistics,
    TimeLimit,
)

from trl_agents._base.errors import InputError, summary
from trl_agents._base.naming import imported
from trl_agents._envs.hosts.pettingzoo_adapter import TeamEnv
from trl_agents._envs.spaces import MASK, GymEnv, Info

GymWrapper = gym.Wrapper[Any, Any, Any, Any]
Wrap = Callable[[Any], GymEnv]
Step = tuple[object, SupportsFloat, bool, bool, Info]


class MaskFromInfo(GymWrapper, gym.utils.RecordConstructorArgs):
    """Moves `info["action_mask"]` into the observation, where agents look for it."""

    def __init__(self, env: GymEnv) -> None:
        if not isinstance(env, gym.Env) or not isinstance(env.action_space, gym.spaces.Discrete):
            raise InputError("Masks from info need a single environment with Discrete actions.")
        gym.utils.RecordConstructorArgs.__init__(self)  # so that a spec can make it again
        super().__init__(env)
        mask = MultiBinary(int(env.action_space.n))
        self.observation_space = Dict({"observation": env.observation_space, MASK: mask})

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[object, Info]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._with_mask(observation, info), info

    def step(self, action: object) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._with_mask(observation, info), reward, terminated, truncated, info

    @staticmethod
    def _with_mask(observation: object, info: Info) -> dict[str, object]:
        if MASK not in info:
            raise InputError(f"This environment puts no '{MASK}' in its info.")
        return {"observation": observation, MASK: np.asarray(info[MASK], np.int8)}


def named_wrapper(text: str) -> Wrap:
    """What 'module:Class' or 'module:Class(name=value)' stands for. Values are only literals."""
    name, bracket, rest = text.partition("(")
    kind = imported(name.strip(), "wrapper")
    if not (isinstance(kind, type) and issubclass(kind, gym.Wrapper)):
        raise InputError(f"{name} is not a gymnasium.Wrapper class, so it isn't called.")
    try:
        call: Any = ast.parse(f"wrapper({rest if bracket else ')'}", mode="eval").body
        if not isinstance(call.func, ast.Name):
            raise ValueError
        args = [ast.literal_eval(node) for node in call.args]
        kwargs = {entry.arg: ast.literal_eval(entry.value) for entry in call.keywords}
    except (SyntaxError, ValueError, AttributeError, TypeError):
        raise InputError(
            f"Can't read the wrapper {text}. Its arguments are numbers, quoted text, True, False, "
            "None, or lists of them. For others, write a subclass."
        ) from None
    return functools.partial(_wrapped, text, kind, args, kwargs)


def _wrapped(
    text: str, kind: Callable[..., GymEnv], args: list[object], kwargs: Info, env: GymEnv
) -> GymEnv:
    if not isinstance(env, gym.Env) or isinstance(env.unwrapped, TeamEnv):
        raise InputError(
            "wrappers need one Gymnasium environment of one agent. Wrap any other in a function "
            "that makes it."
        )
    try:
        return kind(env, *args, **kwargs)
    except Exception as error:
        raise InputError(f"Can't apply the wrapper {text}: {summary(error)}") from error


def stacks_frames(env: GymEnv) -> bool:
    """Whether an observation is the last few frames, and starts as one repeated."""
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
