"""Reading a sweep's file, and listing the trials that it asks for."""

import itertools
import json
import math
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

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
from trl_agents._settings.run import ADJUSTABLE, RunSettings
from trl_agents._settings.schema import Checked, Schema
from trl_agents._tools.sweep.notes import digest
from trl_agents.recipes import find_recipe

_BY_THE_SWEEP = ("vary", "paired")

RankBy = Literal["median", "worst"]


@dataclass(frozen=True)
class Choices:
    values: list[object]

    @classmethod
    def of(cls, name: str, values: object) -> "Choices":
        if not isinstance(values, list) or not values:
            raise InputError(f"'{name}' needs a list of values to try, not {values!r}.")
        return cls(values)

    @property
    def extremes(self) -> list[object]:
        return self.values

    def at(self, share: float) -> object:
        return self.values[min(int(share * len(self.values)), len(self.values) - 1)]


@dataclass(frozen=True)
class Interval:
    low: float
    high: float
    log: bool
    whole: bool

    @property
    def extremes(self) -> list[object]:
        return [self.at(0), self.at(1)]

    def at(self, share: float) -> object:
        """The value that lies so far along it, to four digits."""
        low, high = self.low, self.high
        value = low * (high / low) ** share if self.log else low + (high - low) * share
        if self.whole:
            return round(value)
        digits = 3 - math.floor(math.log10(min(high - low, abs(value)) or 1))
        return min(max(round(value, digits), low), high)


Range = Choices | Interval


def read_range(name: str, how: object, whole: bool) -> Range:
    if not isinstance(how, Mapping):
        return Choices.of(name, how)
    how = {canonical(key): value for key, value in how.items()}
    log = how.pop("log", False)
    if set(how) != {"low", "high"}:
        raise InputError(f"A range for '{name}' is {{ low = A, high = B }}, or adds log = true.")
    low = checked(f"low for {name}", how["low"], above=0 if log else None)
    return Interval(low, checked(f"high for {name}", how["high"], low=low), bool(log), whole)


@dataclass(frozen=True, kw_only=True)
class SweepSettings(Checked):
    format: int = setting(FORMAT, "The version of this file's format.", low=1)
    grid: Table = setting(Table({}), "Settings, each with a list of values.")
    random: Table = setting(Table({}), "Settings, each with a list or a range to draw from.")
    optuna: Table = setting(Table({}), "The same, for Optuna to choose from.")
    trials: int = setting(10, "Draws for each point of the grid.", low=1, high=limits.TRIALS)
    ask: int = setting(0, "Trials to ask Optuna for at a time (0: automatic).", low=0)
    rank_by: RankBy = setting("median", "Which seed's score stands for a trial.")
    search_seed: int = setting(0, "The seed of those draws.", low=0)
    preset: str = setting("true", "Start from each task's preset, from none, or from this one.")
    episodes: int = setting(
        20, "Greedy episodes for each seed's score.", low=1, high=limits.EPISODES
    )
    pack: int = setting(32, "The most members in a population, unless one has more seeds.", low=1)

    @property
    def asked_preset(self) -> bool | str:
        try:
            return checked("preset", self.preset, bool)
        except InputError:
            return self.preset

    def trials_in_a_job(self, trial: "Trial") -> int:
        """How many such trials fit in a population."""
        return max(1, self.pack // trial.fixed.get("seeds", 1))


@dataclass(frozen=True)
class Trial:
    agent: str
    env: str
    fixed: SettingValues
    searched: SettingValues

    @property
    def key(self) -> str:
        """What tells it from the other trials of its sweep."""
        return json.dumps([self.agent, self.env, self.searched], sort_keys=True, default=str)

    @property
    def lasting(self) -> SettingValues:
        """The fixed settings that a resume can't change. So more `steps` extend the same runs."""
        return {name: value for name, value in self.fixed.items() if name not in ADJUSTABLE}

    def setup(self, sweep: SweepSettings) -> str:
        """The same for trials that differ only in what is searched."""
        return digest([self.agent, self.env, sweep.asked_preset, self.lasting])

    def has(self, name: str) -> bool:
        return name in _names_for(self.agent)

    def also_trying(self, values: Mapping[str, object]) -> "Trial":
        return replace(self, searched=self.searched | _for_agent(self.agent, values))


@dataclass(frozen=True)
class Search:
    """Where settings are `asked` of Optuna, `trials` are the points of the grid."""

    settings: SweepSettings
    trials: list[Trial]
    asked: dict[str, Range]

    def extremes(self) -> list[Trial]:
        """A trial with each choice, and with each end of an interval."""
        ends = [{name: end} for name, x in self.asked.items() for end in x.extremes]
        first = {name: x.at(0) for name, x in self.asked.items()}
        return distinct(trial.also_trying(first | end) for trial in self.trials for end in ends)


def distinct(trials: Iterable[Trial]) -> list[Trial]:
    return list({trial.key: trial for trial in trials}.values())


def read_sweep(path: Path) -> Search:
    table = read_toml(path)
    schemas = [RunSettings.schema(), *(find_recipe(name).schema for name in _agents_in(table))]
    known = {"agent", "env", *(name for schema in schemas for name in schema.names)}
    values = by_proper_name(table, {*SweepSettings.names(), *known})
    sweep = SweepSettings.of({n: values.pop(n) for n in SweepSettings.names() if n in values})
    if sweep.format > FORMAT:
        raise InputError(f"{path} has format {sweep.format}. Upgrade trl-agents.")
    if sweep.random and sweep.optuna:
        raise InputError("A sweep takes [random] or [optuna], not both.")
    if sweep.ask and not sweep.optuna:
        raise InputError("`ask` is for a sweep with [optuna].")
    grid, ranges = (by_proper_name(x, known) for x in (sweep.grid, sweep.random or sweep.optuna))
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
        if name in ranges and sweep.optuna:
            raise InputError(f"Give `{name}` at the top: Optuna searches for each one apart.")
        if name not in names:
            raise InputError(f"{path} must give `{name}`: one name, or a list of them.")
        if (given := values.pop(name, None)) is not None:
            grid = {name: given if isinstance(given, list) else [given]} | grid

    whole, each = _whole_numbers(schemas), sweep.trials if ranges else 1
    points = _grid_points(grid, each)
    read = {name: read_range(name, how, name in whole) for name, how in ranges.items()}
    drawn, asked = ({}, read) if sweep.optuna else (read, {})
    trials = []
    for point, draw in itertools.product(points, _draws(drawn, sweep)):
        point = point | draw
        agent, env = agent_name(point.pop("agent")), str(point.pop("env"))
        trials.append(Trial(agent, env, _for_agent(agent, values), _for_agent(agent, point)))
    used = {"agent", "env"}.union(*map(_names_for, {trial.agent for trial in trials}))
    for name in set(names) - used:
        raise InputError(f"No agent of this sweep has the setting '{name}'.")
    return Search(sweep, distinct(trials), asked)


def owner(agent: str, name: str) -> Schema:
    return RunSettings.schema() if name in RunSettings.names() else find_recipe(agent).schema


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


def _names_for(agent: str) -> set[str]:
    recipe = find_recipe(agent)
    return {*recipe.schema.names, *RunSettings.names()} - set(recipe.experience.unused)


def _for_agent(agent: str, values: Mapping[str, object]) -> SettingValues:
    """Those of `values` that mean something to this agent, checked."""
    known = _names_for(agent)
    return {n: as_stored(owner(agent, n).read(n, x)) for n, x in values.items() if n in known}


def _grid_points(grid: dict[str, object], each: int) -> Iterator[dict[str, object]]:
    lists = [Choices.of(name, values).values for name, values in grid.items()]
    if (points := math.prod(map(len, lists))) * each > limits.TRIALS:
        drawn = f", each with {each:,} random trials" if each > 1 else ""
        raise InputError(
            f"A sweep has at most {limits.TRIALS:,} trials, and this one's grid has {points:,} "
            f"points{drawn}. Try fewer values, or draw them under [random]."
        )
    return (dict(zip(grid, point, strict=True)) for point in itertools.product(*lists))


def _draws(ranges: dict[str, Range], sweep: SweepSettings) -> list[dict[str, object]]:
    # A generator for each setting and trial, so that adding more leaves the earlier draws alone.
    # `random` is the one method whose results Python keeps from version to version.
    return [
        {n: x.at(random.Random(f"{sweep.search_seed} {n} {k}").random()) for n, x in ranges.items()}
        for k in range(sweep.trials if ranges else 1)
    ]
