"""`trl-agents sweep`"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import tyro

from trl_agents._base.errors import RunError
from trl_agents._cli.flags import parse
from trl_agents._cli.report import print_table
from trl_agents._runs.sweep.search import read_sweep
from trl_agents._settings.fields import checked, described
from trl_agents._settings.limits import PROCESSES

if TYPE_CHECKING:
    from trl_agents._runs.sweep.ranking import RankedTrial


@dataclass
class Options:
    """Run a grid or a random search, and rank the results. Started again, it skips what is
    finished and resumes the rest."""

    file: tyro.conf.Positional[Path]
    """A TOML file with agent, env, fixed settings, and a table named grid or random."""
    out: Path | None = None
    """The folder for the runs. By default runs/ and the file's name."""
    jobs: int | None = None
    """Local processes at a time. By default one for each core."""
    ray: str | None = None
    """Use the Ray cluster at this address. Every node must share the output folder."""


def main(arguments: list[str]) -> None:
    options, _ = parse(Options, "sweep", arguments)
    sweep, trials = read_sweep(options.file)

    from trl_agents._runs.sweep.jobs import pack
    from trl_agents._runs.sweep.run import run_jobs

    at_once = (
        None if options.jobs is None else checked("jobs", options.jobs, int, low=1, high=PROCESSES)
    )
    out = (options.out or Path("runs", options.file.stem)).expanduser().resolve()
    jobs = pack(trials, sweep, out)
    rows, failures = run_jobs(jobs, out, at_once, options.ray, _say)
    if rows:
        print_table(list(rows[0]), [_cells(row) for row in rows])
    if failures:
        raise RunError("\n".join([f"{len(failures)} of {len(jobs)} runs failed.", *failures]))


def _cells(row: "RankedTrial") -> list[object]:
    scores = {"median": row["median"], "worst": row["worst"], "best": row["best"]}
    rounded = {name: f"{score:.5g}" for name, score in scores.items()}
    return list({**row, "settings": described(row["settings"]), **rounded}.values())


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
