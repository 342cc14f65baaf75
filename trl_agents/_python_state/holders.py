"""The things in Python that hold values, and how each kind is read."""

import collections
import contextlib
import contextvars
import ctypes
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from trl_agents._python_state.code_names import Owner

ABSENT: Any = object()


@dataclass
class PlaceGroup:
    """Places that lie together: a dict, list or set, a cell, slots, a class, or a `View`.

    Attributes:
        owner: Whose business a key is, whether it is there yet or not. None: nobody's that we know.
        label: What the user calls the place of a key.
        kind: The class of the object, if these are its attributes.
        name: The name by which alone code gets at a key's value, if there is one.
    """

    holder: Any
    owner: Callable[[Any], Owner | None]
    label: Callable[[Any], str]
    kind: type | None = None
    name: Callable[[Any], str | None] = lambda _: None


class View(NamedTuple):
    """Places that only their object's own methods can get at."""

    read: Callable[[], dict[Any, Any]]
    write: Callable[[Any, Any], object]


def contents(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return dict.copy(holder) if type(holder) is dict else dict(dict.items(holder))
    if isinstance(holder, list | collections.deque):
        return dict(enumerate(holder))
    if isinstance(holder, set):
        return {item: item for item in holder}
    if isinstance(holder, type):
        return dict(vars(holder))
    if type(holder) is View:
        return holder.read()
    found = {}
    for name in slots(type(holder)):
        with contextlib.suppress(AttributeError, ValueError):  # it is still empty
            found[name] = object.__getattribute__(holder, name)
    return found


def slots(kind: type) -> list[str]:
    if kind in (types.CellType, types.FunctionType):
        return ["cell_contents"] if kind is types.CellType else ["__defaults__", "__kwdefaults__"]
    members = (x for base in kind.__mro__ if "__slots__" in vars(base) for x in vars(base).items())
    return [name for name, x in members if isinstance(x, types.MemberDescriptorType)]


def attributes(value: object, names: Callable[[], Iterable[str]]) -> View:
    return View(
        lambda: {name: getattr(value, name) for name in names()},
        lambda name, x: delattr(value, name) if x is ABSENT else setattr(value, name, x),
    )


def view(value: Any) -> View | None:
    """Of what an object of Python's own keeps outside any dict. A lone value has the key 0."""
    kind = type(value)
    if issubclass(kind, threading.local):
        return attributes(value, lambda: vars(value))
    if kind is contextvars.ContextVar:
        return View(lambda: {0: _get(value)}, lambda _, x: x is ABSENT or value.set(x))
    if kind is bytearray:
        return View(lambda: {0: bytes(value)}, lambda _, x: value.__setitem__(slice(None), x))
    if issubclass(kind, ctypes._SimpleCData | ctypes.Array):  # as in a `multiprocessing.Value`
        address = ctypes.addressof(value)
        return View(lambda: {0: bytes(value)}, lambda _, x: ctypes.memmove(address, x, len(x)))
    return None


def order(items: dict[Any, Any]) -> View:
    """Of the keys that it has now."""
    is_old = set(items).__contains__

    def write(_: object, keys: tuple[Any, ...]) -> None:
        for key in filter(items.__contains__, keys):
            items[key] = items.pop(key)

    return View(lambda: {0: tuple(filter(is_old, items))}, write)


def referent(weak: Any) -> object:
    """Of a weak reference or proxy. None if it is gone."""
    with contextlib.suppress(ReferenceError, AttributeError):
        return weak.__init__.__self__ if type(weak) in weakref.ProxyTypes else weak()
    return None


def _get(variable: contextvars.ContextVar[object]) -> object:
    try:
        return variable.get()
    except LookupError:
        return ABSENT
