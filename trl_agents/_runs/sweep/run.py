"""Seeing a sweep through."""

from collections.abc import Callable
from pathlib import Path

from trl_agents._runs.machine import cores
from trl_agents._runs.sweep import cluster, local, ranking
from trl_agents._runs.sweep.jobs import Job


def run_jobs(
    jobs: list[Job], out: Path, at_once: int | None, ray: str | None, say: Callable[[str], None]
) -> tuple[list[ranking.RankedTrial], list[str]]:
    """Finish the jobs that aren't. Gives the ranked trials, and what went wrong with the rest."""
    results = {job.folder: job.finished() for job in jobs}
    left = [job for job in jobs if not results[job.folder]]
    trials = sum(len(job.trials) for job in jobs)
    say(f"{trials} trials in {len(jobs)} runs, {len(jobs) - len(left)} finished, in {out}")
    if ray is not None and left:
        outcomes = cluster.run_on_ray(left, ray, out)
    else:
        outcomes = local.run_here(left, at_once or cores())
    failures = []
    for count, (job, outcome) in enumerate(outcomes, 1):
        if isinstance(outcome, str):
            failures.append(f"{job.folder.name}: {outcome}")
        else:
            results[job.folder] = outcome
        ending = "finished" if results[job.folder] else "failed"
        say(f"{count}/{len(left)} {job.folder.name} {ending}")
    if rows := ranking.ranked([(job, result) for job in jobs if (result := results[job.folder])]):
        ranking.write_ranking(rows, out / "results.csv")
    return rows, sorted(failures)
