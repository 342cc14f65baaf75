"""Seeing a sweep through, and ranking its trials."""

import csv
import json
import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from trl_agents._base.text import as_cell
from trl_agents._run.machine import cores
from trl_agents._store.files import replacing
from trl_agents._tools.sweep import cluster, local
from trl_agents._tools.sweep.jobs import Job, JobResult
from trl_agents._tools.sweep.optuna_studies import Study
from trl_agents._tools.sweep.packing import note_populations, pack
from trl_agents._tools.sweep.search import RankBy, Search, Trial, distinct


class RankedTrial(TypedDict):
    """A row of `results.csv`."""

    env: str
    rank: int
    agent: str
    settings: Mapping[str, object]
    median: float
    worst: float
    best: float
    diverged: int  # how many of its seeds
    folder: str
    first_member: int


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
    rows: list[RankedTrial] = field(default_factory=list)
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
            for trial, row in zip(job.trials, rows_of(job, result), strict=True)
            if trial.key in asked
        }
        self._scores = {key: -math.inf if x["diverged"] else x[by] for key, x in rows.items()}
        self.rows = ranked(list(rows.values()), by)
        if self.rows:
            write_ranking(self.rows, self.out / "results.csv")


def rows_of(job: Job, result: JobResult) -> Iterator[RankedTrial]:
    """One for each of its trials, not ranked yet."""
    seeds = len(result["members"]) // len(job.trials)
    for number, trial in enumerate(job.trials):
        members = result["members"][number * seeds : (number + 1) * seeds]
        scores = [statistics.fmean(member["returns"]) for member in members]
        yield RankedTrial(
            env=trial.env,
            rank=0,
            agent=trial.agent,
            settings=trial.searched,
            median=statistics.median(scores),
            worst=min(scores),
            best=max(scores),
            diverged=sum("diverged" in member for member in members),
            folder=job.folder.name,
            first_member=number * seeds,
        )


def ranked(rows: list[RankedTrial], by: RankBy) -> list[RankedTrial]:
    """For each environment. A trial with a diverged seed comes last."""
    rows = sorted(rows, key=lambda x: (x["agent"], str(x["settings"])))  # for ties
    rows.sort(key=lambda x: (x["env"], x["diverged"] > 0, -x[by], -x["median"], -x["worst"]))
    for before, row in zip([None, *rows], rows, strict=False):
        row["rank"] = before["rank"] + 1 if before and before["env"] == row["env"] else 1
    return rows


def write_ranking(rows: list[RankedTrial], path: Path) -> None:
    with replacing(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        for row in rows:
            cells = {name: as_cell(value) for name, value in row.items()}
            writer.writerow(cells | {"settings": json.dumps(row["settings"])})
