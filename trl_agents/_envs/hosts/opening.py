"""Choosing the kind of batch for an environment, and putting one back in mid-episode."""

import functools
from typing import Any

import numpy as np
import torch
from gymnasium.vector import SyncVectorEnv, VectorEnv

from trl_agents._base.errors import InputError, notify
from trl_agents._envs.hosts.base import Envs, Episode, Seeds
from trl_agents._envs.hosts.serial import SerialEnvs
from trl_agents._envs.hosts.vector import VectorEnvs, loses_final_observations
from trl_agents._envs.hosts.workers import WorkerEnvs
from trl_agents._envs.source import EnvSource
from trl_agents._runs.storage.checkpoint import Checkpoint

# Its Box2D world outlives `reset`, so the same seed gives another episode on a used instance.
_NEVER_QUITE_RESET = {"BipedalWalker"}


def open_envs(source: EnvSource, seeds: Seeds, workers: int = 0, borrow: bool = True) -> Envs:
    """A batch with a slot for each of `seeds`. With `borrow`, it uses the user's own instance."""
    if source.num_envs is not None:
        if len(seeds.members) > 1 or workers:
            raise InputError(
                "Populations and workers need an id, one environment or a factory for one, not a "
                "vector environment."
            )
        return _vector(source, seeds, borrow and source.is_instance)
    if workers:
        make = functools.partial(_serial, source, seeds, False)
        return WorkerEnvs(source, len(seeds), workers, make)
    return _serial(source, seeds, borrow and source.is_instance, range(len(seeds)))


def _serial(source: EnvSource, seeds: Seeds, borrow: bool, slots: range) -> Envs:
    envs: list[Any] = [source.make(borrow and slot == 0) for slot in slots]
    stale = type(envs[0].unwrapped).__name__ in _NEVER_QUITE_RESET and not borrow
    return SerialEnvs(
        source.spaces,
        envs,
        lambda slot, number: seeds(slots[slot], number),
        borrowed=borrow,
        renew=source.make if stale else None,
    )


def _vector(source: EnvSource, seeds: Seeds, borrow: bool) -> Envs:
    env = source.make(borrow)
    assert isinstance(env, VectorEnv)
    if type(env) is SyncVectorEnv:  # only a list of environments, which we can also restore
        return SerialEnvs(source.spaces, env.envs, seeds, borrowed=borrow * env.num_envs)
    if not loses_final_observations(env):
        return VectorEnvs(source.spaces, env, seeds, borrow)
    makers = getattr(env, "env_fns", None) if env is env.unwrapped else None
    if not borrow:
        env.close()
    if makers is None:
        raise InputError(
            "These environments change one observation array in place, so in same-step mode "
            "Gymnasium overwrites each final observation. Use another autoreset_mode, or have "
            "them return copies."
        )
    return SerialEnvs(source.spaces, [make() for make in makers], seeds)


def saved_episodes(envs: Envs) -> Checkpoint:
    episodes = envs.episodes()
    tensors = {
        "actions": {str(slot): torch.tensor(e.actions) for slot, e in enumerate(episodes)},
        "observation": {"/".join(key): torch.tensor(x) for key, x in envs.observation.items()},
    }
    return Checkpoint(tensors, {"episodes": [[e.number, e.score, e.length] for e in episodes]})


def restore_episodes(envs: Envs, saved: Checkpoint) -> list[int]:
    """Play each episode again. Gives the slots where that failed, and a new one was started."""
    wanted = [
        Episode(number, score, length, saved.tensors["actions"][str(slot)].tolist())
        for slot, (number, score, length) in enumerate(saved.facts["episodes"])
    ]
    envs.start(wanted)
    same = np.array([found == e for found, e in zip(envs.episodes(), wanted, strict=True)])
    for key, array in envs.observation.items():
        equal = array == saved.tensors["observation"]["/".join(key)].numpy()
        same &= equal.reshape(envs.count, -1).all(1)
    lost = (
        list(range(envs.count)) if isinstance(envs, VectorEnvs) else np.flatnonzero(~same).tolist()
    )
    if lost:
        notify(
            f"Playing their actions again didn't restore {len(lost)} of {envs.count} environments, "
            "so those start a new episode. The run won't match an uninterrupted one exactly."
        )
        envs.abandon(lost)
    return lost
