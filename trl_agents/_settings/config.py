"""Configuration files, and how settings are layered."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w

from trl_agents._base.errors import InputError
from trl_agents._base.naming import agent_name
from trl_agents._base.text import read_text
from trl_agents._settings import format_1
from trl_agents._settings.fields import (
    Declaration,
    SettingValues,
    Table,
    by_proper_name,
    canonical,
    checked,
    read_value,
)
from trl_agents._settings.limits import check_nesting, too_deep
from trl_agents._settings.run import RunSettings, overruled
from trl_agents._settings.schema import Schema

FORMAT = 2  # of all that we store
TABLES = ("env_kwargs", "vary")  # merged name by name, where other settings are replaced
_ENDLESS_KEY = re.compile(r"(?:\.[^.,=\n]++){1000}")  # the parser's cost is the square of its parts


@dataclass(frozen=True)
class Config:
    """What a `config.toml` says. What was made in code has no name, and is None.

    Attributes:
        provenance: What else made the run. It has the checksums of the user's "code", any
            "earlier_code" with the step up to which that ran, the steps at which the run "ended"
            before it was extended, and the "edited" numbers of the state that it started from.
            It may have the run's "name", and a "task" that stands in for a missing `env`.
    """

    agent: str | None
    env: str | None
    settings: SettingValues
    provenance: SettingValues = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Config":
        values = read_toml(path)
        header = {name: values.pop(name) for name in list(values) if canonical(name) in HEADER}
        header = by_proper_name(header, HEADER)
        format = checked(f"The format in {path}", header.get("format", FORMAT), int, low=1)
        if format > FORMAT:
            raise InputError(
                f"{path} has format {format}, and this version of trl-agents reads formats up to "
                f"{FORMAT}. Upgrade trl-agents."
            )
        agent = agent_name(header["agent"]) if "agent" in header else None
        if "env_kwargs" in values:
            values["env_kwargs"] = _with_tuples(values["env_kwargs"])
        env = str(header["env"]).strip() if "env" in header else None
        provenance = read_value("provenance", header.get("provenance", {}), Table, Declaration())
        config = cls(agent, env, values, provenance)  # type: ignore[arg-type]
        if format == 1 and config.is_a_runs:
            checksum = header.get("recipe_sha256")
            code = {} if checksum is None else {"code": {"file": str(checksum)}}
            return cls(agent, env, format_1.of_a_config(values, env), code)
        return config

    @property
    def is_a_runs(self) -> bool:
        """Whether a run wrote it. Then it lacks only settings that didn't exist yet."""
        return set(map(canonical, self.settings)) >= _IN_EVERY_RUN

    def run_settings(self) -> SettingValues:
        """Those of the settings that aren't the recipe's."""
        names = RunSettings.names()
        return {n: x for n, x in self.settings.items() if not self.agent or canonical(n) in names}

    def text(self) -> str:
        header = {"format": FORMAT, "agent": self.agent, "env": self.env}
        values = {name: x for name, x in header.items() if x is not None} | self.settings
        if provenance := {name: x for name, x in self.provenance.items() if x}:
            values["provenance"] = provenance
        values["env_kwargs"] = _marked(values.get("env_kwargs", {}))
        check_nesting("env_kwargs", values)  # so that the file can be read again
        try:
            return tomli_w.dumps(values)
        except TypeError as error:
            raise InputError(
                f"env_kwargs can't be written to config.toml ({error}). Use numbers, text, lists "
                "and tables, or pass a function that makes the environment."
            ) from error


HEADER = ("format", "agent", "env", "provenance", "recipe_sha256")  # the last is of format 1
_IN_EVERY_RUN = {"steps", "seed", "seeds", "vary", "paired", "backend", "device", "threads"}
_TUPLE = "__tuple__"  # TOML has only lists, and an environment may insist on a tuple


def _marked(value: object) -> object:
    if isinstance(value, Mapping):
        return {name: _marked(entry) for name, entry in value.items()}
    if isinstance(value, tuple):
        return {_TUPLE: _marked(list(value))}
    return list(map(_marked, value)) if isinstance(value, list) else value


def _with_tuples(value: object) -> Any:
    if isinstance(value, dict):
        entries = {name: _with_tuples(entry) for name, entry in value.items()}
        marked = list(entries) == [_TUPLE] and isinstance(entries[_TUPLE], list)
        return tuple(entries[_TUPLE]) if marked else entries
    return list(map(_with_tuples, value)) if isinstance(value, list) else value


def read_toml(path: Path) -> dict[str, object]:
    text = read_text(path)
    if _ENDLESS_KEY.search(text):
        raise too_deep(str(path))
    try:
        values = tomllib.loads(text)
    except RecursionError:
        raise too_deep(str(path)) from None
    except ValueError as error:  # also of a number with thousands of digits
        raise InputError(
            f"{path} is not valid TOML: {error}. Write `name = value`, with quotes around words."
        ) from error
    check_nesting(str(path), values)
    return values


def layered(agent: Schema, *layers: Mapping[str, object]) -> tuple[SettingValues, SettingValues]:
    """Merge settings, later layers winning, and part them into the agent's and the run's."""
    merged: SettingValues = {}
    for layer in layers:
        values = agent.expand(by_proper_name(layer, agent.names + RunSettings.names()))
        for name in set(agent.in_code) & set(values):
            raise InputError(
                f"Only Python can give '{name}', and a name in a file is never called. Make the "
                "agent in Python and pass it, or write a recipe that gives it."
            )
        merged = overruled(merged, values)
        for table in set(TABLES) & set(values):
            values[table] = merged.get(table, {}) | RunSettings.schema().read(table, values[table])
        merged |= values
    if merged.get("data") == []:  # how a file says "none", which in Python is likely a mistake
        del merged["data"]
    return {name: merged.pop(name) for name in agent.declarations if name in merged}, merged
