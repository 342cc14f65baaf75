"""Atari games: their standard preprocessing, and quick seeded resets, of MinAtar's too."""

import functools
import struct
import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation, TimeLimit

from trl_agents._base.errors import InputError, require
from trl_agents._envs.hosts.contents import attributes, contents, of_kind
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
    """From a seed to the first observation. It must be cheap, and forget the last episode."""
    loaders = [(game, _QuickLoader(game)) for game in _games(env, "ale_py.env", "AtariEnv")]
    miniatures = _games(env, "minatar.environment", "Environment")

    def reset(seed: int) -> object:
        for game in miniatures:
            game.last_action = 0  # MinAtar's sticky action outlives its reset
        for game, loader in loaders:
            game.load_game = loader
        try:
            return env.reset(seed=seed)[0]
        finally:
            for game, _ in loaders:
                del game.load_game

    return reset


def _games(env: GymEnv, module: str, name: str) -> list[Any]:
    kind = getattr(sys.modules.get(module), name, None)
    found = of_kind(contents(env), kind) if kind else []
    return [game for game in found if type(game) is kind]  # a subclass may do more


class _QuickLoader:
    """Stands in for an Atari game's `load_game`, with the same result.

    ALE takes a new seed only by loading the game, which takes as long as a dozen resets. But two
    loaded games differ only in one generator, so we restore the first with another's put in.
    """

    def __init__(self, game: Any) -> None:
        self._game, self._load = game, game.load_game
        self._options: object = None
        self._state_with: Callable[[bytes], bytes] | None = None

    def __call__(self) -> None:
        ale = self._game.ale
        generator = _generator_text(ale.getInt("random_seed"))
        options = (  # what else takes effect only with a load
            [value for name, value in attributes(self._game).items() if name.startswith("_game")],
            ale.getFloat("repeat_action_probability"),
            ale.getInt("max_num_frames_per_episode"),
        )
        if self._state_with is not None and options == self._options:
            ale.restoreState(sys.modules["ale_py"].ALEState(self._state_with(generator)))
            return
        self._load()
        saved = ale.cloneState(include_rng=True).serialize()
        self._options, self._state_with = options, _as_template(saved, generator)


def _as_template(saved: bytes, generator: bytes) -> Callable[[bytes], bytes] | None:
    """Gives `saved` with another generator. None for a build of ALE that writes it another way."""
    before, found, rest = saved.partition(_with_length(generator))
    for start in range(0, 64, 4) if isinstance(saved, bytes) and found else ():
        template = functools.partial(_state, before[:start], before[start + 4 :], rest)
        if template(generator) == saved:
            return template
    return None


def _state(header: bytes, body: bytes, rest: bytes, generator: bytes) -> bytes:
    """A saved state is a header, a length and a body. The body ends on a length and a generator."""
    return header + _with_length(body + _with_length(generator)) + rest


def _generator_text(seed: int) -> bytes:
    """A newly seeded Mersenne Twister, as GNU's C++ library prints it."""
    state: Any = np.random.RandomState(seed % 2**32).get_state()
    return " ".join(map(str, [*state[1].tolist(), state[2]])).encode()


def _with_length(data: bytes) -> bytes:
    return struct.pack("<i", len(data)) + data
