"""Seeded resets. Every episode has one, so it must be cheap, and leave nothing of the last."""

import struct
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from trl_agents._envs.hosts.contents import attributes, contents, of_kind
from trl_agents._envs.spaces import GymEnv

Reset = Callable[[int], object]  # from a seed to the first observation


def seeded_reset(env: GymEnv) -> Reset:
    loaders = [_QuickLoader(game) for game in _games(env, "ale_py.env", "AtariEnv")]
    miniatures = _games(env, "minatar.environment", "Environment")

    def reset(seed: int) -> object:
        for game in miniatures:
            game.last_action = 0  # MinAtar's sticky action outlives its reset
        for loader in loaders:
            loader.stand_in()
        try:
            return env.reset(seed=seed)[0]
        finally:
            for loader in loaders:
                loader.step_aside()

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
        self._template: _Template | None = None

    def stand_in(self) -> None:
        self._game.load_game = self._quick_load

    def step_aside(self) -> None:
        del self._game.load_game

    def _quick_load(self) -> None:
        ale = self._game.ale
        generator = _generator_text(ale.getInt("random_seed"))
        options = (  # what else takes effect only with a load
            [value for name, value in attributes(self._game).items() if name.startswith("_game")],
            ale.getFloat("repeat_action_probability"),
            ale.getInt("max_num_frames_per_episode"),
        )
        if self._template is not None and options == self._options:
            ale.restoreState(sys.modules["ale_py"].ALEState(self._template.with_(generator)))
            return
        self._load()
        saved = ale.cloneState(include_rng=True).serialize()
        self._options, self._template = options, _Template.of(saved, generator)


class _Template:
    """A saved state is a header, a length and a body. The body ends on a length and a generator."""

    def __init__(self, header: bytes, body: bytes, rest: bytes) -> None:
        self._header, self._body, self._rest = header, body, rest

    @classmethod
    def of(cls, saved: bytes, generator: bytes) -> "_Template | None":
        """None for a build of ALE that writes its state in another way."""
        before, found, rest = saved.partition(_with_length(generator))
        for start in range(0, 64, 4) if isinstance(saved, bytes) and found else ():
            template = cls(before[:start], before[start + 4 :], rest)
            if template.with_(generator) == saved:
                return template
        return None

    def with_(self, generator: bytes) -> bytes:
        return self._header + _with_length(self._body + _with_length(generator)) + self._rest


def _generator_text(seed: int) -> bytes:
    """A newly seeded Mersenne Twister, as GNU's C++ library prints it."""
    state: Any = np.random.RandomState(seed % 2**32).get_state()
    return " ".join(map(str, [*state[1].tolist(), state[2]])).encode()


def _with_length(data: bytes) -> bytes:
    return struct.pack("<i", len(data)) + data
