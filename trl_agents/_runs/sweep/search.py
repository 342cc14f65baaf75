"""Reading a sweep's file, and listing the trials that it asks for."""

import itertools
import math
import random
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from trl_agents._agent.recipe import find_recipe
from trl_agents._base.errors import InputError
from trl_agents._base.naming import SHIPPED_RECIPES, agent_name
from trl_agents._settings import limits
from trl_agents._settings.config import FORMAT, read_toml
from trl_agents._settings.fields import (
    SettingValues,
    Table,
    as_stored,
    by_proper_name,
    canonical,
    checked,
    setting,
    without_none,
)
from trl_agents._settings.run import RunSettings
from trl_agents._settings.schema import Checked, Schema

_BY_THE_SWEEP = ("vary", "paired")


@dataclass(frozen=True, kw_only=True)
class SweepSettings(Checked):
    format: int = setting(FORMAT, "The version of this file's format.", low=1)
    grid: Table = setting(Table({}), "Settings, each with a list of values.")
    random: Table = setting(Table({}), "Settings, each with a list or a range to draw from.")
    trials: int = setting(
        10, "Random draws. Each is tried at every point of the grid.", low=1, high=limits.TRIALS
    )
    search_seed: int = setting(0, "The seed of those draws.", low=0)
    preset: bool = setting(True, "Start from the shipped settings for each task.")
    episodes: int = setting(
        20, "Greedy episodes for each seed's score.", low=1, high=limits.EPISODES
    )
    pack: int = setting(32, "The most members in a population, unless one has more seeds.", low=1)


@dataclass(frozen=True)
class Trial:
    agent: str
    env: str
    fixed: SettingValues
    searched: SettingValues


def read_sweep(path: Path) -> tuple[SweepSettings, list[Trial]]:
    table = read_toml(path)
    schemas = [RunSettings.schema(), *(find_recipe(name).schema for name in _agents_in(table))]
    known = {"agent", "env", *(name for schema in schemas for name in schema.names)}
    values = by_proper_name(table, {*SweepSettings.names(), *known})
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

    trials: dict[Hashable, Trial] = {}
    used = {"agent", "env"}
    for point in _points(grid, ranges, sweep, _whole_numbers(schemas)):
        agent, env = agent_name(point.pop("agent")), str(point.pop("env"))
        trial = Trial(agent, env, _for_agent(agent, values), _for_agent(agent, point))
        used |= {*trial.fixed, *trial.searched}
        trials.setdefault((agent, env, _hashable(trial.searched)), trial)
    for name in set(names) - used:
        raise InputError(f"No agent of this sweep has the setting '{name}'.")
    return sweep, list(trials.values())


def owner(agent: str, name: str) -> Schema:
    return RunSettings.schema() if name in RunSettings.names() else find_recipe(agent).schema


def _hashable(value: object) -> Hashable:
    if isinstance(value, Mapping):
        return frozenset((name, _hashable(entry)) for name, entry in value.items())
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value


def _agents_in(table: Mapping[str, object]) -> Iterator[str]:
    """The recipes whose settings the file may give: the shipped ones, and those that it names."""
    yield from SHIPPED_RECIPES
    for part in (table, *(x for n, x in table.items() if canonical(n) in ("grid", "random"))):
        for name, given in part.items() if isinstance(part, Mapping) else ():
            if canonical(name) == "agent" and not isinstance(given, Mapping):
                yield from map(str, given if isinstance(given, list) else [given])


def _whole_numbers(schemas: list[Schema]) -> set[str]:
    """Where two recipes disagree on a setting's type, the later one holds."""
    kinds = {name: schema.kind(name) for schema in schemas for name in schema.names}
    return {name for name, kind in kinds.items() if without_none(kind) is int}


def _for_agent(agent: str, values: Mapping[str, object]) -> SettingValues:
    """Those of `values` that mean something to this agent, checked."""
    recipe = find_recipe(agent)
    known = {*recipe.schema.names, *RunSettings.names()} - set(recipe.experience.unused)
    return {n: as_stored(owner(agent, n).read(n, x)) for n, x in values.items() if n in known}


def _points(
    grid: dict[str, object], ranges: dict[str, object], sweep: SweepSettings, whole: set[str]
) -> Iterator[dict[str, object]]:
    lists = [_choices(name, values) for name, values in grid.items()]
    points, each = math.prod(map(len, lists)), sweep.trials if ranges else 1
    if points * each > limits.TRIALS:
        drawn = f", each with {each:,} random trials" if ranges else ""
        raise InputError(
            f"A sweep has at most {limits.TRIALS:,} trials, and this one's grid has {points:,} "
            f"points{drawn}. Try fewer values, or draw them under [random]."
        )
    # A generator for each setting and trial, so that adding more leaves the earlier draws alone.
    draws = [
        {
            n: _draw(n, x, random.Random(f"{sweep.search_seed} {n} {k}"), n in whole)
            for n, x in ranges.items()
        }
        for k in range(each)
    ]
    for point, draw in itertools.product(itertools.product(*lists), draws):
        yield dict(zip(grid, point, strict=True)) | draw


def _choices(name: str, values: object) -> list[object]:
    if not isinstance(values, list) or not values:
        raise InputError(f"'{name}' needs a list of values to try, not {values!r}.")
    return values


def _draw(name: str, how: object, chance: random.Random, whole: bool) -> object:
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
    if whole:
        return round(value)
    digits = 3 - math.floor(math.log10(min(high - low, abs(value)) or 1))
    return min(max(round(value, digits), low), high)
