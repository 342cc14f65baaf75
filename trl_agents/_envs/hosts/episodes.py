"""The episodes under way in host environments, which are restored by playing them again."""

from typing import Any

import numpy as np
import torch

from trl_agents._base.errors import notify
from trl_agents._envs.hosts.base import Episode, HostBatch
from trl_agents._torch.tree import Nest

Progress = list[tuple[Any, ...]]  # each episode's number, score and length, and then its moments


def saved_episodes(envs: HostBatch) -> tuple[Nest, Progress]:
    episodes = envs.episodes()
    tensors = {
        "actions": {str(slot): torch.tensor(e.actions) for slot, e in enumerate(episodes)},
        "observation": {"/".join(key): torch.tensor(x) for key, x in envs.observation.items()},
    }
    return tensors, [(e.number, e.score, e.length, *e.moments) for e in episodes]


def restore_episodes(envs: HostBatch, tensors: Nest, progress: Progress) -> list[int]:
    """Play each episode again. Gives the slots where that failed, and a new one was started."""
    wanted = [
        Episode(number, score, length, tensors["actions"][str(slot)].tolist(), moments)
        for slot, (number, score, length, *moments) in enumerate(progress)
    ]
    envs.start(wanted)
    same = np.array([found == e for found, e in zip(envs.episodes(), wanted, strict=True)])
    for key, array in envs.observation.items():
        equal = array == tensors["observation"]["/".join(key)].numpy()
        same &= equal.reshape(envs.slots, -1).all(1)
    lost: list[int] = np.flatnonzero(~(same & envs.seeds_episodes)).tolist()
    if lost:
        notify(
            f"Playing their actions again didn't restore {len(lost)} of {envs.slots} environments, "
            "so those start a new episode. The run won't match an uninterrupted one exactly."
        )
        envs.abandon(lost)
    return lost
