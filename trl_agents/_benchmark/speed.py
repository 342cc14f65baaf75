"""`benchmark`: every contender on one workload."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import multiprocessing
import operator
import platform
import statistics
from collections.abc import Callable, Collection

import torch

from trl_agents._agent.agent import Agent, check_is_agent
from trl_agents._agent.composed import composed
from trl_agents._base.errors import InputError, RunError, suggestion
from trl_agents._benchmark import baselines3, ours, stock_torchrl, turns, whole_process
from trl_agents._benchmark.results import Machine, Measured, Result
from trl_agents._benchmark.workloads import Play, Tick, UnsupportedError, Workload
from trl_agents._envs.hosts.source import HostSource
from trl_agents._envs.source import EnvLike, source_of
from trl_agents._settings.fields import SettingValues, checked
from trl_agents._settings.limits import MEMBERS
from trl_agents._settings.run import RunSettings
from trl_agents._training.collecting import check_fit

Contender = Callable[[Workload, int, Tick], Play]

OURS, EAGER, COMPILED, SB3 = "trl-agents", "TorchRL", "TorchRL, compiled", "Stable-Baselines3"
PARTS = ("compile", "sb3", "floor", "score", "process")
_SCORE_EPISODES = 10


def benchmark(
    agent: Agent,
    env: EnvLike,
    *,
    seconds: float = 1.0,
    rounds: int = 11,
    populations: Collection[int] = (),
    score_seeds: int = 3,
    skip: Collection[str] = (),
    **settings: object,
) -> Result:
    """Measure `agent` beside stock TorchRL and, if it is installed, Stable-Baselines3.

    All get the same networks, batch size, update ratio and threads, and take turns. The result
    holds only JSON values.

    Args:
        seconds: The length of one turn.
        rounds: Turns for each contender.
        populations: Also train this many seeds at once, for each number given.
        score_seeds: Runs of `steps` steps for each library, whose greedy scores are compared.
        skip: Any of "compile" (TorchRL under torch.compile), "sb3", "floor", "score", "process".
        settings: Those of `train`. `steps` is the length of the scored and whole-process runs.
    """
    if "fork" not in multiprocessing.get_all_start_methods():
        raise InputError("The benchmark needs a system with fork, such as Linux or macOS.")
    for part in set(skip) - set(PARTS):
        raise InputError(f"Can't skip '{part}'. {suggestion(part, PARTS)}")
    seconds, rounds = checked("seconds", seconds, above=0), checked("rounds", rounds, int, low=1)
    sizes = [checked("populations", size, int, low=2, high=MEMBERS) for size in populations]
    workload = _workload(agent, env, settings)
    contenders: dict[str, Contender] = {OURS: ours.run, EAGER: stock_torchrl.run}
    if "compile" not in skip:
        contenders[COMPILED] = functools.partial(stock_torchrl.run, compiled=True)
    if "sb3" not in skip and importlib.util.find_spec("stable_baselines3"):
        contenders[SB3] = baselines3.run
    members = {f"{OURS}, {size} seeds": size for size in sizes}
    contenders |= {name: functools.partial(ours.run, seeds=size) for name, size in members.items()}

    rows = _race(workload, contenders, members, seconds, rounds)
    result: Result = {"workload": workload.name, "machine": _machine(workload), "contenders": rows}
    if "floor" not in skip:
        with contextlib.suppress(UnsupportedError):  # an untraceable loss can't be counted
            floor = result["floor"] = turns.once(
                lambda: ours.floor(workload), workload.settings.threads
            )
            for row in rows.values():
                if "steps_per_second" in row:
                    row["share_of_floor"] = row["steps_per_second"] * (
                        floor["matrix"] + floor["env"]
                    )
    if "score" not in skip:
        result["score_steps"] = workload.settings.steps
        for name in {OURS, EAGER, SB3} & {name for name in rows if "skipped" not in rows[name]}:
            seeds = range(checked("score_seeds", score_seeds, int, low=1))
            rows[name]["scores"] = [_score(workload, contenders[name], seed) for seed in seeds]
    if "process" not in skip:
        result["whole_process"] = whole_process.measure(
            workload, workload.settings.steps, not settings
        )
    return result


def _workload(agent: Agent, env: EnvLike, given: SettingValues) -> Workload:
    check_is_agent(agent)
    on_policy = agent.traits.experience.on_policy
    defaults = {"threads": 1, "steps": 50_000 if on_policy else 5_000}
    settings = RunSettings.for_agent(
        agent.traits.experience, {**agent.traits.run_defaults, **defaults}, given
    )
    source = source_of(env, settings.env_kwargs, settings.mask_from_info, settings.wrappers)
    check_fit(agent, source)
    if not isinstance(source, HostSource):
        raise InputError("The other libraries can't step a pure environment. Give a Gymnasium one.")
    if source.num_envs is not None:
        raise InputError("Benchmark one environment, and give the number to run with `envs`.")
    if settings.seeds > 1 or settings.vary or not settings.threads:
        raise InputError("A benchmark takes `populations`, not seeds or vary, and a thread count.")
    return Workload(composed(agent, "benchmark"), source, settings)


def _race(
    workload: Workload,
    contenders: dict[str, Contender],
    members: dict[str, int],
    seconds: float,
    rounds: int,
) -> dict[str, Measured]:
    rows: dict[str, Measured] = {name: {} for name in contenders}
    with contextlib.ExitStack() as stack:
        ready = {}
        for name, contender in contenders.items():
            job = turns.in_turns(functools.partial(contender, workload, 0), workload.warmup)
            process = stack.enter_context(
                contextlib.closing(turns.Apart(job, workload.settings.threads))
            )
            try:
                process.answer()
                ready[name] = process
            except UnsupportedError as reason:
                if name == OURS:
                    raise RunError(f"Can't benchmark this agent: {reason}") from None
                rows[name]["skipped"] = str(reason)
        try:
            for _ in range(rounds):
                for name, process in ready.items():
                    rate, rows[name]["peak_megabytes"] = process.ask(seconds)
                    rows[name].setdefault("rounds", []).append(rate * members.get(name, 1))
        except UnsupportedError as reason:
            raise RunError(f"{name} stopped in mid-benchmark: {reason}") from None

    for name in ready:
        rows[name]["steps_per_second"] = statistics.median(rows[name]["rounds"])
    compare({name: rows[name] for name in ready})
    return rows


def compare(rows: dict[str, Measured]) -> None:
    """Add each one's multiple of TorchRL, eager or compiled, whichever it leads by less."""

    def multiple(row: Measured, stock: Measured) -> float:  # within each round, as machines drift
        return statistics.median(map(operator.truediv, row["rounds"], stock["rounds"]))

    if stocks := [rows[name] for name in (EAGER, COMPILED) if name in rows]:
        for row in rows.values():
            row["times_torchrl"] = min(multiple(row, stock) for stock in stocks)


def _score(workload: Workload, contender: Contender, seed: int) -> float:
    def job() -> float:
        play = contender(workload, seed, lambda steps: steps >= workload.settings.steps)
        return statistics.fmean(play(_SCORE_EPISODES))

    try:
        return float(turns.once(job, workload.settings.threads))
    except UnsupportedError as reason:
        raise RunError(f"A scored run stopped: {reason}") from None


def _machine(workload: Workload) -> Machine:
    return {
        "processor": torch.cpu.get_capabilities().get("cpu_name") or platform.machine(),
        "threads": workload.settings.threads,
        "device": workload.settings.device,
        "torch": importlib.metadata.version("torch"),
        "torchrl": importlib.metadata.version("torchrl"),
        "gymnasium": importlib.metadata.version("gymnasium"),
    }
