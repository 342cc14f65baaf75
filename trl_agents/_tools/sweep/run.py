"""Seeing a sweep through, and ranking its trials."""

import csv
import json
import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from filelock import FileLock

from trl_agents._base.errors import InputError
from trl_agents._base.text import as_cell
from trl_agents._run.machine import cores
from trl_agents._store.files import replacing, writing
from trl_agents._tools.sweep import cluster, local
from trl_agents._tools.sweep.jobs import Job, JobResult
from trl_agents._tools.sweep.optuna_studies import Study
from trl_agents._tools.sweep.packing import note_populations, pack
from trl_agents._tools.sweep.search import RankBy, Search, Trial, distinct

Results = dict[Path, JobResult | None]  # by each job's folder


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
        shard: Which part of the jobs is this process's, and of how many.
        jobs: Those of the trials so far, in its part.
        rows: The finished trials, best first.
        failures: What went wrong, by the name of the job's folder.
    """

    search: Search
    out: Path
    at_once: int | None
    ray: str | None
    say: Callable[[str], None]
    shard: tuple[int, int] = (0, 1)
    jobs: list[Job] = field(default_factory=list)
    rows: list[RankedTrial] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    _scores: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.search.asked and self.shard[1] > 1:
            raise InputError(
                "Optuna chooses trials from the results of earlier ones, so its sweep has no "
                "shards. Use [random], or --ray."
            )

    def planned(self) -> list[Job]:
        """This shard's jobs. Nothing is written."""
        if self.search.asked:
            raise InputError("Optuna chooses its trials as it goes, so they can't be listed.")
        return self._own(pack(self.search.trials, self.search.settings, self.out))

    def _own(self, jobs: list[Job]) -> list[Job]:
        """By name, since the order of `jobs` depends on which of them have begun."""
        folders = set(sorted(job.folder for job in jobs)[self.shard[0] :: self.shard[1]])
        return [job for job in jobs if job.folder in folders]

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
        everyones = pack(trials, self.search.settings, self.out)
        self.jobs = jobs = self._own(everyones)
        results = {job.folder: job.finished() for job in everyones}
        finished = sum(map(bool, results.values()))
        self.say(f"{len(trials)} trials in {len(results)} runs, {finished} finished, in {self.out}")
        if self.shard[1] > 1:
            self.say(f"This shard has {len(jobs)} of those runs.")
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

        if self.shard[1] == 1:
            self._rank(trials, jobs, results)
            return
        # Of shards that end together, one at least must see all results, and one at a time writes.
        with writing(self.out), FileLock(self.out / ".lock"):
            results = {job.folder: job.finished() for job in everyones}
            if lacking := sum(not result for result in results.values()):
                self.say(
                    f"Runs still to finish: {lacking}. The last shard to end ranks the trials. "
                    "If a run has failed, the command without --shard ranks the others."
                )
            else:
                self._rank(trials, everyones, results)

    def _rank(self, trials: list[Trial], jobs: list[Job], results: Results) -> None:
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
