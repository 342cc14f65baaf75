"""A sweep's trials, best first."""

import csv
import json
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypedDict

from trl_agents._base.text import as_cell
from trl_agents._store.files import replacing
from trl_agents._tools.sweep.jobs import Job, JobResult
from trl_agents._tools.sweep.search import RankBy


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
