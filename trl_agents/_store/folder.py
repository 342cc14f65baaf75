"""A run folder: `config.toml`, `metrics.csv` and `checkpoints/`."""

import contextlib
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from trl_agents._base.errors import InputError, notify
from trl_agents._settings.config import Config
from trl_agents._store import migrations
from trl_agents._store.checkpoint import Checkpoint, DamagedError
from trl_agents._store.files import replacing, sync, writing
from trl_agents._store.metrics import Metrics

_NAME = re.compile(r"step-(\d+)-episode-(\d+)\.safetensors")
_CHOICE = re.compile(r"(?:(step|episode)[:=\- ]?)?(\d+(?:_\d+)*)")


class Saved(NamedTuple):
    step: int
    episode: int
    path: Path


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config_file = self.path / "config.toml"
        self.metrics_file = self.path / "metrics.csv"
        self.checkpoints = self.path / "checkpoints"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers out. The system frees the lock if we are killed.

        A new folder that nothing was written to is taken away again.
        """
        # The workers of a killed run hold its lock until they notice, which takes a second.
        lock = FileLock(self.path / ".lock", timeout=2)
        new = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"{self.path} is in use by another process.") from None
        except OSError as error:
            raise InputError(f"Can't use {self.path} as a run folder: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()
            if new and not self.holds_run():
                with contextlib.suppress(OSError):
                    Path(lock.lock_file).unlink(missing_ok=True)
                    for folder in new:
                        folder.rmdir()

    def holds_run(self) -> bool:
        return self.config_file.exists() or self.metrics_file.exists() or bool(self.saved())

    def check_unused(self) -> None:
        if self.config_file.exists() and not (self.metrics_file.exists() or self.saved()):
            raise InputError(
                f"{self.config_file} would be overwritten. Choose another folder, or rename that "
                "file. If it is a run's, `trl-agents resume` starts it."
            )
        if self.holds_run():
            raise InputError(
                f"{self.path} already holds a run. Continue it with `trl-agents resume "
                f"{self.path}`, or choose another folder."
            )

    def read_config(self) -> Config:
        if not self.config_file.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no config.toml.")
        return Config.read(self.config_file)

    def write_config(self, config: Config) -> None:
        text = config.text()
        with replacing(self.config_file) as partial:
            partial.write_text(text, "utf-8")

    def read_metrics(self) -> Metrics:
        return Metrics.read(self.metrics_file)

    def saved(self) -> list[Saved]:
        """The checkpoints, oldest first."""
        names = ((_NAME.fullmatch(path.name), path) for path in self.checkpoints.glob("step-*"))
        return sorted(Saved(int(match[1]), int(match[2]), path) for match, path in names if match)

    def write_checkpoint(
        self, checkpoint: Checkpoint, keep: int | None, ends: Collection[int] = ()
    ) -> None:
        """With no `keep`, the newest two stay, and those at which the run has had its `ends`."""
        with writing(self.metrics_file):
            sync(self.metrics_file)  # the checkpoint counts on these rows
        step, episode = checkpoint.facts["steps"], checkpoint.facts["episodes"]
        checkpoint.write(self.checkpoints / f"step-{step:09d}-episode-{episode:06d}.safetensors")
        # Hidden files are what a killed process was writing.
        torn = [*self.checkpoints.glob(".*.partial"), *self.checkpoints.glob(".tmp*")]
        older = self.saved()[: -2 if keep is None else -keep]
        for path in [x.path for x in older if keep is not None or x.step not in ends] + torn:
            with contextlib.suppress(OSError):  # no reason to stop a run
                path.unlink()

    def read_checkpoint(self, choice: str | int = "latest", or_earlier: bool = False) -> Checkpoint:
        """The newest, or the one named as "step:N" or "episode:N".

        A run that goes on can do with a sound one `or_earlier`, as it takes those steps again.
        """
        saved = self.saved()
        if not saved:
            raise InputError(f"{self.path} has no checkpoint yet.")
        if choice != "latest":
            return self._as_now(Checkpoint.read(_chosen(saved, str(choice))))
        problems = []
        for entry in reversed(saved):
            try:
                checkpoint = Checkpoint.read(entry.path)
            except DamagedError as error:
                problems.append(str(error))
                continue
            if problems and not or_earlier:
                raise DamagedError(
                    f"{' '.join(problems)} Resume the run, or ask for checkpoint step:{entry.step}."
                )
            if problems:
                notify(f"{' '.join(problems)} Going on from step {entry.step:,}.")
            return self._as_now(checkpoint)
        raise DamagedError(f"{' '.join(problems)} There is no earlier checkpoint.")

    def newest_facts(self) -> dict[str, Any] | None:
        """What the checkpoints say of the run, without reading any tensor."""
        for entry in reversed(self.saved()):
            if header := Checkpoint.read_header(entry.path):
                return self._as_now(header).facts
        return None

    def _as_now(self, saved: Checkpoint) -> Checkpoint:
        return migrations.as_now(saved, self.config_file)

    def set_aside_after(self, step: int) -> None:
        """Rename damaged checkpoints, so that they don't count among the newest that are kept."""
        for entry in self.saved():
            if entry.step > step:
                with writing(entry.path):
                    entry.path.replace(entry.path.with_suffix(".damaged"))


def folder_name(agent: str, env: str) -> str:
    return re.sub(r"[^\w.-]+", "-", f"{agent}-{env}")


def _chosen(saved: list[Saved], choice: str) -> Path:
    match = _CHOICE.fullmatch(choice)
    if not match:
        raise InputError(f"A checkpoint is latest, best, step:N or episode:N, not '{choice}'.")
    unit, number = match[1] or "step", int(match[2])
    for entry in saved:
        if getattr(entry, unit) == number:
            return entry.path
    offered = ", ".join(str(getattr(entry, unit)) for entry in saved)
    raise InputError(
        f"No checkpoint is from {unit} {number}. There are: {offered}. (--keep 0 keeps them all.)"
    )
