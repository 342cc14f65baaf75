"""Gymnasium environments stepped one after another, in this process."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trl_agents._envs.batch import DONE, REWARD, TERMINATED, TRUNCATED, EnvError
from trl_agents._envs.hosts import statistics
from trl_agents._envs.hosts.atari import seeded_reset
from trl_agents._envs.hosts.base import BLAME_ENV, Arrays, Episode, HostBatch
from trl_agents._envs.hosts.scores import Recorder, Scores
from trl_agents._envs.spaces import Array, GymEnv, Spaces

# An episode that never ends must not fill the memory. Past this length it can't be restored.
_LONGEST_RESTORABLE = 50_000
_PLAIN = frozenset((float, int, np.float64, np.float32))  # rewards that `float` takes quickly


class SerialBatch(HostBatch):
    """Every episode starts from a seed of its own, so it depends on no earlier one.

    Args:
        envs: The first `borrowed` of them are the user's, and are left open.
        longest: Episodes are truncated at this length.
        renew: Makes a new instance for each episode, where `reset` leaves old state behind.
    """

    def __init__(
        self,
        spaces: Spaces,
        count: int,
        envs: Sequence[GymEnv],
        seeds: Callable[[int, int], int],
        borrowed: int = 0,
        renew: Callable[[], GymEnv] | None = None,
        longest: int | None = None,
    ) -> None:
        super().__init__(spaces, count, len(envs))
        self._longest = longest
        self._envs, self._seeds, self._borrowed, self._renew = list(envs), seeds, borrowed, renew
        self._episodes = [Episode() for _ in envs]
        self._resets = [seeded_reset(env) for env in envs]
        self._recorders, self._reported = [Recorder.innermost(env) for env in envs], Scores()
        self._active = list(range(self.slots))  # the slots that `step` moves
        self._write_next = self._writer(
            {f.key: self.outcome["next", *f.key] for f in spaces.fields}
        )
        self._write_first = self._writer(self.observation)
        self._follows = [(x, self.outcome["next", *key]) for key, x in self.observation.items()]
        self._scores, self._lengths = self.outcome["score",], self.outcome["length",]
        self._reward = self.outcome[REWARD][:, 0]
        self._flags = [self.outcome[flag] for flag in (DONE, TERMINATED, TRUNCATED)]
        self._flagged = True

    def start(self, episodes: list[Episode] | None = None) -> None:
        self._flagged, self._active = True, list(range(self.slots))
        with BLAME_ENV:
            for slot, wanted in enumerate(episodes or [Episode()] * self.slots):
                self._reset(slot, wanted.number)
                if wanted.actions:
                    self._play_again(slot, wanted.actions)
                if wanted.moments:  # with others, the same steps gave other rewards
                    statistics.restore(self._envs[slot], wanted.moments)
                    self._episodes[slot].score = wanted.score
        self._check_observation()

    def step(self, actions: Array) -> None:
        if self._flagged:  # most steps end no episode, and can skip this
            for flags in (*self._flags, self._lengths, self.is_init):
                flags.fill(False)
            self._flagged = False
        finished = []
        envs, episodes, write, rewards = self._envs, self._episodes, self._write_next, self._reward
        # Two copies, since an environment may change the action that it is given.
        given, recorded = self._in_space(actions), actions.tolist()
        with BLAME_ENV:
            for slot in self._active:
                observation, reward, terminated, truncated, info = envs[slot].step(given[slot])
                write(slot, observation)
                rewards[slot] = reward = (
                    float(reward) if type(reward) in _PLAIN else _number(reward)
                )
                if self.spaces.step_info:
                    self._note_step_info(slot, info)
                episode = episodes[slot]
                episode.score += reward
                episode.length += 1
                if episode.length <= _LONGEST_RESTORABLE:
                    episode.actions.append(recorded[slot])
                if terminated or truncated or episode.length == self._longest:
                    ending = (True, terminated, truncated or not terminated)
                    for flags, value in zip(self._flags, ending, strict=True):
                        flags[slot] = value
                    self._scores[slot] = self._score(slot, info)
                    self._lengths[slot] = episode.length
                    self._note_info(slot, info, terminated or truncated)
                    finished.append(slot)
        self._check_outcome()
        for current, after in self._follows:
            current[...] = after
        if finished:
            self.abandon(finished)
        elif self._choices:
            self._check_choices()

    def episodes(self) -> list[Episode]:
        for episode, env in zip(self._episodes, self._envs, strict=True):
            episode.moments = statistics.saved(env)
        return self._episodes

    def abandon(self, slots: list[int]) -> None:
        self._flagged = True
        with BLAME_ENV:
            for slot in slots:
                self._reset(slot, self._episodes[slot].number + 1)
        self._check_observation()

    def rest_all_but(self, slots: list[int]) -> None:
        self._active = slots

    def close(self) -> None:
        for env in self._envs[self._borrowed :]:
            env.close()

    def _reset(self, slot: int, number: int) -> None:
        if self._renew is not None:
            self._envs[slot].close()
            self._envs[slot] = env = self._renew()
            self._resets[slot], self._recorders[slot] = seeded_reset(env), Recorder.innermost(env)
        self._write_first(slot, self._resets[slot](self._seeds(slot, number)))
        if recorder := self._recorders[slot]:
            recorder.begin()
        self._episodes[slot] = Episode(number)
        self.is_init[slot] = True

    def _score(self, slot: int, info: object) -> float:
        recorder = self._recorders[slot]
        return recorder.score() if recorder else self._reported.of(self._episodes[slot], info)

    def _play_again(self, slot: int, actions: list[object]) -> None:
        episode = self._episodes[slot]
        for action, given in zip(actions, self._in_space(_as_array(actions)), strict=True):
            observation, reward, terminated, truncated, _ = self._envs[slot].step(given)
            if terminated or truncated:
                break  # it went another way, which the caller sees by its length
            self._write_first(slot, observation)
            self.is_init[slot] = False
            episode.score += _number(reward)
            episode.length += 1
            episode.actions.append(action)

    def _writer(self, arrays: Arrays) -> Callable[[int, object], None]:
        """Copies an observation into a row of `arrays`, and refuses to broadcast it."""
        parts = [(field, field.shape, arrays[field.key]) for field in self.spaces.fields]

        def write(slot: int, observation: Any) -> None:
            for field, shape, array in parts:
                value = field.pick(observation) if field.route else observation
                if getattr(value, "shape", None) != shape and np.shape(value) != shape:
                    raise EnvError(
                        f"The environment gave an observation of shape {list(np.shape(value))}, "
                        f"where its space says {list(shape)}"
                    )
                array[slot] = value

        if len(parts) > 1 or parts[0][0].route:
            return write
        _, shape, array = parts[0]

        def write_whole(slot: int, observation: Any) -> None:
            if type(observation) is np.ndarray and observation.shape == shape:
                array[slot] = observation
            else:
                write(slot, observation)

        return write_whole


def _number(reward: Any) -> float:
    try:
        return float(reward.item() if hasattr(reward, "item") else reward)
    except (TypeError, ValueError, RuntimeError):
        raise EnvError(f"The environment gave {reward!r} as a reward, not one number") from None


def _as_array(actions: list[object]) -> Array:
    array = np.asarray(actions)
    return array.astype(np.float32) if array.dtype.kind == "f" else array
