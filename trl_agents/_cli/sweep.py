"""`trl-agents sweep`"""

import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from trl_agents._base.errors import InputError, RunError
from trl_agents._cli.flags import parse
from trl_agents._cli.report import print_table
from trl_agents._settings.fields import checked, described
from trl_agents._settings.limits import PROCESSES
from trl_agents._settings.run import RunSettings
from trl_agents._tools.sweep.search import read_sweep

if TYPE_CHECKING:
    from trl_agents._tools.sweep.jobs import Job
    from trl_agents._tools.sweep.run import RankedTrial


@dataclass
class Options:
    """Search a grid, at random or with Optuna, and rank the results. Started again, it skips what
    is finished and resumes the rest."""

    file: tyro.conf.Positional[Path]
    """A TOML file with agent, env, fixed settings, and a table named grid, random or optuna."""
    out: Path | None = None
    """The folder for the runs. By default runs/ and the file's name."""
    jobs: int | None = None
    """Local processes at a time. By default one for each core."""
    ray: str | None = None
    """Use the Ray cluster at this address. Every node must share the output folder."""
    shard: Annotated[str, tyro.conf.arg(metavar="I/N")] = "0/1"
    """Train only part I, counting from 0, of N parts that share the output folder."""
    dry_run: bool = False
    """List the runs, and neither train nor write anything."""


def main(arguments: list[str]) -> None:
    options, _ = parse(Options, "sweep", arguments)
    search = read_sweep(options.file)

    from trl_agents._tools.sweep.run import Sweep

    at_once = (
        None if options.jobs is None else checked("jobs", options.jobs, int, low=1, high=PROCESSES)
    )
    out = (options.out or Path("runs", options.file.stem)).expanduser().resolve()
    sweep = Sweep(search, out, at_once, options.ray, _say, _shard(options.shard))
    if options.dry_run:
        rows = [_planned(job) for job in sweep.planned()]
        print_table(["folder", "members", "steps", "status", "trials"], rows)
        return
    sweep.run()
    if sweep.rows:
        print_table(list(sweep.rows[0]), [_cells(row) for row in sweep.rows])
    if failures := sorted(f"{name}: {cause}" for name, cause in sweep.failures.items()):
        raise RunError("\n".join([f"{len(failures)} of {len(sweep.jobs)} runs failed.", *failures]))


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not found or int(found[1]) >= int(found[2]):
        raise InputError(f"--shard is I/N, where I goes from 0 to N - 1, not '{text}'.")
    return int(found[1]), int(found[2])


def _planned(job: "Job") -> list[object]:
    s = RunSettings.of(job.settings)
    status = "finished" if job.finished() else "begun" if job.has_begun() else "new"
    trials = "; ".join(described(trial.searched) for trial in job.trials)
    return [job.folder.name, len(job.trials) * s.seeds, f"{s.steps:,}", status, trials]


def _cells(row: "RankedTrial") -> list[object]:
    scores = {"median": row["median"], "worst": row["worst"], "best": row["best"]}
    rounded = {name: f"{score:.5g}" for name, score in scores.items()}
    return list({**row, "settings": described(row["settings"]), **rounded}.values())


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
