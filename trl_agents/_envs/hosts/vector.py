"""Vector environments: Gymnasium's in any of its three reset modes, EnvPool's and SuperSuit's."""

import contextlib
import copy
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from gymnasium.vector.utils import batch_space, iterate

from trl_agents._base.errors import InputError
from trl_agents._base.trials import trial
from trl_agents._envs.batch import DONE, REAL, REWARD, TERMINATED, TRUNCATED, Seeds
from trl_agents._envs.hosts import statistics
from trl_agents._envs.hosts.base import BLAME_ENV, Arrays, Episode, HostBatch
from trl_agents._envs.hosts.scores import Scores
from trl_agents._envs.spaces import Array, GymVectorEnv, Info, Spaces, in_space


class VectorBatch(HostBatch):
    """One member's. An episode counts as finished at the length `longest`, though it goes on."""

    seeds_episodes = False

    def __init__(
        self, spaces: Spaces, env: GymVectorEnv, seeds: Seeds, borrowed: bool, longest: int | None
    ) -> None:
        self._mode = _reset_mode(env)
        self.has_gaps = self._mode is AutoresetMode.NEXT_STEP
        super().__init__(spaces, env.num_envs, env.num_envs)
        self._env, self._seeds, self._borrowed, self._longest = env, seeds, borrowed, longest
        self._episodes = [Episode() for _ in range(self.count)]
        self._next = {key: self.outcome["next", *key] for key in self.observation}
        self._resetting = np.zeros(self.count, bool)
        self._reported, self._stepping = Scores(), False

    def start(self, episodes: list[Episode] | None = None) -> None:
        self._episodes = [Episode(e.number) for e in episodes or [Episode()] * self.count]
        statistics.restore(self._env, episodes[0].moments if episodes else [])
        self._reset_all()

    def step(self, actions: Array) -> None:
        with BLAME_ENV:
            given = self.spaces.unpacked(actions, in_space)
            self._stepping = True
            observation, reward, terminated, truncated, info = self._env.step(given)
            self._stepping = False
            self._write(self._next, observation)
            done = np.logical_or(terminated, truncated)
            if self._mode is AutoresetMode.SAME_STEP:
                for slot in np.flatnonzero(done):
                    for field in self.spaces.fields:
                        self._next[field.key][slot] = field.pick(info["final_obs"][slot])
            elif self._mode is AutoresetMode.DISABLED and done.any():
                observation, _ = self._env.reset(options={"reset_mask": done.copy()})
            self._write(self.observation, observation)
        # In next-step mode, the step after an episode's end only resets. It is no transition.
        real = ~self._resetting
        outcome = {REWARD: reward, DONE: done | ~real, TERMINATED: terminated, TRUNCATED: truncated}
        for key, value in outcome.items():
            self.outcome[key][:, 0] = value
        self.is_init[:, 0] = done | ~real
        if self.has_gaps:
            self.outcome[REAL][:], self._resetting = real, done
        self._check_outcome()
        self._check_observation()
        if self.spaces.step_info:
            going_on = info | {"final_info": None} if isinstance(info, dict) else info
            for at in np.flatnonzero(real).tolist():
                self._note_step_info(at, info if done[at] else going_on, at)
        self._count(np.asarray(reward), real, done, info)

    def episodes(self) -> list[Episode]:
        self._episodes[0].moments = statistics.saved(self._env)
        return self._episodes

    def abandon(self, slots: list[int]) -> None:
        """In all of them, if in any."""
        if not slots:
            return
        self._episodes = [Episode(episode.number + 1) for episode in self._episodes]
        self._reset_all()

    def close(self) -> None:
        if self._stepping and isinstance(self._env.unwrapped, AsyncVectorEnv):
            self._env.unwrapped.close(terminate=True)  # or closing would wait for that step
        if not self._borrowed:
            self._env.close()

    def _reset_all(self) -> None:
        with BLAME_ENV:
            seed = self._seeds(0, sum(episode.number for episode in self._episodes))
            self._write(self.observation, self._env.reset(seed=seed)[0])
        self.is_init[:], self._resetting = True, np.zeros(self.count, bool)
        self._check_observation()

    def _write(self, arrays: Arrays, observation: object) -> None:
        for field in self.spaces.fields:
            arrays[field.key][...] = np.reshape(field.pick(observation), arrays[field.key].shape)

    def _count(self, reward: Array, real: Array, done: Array, info: object) -> None:
        scores, lengths = self.outcome["score",], self.outcome["length",]
        lengths.fill(0)
        for slot in np.flatnonzero(real).tolist():
            episode = self._episodes[slot]
            episode.score += float(reward[slot])
            episode.length += 1
            if done[slot] or episode.length == self._longest:
                scores[slot] = self._reported.of(episode, info, slot)
                lengths[slot] = episode.length
                self._note_info(slot, info, done[slot], slot)
                self._episodes[slot] = Episode(episode.number + 1)


def loses_final_observations(env: GymVectorEnv) -> bool:
    """In same-step mode Gymnasium resets without copying, which may overwrite the last one."""
    makers = getattr(env.unwrapped, "env_fns", None)
    if _reset_mode(env) is not AutoresetMode.SAME_STEP or not makers:
        return False
    with contextlib.closing(makers[0]()) as one, trial("Trying the environment"):
        one.reset(seed=0)
        one.action_space.seed(0)
        last = one.step(one.action_space.sample())[0]
        kept = copy.deepcopy(last)
        one.reset(seed=1)
        return not data_equivalence(last, kept, exact=True)


def _reset_mode(env: GymVectorEnv) -> AutoresetMode:
    # The attribute comes first: some versions share one metadata dict between instances.
    declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    return AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))


def is_other_vector(env: object) -> bool:
    packages = {base.__module__.partition(".")[0] for base in type(env).__mro__}
    return not packages.isdisjoint({"envpool", "supersuit"}) and hasattr(env, "num_envs")


class OtherVector(GymVectorEnv):
    """EnvPool's or SuperSuit's, behind Gymnasium's interface.

    Their spaces are one environment's. EnvPool resets a step later, and SuperSuit at once.
    """

    def __init__(self, env: Any) -> None:
        self._env, self.num_envs, self._is_pool = env, env.num_envs, hasattr(env, "all_env_ids")
        if self._is_pool and env.is_async:
            raise InputError("A run steps all of a pool's environments. Leave its batch_size out.")
        if self._is_pool and env.config.get("reward_clip"):
            raise InputError(
                "This pool clips rewards, so returns wouldn't be the game's scores. Make it with "
                "reward_clip=False, and train with clip_rewards=True."
            )
        mode = AutoresetMode.NEXT_STEP if self._is_pool else AutoresetMode.SAME_STEP
        self.metadata = {"autoreset_mode": mode}
        self.single_observation_space = getattr(
            env, "single_observation_space", env.observation_space
        )
        self.single_action_space = getattr(env, "single_action_space", env.action_space)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """A pool has its seed from when it was made."""
        return (self._env.reset() if self._is_pool else self._env.reset(seed=seed))[0], {}

    def step(self, actions: Array) -> tuple[Any, Array, Array, Array, Info]:
        observation, reward, terminated, truncated, info = self._env.step(actions)
        if not self._is_pool:
            rows = zip(info, iterate(self.observation_space, observation), strict=True)
            names = set.intersection(*map(set, info))
            final = {name: [x[name] for x in info] for name in names}
            info = {"final_obs": [x.get("terminal_observation", row) for x, row in rows], **final}
        return observation, reward, np.asarray(terminated, bool), np.asarray(truncated, bool), info

    def close_extras(self, **kwargs: object) -> None:
        self._env.close()
