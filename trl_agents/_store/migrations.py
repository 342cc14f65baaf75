"""Opening stored runs that a new run would have written, or would read, in another way.

The settings of format 1 are migrated in `_settings.format_1`, which needs no torch.
"""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from PIL.ImageOps import exif_transpose
from torch import Tensor

from trl_agents._agent.agent import Agent
from trl_agents._agent.hyperparameters import CHECKSUMS, checksums, numbers
from trl_agents._agent.normalization import LOST
from trl_agents._agent.update.reporting import GRAD_NORM, is_derived
from trl_agents._base.errors import InputError
from trl_agents._datasets import images
from trl_agents._datasets.source import DataSource
from trl_agents._envs.batch import EnvSource
from trl_agents._envs.hosts.source import HostSource
from trl_agents._envs.spaces import Spaces
from trl_agents._recipe.recipe import origin_of
from trl_agents._settings import format_1
from trl_agents._settings.config import Config
from trl_agents._settings.run import RunSettings
from trl_agents._store.checkpoint import Checkpoint
from trl_agents._torch import tree
from trl_agents._torch.tree import Nest
from trl_agents._training.assembly import Source

_STATES = {"state", "records"}  # the latest, and the best
_TABLES = ("rows", "next", "observation")


def as_now(saved: Checkpoint, config_file: Path | None = None) -> Checkpoint:
    """With what format 1 lacked, as far as it and its folder's `config_file` tell. In place."""
    if saved.format > 1:
        return saved
    is_share, facts = False, saved.facts
    if config_file and config_file.is_file():
        config = Config.read(config_file)
        env = facts.get("env", config.env)
        facts["settings"] = format_1.of_a_checkpoint(facts["settings"], env, config.settings)
        is_share = facts["settings"].get("lr_decay_updates") == "100%"
    for part in saved.tensors.keys() & _STATES:
        leaves = tree.by_path(saved.tensors[part])
        leaves |= _checksums(leaves)
        for path, x in list(leaves.items()):
            *place, name = path
            is_statistic = place[-1:] == ["returns"] or place[-2:-1] == ["normalizer"]
            if is_statistic and name == "variance" and (*place, "count") in leaves:
                for lost in LOST:  # to rounding
                    leaves.setdefault((*place, lost), torch.zeros_like(x))
            if is_share and name.endswith(".lr_steps"):  # where that share starts
                leaves[*place, name.replace("_steps", "_from")] = torch.zeros_like(x)
        saved.tensors[part] = tree.from_paths(leaves.items())
    return saved


def _checksums(state: dict[tree.Path, torch.Tensor]) -> dict[tree.Path, torch.Tensor]:
    """Of each member's numbers, as they are now."""
    shape = state.get(("counters", "steps"), torch.empty(0)).shape
    sums = [checksums(numbers({p: x[k] for p, x in state.items()})) for k in np.ndindex(shape)]
    paths = sums[0] if sums else ()
    return {path: torch.stack([x[path] for x in sums]).reshape(*shape, -1) for path in paths}


def add_entries(saved: Checkpoint, fresh: Nest) -> None:
    """What only the agent can add to `as_now`: its first numbers, and shares in its code."""
    new = {
        p: x
        for p, x in tree.by_path(fresh).items()
        if p[-1] in CHECKSUMS or (p[-2:-1] == ("hyper",) and p[-1].endswith("_from"))
    }
    for part in saved.tensors.keys() & _STATES if saved.format == 1 else ():
        leaves = tree.by_path(saved.tensors[part]) | {p: x.cpu().clone() for p, x in new.items()}
        saved.tensors[part] = tree.from_paths(leaves.items())


def with_hyper(envs: Nest, fresh: Nest) -> Nest:
    """Pure environments' states, with the numbers that were constants when they were saved."""
    return envs | {"hyper": fresh.get("hyper", {}) | envs.get("hyper", {})}


def tallied(saved: Checkpoint, names: list[str]) -> list[str]:
    """The metrics in the columns of its tally, for a run that now has these `names`.

    A checkpoint that doesn't say had no norms and no statistics. It had no nested outputs of the
    loss either, but their names don't tell them from a stage's, so there its sums are given up.
    """
    if "tally" in saved.facts:
        return list(saved.facts["tally"])
    earlier = [name for name in names if not is_derived(name)]
    if len(earlier) == saved.tensors["tally"]["totals"].shape[-1]:
        return earlier
    if any("/" in name for name in names if not name.startswith(GRAD_NORM)):
        return []
    raise InputError("The checkpoint is of another loss.")


def logged(saved: Checkpoint | None, columns: list[str]) -> list[str]:
    """Those of a run's `columns` that its `metrics.csv` should have."""
    has_all = saved is None or "tally" in saved.facts
    return [name for name in columns if has_all or not is_derived(name)]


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
