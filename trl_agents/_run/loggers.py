"""Passing a run's settings and metrics to TensorBoard, or to a TorchRL logger."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from trl_agents._agent.hyperparameters import label, numbers
from trl_agents._base.errors import InputError, require
from trl_agents._base.text import printable
from trl_agents._run.population import Member
from trl_agents._run.run import Callback
from trl_agents._settings.config import Config
from trl_agents._settings.fields import SettingValues
from trl_agents._store.files import writing
from trl_agents._store.folder import RunFolder
from trl_agents._store.metrics import Row
from trl_agents._torch import tree
from trl_agents._torch.tree import Nest


class Logger(Protocol):
    def log_scalar(self, name: str, value: float, step: int, /) -> object: ...


def check_loggers(logger: Logger | None, tensorboard: bool, folder: RunFolder | None) -> None:
    if logger is not None and not hasattr(logger, "log_scalar"):
        raise InputError(f"logger must be a TorchRL Logger, not {type(logger).__name__}.")
    if tensorboard:
        require("tensorboard", "tensorboard")
        if folder is None:
            raise InputError("tensorboard writes into the run folder, so it needs `out`.")


def hparams(config: Config, state: Nest) -> SettingValues:
    """Numbers and text. An agent that was composed in code has its numbers in the state."""
    found = {"name": config.provenance.get("name"), "agent": config.agent, "env": config.env}
    own = {} if config.agent else numbers(tree.by_path(state))
    found |= {label(path): x[0].tolist() for path, x in own.items()} | config.settings
    return {
        n: x if isinstance(x, int | float) else str(x) for n, x in found.items() if x is not None
    }


@contextlib.contextmanager
def tensorboard(
    folder: RunFolder, step: int, members: Sequence[Member], settings: SettingValues
) -> Iterator[Callback]:
    from torch.utils.tensorboard import SummaryWriter

    with writing(folder.path / "tensorboard"):  # what came after `step` is about to be redone
        writer = SummaryWriter(folder.path / "tensorboard", purge_step=step + 1, flush_secs=10)
    with writer:
        lines = (printable(f"    {name} = {x}") for name, x in settings.items())  # as code
        writer.add_text("settings", "\n".join(lines), step)
        yield as_scalars(writer.add_scalar, members)


def as_scalars(log: Callable[[str, float, int], object], members: Sequence[Member]) -> Callback:
    """A population has `return/member_3`, and its seeds' mean as `return` or `return/lr_0.1`.

    MLflow takes no "=" in a name.
    """

    def publish(rows: list[Row]) -> None:
        of_seeds = collections.defaultdict(list)
        for row in rows:
            varied = "/".join(f"{n}_{x}" for n, x in members[row["member"]].settings.items())
            for name, value in row.items():
                if value is not None and name not in ("step", "member", "seed"):
                    of_seeds[f"{name}/{varied}" if varied else name].append(value)
                    if len(members) > 1:
                        log(f"{name}/member_{row['member']}", value, row["step"])
        for name, values in of_seeds.items():
            log(name, sum(values) / len(values) if values[1:] else values[0], rows[0]["step"])

    return publish
