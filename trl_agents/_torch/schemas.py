"""What an operator's schema says about a call of it."""

from collections.abc import Mapping, Sequence
from typing import Any

from trl_agents._torch.private import OpOverload


def by_name(func: OpOverload, args: Sequence[object], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Its arguments, with the defaults of those that it wasn't given."""
    schema = func._schema.arguments
    defaults = {entry.name: entry.default_value for entry in schema if entry.has_default_value()}
    positional = {entry.name: value for entry, value in zip(schema, args, strict=False)}
    return {**defaults, **positional, **kwargs}


def written(func: OpOverload, args: Sequence[object], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that it writes into."""
    if not func._schema.is_mutable:
        return []
    given, schema = by_name(func, args, kwargs), func._schema.arguments
    return [given.get(x.name) for x in schema if x.alias_info and x.alias_info.is_write]
