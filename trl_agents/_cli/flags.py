"""Flags for settings. They are parsed as text, so that they read exactly as files do."""

import ast
import contextlib
import dataclasses
import json
import re
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import tyro

from trl_agents._base.errors import InputError
from trl_agents._base.naming import SHIPPED_RECIPES, agent_name
from trl_agents._settings.fields import SettingValues, as_stored, choices, is_list, without_none
from trl_agents._settings.limits import too_deep
from trl_agents._settings.run import GROUPS, RunSettings
from trl_agents._settings.schema import Schema

if TYPE_CHECKING:
    from trl_agents._recipe.recipe import Recipe

T = TypeVar("T")
_METAVARS = {int: "N", float: "X"}

Algo = Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ALGO")]
Env = Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ENV")]

# What `make_dataclass` takes for a field: its name, its annotation and its default.
Flag = tuple[str, object, object]

_TABLE_EXAMPLES = {"vary": "NAME=A,B,C", "env_kwargs": "NAME=VALUE"}


@dataclasses.dataclass(kw_only=True)
class StoredPolicy:
    """The options that choose a policy in a run folder."""

    dir: tyro.conf.Positional[Path]
    """The run folder."""
    checkpoint: str = "latest"
    """latest, best, step:N or episode:N."""
    member: int | None = None
    """Only this member of a population, counting from 0."""
    changed_code: bool = False
    """Load the weights even if the code that trained them has been edited."""


def parse(
    kind: type[T], command: str, arguments: Sequence[str], flags: Iterable[Flag] = ()
) -> tuple[T, SettingValues]:
    """The command's own options, and those of the settings' `flags` that were given."""
    flags = list(flags)
    for name in {name for name, *_ in flags} & {"from", *typing.get_type_hints(kind)}:
        raise InputError(f"`{command}` has a '{name}' of its own. Rename that setting.")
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


def parse_with_settings(
    kind: type[T], command: str, arguments: Sequence[str]
) -> tuple[T, SettingValues]:
    """For a command that takes the settings of a run, and of the recipe that it names."""
    recipe = recipe_in_arguments(arguments)
    flags = setting_flags(recipe)
    if {"-h", "--help"}.isdisjoint(arguments):
        return parse(kind, command, arguments, flags)
    return parse(kind, command, ["--help"], _in_groups(flags, recipe))


def _in_groups(flags: list[Flag], recipe: "Recipe | None") -> Iterator[Flag]:
    """For help alone, without the flags that would have no effect."""
    titles = {name: title for title, names in GROUPS.items() for name in names}
    shown = [flag for flag in flags if not (recipe and flag[0] in recipe.experience.unused)]
    for title in ("agent", *GROUPS):
        if members := [flag for flag in shown if titles.get(flag[0], "agent") == title]:
            group = dataclasses.make_dataclass(title, members, namespace={"__doc__": " "})
            unprefixed: object = Annotated[group, tyro.conf.OmitArgPrefixes]
            yield title, unprefixed, dataclasses.field(default_factory=group)


def recipe_in_arguments(arguments: Sequence[str]) -> "Recipe | None":
    """The recipe on a command line. Its flags depend on it, so it is found before parsing."""
    if arguments and not arguments[0].startswith("-"):
        return recipe_named(arguments[0])
    shipped = [word for word in arguments if word.lower() in SHIPPED_RECIPES]
    own = [word for word in arguments if re.fullmatch(r"[\w.]+:[^\W\d]\w*", word)]
    name = next(iter(shipped + own), None)  # ALGO is before ENV
    return recipe_named(name) if name else None


def recipe_named(given: str) -> "Recipe":
    name = agent_name(given)  # so that a slip is reported before the slow import

    from trl_agents.recipes import find_recipe

    return find_recipe(name)


def setting_flags(recipe: "Recipe | None") -> list[Flag]:
    """The flags of a run, and of `recipe` if it is known."""
    if recipe is None:
        return flags_for(RunSettings.schema(), RunSettings.names())
    own = [name for name in recipe.schema.names if name not in recipe.schema.in_code]
    defaults = {**recipe.experience.defaults, **recipe.run_defaults}
    of_run = flags_for(RunSettings.schema(), RunSettings.names(), defaults)
    return flags_for(recipe.schema, own) + of_run


def flags_for(
    schema: Schema, names: Iterable[str], defaults: Mapping[str, object] | None = None
) -> list[Flag]:
    """Dataclass fields that are None unless their flag is given."""
    shown = schema.defaults | dict(defaults or {})
    fields: list[Flag] = []
    for name in names:
        parts = schema.shorthands.get(name)
        help = f"Sets {' and '.join(parts)}." if parts else schema.declarations[name].help
        default = "" if parts or name in _TABLE_EXAMPLES else f"(default: {_text(shown[name])})"
        parsed, metavar = _parsed_as(name, without_none(schema.kind(name)))
        about = tyro.conf.arg(help=help, metavar=metavar, help_behavior_hint=default)
        blank: object = (
            dataclasses.field(default_factory=list)
            if name in _TABLE_EXAMPLES
            else dataclasses.field(default=None)
        )
        fields.append((name, Annotated[parsed, about], blank))
    return fields


def _parsed_as(name: str, kind: type) -> tuple[object, str | None]:
    if name in _TABLE_EXAMPLES:
        return tyro.conf.UseAppendAction[list[list[str]]], f"{_TABLE_EXAMPLES[name]} ..."
    if kind is bool:
        return bool | None, None
    if is_list(kind):
        return list[str] | None, f"{_METAVARS.get(typing.get_args(kind)[0], 'NAME')} ..."
    if known := choices(kind):
        return str | None, "{" + ",".join(known) + "}"
    return str | None, _METAVARS.get(kind, "NAME")


def _text(value: object) -> str:
    if isinstance(value, tuple | list):
        return " ".join(map(_text, value)) or "none"
    return str(value).lower() if isinstance(value, bool) else str(as_stored(value))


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
        try:
            with contextlib.suppress(ValueError, SyntaxError):
                return read(text)
        except (RecursionError, MemoryError):
            raise too_deep("A value of --env-kwargs") from None
    return {"true": True, "false": False}.get(text.lower(), text)
