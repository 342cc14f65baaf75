"""The contenders and the floor take turns, and their turns are compared round by round."""

import contextlib
import functools
import operator
import statistics
from collections.abc import Sequence
from typing import Any

from trl_agents._base.errors import RunError
from trl_agents._tools.benchmark import floor, turns
from trl_agents._tools.benchmark.contenders import OURS, RLTOOLS, Contender, against_torchrl
from trl_agents._tools.benchmark.results import Measured, Result
from trl_agents._tools.benchmark.workloads import UnsupportedError, Workload

_FLOOR = "The floor"


def race(
    result: Result,
    contenders: dict[str, Contender],
    floor_of: Workload | None,
    seconds: float,
    rounds: int,
) -> None:
    """Fill in the contenders' rows of `result`, and its floor."""
    jobs = {name: (_job(x), x.workload.settings.threads) for name, x in contenders.items()}
    if floor_of:
        jobs[_FLOOR] = functools.partial(floor.take_turns, floor_of), 1
    rows, ready = result["contenders"], {}
    with contextlib.ExitStack() as stack:
        for name, process in turns.prepared(jobs, stack).items():
            if isinstance(process, turns.Apart):
                ready[name] = process
            elif name == _FLOOR:
                result["no_floor"] = str(process)
            elif contenders[name].library == OURS and not ready:
                raise RunError(f"Can't benchmark this agent: {process}")
            else:
                rows[name] = {"skipped": str(process)}
        answers = _take_turns(ready, seconds, rounds)

    bests = answers.pop(_FLOOR, None)
    finishers = {name: contenders[name] for name in answers}
    for name, contender in finishers.items():
        rows[name] = _row(contender, answers[name])
    compare(rows, finishers)
    if bests and floor_of:
        add_floor(result, finishers, bests, floor_of.settings.threads)


def compare(rows: dict[str, Measured], contenders: dict[str, Contender]) -> None:
    """Add each one's multiples. Of several peers, the one that it leads by least counts."""

    def multiple(name: str, peer: str) -> float:  # within each round, as machines drift
        return statistics.median(map(operator.truediv, rows[name]["rounds"], rows[peer]["rounds"]))

    for name, contender in contenders.items():
        for key, peers in (against_torchrl(contenders) | contender.peers).items():
            if multiples := [multiple(name, peer) for peer in peers if peer in contenders]:
                rows[name][key] = min(multiples)


def add_floor(
    result: Result, contenders: dict[str, Contender], bests: Sequence[floor.Best], threads: int
) -> None:
    """Add the floor and each one's share of it, unless any turn proves that it is none."""
    rows = result["contenders"]
    floors = {  # RLtools has a matrix library of its own, and does other work
        name: floor.seconds(bests, x.workload)
        for name, x in contenders.items()
        if x.library != RLTOOLS
    }
    for name, least in floors.items():
        if (quickest := 1 / max(rows[name]["rounds"])) < least:
            result["no_floor"] = (
                f"it came out at {least * 1e6:.1f} us, and {name} took {quickest * 1e6:.1f} us"
            )
            return
    result["floor"] = floor.of(bests, threads)
    for name, least in floors.items():
        rows[name]["share_of_floor"] = rows[name]["steps_per_second"] * least


def _job(contender: Contender) -> turns.Job:
    workload = contender.workload
    run = functools.partial(contender.run, workload, workload.settings.seed)
    return turns.in_turns(run, workload.warmup, workload.period, contender.library == RLTOOLS)


def _take_turns(ready: dict[str, turns.Apart], seconds: float, rounds: int) -> dict[str, list[Any]]:
    answers: dict[str, list[Any]] = {name: [] for name in ready}
    for _ in range(rounds):
        for name, process in ready.items():
            try:
                answers[name].append(process.ask(seconds))
            except UnsupportedError as reason:
                raise RunError(f"{name} stopped in mid-benchmark: {reason}") from None
    return answers


def _row(contender: Contender, answers: list[tuple[float, float]]) -> Measured:
    settings = contender.workload.settings
    rates = [rate * settings.seeds for rate, _ in answers]
    row: Measured = {
        "environment": contender.environment,
        "precision": contender.precision,
        "peak_megabytes": max(megabytes for _, megabytes in answers),
        "rounds": rates,
        "steps_per_second": statistics.median(rates),
    }
    if contender.library == OURS:
        row["log_every"] = settings.log_every
    return row
