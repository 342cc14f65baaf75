"""`benchmark`: the contenders take turns on one workload, and are compared round by round."""

import contextlib
import functools
import importlib.metadata
import operator
import platform
import statistics
import sys
from collections.abc import Collection, Sequence
from typing import Any

import torch

from trl_agents._agent.agent import Agent, check_is_agent
from trl_agents._base.errors import InputError, RunError, suggestion
from trl_agents._envs.source import EnvLike
from trl_agents._settings.fields import SettingValues, canonical, checked
from trl_agents._settings.limits import MEMBERS
from trl_agents._settings.run import RunSettings
from trl_agents._tools.benchmark import floor, learning, turns, whole_process
from trl_agents._tools.benchmark.contenders import (
    OURS,
    RLTOOLS,
    Contender,
    against_torchrl,
    line_up,
)
from trl_agents._tools.benchmark.results import Machine, Measured, Result
from trl_agents._tools.benchmark.workloads import UnsupportedError, Workload

PARTS = ("compile", "sb3", "rltools", "cores", "floor", "score", "process")
_FLOOR = "The floor"


def benchmark(
    agent: Agent,
    env: EnvLike,
    *,
    seconds: float = 1.0,
    rounds: int = 7,
    populations: Collection[int] = (),
    score_seeds: int = 3,
    target_return: float | None = None,
    skip: Collection[str] = (),
    **settings: object,
) -> Result:
    """Measure `agent` beside stock TorchRL and, where installed, Stable-Baselines3 and RLtools.

    All get the same networks, batch size, update ratio, device and threads, and take turns. With a
    `pure/...` id, the others run on its original, and we run on both. The result holds only JSON
    values.

    Args:
        seconds: The length of one turn.
        rounds: Turns for each contender.
        populations: Also train this many seeds at once, for each number given.
        score_seeds: Runs of `steps` steps for each library, whose learning curves are compared.
        target_return: The return to which those are timed. By default, one that all reach.
        skip: Any of "compile" (TorchRL under torch.compile), "sb3", "rltools", "cores" (a pure
            environment's largest population on two threads), "floor", "score" and "process".
        settings: Those of `train`. `steps` is the length of the scored and whole-process runs.
    """
    if sys.platform == "win32":
        raise InputError("The benchmark needs Linux or macOS.")
    for part in set(skip) - set(PARTS):
        raise InputError(f"Can't skip '{part}'. {suggestion(part, PARTS)}")
    seconds, rounds = checked("seconds", seconds, above=0), checked("rounds", rounds, int, low=1)
    sizes = [checked("populations", size, int, low=2, high=MEMBERS) for size in populations]
    runs = 0 if "score" in skip else checked("score_seeds", score_seeds, int, low=1)
    if target_return is not None:
        target_return = checked("target_return", target_return)
        if not runs:
            raise InputError("target_return would have no effect, as the scores are skipped.")
    workload = _workload(agent, env, settings)
    for name in (x for x in ("workers", "clip_rewards") if getattr(workload.settings, x)):
        raise InputError(
            f"The other libraries would run without '{name}', so the rows couldn't be compared. "
            f"Give {name}={type(getattr(workload.settings, name))()}."
        )
    if runs:
        learning.marks_of(workload)  # refused now, not after the race
    entries = line_up(workload, sizes, skip, "log_every" in map(canonical, settings))
    contenders = {name: x for name, x in entries.items() if isinstance(x, Contender)}

    result: Result = {"workload": workload.name, "machine": _machine(workload), "contenders": {}}
    rows = result["contenders"]
    for name, entry in entries.items():
        rows[name] = {} if name in contenders else {"skipped": str(entry)}
    race(result, contenders, None if "floor" in skip else _hosted(workload), seconds, rounds)
    if runs:
        scored = {n: x for n, x in contenders.items() if x.scored and "skipped" not in rows[n]}
        learning.add_curves(result, scored, runs, target_return)
    if "process" not in skip:
        result["whole_process"] = whole_process.measure(workload, not settings, "sb3" not in skip)
    return result


def _workload(agent: Agent, env: EnvLike, given: SettingValues) -> Workload:
    check_is_agent(agent)
    on_policy = agent.traits.experience.on_policy
    defaults = {**agent.traits.run_defaults, "threads": 1}
    warmup = RunSettings.for_agent(agent.traits.experience, defaults, given).warmup
    defaults["steps"] = 50_000 if on_policy else max(5_000, warmup + 4_000)
    settings = RunSettings.for_agent(agent.traits.experience, defaults, given)
    workload = Workload.of(agent, env, settings)
    if workload.source.num_envs is not None:
        raise InputError("Benchmark one environment, and give the number to run with `envs`.")
    if settings.data:
        raise InputError("A benchmark measures steps of an environment, so it takes no data.")
    if settings.seeds > 1 or settings.vary or not settings.threads:
        raise InputError("A benchmark takes `populations`, not seeds or vary, and a thread count.")
    return workload


def _hosted(workload: Workload) -> Workload:
    """On the environment that the other libraries step, if there is one."""
    with contextlib.suppress(UnsupportedError):
        return workload.on_original()
    return workload


def _machine(workload: Workload) -> Machine:
    return {
        "processor": torch.cpu.get_capabilities().get("cpu_name") or platform.machine(),
        "threads": workload.settings.threads,
        "device": workload.settings.device,
        "torch": importlib.metadata.version("torch"),
        "torchrl": importlib.metadata.version("torchrl"),
        "gymnasium": importlib.metadata.version("gymnasium"),
    }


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
    if contender.without:
        row["without"] = contender.without
    if contender.library == OURS:
        row["log_every"] = settings.log_every
    return row
