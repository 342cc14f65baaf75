"""Whether the contenders learn the same, and how soon: each trains alone, on several seeds."""

import dataclasses
import importlib
import math
import os
import statistics
import tempfile
import time
from typing import NamedTuple

import numpy as np
from scipy import stats

from trl_agents._base.errors import InputError, RunError
from trl_agents._run.evaluation import evaluate_on
from trl_agents._store.folder import RunFolder
from trl_agents._store.loading import stored_state
from trl_agents._tools.benchmark import turns, whole_process
from trl_agents._tools.benchmark.contenders import OURS, SB3, TORCHRL, Contender, endless
from trl_agents._tools.benchmark.results import Curves, Difference, Result
from trl_agents._tools.benchmark.workloads import Play, UnsupportedError, Workload

_POINTS, _EPISODES = 10, 10
_NEARLY = 0.9  # of the way to the final return


class Point(NamedTuple):
    steps: int
    seconds: float
    score: float


def add_curves(
    result: Result, contenders: dict[str, Contender], seeds: int, target: float | None
) -> None:
    """With each row's scores, its time to the target, and its difference from TorchRL."""
    runs: dict[str, list[list[Point]]] = {name: [] for name in contenders}
    for run in range(seeds):  # in turns, as a machine's speed drifts
        for name, contender in contenders.items():
            runs[name].append(learned(contender, run))
    result["curves"] = curves = {name: _curves(points) for name, points in runs.items()}
    result["score_steps"] = next(iter(curves.values()))["steps"][-1]
    means = {name: np.mean(curve["returns"], 0) for name, curve in curves.items()}
    if target is None:
        start, end = (min(float(mean[k]) for mean in means.values()) for k in (0, -1))
        target = min(end, start + _NEARLY * (end - start))
    result["target_return"] = target
    scores = {name: [row[-1] for row in curve["returns"]] for name, curve in curves.items()}
    for name, curve in curves.items():
        row = result["contenders"][name]
        row["scores"] = scores[name]
        for point in np.flatnonzero(means[name] >= target)[:1]:
            row["steps_to_target"] = curve["steps"][point]
            row["seconds_to_target"] = curve["seconds"][point]
        alike = not any(contenders[x].without for x in {name, TORCHRL} & contenders.keys())
        if TORCHRL in scores and name != TORCHRL and seeds > 1 and alike:
            row["score_difference"] = difference(scores[name], scores[TORCHRL])


def difference(first: list[float], second: list[float]) -> Difference:
    """Student's interval, by pairs: two runs with one seed may share weights and episodes."""
    gaps = np.subtract(first, second)
    mean, margin = float(gaps.mean()), float(stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps))
    return {"mean": mean, "low": mean - margin, "high": mean + margin}


def _curves(runs: list[list[Point]]) -> Curves:
    """Only the first run compiles, so it gives the time to the first point."""
    steps, seconds, returns = np.moveaxis(np.array(runs), -1, 0)
    return {
        "steps": steps[0].astype(int).tolist(),
        "seconds": (seconds[0, 0] + np.median(seconds - seconds[:, :1], 0)).tolist(),
        "returns": returns.tolist(),
    }


def marks_of(workload: Workload) -> tuple[int, ...]:
    """Steps at which every library can stop."""
    s, frames = workload.settings, workload.frames
    first = frames if workload.on_policy else s.warmup + s.update_every
    if (last := s.steps // frames * frames) < first:
        least = math.ceil(first / frames) * frames
        raise InputError(
            f"{s.steps:,} steps would teach nothing. Give at least {least:,}, or skip 'score'."
        )
    every = frames * math.ceil(last / frames / _POINTS)
    return (*range(every, last, every), last)


def learned(contender: Contender, run: int) -> list[Point]:
    workload, s = contender.workload, contender.workload.settings
    workload = dataclasses.replace(workload, marks=marks_of(workload))
    # A folder of the caller's, since a job's process may be killed before it has cleaned up.
    with tempfile.TemporaryDirectory() as folder:

        def job() -> list[Point]:
            if contender.library != OURS:
                return _theirs(contender, workload, s.seed + run)
            if run == 0:
                os.environ.update(whole_process.caches_in(folder))
                tempfile.tempdir = folder
            return _ours(workload, s.seed + run, RunFolder(f"{folder}/run"))

        try:
            return turns.once(job, s.threads)
        except UnsupportedError as reason:
            raise RunError(f"A scored run stopped: {reason}") from None


def _theirs(contender: Contender, workload: Workload, seed: int) -> list[Point]:
    """The clock stands still while a policy is scored."""
    if contender.library == SB3:
        importlib.import_module("stable_baselines3")
    points, began = list[Point](), time.perf_counter()

    def tick(steps: int, play: Play) -> bool:
        nonlocal began
        if due := sum(mark <= steps for mark in workload.marks) - len(points):
            paused = time.perf_counter()
            score = statistics.fmean(play(_EPISODES))
            points.extend([Point(steps, paused - began, score)] * due)
            began += time.perf_counter() - paused
        return len(points) == len(workload.marks)

    contender.run(workload, seed, tick)
    return list(dict.fromkeys(points))


def _ours(workload: Workload, seed: int, folder: RunFolder) -> list[Point]:
    """Its policies are scored afterwards, from checkpoints."""
    times, began, every = {}, time.perf_counter(), workload.marks[0]
    endless(
        workload,
        seed=seed,
        out=folder.path,
        callback=lambda rows: times.update({rows[0]["step"]: time.perf_counter() - began}),
        **{"steps": workload.marks[-1], "log_every": every, "checkpoint_every": every, "keep": 0},
    )
    states = (stored_state(folder, steps)[0] for steps in times)
    scores = (
        evaluate_on(workload.agent, x, workload.source, _EPISODES, seed, None) for x in states
    )
    pairs = zip(times.items(), scores, strict=True)
    return [Point(*when, float(score.overall.mean())) for when, score in pairs]
