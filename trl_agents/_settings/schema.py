"""A dataclass of settings, as flags, files and keyword arguments see it."""

import dataclasses
import functools
import inspect
import math
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Self

from trl_agents._base.errors import InputError, summary
from trl_agents._settings.fields import (
    Declaration,
    SettingValues,
    as_stored,
    by_proper_name,
    canonical,
    is_plain,
    read_value,
    without_none,
)
from trl_agents._settings.shares import as_share


class Schema:
    """The fields of any dataclass whose fields have defaults.

    Attributes:
        in_code: The settings that only Python can give, such as a function.
        shorthands: Each sets several settings, unless the same source names them too.
    """

    def __init__(self, settings: type, shares: bool = True) -> None:
        self._takes_shares = shares
        _check_nothing_is_overlooked(settings)
        fields = [field for field in dataclasses.fields(settings) if field.init]
        try:
            self.kinds = typing.get_type_hints(settings)
        except NameError as error:
            raise InputError(
                f"Can't read the types of {settings.__name__}: {summary(error)}."
            ) from error
        self.declarations = {field.name: _declaration(settings, field.name) for field in fields}
        self.in_code = [name for name in self.declarations if not is_plain(self.kinds[name])]
        self.shorthands: dict[str, list[str]] = {}
        for name, declaration in self.declarations.items():
            if declaration.shorthand:
                self.shorthands.setdefault(declaration.shorthand, []).append(name)
        self.names = [*self.shorthands, *self.declarations]
        self._unbounded = [
            x.name for x in fields if type(x.default) is float and math.isinf(x.default)
        ]
        self.defaults = {field.name: self.read(field.name, _default(field)) for field in fields}

    def declared(self, name: str) -> str:
        """The field that says what a setting or a shorthand is."""
        return self.shorthands.get(name, [name])[0]

    def kind(self, name: str) -> type:
        return self.kinds[self.declared(name)]

    def can_vary(self, name: str) -> bool:
        return self.declarations[self.declared(name)].vary

    def idle(self, settings: object) -> set[str]:
        """Those that the values of the others leave without an effect."""
        return {n for n, x in self.declarations.items() if x.only_if and not x.only_if(settings)}

    def read(self, name: str, value: object) -> Any:
        if name in self.in_code:
            return value
        if self._takes_shares and without_none(self.kind(name)) is int and (x := as_share(value)):
            return x
        if name in self._unbounded and str(value).lower() in ("inf", "-inf"):
            return float(str(value))
        return read_value(name, value, self.kind(name), self.declarations[self.declared(name)])

    def expand(self, values: Mapping[str, object]) -> SettingValues:
        """Replace shorthands by what they stand for."""
        implied = {
            name: self.read(short, values[short])
            for short, names in self.shorthands.items()
            if short in values
            for name in names
        }
        return implied | {name: x for name, x in values.items() if name not in self.shorthands}

    def complete(self, given: Mapping[str, object]) -> SettingValues:
        """Every setting, checked: what was given, and otherwise its default."""
        values = self.defaults | self.expand(by_proper_name(given, self.names))
        return {name: self.read(name, value) for name, value in values.items()}

    def stored(self, values: SettingValues) -> SettingValues:
        """As a file holds them. What was given in code is only named."""
        return {
            name: _label(value) if name in self.in_code else as_stored(value)
            for name, value in values.items()
            if name not in self.in_code or value is not self.defaults[name]
        }

    def check_not_overruled(self, varied: Iterable[str], fixed: Iterable[str]) -> None:
        for short in map(canonical, varied):
            parts = self.shorthands.get(short, ())
            for name in set(parts) & set(fixed):
                rest = " and ".join(part for part in parts if part != name)
                raise InputError(f"Varying {short} would overrule {name}. Vary {rest} instead.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checked:
    """Settings that are converted to their types, and checked, on construction."""

    def __post_init__(self) -> None:
        for name, value in self.as_dict().items():
            object.__setattr__(self, name, self.schema().read(name, value))

    @classmethod
    @functools.cache
    def schema(cls) -> Schema:
        return Schema(cls, shares=False)

    @classmethod
    def names(cls) -> list[str]:
        return cls.schema().names

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        return cls(**by_proper_name(values, cls.names()))

    def as_dict(self) -> SettingValues:
        return {name: getattr(self, name) for name in self.names()}


def _check_nothing_is_overlooked(settings: type) -> None:
    """A dataclass passes over what a subclass sets without the decorator, or without a type."""
    for base in settings.__mro__:
        fields, typed = getattr(base, "__dataclass_fields__", {}), inspect.get_annotations(base)
        if fields and typed and "__dataclass_fields__" not in vars(base):
            raise InputError(f"{base.__name__} needs @dataclass(frozen=True) above it.")
        for name in fields.keys() & vars(base).keys() - typed.keys():
            raise InputError(f"{base.__name__}.{name} needs its type, as in `{name}: float = ...`.")


def _declaration(settings: type, name: str) -> Declaration:
    """A subclass that gives only a new default keeps the help and the limits."""
    for base in settings.__mro__:
        field = getattr(base, "__dataclass_fields__", {}).get(name)
        if field and field.metadata:
            return field.metadata.get("declaration", Declaration(field.metadata.get("help", "")))
    return Declaration()


def _default(field: dataclasses.Field[object]) -> object:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    if field.default is dataclasses.MISSING:
        raise InputError(f"The setting '{field.name}' needs a default.")
    return field.default


def _label(value: object) -> str:
    return f"{getattr(value, '__name__', type(value).__name__)}, given in code"
