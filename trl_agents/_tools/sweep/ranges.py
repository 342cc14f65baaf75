"""The values that a search may give one setting."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from trl_agents._base.errors import InputError
from trl_agents._settings.fields import canonical, checked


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
