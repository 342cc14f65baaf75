"""Finds the settings that a recipe doesn't read, and which so have no effect."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

_READ: ContextVar[set[str] | None] = ContextVar("read", default=None)


@contextlib.contextmanager
def noting(settings: object) -> Iterator[set[str]]:
    """Yields the names of the attributes that are read meanwhile.

    The object has another class only for that long. A stand-in would stay in the closures of the
    recipe's stages, where it would be traced, watched and pickled.
    """
    kind, read = type(settings), set[str]()

    def note(self: object, name: str) -> Any:
        read.update(getattr(kind, "__dataclass_fields__", ()) if name == "__dict__" else [name])
        return kind if name == "__class__" else kind.__getattribute__(self, name)

    members = {"__getattribute__": note, "__slots__": (), "__module__": kind.__module__}
    object.__setattr__(settings, "__class__", type(kind.__name__, (kind,), members))
    token = _READ.set(read)
    try:
        yield read
    finally:
        _READ.reset(token)
        object.__setattr__(settings, "__class__", kind)


def in_a_recipe() -> bool:
    return _READ.get() is not None


def read_so_far() -> set[str]:
    """Code that reads a setting to no effect can take it out of this."""
    read = _READ.get()
    return set() if read is None else read
