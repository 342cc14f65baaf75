"""Making environments that live in Python, and choosing the kind of batch that steps them."""

import contextlib
import copy
import dataclasses
import functools
import importlib.metadata
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv
from torchrl.envs import EnvBase

from trl_agents._base.errors import InputError, install_advice, location, notify, require, summary
from trl_agents._envs.batch import EnvSource, Seeds, kind_of
from trl_agents._envs.hosts import atari
from trl_agents._envs.hosts.base import HostBatch
from trl_agents._envs.hosts.contents import SteppingParts
from trl_agents._envs.hosts.copying import Original, check_alike
from trl_agents._envs.hosts.pettingzoo_adapter import TeamEnv, is_parallel_env, maker
from trl_agents._envs.hosts.scores import with_true_returns, without_reward_scalers
from trl_agents._envs.hosts.serial import SerialBatch
from trl_agents._envs.hosts.statistics import Statistics
from trl_agents._envs.hosts.torchrl_adapter import from_torchrl
from trl_agents._envs.hosts.vector import (
    OtherVector,
    VectorBatch,
    is_other_vector,
    loses_final_observations,
)
from trl_agents._envs.hosts.workers import MemberBatches, WorkerBatch, objection
from trl_agents._envs.hosts.wrappers import Wrap, stacks_frames
from trl_agents._envs.spaces import GymEnv, GymVectorEnv, Spaces
from trl_agents._settings.fields import SettingValues
from trl_agents._settings.ids import is_atari

_MOST_AT_ONCE = 20
# Its Box2D world outlives `reset`, so the same seed gives another episode on a used instance.
_NEVER_QUITE_RESET = {"BipedalWalker"}
_EXTRAS = {"box2d": "box2d", "mujoco": "mujoco"}  # a word in Gymnasium's complaint, and our extra


class HostSource(EnvSource):
    """An id, an instance or a factory, with its keyword arguments.

    Args:
        first: The instance, or one that was made to be looked at, which is then closed.
    """

    def __init__(
        self, given: Any, first: object, kwargs: SettingValues, wrappers: Sequence[Wrap]
    ) -> None:
        self.given, self.kwargs, self.wrappers = given, kwargs, wrappers
        self.is_instance, self.id = first is given, _id(given)
        if isinstance(first, EnvBase):  # which says what it wraps
            self.kind = " ".join(repr(first).split())
        else:
            self.kind = kind_of(getattr(first, "unwrapped", first))
        self._original: Original | None = None
        self.observes_counters = self.observes_state = self.in_own_units = False
        with explaining(given):
            sample = self._adapted(first)
        try:
            self.num_envs = sample.num_envs if isinstance(sample, VectorEnv) else None
            self.spaces = _spaces(sample)
            self.time_limit = sample.spec.max_episode_steps if sample.spec else None
            self.spec, self.parts = sample.spec, SteppingParts(sample)
            with explaining(given):
                self._statistics = Statistics.of(sample)
            self.reward_scalers = self._statistics.reward_scalers
            atari.check_vector(sample)
        finally:
            if not self.is_instance:
                sample.close()

    def make(self, borrow: bool = False) -> Any:
        """A new instance. With `borrow`, the user's own if they gave one: don't close that."""
        if self.is_instance:
            return self._adapted(self.given if borrow else self._checked_original().copy())
        with explaining(self.given):
            env = self._adapted(make_env(self.given, self.kwargs))
        if self._statistics.fixed:
            self._statistics.check_same(env)
        return env

    def with_counters(self) -> "HostSource":
        """The same, with a TorchRL environment's counters among its observations."""
        other = copy.copy(self)
        other.observes_counters = True
        sample = other.make(borrow=True)
        other.spaces = _spaces(sample)
        if not self.is_instance:
            sample.close()
        return other

    def unadapted(self) -> object:
        """The user's instance, or what their factory makes. None for an id."""
        if self.is_instance or isinstance(self.given, str):
            return self.given if self.is_instance else None
        return make_env(self.given, self.kwargs)

    def at_once(self, wanted: int) -> int:
        return self.num_envs or (1 if self.is_instance else min(wanted, _MOST_AT_ONCE))

    def open(
        self, seeds: Seeds, *, workers: int = 0, borrow: bool = True, longest: int | None = None
    ) -> HostBatch:
        if self._statistics.objection:
            raise InputError(self._statistics.objection)
        borrow = borrow and self.is_instance
        if self.num_envs is not None:
            if workers:
                raise InputError(
                    "workers need an id, one environment or a factory for one, not a vector "
                    "environment."
                )
            if len(seeds.members) > 1:
                return self._vector_for_each(seeds, longest)
            return self._vector(seeds, borrow, longest)
        if not workers:
            return self._serial(seeds, borrow, longest, range(len(seeds)))
        if self.is_instance:
            self._checked_original()  # here, while it still has all that a pickle loses
        make = functools.partial(self._serial, seeds, False, longest)
        if reason := objection(self.make):
            notify(
                f"Going on without workers, as {reason}. Pass a function that sets up all that "
                "it needs, and then makes it."
            )
            return make(range(len(seeds)))
        return WorkerBatch(self.spaces, seeds, workers, make)

    def _serial(self, seeds: Seeds, borrow: bool, longest: int | None, slots: range) -> HostBatch:
        envs = [self.make(borrow and slot == 0) for slot in slots]
        stale = type(envs[0].unwrapped).__name__ in _NEVER_QUITE_RESET and not borrow
        return SerialBatch(
            self.spaces,
            seeds.per_member,
            envs,
            lambda slot, number: seeds(slots[slot], number),
            borrowed=borrow,
            renew=self.make if stale else None,
            longest=longest,
        )

    def _vector(self, seeds: Seeds, borrow: bool, longest: int | None) -> HostBatch:
        env = self.make(borrow)
        serial = functools.partial(SerialBatch, self.spaces, env.num_envs, longest=longest)
        if type(env) is SyncVectorEnv:  # only a list of environments, which we can also restore
            return serial(env.envs, seeds, borrowed=borrow * env.num_envs)
        if not loses_final_observations(env):
            return VectorBatch(self.spaces, env, seeds, borrow, longest)
        makers = getattr(env, "env_fns", None) if env is env.unwrapped else None
        if not borrow:
            env.close()
        if makers is None:
            raise InputError(
                "These environments change one observation array in place, so in same-step mode "
                "Gymnasium overwrites each final observation. Use another autoreset_mode, or have "
                "them return copies."
            )
        return serial([make() for make in makers], seeds)

    def _vector_for_each(self, seeds: Seeds, longest: int | None) -> HostBatch:
        if self.is_instance:
            raise InputError(
                "Populations need a vector environment for each member. Pass a function that "
                "makes one."
            )
        parts = []
        for seed in seeds.members:
            parts.append(self._vector(dataclasses.replace(seeds, members=(seed,)), False, longest))
            if parts[-1].has_gaps:
                parts[-1].close()
                raise InputError(
                    "Populations keep in step, and a vector environment in next-step mode spends "
                    "steps on resets. Use another autoreset_mode, or single environments."
                )
        return MemberBatches(parts)

    def _checked_original(self) -> Original:
        if self._original is None:
            original = Original(self.given)
            if original.in_doubt:
                check_alike(self._adapted(self.given), lambda: self._adapted(original.copy()))
            self._original = original
        return self._original

    def _adapted(self, env: Any) -> GymEnv | GymVectorEnv:
        env = from_torchrl(env, self.observes_counters) if isinstance(env, EnvBase) else env
        env = OtherVector(env) if is_other_vector(env) else env
        env = TeamEnv(env, self.observes_state) if is_parallel_env(env) else env
        if not isinstance(env, gym.Env | VectorEnv):
            raise InputError(f"The factory returned a {type(env).__name__}, not an environment.")
        for wrap in self.wrappers:
            env = wrap(env)
        return without_reward_scalers(env) if self.in_own_units else with_true_returns(env)


def _id(given: object) -> str | None:
    if isinstance(given, str):
        return given
    spec = given.spec if isinstance(given, gym.Env) and not is_other_vector(given) else None
    if spec is None or spec.id not in gym.registry or is_atari(spec.id):
        return None
    registered = gym.registry[spec.id]
    unchanged = (spec.kwargs, spec.max_episode_steps, spec.additional_wrappers) == (
        registered.kwargs,
        registered.max_episode_steps,
        registered.additional_wrappers,
    )
    return spec.id if unchanged else None


def _spaces(env: GymEnv | GymVectorEnv) -> Spaces:
    if isinstance(env.unwrapped, TeamEnv):
        return env.unwrapped.spaces
    one_hot = getattr(env, "one_hot_actions", False)
    if isinstance(env, VectorEnv):
        stacked = type(env) is SyncVectorEnv and all(map(stacks_frames, env.envs))
        return Spaces(env.single_observation_space, env.single_action_space, one_hot, stacked)  # type: ignore[arg-type]
    return Spaces(env.observation_space, env.action_space, one_hot, stacks_frames(env))  # type: ignore[arg-type]


def is_instance(env: object) -> bool:
    return isinstance(env, gym.Env | VectorEnv | EnvBase) or is_parallel_env(env)


def make_env(env: str | Callable[..., object], kwargs: SettingValues) -> object:
    if not isinstance(env, str):
        return env(**kwargs)
    if make_team := maker(env):
        return make_team(**kwargs)
    if is_atari(env):
        return atari.make(env, kwargs)
    namespace = env.rpartition(":")[2].rpartition("/")[0]
    if namespace and ":" not in env.removeprefix("minatar:"):  # else the module registers it
        _register(namespace)
    # We check what environments return ourselves, at every step.
    made = gym.make(env, **{"disable_env_checker": True, **kwargs})
    if namespace == "MinAtar" and made.observation_space.dtype == bool:
        # As bytes, its flags take an eighth of the memory in replay.
        return gym.wrappers.DtypeObservation(made, np.uint8)
    return made


def _register(namespace: str) -> None:
    """Some packages register through an entry point, which Gymnasium no longer reads."""
    if any(spec.namespace == namespace for spec in gym.registry.values()):
        return
    if namespace == "MinAtar":
        require("minatar", "minatar")
    for entry in importlib.metadata.entry_points(group="gymnasium.envs", name=namespace):
        if callable(register := entry.load()):
            register()


@contextlib.contextmanager
def explaining(env: object) -> Iterator[None]:
    """Says why `env`, an id or a factory, can't be made."""
    name = env if isinstance(env, str) else "of the factory"
    try:
        yield
    except InputError:
        raise
    except (gym.error.Error, ImportError) as error:
        extra = next((x for word, x in _EXTRAS.items() if word in str(error).lower()), None)
        cause = f"it needs the extra '{extra}'. {install_advice(extra)}" if extra else error
        if isinstance(error, gym.error.NameNotFound) and _may_be_atari(name):
            cause = f"{error} An Atari game needs the extra 'atari'. {install_advice('atari')}"
        raise InputError(f"Can't make the environment {name}: {cause}") from error
    except Exception as error:
        raise InputError(
            f"Can't make the environment {name}: {summary(error)}, at {location(error)}."
        ) from error


def _may_be_atari(name: str) -> bool:
    """Without its package, we can't tell Pong-v4 from a misspelling."""
    return bool(re.fullmatch(r"[A-Z][A-Za-z]+-v[04]", name)) and not sys.modules.get("ale_py")
