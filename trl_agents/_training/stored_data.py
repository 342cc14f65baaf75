"""From what the user gave as `data` to the transitions that an agent learns from."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import torch
from tensordict import TensorDictBase
from torchrl.data import ReplayBuffer

from trl_agents._agent.agent import Agent
from trl_agents._base.errors import InputError, summary
from trl_agents._datasets import minari_sets
from trl_agents._datasets.source import DataSource
from trl_agents._datasets.transitions import STEPS, checked_transitions
from trl_agents._envs.batch import REWARD
from trl_agents._envs.hosts.source import HostSource
from trl_agents._envs.spaces import Spaces
from trl_agents._envs.teams import TeamSpaces
from trl_agents._settings.run import IN_CODE, RunSettings
from trl_agents._torch import tree

_Part: TypeAlias = TensorDictBase | ReplayBuffer | str | Path
Stored: TypeAlias = _Part | Sequence[_Part]


def as_settings(data: object) -> dict[str, list[str]]:
    """What a run's configuration says of it: nothing, for None and for the setting's default."""
    if data is None or (isinstance(data, tuple) and not data):
        return {}
    if not _parts(data):
        raise InputError("data is an empty list. Leave it out to learn online.")
    names = [
        str(minari_sets.folder_of(part))
        if isinstance(part, str | Path) and part != IN_CODE
        else IN_CODE
        for part in _parts(data)
    ]
    return {"data": names}


def loaded(data: Stored | None, agent: Agent, settings: RunSettings) -> DataSource | None:
    """The transitions of `data`, or else of the paths in the settings."""
    if not settings.data:
        return None
    actions = agent.traits.actions
    assert actions is not None
    if isinstance(actions.spaces, TeamSpaces) or agent.traits.in_sequences:
        kind = "A recurrent agent" if agent.traits.in_sequences else "A team"
        raise InputError(f"{kind} can't learn from data, which is single rows of one agent.")
    parts = _parts(data) if as_settings(data) else list(settings.data)
    if any(isinstance(part, str) and part == IN_CODE for part in parts):
        raise InputError("The run's data was made in code. Pass it again in Python, as `data`.")
    nouns = [f"Part {k} of the data" for k in range(len(parts))] if parts[1:] else ["The data"]
    found = [_read(part, actions.spaces, noun) for part, noun in zip(parts, nouns, strict=True)]
    rows = _joined(found)
    rows["action"] = actions.from_gymnasium(rows["action"])
    if settings.clip_rewards:
        rows[REWARD] = rows[REWARD].clamp(-1, 1)
    return DataSource(rows)


def check_one_scale(source: object, settings: RunSettings) -> None:
    if settings.data and isinstance(source, HostSource) and source.reward_scalers:
        raise InputError(
            f"{source.reward_scalers[0]} would change the environment's rewards, and not the "
            "data's. Leave it out. clip_rewards applies to both."
        )


def checksum(data: DataSource) -> str:
    digest = hashlib.sha256(repr(data.signature).encode()).hexdigest()[:12]
    return f"{len(data.rows):,} with checksum {digest}"


def _parts(data: object) -> list[object]:
    return list(data) if isinstance(data, list | tuple) else [data]


def _read(part: object, spaces: Spaces, noun: str) -> TensorDictBase:
    if isinstance(part, str | Path):
        return minari_sets.read(minari_sets.folder_of(part), spaces)
    if hasattr(part, "iterate_episodes"):  # Minari's, perhaps with only some of its episodes
        return minari_sets.transitions_of(part, spaces, noun)
    return checked_transitions(_rows_of(part), spaces, noun)


def _rows_of(part: object) -> TensorDictBase:
    if isinstance(part, ReplayBuffer):
        if not len(part):
            raise InputError("The replay buffer that was given as data is empty.")
        try:
            part = part[:]  # through its transforms
        except Exception as error:
            raise InputError(f"Can't read the whole replay buffer: {summary(error)}") from error
    if not isinstance(part, TensorDictBase):
        raise InputError(
            "data is a TensorDict of transitions, a TorchRL replay buffer of them, or a Minari "
            f"data set or its path or id, not {type(part).__name__}."
        )
    return part


def _joined(parts: list[TensorDictBase]) -> TensorDictBase:
    """With the entries that all have. A return over several steps must say so in all, too."""
    if len(parts) == 1:
        return parts[0]
    if any(STEPS in part for part in parts):
        for part in (part for part in parts if STEPS not in part):
            part[STEPS] = torch.ones_like(part[REWARD], dtype=torch.int64)
    forms = [{(key, x.shape[1:]) for key, x in tree.by_path(part).items()} for part in parts]
    shared = [key for key, _ in set.intersection(*forms)]
    return torch.cat([part.select(*shared) for part in parts])
