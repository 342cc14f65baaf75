"""Seeing a sweep through."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from trl_agents._run.machine import cores
from trl_agents._tools.sweep import cluster, local, ranking
from trl_agents._tools.sweep.jobs import Job
from trl_agents._tools.sweep.packing import note_populations, pack
from trl_agents._tools.sweep.search import Search, Trial, distinct
from trl_agents._tools.sweep.studies import Study


@dataclass
class Sweep:
    """`at_once` is how many jobs run here, and `ray` the address of a cluster to use instead.

    Attributes:
        jobs: Those of the trials so far.
        rows: The finished trials, best first.
        failures: What went wrong, by the name of the job's folder.
    """

    search: Search
    out: Path
    at_once: int | None
    ray: str | None
    say: Callable[[str], None]
    jobs: list[Job] = field(default_factory=list)
    rows: list[ranking.RankedTrial] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    _scores: dict[str, float] = field(default_factory=dict)

    def run(self) -> None:
        search = self.search
        if not search.asked:
            self._finish(search.trials)
            return
        pack(search.extremes(), search.settings, self.out)  # mistakes show before anything runs
        studies = [Study(base, search.asked, search.settings, self.out) for base in search.trials]
        while True:
            self._finish(distinct(trial for study in studies for trial in study.trials))
            going_on = [study.ask(lambda x: self._scores.get(x.key)) for study in studies]
            if not any(going_on):
                return

    def _finish(self, trials: list[Trial]) -> None:
        """Run the jobs that aren't finished, and rank the trials."""
        if not trials:
            return
        self.jobs = jobs = pack(trials, self.search.settings, self.out)
        results = {job.folder: job.finished() for job in jobs}
        finished = sum(map(bool, results.values()))
        self.say(f"{len(trials)} trials in {len(jobs)} runs, {finished} finished, in {self.out}")
        names = {job.folder.name for job in jobs}  # a job that never began may be packed anew
        self.failures = {name: cause for name, cause in self.failures.items() if name in names}
        left = [x for x in jobs if not results[x.folder] and x.folder.name not in self.failures]

        def starting() -> None:
            note_populations(jobs, self.search.settings)

        if self.ray is not None and left:
            outcomes = cluster.run_on_ray(left, self.ray, self.out, starting)
        else:
            starting()
            outcomes = local.run_here(left, self.at_once or cores())
        for count, (job, outcome) in enumerate(outcomes, 1):
            if isinstance(outcome, str):
                self.failures[job.folder.name] = outcome
            else:
                results[job.folder] = outcome
            ending = "finished" if results[job.folder] else "failed"
            self.say(f"{count}/{len(left)} {job.folder.name} {ending}")

        by, asked = self.search.settings.rank_by, {trial.key for trial in trials}
        rows = {
            trial.key: row
            for job in jobs
            if (result := results[job.folder])
            for trial, row in zip(job.trials, ranking.rows_of(job, result), strict=True)
            if trial.key in asked
        }
        self._scores = {key: -math.inf if x["diverged"] else x[by] for key, x in rows.items()}
        self.rows = ranking.ranked(list(rows.values()), by)
        if self.rows:
            ranking.write_ranking(self.rows, self.out / "results.csv")
