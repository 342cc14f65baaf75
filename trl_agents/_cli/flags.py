"""Flags for settings. They are parsed as text, so that they read exactly as files do."""

import ast
import contextlib
import dataclasses
import json
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Literal, TypeVar

import tyro

from trl_agents._base.errors import InputError
from trl_agents._settings.agents import AGENTS, agent_name
from trl_agents._settings.fields import Settings, SettingValues
from trl_agents._settings.run import RunSettings

T = TypeVar("T")

Algo = Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ALGO")]
Env = Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ENV")]

# What `make_dataclass` takes for a field: its name, its annotation and its default.
Flag = tuple[str, object, object]

_TABLE_EXAMPLES = {"vary": "NAME=A,B,C", "env_kwargs": "NAME=VALUE"}


def parse(
    kind: type[T], command: str, arguments: Sequence[str], flags: Iterable[Flag] = ()
) -> tuple[T, SettingValues]:
    """The command's own options, and those of the settings' `flags` that were given."""
    flags = list(flags)
    whole = dataclasses.make_dataclass(kind.__name__, flags, bases=(kind,), kw_only=True)
    options: T = tyro.cli(
        whole,
        prog=f"trl-agents {command}",
        description=" ".join(str(kind.__doc__).split()),
        args=list(arguments),
        config=(tyro.conf.DisallowNone,),
    )
    given = {name: getattr(options, name) for name, *_ in flags}
    for name in set(_TABLE_EXAMPLES) & set(given):
        given[name] = _table(name, given[name]) or None
    return options, {name: value for name, value in given.items() if value is not None}


def named_agent(arguments: Sequence[str]) -> str | None:
    """The agent on a command line. Its flags depend on it, so it is found before parsing."""
    if arguments and not arguments[0].startswith("-"):
        return agent_name(arguments[0])
    return next((word.lower() for word in arguments if word.lower() in AGENTS), None)


def setting_flags(agent: str | None) -> list[Flag]:
    """The flags of a run, and of `agent` if it is known."""
    if agent is None:
        return flags_for(RunSettings, RunSettings.names())
    kind = AGENTS[agent]
    defaults = {**kind.experience.defaults, **kind.run_defaults}
    return flags_for(kind, kind.names()) + flags_for(RunSettings, RunSettings.names(), defaults)


def flags_for(
    kind: type[Settings], names: Iterable[str], defaults: Mapping[str, object] | None = None
) -> list[Flag]:
    """Dataclass fields that are None unless their flag is given."""
    shown = kind().as_dict() | dict(defaults or {})
    fields: list[Flag] = []
    for name in names:
        parts = kind.shorthands.get(name)
        hint = kind.kind(parts[0] if parts else name)
        help = f"Sets {' and '.join(parts)}." if parts else kind.declarations()[name].help
        default = "" if parts or name in _TABLE_EXAMPLES else f"(default: {_text(shown[name])})"
        parsed, metavar = _parsed_as(name, hint)
        about = tyro.conf.arg(help=help, metavar=metavar, help_behavior_hint=default)
        blank: object = (
            dataclasses.field(default_factory=list)
            if name in _TABLE_EXAMPLES
            else dataclasses.field(default=None)
        )
        fields.append((name, Annotated[parsed, about], blank))
    return fields


def _parsed_as(name: str, hint: type) -> tuple[object, str | None]:
    if name in _TABLE_EXAMPLES:
        return tyro.conf.UseAppendAction[list[list[str]]], f"{_TABLE_EXAMPLES[name]} ..."
    if hint is bool:
        return bool | None, None
    if typing.get_origin(hint) is tuple:
        return list[str] | None, "NAME ..." if str in typing.get_args(hint) else "N ..."
    if typing.get_origin(hint) is Literal:
        return str | None, "{" + ",".join(typing.get_args(hint)) + "}"
    return str | None, {int: "N", float: "X"}.get(hint, "NAME")


def _text(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value).lower()


def _table(flag: str, groups: list[list[str]]) -> dict[str, object]:
    table: dict[str, object] = {}
    for entry in (entry for group in groups for entry in group):
        if entry.startswith("{") and isinstance(whole := _literal(entry), dict):
            table |= whole
            continue
        name, equals, text = entry.partition("=")
        if not equals:
            flag_name = flag.replace("_", "-")
            raise InputError(f"--{flag_name} takes {_TABLE_EXAMPLES[flag]}, not '{entry}'.")
        table[name] = text if flag == "vary" else _literal(text)
    return table


def _literal(text: str) -> object:
    """A JSON or Python literal if `text` is one, and otherwise the text itself."""
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError):
            return read(text)
    return {"true": True, "false": False}.get(text.lower(), text)
