"""Atari games: their standard preprocessing, and the resets of MinAtar's."""

import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation, TimeLimit

from trl_agents._base.errors import InputError, require
from trl_agents._envs.hosts.contents import contents, of_kind
from trl_agents._envs.spaces import GymEnv, GymVectorEnv
from trl_agents._settings.ids import has_sticky_actions

_OF_THE_WRAPPER = ("noop_max", "screen_size", "terminal_on_life_loss", "scale_obs")


def make(name: str, kwargs: dict[str, Any]) -> GymEnv:
    """Stacks of four grey 84 x 84 frames, four emulator frames apart. An episode is a game.

    Games differ by sticky actions (Machado et al., 2018), or else by no-ops (Mnih et al., 2015).
    """
    ale = require("ale_py", "atari")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    options = {"disable_env_checker": True, "obs_type": "grayscale", **kwargs}
    if options["obs_type"] == "ram":
        return gym.make(name, **options)
    require("cv2", "atari")
    is_sticky = options.get("repeat_action_probability", has_sticky_actions(name))
    preprocessing: dict[str, Any] = {"noop_max": 0 if is_sticky else 30}
    preprocessing |= {x: options.pop(x) for x in _OF_THE_WRAPPER if x in options}
    # The wrapper skips frames, so the emulator must neither skip them as well nor count them.
    skip, limit = options.pop("frameskip", 4), options.pop("max_episode_steps", None)
    game = gym.make(name, frameskip=1, **options)
    stacks = FrameStackObservation(AtariPreprocessing(game, frame_skip=skip, **preprocessing), 4)
    return stacks if limit is None else TimeLimit(stacks, limit)


def check_vector(env: GymEnv | GymVectorEnv) -> None:
    """Refuse the kinds of ALE's own vector environment that would give wrong results."""
    kind = getattr(sys.modules.get("ale_py.vector_env"), "AtariVectorEnv", ())
    if not isinstance(env.unwrapped, kind):
        return
    games: Any = env.unwrapped
    if games.batch_size != games.num_envs:
        raise InputError(
            f"With batch_size = {games.batch_size}, ALE steps only some of its {games.num_envs} "
            "environments at a time, and a run steps them all. Leave batch_size out."
        )
    # Only `make_vec` notes what it was made with.
    if games.spec is not None and games.spec.kwargs.get("reward_clipping", True):
        raise InputError(
            "ALE's vector environment clips rewards, so returns wouldn't be the game's scores. "
            "Make it with reward_clipping=False, and train with clip_rewards=True."
        )


def seeded_reset(env: GymEnv) -> Callable[[int], object]:
    """From a seed to the first observation. MinAtar's sticky action would outlive its reset."""
    kind = getattr(sys.modules.get("minatar.environment"), "Environment", None)
    games = of_kind(contents(env), kind) if kind else []

    def reset(seed: int) -> object:
        for game in games:
            game.last_action = 0
        return env.reset(seed=seed)[0]

    return reset
