"""Reading a sweep's file, and listing the trials that it asks for."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from trl_agents._base.errors import InputError
from trl_agents._settings.agents import AGENTS, agent_name
from trl_agents._settings.config import FORMAT, read_toml
from trl_agents._settings.fields import (
    Settings,
    SettingValues,
    by_proper_name,
    canonical,
    checked,
    setting,
)
from trl_agents._settings.run import RunSettings

_BY_THE_SWEEP = ("vary", "paired")
_KINDS: list[type[Settings]] = [RunSettings, *AGENTS.values()]


@dataclass(frozen=True, kw_only=True)
class SweepSettings(Settings):
    format: int = setting(FORMAT, "The version of this file's format.", low=1)
    grid: dict[str, object] = setting({}, "Settings, each with a list of values.")
    random: dict[str, object] = setting({}, "Settings, each with a list or a range to draw from.")
    trials: int = setting(10, "Random draws. Each is tried at every point of the grid.", low=1)
    search_seed: int = setting(0, "The seed of those draws.", low=0)
    preset: bool = setting(True, "Start from the shipped settings for each task.")
    episodes: int = setting(20, "Greedy episodes for each seed's score.", low=1)
    pack: int = setting(32, "The most members in a population, unless one has more seeds.", low=1)


@dataclass(frozen=True)
class Trial:
    agent: str
    env: str
    fixed: SettingValues
    searched: SettingValues


def read_sweep(path: Path) -> tuple[SweepSettings, list[Trial]]:
    known = {"agent", "env", *(n for kind in _KINDS for n in kind.names())}
    values = by_proper_name(read_toml(path), {*SweepSettings.names(), *known})
    sweep = SweepSettings.of({n: values.pop(n) for n in SweepSettings.names() if n in values})
    if sweep.format > FORMAT:
        raise InputError(f"{path} has format {sweep.format}. Upgrade trl-agents.")
    grid, ranges = (by_proper_name(table, known) for table in (sweep.grid, sweep.random))
    names = [*values, *grid, *ranges]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"The setting '{name}' is given twice.")
        if name in _BY_THE_SWEEP or (name in ("seed", "seeds") and name not in values):
            raise InputError(
                f"A sweep can't take '{name}' there. Give `seeds = N` at the top, and the values "
                "to try under [grid] or [random]."
            )
    for name in ("env", "agent"):
        if name not in names:
            raise InputError(f"{path} must give `{name}`: one name, or a list of them.")
        if (given := values.pop(name, None)) is not None:
            grid = {name: given if isinstance(given, list) else [given]} | grid

    trials, used = [], {"agent", "env"}
    for point in _points(grid, ranges, sweep):
        agent, env = agent_name(point.pop("agent")), str(point.pop("env"))
        trial = Trial(agent, env, _for_agent(agent, values), _for_agent(agent, point))
        used |= {*trial.fixed, *trial.searched}
        if trial not in trials:
            trials.append(trial)
    for name in set(names) - used:
        raise InputError(f"No agent of this sweep has the setting '{name}'.")
    return sweep, trials


def owner(agent: str, name: str) -> type[Settings]:
    return RunSettings if name in RunSettings.names() else AGENTS[agent]


def _for_agent(agent: str, values: Mapping[str, object]) -> SettingValues:
    """Those of `values` that mean something to this agent, checked."""
    kind = AGENTS[agent]
    known = {*kind.names(), *RunSettings.names()} - set(kind.experience.unused)
    return {name: owner(agent, name).read(name, x) for name, x in values.items() if name in known}


def _points(
    grid: dict[str, object], ranges: dict[str, object], sweep: SweepSettings
) -> Iterator[dict[str, object]]:
    lists = [_choices(name, values) for name, values in grid.items()]
    # A generator for each setting and trial, so that adding more leaves the earlier draws alone.
    draws = [
        {n: _draw(n, x, random.Random(f"{sweep.search_seed} {n} {k}")) for n, x in ranges.items()}
        for k in range(sweep.trials if ranges else 1)
    ]
    for point, draw in itertools.product(itertools.product(*lists), draws):
        yield dict(zip(grid, point, strict=True)) | draw


def _choices(name: str, values: object) -> list[object]:
    if not isinstance(values, list) or not values:
        raise InputError(f"'{name}' needs a list of values to try, not {values!r}.")
    return values


def _draw(name: str, how: object, chance: random.Random) -> object:
    share = chance.random()  # the one method whose results Python keeps from version to version
    if not isinstance(how, Mapping):
        choices = _choices(name, how)
        return choices[int(share * len(choices))]
    how = {canonical(key): value for key, value in how.items()}
    log = how.pop("log", False)
    if set(how) != {"low", "high"}:
        raise InputError(f"A range for '{name}' is {{ low = A, high = B }}, or adds log = true.")
    low = checked(f"low for {name}", how["low"], above=0 if log else None)
    high = checked(f"high for {name}", how["high"], low=low)
    value = low * (high / low) ** share if log else low + (high - low) * share
    if int in [kind.kind(name) for kind in _KINDS if name in kind.declarations()]:
        return round(value)
    digits = 3 - math.floor(math.log10(min(high - low, abs(value)) or 1))
    return min(max(round(value, digits), low), high)
