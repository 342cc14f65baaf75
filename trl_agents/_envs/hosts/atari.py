"""Atari games with the standard preprocessing."""

from typing import Any

import gymnasium as gym
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from trl_agents._base.errors import require
from trl_agents._envs.spaces import GymEnv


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
