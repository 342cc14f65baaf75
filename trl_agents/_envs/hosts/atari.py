"""Atari games with the standard preprocessing."""

import sys
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from trl_agents._base.errors import InputError, require
from trl_agents._envs.spaces import GymEnv, GymVectorEnv


def make(name: str, kwargs: dict[str, Any]) -> GymEnv:
    """Stacks of four grey 84 x 84 frames, four emulator frames apart. An episode is a game."""
    ale = require("ale_py", "atari")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    options = {"disable_env_checker": True, "obs_type": "grayscale", **kwargs}
    if options["obs_type"] == "ram":
        return gym.make(name, **options)
    require("cv2", "atari")
    # The wrapper skips frames, so the emulator must not skip them as well.
    skip = options.pop("frameskip", 4)
    game = gym.make(name, frameskip=1, **options)
    return FrameStackObservation(AtariPreprocessing(game, frame_skip=skip), 4)


def vector_complaints(env: GymEnv | GymVectorEnv) -> list[str]:
    """What to tell a user of ALE's own vector environment. One that can't work is refused."""
    kind = getattr(sys.modules.get("ale_py.vector_env"), "AtariVectorEnv", ())
    if not isinstance(env.unwrapped, kind):
        return []
    games: Any = env.unwrapped
    if games.batch_size != games.num_envs:
        raise InputError(
            f"With batch_size = {games.batch_size}, ALE steps only some of its {games.num_envs} "
            "environments at a time, and a run steps them all. Leave batch_size out."
        )
    # Only `make_vec` notes what it was made with.
    if games.spec is None or not games.spec.kwargs.get("reward_clipping", True):
        return []
    return [
        "ALE's vector environment clips rewards, so returns aren't the game's scores. Make it with "
        "reward_clipping=False, and train with clip_rewards=True."
    ]
