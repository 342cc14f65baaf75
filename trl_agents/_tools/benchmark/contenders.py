"""Who takes part in a workload's race, and whom each is compared with."""

import dataclasses
import functools
import importlib.util
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Literal

from trl_agents._agent.teams.team import Team
from trl_agents._run.machine import cores
from trl_agents._run.run import Run
from trl_agents._run.train import train
from trl_agents._tools.benchmark import baselines3, rl_tools, stock_torchrl, turns
from trl_agents._tools.benchmark.workloads import Tick, UnsupportedError, Workload
from trl_agents._training.assembly import run_settings
from trl_agents._training.lengths import ENDLESS

OURS, TORCHRL, SB3 = "trl-agents", "TorchRL", "Stable-Baselines3"
RLTOOLS, RLTOOLS_CPP = "RLtools", "RLtools, C++"

_SHORT_LOG = 100
_MEMBER_STEPS_A_ROW = 8_000


Multiple = Literal[
    "times_torchrl", "times_torchrl_float32", "times_rltools", "times_original", "times_one_thread"
]


@dataclass(frozen=True)
class Contender:
    """One row of the results.

    Attributes:
        peers: For each multiple that it reports, the rows of which the fastest counts.
        scored: Whether it learns differently from the rows before it.
        without: The agent's settings, or stages, that it goes without.
    """

    library: str
    run: Callable[[Workload, int, Tick], None]
    workload: Workload
    environment: str
    precision: str = "float32"
    peers: dict[Multiple, tuple[str, ...]] = field(default_factory=dict)
    scored: bool = True
    without: list[str] = field(default_factory=list)


Entry = tuple[str, Contender | UnsupportedError]


def line_up(
    workload: Workload, populations: Collection[int], skip: Collection[str], log_given: bool
) -> dict[str, Contender | UnsupportedError]:
    """Ours on the environment and its original, and the others on the original."""
    original: Workload | UnsupportedError
    try:
        original = workload.on_original()
    except UnsupportedError as reason:
        original = reason
    variants = [workload]
    variants += [original] if workload.is_pure and isinstance(original, Workload) else []
    entries: list[Entry] = [_ours(variant, 1, log_given) for variant in variants]
    entries += _peers(workload, original, skip)
    entries += [_ours(variant, size, log_given) for variant in variants for size in populations]
    on_one_core = workload.settings.threads == 1 and workload.settings.device == "cpu"
    if workload.is_pure and populations and on_one_core and "cores" not in skip:
        entries.append(_on_two_threads(workload, max(populations), log_given))
    return dict(entries)


def against_torchrl(contenders: dict[str, Contender]) -> dict[Multiple, tuple[str, ...]]:
    """The multiples that every row reports."""
    stock = tuple(name for name, x in contenders.items() if x.library == TORCHRL)
    plain = tuple(name for name in stock if contenders[name].precision == "float32")
    return {"times_torchrl": stock, "times_torchrl_float32": plain if plain != stock else ()}


def _our_name(pure: bool, seeds: int) -> str:
    return OURS + (", pure" if pure else "") + (f", {seeds} seeds" if seeds > 1 else "")


def _ours(workload: Workload, seeds: int, log_given: bool) -> tuple[str, Contender]:
    workload = workload.changed(seeds=seeds)
    workload = workload if log_given else workload.changed(log_every=_log_every(workload))
    compared: dict[Multiple, tuple[str, ...]] = {"times_rltools": (RLTOOLS,)}
    if workload.is_pure:
        compared = {"times_rltools": (RLTOOLS_CPP,), "times_original": (_our_name(False, seeds),)}
    return _our_name(workload.is_pure, seeds), Contender(
        OURS, _run_ours, workload, workload.environment, workload.precision, compared, seeds == 1
    )


def _on_two_threads(workload: Workload, seeds: int, log_given: bool) -> Entry:
    alone, contender = _ours(workload.changed(threads=2), seeds, log_given)
    name = f"{alone}, 2 threads"
    if cores() < 2:
        return name, UnsupportedError("this machine has one core")
    return name, dataclasses.replace(contender, peers={"times_one_thread": (alone,)})


def _peers(
    workload: Workload, original: Workload | UnsupportedError, skip: Collection[str]
) -> Iterator[Entry]:
    def entry(library: str, run: Callable[..., None], *variant: str) -> Entry:
        name = ", ".join([library, *variant])
        if not isinstance(original, Workload):
            return name, original
        precision = workload.precision if workload.precision in variant else "float32"
        theirs, without = original.for_others(has if library == TORCHRL else ())
        without += baselines3.lacks(theirs) if library == SB3 else []
        without += ["its stages"] * (library == TORCHRL and not stages)
        scored = "compiled" not in variant
        return name, Contender(
            library, run, theirs, theirs.environment, precision, {}, scored, without
        )

    has = (
        () if isinstance(workload.agent, Team) else ("normalize", "fresh_advantages", "first_sigma")
    )
    stages = not isinstance(original, Workload) or _runs_stages(original.for_others(has)[0])
    for precision in dict.fromkeys(("float32", workload.precision)):
        lower = [precision] if precision != "float32" else []
        stock = functools.partial(stock_torchrl.run, precision=precision, stages=stages)
        yield entry(TORCHRL, stock, *lower)
        if "compile" not in skip:
            yield entry(TORCHRL, functools.partial(stock, compiled=True), "compiled", *lower)
    if "sb3" not in skip and importlib.util.find_spec("stable_baselines3"):
        yield entry(SB3, baselines3.run)
    if "rltools" not in skip and rl_tools.can_race(workload):
        yield entry(RLTOOLS, rl_tools.run)
        if workload.is_pure:
            yield RLTOOLS_CPP, Contender(RLTOOLS, rl_tools.run, workload, "C++")


def _runs_stages(workload: Workload) -> bool:
    """Whether the stock loop can, which only a trial shows. True if there are none."""
    if not stock_torchrl.has_stages(workload.agent):
        return True
    first = workload.period + (0 if workload.on_policy else workload.settings.warmup)
    try:
        turns.once(lambda: stock_torchrl.run(workload, 0, lambda steps, _: steps >= first), 1)
    except UnsupportedError:
        return False
    return True


def _run_ours(workload: Workload, seed: int, tick: Tick) -> None:
    """An ordinary run, with its folder and its log. It ticks at each row, and isn't scored."""
    with tempfile.TemporaryDirectory() as folder:
        endless(
            workload, out=folder, seed=seed, callback=lambda x: tick(x[0]["step"], lambda _: [])
        )


def _log_every(workload: Workload) -> int:
    """What a user has, or less where a row would take much longer than a turn."""
    s = workload.settings
    slow = workload.has_images or s.backend in ("eager", "traced")
    return min(s.log_every, max(_SHORT_LOG, 0 if slow else _MEMBER_STEPS_A_ROW // s.seeds))


def endless(workload: Workload, **changes: object) -> Run:
    """Train until a callback stops it."""
    usual = run_settings(workload.agent, {}, None).as_dict()
    settings = {name: x for name, x in workload.train_settings().items() if x != usual[name]}
    settings |= {"steps": ENDLESS, "eval_every": 0, "checkpoint_every": 0} | changes
    return train(workload.agent, workload.env, progress=False, **settings)
