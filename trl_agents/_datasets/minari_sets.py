"""Reading and writing Minari's data sets. Nothing is ever downloaded."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from trl_agents._base.errors import InputError, require, summary
from trl_agents._datasets.transitions import checked_transitions
from trl_agents._envs.batch import REWARD, TERMINATED, TRUNCATED, EnvSource
from trl_agents._envs.spaces import Array, Spaces, built_like, in_space
from trl_agents._torch import tree

_METADATA = "metadata.json"
_COLUMNS = {("action",): "actions", REWARD: "rewards"}
_COLUMNS |= {TERMINATED: "terminations", TRUNCATED: "truncations"}


def folder_of(name: str | Path) -> Path:
    """A data set's own folder, from its id, or the path of that folder or of what is in it."""
    root, path = _root(), Path(name).expanduser().resolve()
    for folder in (path, *(path.parents[:2] if path.exists() else ()), root / name):
        if (folder / "data" / _METADATA).is_file():
            return folder.resolve()
    raise InputError(
        f"There is no Minari data set in {name}, and none with that id in {root}. "
        "`trl-agents collect` makes one, and `minari download` fetches one. A run whose data has "
        "moved goes on with ta.resume(folder, data=...)."
    )


def checksum(folder: Path) -> str:
    whole = hashlib.sha256()
    for path in sorted(filter(Path.is_file, (folder / "data").rglob("*"))):
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()[:16]


def id_for(out: Path) -> str:
    """Under its root, Minari lists only a data set whose id is its path, with a version."""
    out, root = out.resolve(), _root()
    if not out.is_relative_to(root):
        name = re.sub(r"[^\w-]", "_", out.name)
        return name if re.search(r"-v\d+$", name) else f"{name}-v0"
    if not re.fullmatch(r"([\w-]+/)*[\w-]+-v\d+", name := out.relative_to(root).as_posix()):
        raise InputError(f"In {root}, Minari needs a name such as group/name-v0, not {name}.")
    return name


def read(folder: Path, spaces: Spaces) -> TensorDict:
    minari, noun = require("minari", "minari"), f"The data set {folder}"
    with _reading(noun):
        facts = json.loads((folder / "data" / _METADATA).read_bytes())
        # Without its spaces, Minari would make whatever environment the file names.
        for name in ("dataset_id", "observation_space", "action_space", "total_steps"):
            if name not in facts:
                raise InputError(f"{noun} is incomplete: its {_METADATA} has no '{name}'.")
        stored = minari.MinariDataset(folder / "data")
    rows = transitions_of(stored, spaces, noun)
    if len(rows) != facts["total_steps"]:
        raise InputError(
            f"{noun} is incomplete: it has {len(rows):,} of {facts['total_steps']:,} steps."
        )
    return rows


def transitions_of(stored: Any, spaces: Spaces, noun: str) -> TensorDict:
    """Those of a `MinariDataset`."""
    with _reading(noun):
        own = Spaces(stored.observation_space, stored.action_space)
        if own.signature() != spaces.signature():
            raise InputError(
                f"{noun} has {'; '.join(own.signature())}, from row 0 on. This environment has "
                f"{'; '.join(spaces.signature())}."
            )
        episodes, count = [], 0
        for episode in stored.iterate_episodes():
            episodes.append(_rows(episode, own, noun, count))
            count += len(episode.rewards)
    if not count:
        raise InputError(f"{noun} has no rows.")
    columns = (
        (key, torch.from_numpy(np.concatenate([x[key] for x in episodes]))) for key in episodes[0]
    )
    return checked_transitions(TensorDict(tree.from_paths(columns), [count]), spaces, noun)


def write(
    folder: Path,
    name: str,
    episodes: Iterable[TensorDict],
    source: EnvSource,
    longest: int,
    about: str,
) -> int:
    """Gives the number of steps. The id is written last, so that it marks a whole data set."""
    minari, spaces = require("minari", "minari"), source.spaces
    require("h5py", "minari")
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    storage = MinariStorage.new(
        folder / "data",
        spaces.observation,
        spaces.action,
        _storable_spec(source, longest),
        "hdf5",
        jpeg_encoding=False,  # which would change the pictures
    )
    for number, rows in enumerate(episodes):
        seen = {
            field.route: torch.cat([rows[field.key], rows["next", *field.key][-1:]])
            .numpy()
            .astype(field.space.dtype)
            for field in spaces.fields
        }
        actions = spaces.unpacked(rows["action"].numpy(), in_space)
        outcome = {
            _COLUMNS[key]: rows[key][:, 0].numpy() for key in (REWARD, TERMINATED, TRUNCATED)
        }
        observations = built_like(spaces.observation, seen)
        storage.update_episodes(
            [EpisodeBuffer(id=number, observations=observations, actions=actions, **outcome)]
        )
    facts = {"dataset_id": name, "algorithm_name": about}
    storage.update_metadata(facts | {"minari_version": minari.__version__})
    return storage.total_steps


def _root() -> Path:
    given = os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets"
    return Path(given).expanduser().resolve()


@contextlib.contextmanager
def _reading(noun: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{noun} is damaged or incomplete: {summary(error)}") from error


def _rows(episode: Any, spaces: Spaces, noun: str, first_row: int) -> dict[tree.Path, Array]:
    rows = {key: np.asarray(getattr(episode, name)) for key, name in _COLUMNS.items()}
    for field in spaces.fields:
        seen = np.asarray(field.pick(episode.observations))
        rows[field.key], rows["next", *field.key] = seen[:-1], seen[1:]
    steps = len(rows["action",])
    for key, column in rows.items():
        if len(column) != steps:
            raise InputError(
                f"{noun} has {len(column):,} of '{'.'.join(key)}' for the {steps:,} actions of "
                f"episode {episode.id}, which starts in row {first_row:,}."
            )
    if steps and not (rows[TERMINATED][-1] or rows[TRUNCATED][-1]):
        raise InputError(
            f"{noun} has neither 'terminations' nor 'truncations' set in row "
            f"{first_row + steps - 1:,}, where episode {episode.id} ends."
        )
    return rows


def _storable_spec(source: EnvSource, longest: int) -> object:
    """What lets Minari make the environment again, if that can be written as JSON."""
    if (spec := source.spec) is None:
        return None
    spec = dataclasses.replace(spec, max_episode_steps=min(longest, source.time_limit or longest))
    try:
        return spec if spec.to_json() else None
    except (TypeError, ValueError):
        return None
