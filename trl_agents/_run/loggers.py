"""Passing a run's metrics to TensorBoard, or to a TorchRL logger."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Protocol

from trl_agents._base.errors import InputError, require
from trl_agents._run.run import Callback
from trl_agents._store.files import writing
from trl_agents._store.folder import RunFolder
from trl_agents._store.metrics import Row


class Logger(Protocol):
    def log_scalar(self, name: str, value: float, step: int, /) -> object: ...


def check_loggers(logger: Logger | None, tensorboard: bool, folder: RunFolder | None) -> None:
    if logger is not None and not hasattr(logger, "log_scalar"):
        raise InputError(f"logger must be a TorchRL Logger, not {type(logger).__name__}.")
    if tensorboard:
        require("tensorboard", "tensorboard")
        if folder is None:
            raise InputError("tensorboard writes into the run folder, so it needs `out`.")


@contextlib.contextmanager
def tensorboard(folder: RunFolder, step: int) -> Iterator[Callback]:
    from torch.utils.tensorboard import SummaryWriter

    with writing(folder.path / "tensorboard"):  # what came after `step` is about to be redone
        writer = SummaryWriter(folder.path / "tensorboard", purge_step=step + 1, flush_secs=10)
    with writer:
        yield as_scalars(writer.add_scalar)


def as_scalars(log: Callable[[str, float, int], object]) -> Callback:
    """In a population, each name ends with its member, as in `return/member_3`."""

    def publish(rows: list[Row]) -> None:
        for row in rows:
            ending = f"/member_{row['member']}" if len(rows) > 1 else ""
            for name, value in row.items():
                if value is not None and name not in ("step", "member", "seed"):
                    log(name + ending, value, row["step"])

    return publish
