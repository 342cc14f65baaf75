"""Declaring a setting, and reading its value however it was typed."""

import collections.abc
import dataclasses
import enum
import itertools
import math
import numbers
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NewType, TypedDict, TypeVar, Unpack, overload

from trl_agents._base.errors import InputError, suggestion
from trl_agents._settings.limits import LIST, check_nesting
from trl_agents._settings.shares import Share

T = TypeVar("T")
Number = TypeVar("Number", int, float)

# Settings on their way to becoming keyword arguments. Each one's type depends on its name.
SettingValues = dict[str, Any]

Word = NewType("Word", str)  # text whose case doesn't matter
Table = NewType("Table", dict[str, Any])

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SINGLE = (bool, int, float, str, Path, Word, Table)
_LISTS = (tuple, list, collections.abc.Sequence)


@dataclasses.dataclass(frozen=True)
class Declaration:
    help: str = ""
    vary: bool = False
    shorthand: str | None = None
    only_if: Callable[[Any], object] | None = None
    low: float | None = None
    high: float | None = None
    below: float | None = None
    above: float | None = None


class Limits(TypedDict, total=False):
    """The bounds of a number."""

    low: float | None
    high: float | None
    below: float | None
    above: float | None


def setting(
    default: T,
    help: str = "",
    *,
    vary: bool = False,
    shorthand: str | None = None,
    only_if: Callable[[Any], object] | None = None,
    **limits: Unpack[Limits],
) -> T:
    """A field of a recipe's settings, with a line for `--help` and limits that are checked.

    Args:
        vary: It is a number in the agent's state, so a sweep can try its values in one population.
        shorthand: A name that sets all the fields that give it, as `lr` sets each learning rate.
        only_if: Says, of all the settings, whether this one has an effect. If not, it is refused.
        limits: `low` and `high` include their value, and `above` and `below` don't.
    """
    metadata = {"declaration": Declaration(help, vary, shorthand, only_if, **limits)}
    if isinstance(default, collections.abc.Hashable):
        return dataclasses.field(default=default, metadata=metadata)
    return dataclasses.field(default_factory=lambda: default, metadata=metadata)


def canonical(name: str) -> str:
    return name.strip().lstrip("-").replace("-", "_").lower()


def described(settings: Mapping[str, object]) -> str:
    def text(value: object) -> str:
        if isinstance(value, list | tuple | Mapping):
            return str(value).replace(", ", ",").replace(": ", ":")
        return f"{value:.5g}" if isinstance(value, float) else str(value)

    return " ".join(f"{name}={text(value)}" for name, value in settings.items())


def by_proper_name(values: Mapping[str, T], known: Iterable[str]) -> dict[str, T]:
    """`values` under their proper names. Hyphens may stand for underscores."""
    known, result = list(known), {}
    for given, value in values.items():
        name = canonical(given)
        if name not in known:
            raise InputError(f"Unknown setting '{given}'. {suggestion(name, known)}")
        if name in result:
            raise InputError(f"The setting '{name}' is given twice.")
        result[name] = value
    return result


def without_none(kind: Any) -> Any:
    """X, of X or of `X | None`."""
    if typing.get_origin(kind) not in (typing.Union, types.UnionType):
        return kind
    others = [part for part in typing.get_args(kind) if part is not types.NoneType]
    return others[0] if len(others) == 1 else kind


def is_list(kind: object) -> bool:
    return typing.get_origin(kind) in _LISTS


def choices(kind: object) -> dict[str, object]:
    """The values of a Literal or an Enum, by their names. Other types have none."""
    if isinstance(kind, enum.EnumType):
        return dict(kind.__members__)
    is_literal = typing.get_origin(kind) is Literal
    return {str(choice): choice for choice in typing.get_args(kind)} if is_literal else {}


def is_plain(kind: object) -> bool:
    """Whether a flag or a file can give a value of this type."""
    kind = without_none(kind)
    parts = [x for x in typing.get_args(kind) if x is not ...] if is_list(kind) else [kind]
    return bool(parts) and all(part in _SINGLE or choices(part) for part in parts)


def as_stored(value: object) -> object:
    """A plain value in the types of TOML, from which `read_value` makes it again."""
    if isinstance(value, tuple | list):
        return type(value)(map(as_stored, value))
    if isinstance(value, enum.Enum):
        return value.name
    return "none" if value is None else str(value) if isinstance(value, Path | Share) else value


def read_value(name: str, value: object, kind: Any, declaration: Declaration) -> object:
    """`value` as a `kind`, within the limits of `declaration`."""
    if kind is Table:
        if not isinstance(value, Mapping):
            raise InputError(f"{name} must be a table of names and values, not {value!r}.")
        check_nesting(name, value)
        return dict(value)
    if (inner := without_none(kind)) is not kind:
        absent = [str(item).lower() for item in _items(value, False)] == ["none"]
        return None if absent else read_value(name, value, inner, declaration)
    if is_list(kind):
        return _list(name, value, kind, declaration)
    if known := choices(kind):
        return _choice(name, value, known)
    if kind is bool:
        if str(value).lower() not in _BOOLEANS:
            raise InputError(f"{name} must be true or false, not {value!r}.")
        return _BOOLEANS[str(value).lower()]
    if kind is Word:
        return str(value).strip().lower()
    if kind in (str, Path):
        if not isinstance(value, str | Path | numbers.Real):
            raise InputError(f"{name} must be text, not {value!r}.")
        return kind(str(value))
    return _within(name, _number(name, value, kind), declaration)


def _list(name: str, value: object, kind: type, declaration: Declaration) -> object:
    kinds = typing.get_args(kind)
    items = _items(value, split=not {str, Path} & set(kinds))
    if len(items) > LIST:
        raise InputError(f"{name} takes at most {LIST:,} values.")
    if typing.get_origin(kind) is not tuple or ... in kinds:
        kinds = kinds[:1] * len(items)
    elif len(items) != len(kinds):
        raise InputError(f"{name} takes {len(kinds)} numbers, not {value!r}.")
    found = [read_value(name, *pair, declaration) for pair in zip(items, kinds, strict=True)]
    return found if typing.get_origin(kind) is list else tuple(found)


def _items(value: object, split: bool) -> list[object]:
    if isinstance(value, str):
        return [*value.strip("[]() ").replace(",", " ").split()] if split else [value]
    if not isinstance(value, Iterable):
        return [value]
    items = itertools.islice(value, LIST + 1)  # enough to refuse it
    return [x for item in items for x in (_items(item, split) if isinstance(item, str) else [item])]


def _choice(name: str, value: object, known: dict[str, object]) -> object:
    word = str(as_stored(value))
    if word in known:
        return known[word]
    loosely = {canonical(choice): found for choice, found in known.items()}
    if canonical(word) not in loosely:
        raise InputError(f"{name} can't be {value!r}. {suggestion(canonical(word), known)}")
    return loosely[canonical(word)]


def _number(name: str, value: Any, kind: type) -> float:
    noun = "a whole number" if kind is int else "a number"
    try:
        if isinstance(value, bool):
            raise TypeError
        exact = isinstance(value, numbers.Integral) or str(value).replace("_", "").isdigit()
        number = int(value) if exact else float(value)
        if not math.isfinite(number) or kind(number) != number:
            raise ValueError
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{name} must be {noun}, not {value!r}.") from None
    return kind(number)


def _within(name: str, number: float, declaration: Declaration) -> float:
    limits = [
        (words, bound, holds)
        for words, bound, holds in (
            ("at least", declaration.low, declaration.low is None or number >= declaration.low),
            ("above", declaration.above, declaration.above is None or number > declaration.above),
            ("at most", declaration.high, declaration.high is None or number <= declaration.high),
            ("below", declaration.below, declaration.below is None or number < declaration.below),
        )
        if bound is not None
    ]
    if not all(holds for *_, holds in limits):
        wanted = " and ".join(f"{words} {bound:,}" for words, bound, _ in limits)
        raise InputError(f"{name} must be {wanted}, not {number:,}.")
    if abs(number) >= 2**62:
        raise InputError(f"{name} is too large: {number}.")
    return number


@overload
def checked(name: str, value: object, **limits: Unpack[Limits]) -> float: ...
@overload
def checked(name: str, value: object, kind: type[bool]) -> bool: ...
@overload
def checked(name: str, value: object, kind: type[Number], **limits: Unpack[Limits]) -> Number: ...
def checked(name: str, value: object, kind: type = float, **limits: Unpack[Limits]) -> object:
    """Check one argument as a setting would be."""
    return read_value(name, value, kind, Declaration(**limits))
