"""Declaring a setting, and reading its value however it was typed."""

import dataclasses
import functools
import math
import numbers
import typing
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal, Self, TypedDict, TypeVar, Unpack, overload

from trl_agents._base.errors import InputError, suggestion

T = TypeVar("T")
Number = TypeVar("Number", int, float)

# Settings on their way to becoming keyword arguments. Each one's type depends on its name.
SettingValues = dict[str, Any]

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclasses.dataclass(frozen=True)
class Declaration:
    help: str
    low: float | None = None
    high: float | None = None
    below: float | None = None
    above: float | None = None
    sweep: bool = False  # whether it is a tensor at run time, so that members may differ in it


class Limits(TypedDict, total=False):
    """The keyword arguments of a `Declaration`."""

    low: float | None
    high: float | None
    below: float | None
    above: float | None
    sweep: bool


def setting(default: T, help: str, **limits: Unpack[Limits]) -> T:
    metadata = {"declaration": Declaration(help, **limits)}
    return dataclasses.field(default_factory=lambda: default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of settings, each converted to its type and checked on construction."""

    # A shorthand sets several settings, unless the same source names them too.
    shorthands: ClassVar[dict[str, tuple[str, ...]]] = {}

    def __post_init__(self) -> None:
        for name in self.declarations():
            object.__setattr__(self, name, self.read(name, getattr(self, name)))

    @classmethod
    def of(cls, values: Mapping[str, object]) -> Self:
        return cls(**cls.expand(by_proper_name(values, cls.names())))

    @classmethod
    def names(cls) -> list[str]:
        return [*cls.shorthands, *cls.declarations()]

    @classmethod
    def declarations(cls) -> dict[str, Declaration]:
        return {field.name: field.metadata["declaration"] for field in dataclasses.fields(cls)}

    @classmethod
    def check_not_overruled(cls, varied: Iterable[str], fixed: Iterable[str]) -> None:
        for short in map(canonical, varied):
            parts = cls.shorthands.get(short, ())
            for name in set(parts) & set(fixed):
                rest = " and ".join(part for part in parts if part != name)
                raise InputError(f"Varying {short} would overrule {name}. Vary {rest} instead.")

    @classmethod
    def can_vary(cls, name: str) -> bool:
        return cls.declarations()[cls.shorthands.get(name, (name,))[0]].sweep

    @classmethod
    def kind(cls, name: str) -> type:
        return _hints(cls)[name]  # type: ignore[arg-type]

    @classmethod
    def expand(cls, values: Mapping[str, object]) -> dict[str, object]:
        """Replace shorthands by what they stand for."""
        implied = {
            name: cls.read(short, values[short])
            for short, names in cls.shorthands.items()
            if short in values
            for name in names
        }
        return implied | {name: x for name, x in values.items() if name not in cls.shorthands}

    @classmethod
    def read(cls, name: str, value: object) -> Any:
        declared = cls.shorthands.get(name, (name,))[0]
        return read_value(name, value, cls.kind(declared), cls.declarations()[declared])

    def as_dict(self) -> SettingValues:
        return {name: getattr(self, name) for name in self.declarations()}


def canonical(name: str) -> str:
    return name.strip().lstrip("-").replace("-", "_").lower()


def described(settings: Mapping[str, object]) -> str:
    return " ".join(
        f"{name}={value:.5g}" if isinstance(value, float) else f"{name}={value}".replace(" ", "")
        for name, value in settings.items()
    )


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


def read_value(name: str, value: object, kind: type, declaration: Declaration) -> object:
    """`value` as a `kind`, within the limits of `declaration`."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is tuple:
        items = _items(value)
        if ... not in arguments and len(items) != len(arguments):
            raise InputError(f"{name} takes {len(arguments)} numbers, not {value!r}.")
        return tuple(read_value(name, item, arguments[0], declaration) for item in items)
    if origin is Literal:
        choice = canonical(str(value))
        if choice not in arguments:
            raise InputError(f"{name} can't be {value!r}. {suggestion(choice, arguments)}")
        return choice
    if origin is dict:
        if not isinstance(value, Mapping):
            raise InputError(f"{name} must be a table of names and values, not {value!r}.")
        return dict(value)
    if kind is bool:
        if str(value).lower() not in _BOOLEANS:
            raise InputError(f"{name} must be true or false, not {value!r}.")
        return _BOOLEANS[str(value).lower()]
    if kind is str:
        return str(value).strip().lower()
    return _within(name, _number(name, value, kind), declaration)


def _items(value: object) -> list[object]:
    if isinstance(value, str):
        return [*value.strip("[]() ").replace(",", " ").split()]
    if not isinstance(value, Iterable):
        return [value]
    return [part for item in value for part in (_items(item) if isinstance(item, str) else [item])]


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
        wanted = " and ".join(f"{words} {bound}" for words, bound, _ in limits)
        raise InputError(f"{name} must be {wanted}, not {number}.")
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
    return read_value(name, value, kind, Declaration("", **limits))


@functools.cache
def _hints(cls: type) -> dict[str, type]:
    return typing.get_type_hints(cls)
