"""Resuming stored runs whose data or observations a new run would read in another way."""

from pathlib import Path

import numpy as np
from PIL import Image
from PIL.ImageOps import exif_transpose
from torch import Tensor

from trl_agents._agent.agent import Agent
from trl_agents._agent.numbers import CHECKSUMS
from trl_agents._datasets import images
from trl_agents._datasets.source import DataSource
from trl_agents._envs.batch import EnvSource
from trl_agents._envs.hosts.source import HostSource
from trl_agents._envs.spaces import Spaces
from trl_agents._recipe.recipe import origin_of
from trl_agents._settings.run import RunSettings
from trl_agents._store.checkpoint import Checkpoint
from trl_agents._torch import tree
from trl_agents._torch.tree import Nest
from trl_agents._training.assembly import Source

_TABLES = ("rows", "next", "observation")


def data_as_in(saved: Checkpoint, source: Source, settings: RunSettings) -> Source:
    """A run whose images each had a scale of their own can only go on with those."""
    spaces = saved.facts["spaces"]
    if isinstance(source, EnvSource) or not source.id or source.signature == spaces:
        return source
    earlier = DataSource(_each_on_its_own_scale(Path(source.id), **settings.env_kwargs))
    if earlier.signature != spaces:
        return source
    earlier.id = source.id
    return earlier


def _each_on_its_own_scale(folder: Path, size: int | None = None) -> Tensor:
    def alone(image: Image.Image) -> Image.Image:
        white = images.usual_white(image.mode, float(np.asarray(image).max()))
        return images.shrunk(exif_transpose(image), {image.mode[0]: (0, white)}, size and int(size))

    return images.stack_images([images.opened(path, alone) for path in images.image_paths(folder)])


def counters_as_in(saved: Checkpoint, agent: Agent, source: Source) -> tuple[Agent, Source]:
    """A run whose network read a TorchRL environment's counters can only go on with them."""
    spaces = saved.facts["spaces"]
    if not isinstance(source, HostSource) or source.signature == spaces:
        return agent, source
    if (earlier := source.with_counters()).signature != spaces:
        return agent, source
    if (origin := origin_of(agent)) is not None:
        agent = origin.recipe.made(earlier.spaces, origin.values, origin.of_run, origin.given)
    return agent, earlier


def add_entries(saved: Checkpoint, fresh: Nest) -> None:
    """Format 1 knows neither where a share starts, nor what its agent made. In place."""
    made = tree.by_path(fresh).items()
    new = {
        p: x
        for p, x in made
        if p[-1] in CHECKSUMS or (p[-2:-1] == ("hyper",) and p[-1].endswith("_from"))
    }
    for part in saved.tensors.keys() & {"state", "records"} if saved.format == 1 else ():
        leaves = tree.by_path(saved.tensors[part]) | {p: x.cpu().clone() for p, x in new.items()}
        saved.tensors[part] = tree.from_paths(leaves.items())


def rename_entries(saved: Checkpoint, spaces: Spaces) -> None:
    """A Dict's entry that is stored under its own name, such as "index", gets its key. In place."""
    new = {f.name.partition(".")[0]: f.key[0] for f in spaces.fields if f.name != ".".join(f.key)}
    if not new or saved.facts["spaces"] == spaces.signature():
        return
    *observed, action = saved.facts["spaces"]
    for old, key in new.items():
        starts = (f"{old}:", f"{old}.")
        observed = [
            key + line[len(old) :] if line.startswith(starts) else line for line in observed
        ]
    saved.facts["spaces"] = [*sorted(observed), action]

    def renamed(path: tree.Path) -> tree.Path:
        """An entry's name comes first, or after those of the tables that hold it."""
        at = next((k for k, part in enumerate(path) if part not in _TABLES), 0)
        name, slash, rest = path[at].partition("/")  # a host's observation has its keys joined
        return (*path[:at], new.get(name, name) + slash + rest, *path[at + 1 :])

    for part in saved.tensors.keys() & {"memory", "envs"}:
        leaves = tree.by_path(saved.tensors[part]).items()
        saved.tensors[part] = tree.from_paths((renamed(path), x) for path, x in leaves)
