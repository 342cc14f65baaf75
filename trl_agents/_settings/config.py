"""Configuration files and presets, and how they are layered."""

import codecs
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import tomli_w

from trl_agents._base.errors import InputError
from trl_agents._settings.agents import AGENTS, agent_name
from trl_agents._settings.fields import SettingValues, by_proper_name, canonical
from trl_agents._settings.run import RunSettings

FORMAT = 1  # of all that we store
PURE = "pure/"  # starts the id of a shipped pure environment
TABLES = ("env_kwargs", "vary")  # merged name by name, where other settings are replaced


@dataclass(frozen=True)
class Config:
    """What a `config.toml` says. What was made in code has no name, and is None."""

    agent: str | None
    env: str | None
    settings: SettingValues

    @classmethod
    def read(cls, path: Path) -> "Config":
        values = read_toml(path)
        header = {name: values.pop(name) for name in list(values) if canonical(name) in _HEADER}
        header = by_proper_name(header, _HEADER)
        if header.get("format", FORMAT) != FORMAT:
            raise InputError(
                f"{path} has format {header['format']}, and this version of trl-agents reads "
                f"format {FORMAT}. Upgrade trl-agents."
            )
        agent = agent_name(header["agent"]) if "agent" in header else None
        if "env_kwargs" in values:
            values["env_kwargs"] = _with_tuples(values["env_kwargs"])
        return cls(agent, str(header["env"]).strip() if "env" in header else None, values)

    def text(self) -> str:
        header = {"format": FORMAT, "agent": self.agent, "env": self.env}
        values = {name: x for name, x in header.items() if x is not None} | self.settings
        try:
            return tomli_w.dumps(values | {"env_kwargs": _marked(values.get("env_kwargs", {}))})
        except TypeError as error:
            raise InputError(
                f"env_kwargs can't be written to config.toml ({error}). Use numbers, text, lists "
                "and tables, or pass a function that makes the environment."
            ) from error


_HEADER = ("format", "agent", "env")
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
        return tuple(entries[_TUPLE]) if list(entries) == [_TUPLE] else entries
    return list(map(_with_tuples, value)) if isinstance(value, list) else value


def read_toml(path: Path) -> dict[str, object]:
    try:
        raw = path.read_bytes()
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if wide else "utf-8-sig")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"Can't read {path}: save it as UTF-8 text.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Write `name = value`, with quotes around words."
        ) from error


def is_atari(env: str) -> bool:
    return env.startswith(("ALE/", "ale_py:")) or "NoFrameskip-" in env


def preset(agent: str, env: str) -> dict[str, object]:
    """The shipped settings for a task: those for every Atari game, then its own."""
    file = resources.files(__package__).joinpath("presets", f"{agent}.toml")
    presets = tomllib.loads(file.read_text("utf-8")) if file.is_file() else {}
    common = presets.get("ALE/*", {}) if is_atari(env) else {}
    return common | presets.get(env.removeprefix(PURE).rpartition(":")[2], {})


def layered(agent: str, *layers: Mapping[str, object]) -> tuple[SettingValues, SettingValues]:
    """Merge settings, later layers winning, and part them into the agent's and the run's."""
    kind = AGENTS[agent]
    merged: SettingValues = {}
    for layer in layers:
        values = kind.expand(by_proper_name(layer, kind.names() + RunSettings.names()))
        for table in set(TABLES) & set(values):
            values[table] = merged.get(table, {}) | RunSettings.read(table, values[table])
        merged |= values
    agent_settings = {name: merged.pop(name) for name in kind.declarations() if name in merged}
    return agent_settings, merged
