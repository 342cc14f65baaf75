"""`trl-agents sweep`"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import tyro

from trl_agents._base.errors import RunError
from trl_agents._cli.flags import parse
from trl_agents._cli.report import print_table
from trl_agents._settings.fields import checked, described
from trl_agents._settings.limits import PROCESSES
from trl_agents._tools.sweep.search import read_sweep

if TYPE_CHECKING:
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


def main(arguments: list[str]) -> None:
    options, _ = parse(Options, "sweep", arguments)
    search = read_sweep(options.file)

    from trl_agents._tools.sweep.run import Sweep

    at_once = (
        None if options.jobs is None else checked("jobs", options.jobs, int, low=1, high=PROCESSES)
    )
    out = (options.out or Path("runs", options.file.stem)).expanduser().resolve()
    sweep = Sweep(search, out, at_once, options.ray, _say)
    sweep.run()
    if rows := sweep.rows:
        print_table(list(rows[0]), [_cells(row) for row in rows])
    if failures := sorted(f"{name}: {cause}" for name, cause in sweep.failures.items()):
        raise RunError("\n".join([f"{len(failures)} of {len(sweep.jobs)} runs failed.", *failures]))


def _cells(row: "RankedTrial") -> list[object]:
    scores = {"median": row["median"], "worst": row["worst"], "best": row["best"]}
    rounded = {name: f"{score:.5g}" for name, score in scores.items()}
    return list({**row, "settings": described(row["settings"]), **rounded}.values())


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
