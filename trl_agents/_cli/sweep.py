"""`trl-agents sweep`"""

import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from trl_agents._base.errors import RunError
from trl_agents._cli.flags import parse
from trl_agents._cli.report import print_table
from trl_agents._settings.fields import checked
from trl_agents._sweep.search import read_sweep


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

    from trl_agents._runtime.machine import cores
    from trl_agents._sweep import cluster, local, ranking
    from trl_agents._sweep.jobs import pack
    from trl_agents._workflows.curves import described

    at_once = cores() if options.jobs is None else checked("jobs", options.jobs, int, low=1)
    out = (options.out or Path("runs", options.file.stem)).expanduser().resolve()
    jobs = pack(trials, sweep, out)
    left = [job for job in jobs if not job.finished()]
    _say(f"{len(trials)} trials in {len(jobs)} runs, {len(jobs) - len(left)} finished, in {out}")
    if options.ray is not None and left:
        outcomes = cluster.run_on_ray(left, options.ray, out)
    else:
        outcomes = local.run_here(left, at_once)
    failures, results = [], {job.folder: job.finished() for job in jobs}
    for count, (job, outcome) in enumerate(outcomes, 1):
        if isinstance(outcome, str):
            failures.append(f"{job.folder.name}: {outcome}")
        else:
            results[job.folder] = outcome
        ending = "finished" if results[job.folder] else "failed"
        _say(f"{count}/{len(left)} {job.folder.name} {ending}")

    if rows := ranking.ranked([(job, result) for job in jobs if (result := results[job.folder])]):
        ranking.write_ranking(rows, out / "results.csv")
        for row in rows:
            row["settings"] = described(row["settings"])
            row |= {name: f"{row[name]:.5g}" for name in ("median", "worst", "best")}
        print_table(list(rows[0]), [list(row.values()) for row in rows])
    if failures:
        raise RunError(
            "\n".join([f"{len(failures)} of {len(jobs)} runs failed.", *sorted(failures)])
        )


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
