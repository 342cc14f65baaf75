"""Finds the places in Python that a function may read or write.

It follows closures, and the attributes and globals that the user's code names. So a count of steps
that lies beside a jitted method, which never mentions it, is not among them.
"""

import argparse
import collections
import contextlib
import functools
import io
import random
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from tensordict import is_tensor_collection
from torch import Tensor, nn

from trl_agents._transforms import code_names
from trl_agents._transforms.code_names import Owner, owner_of, owner_of_class, untraced

MOST_ITEMS = 100_000  # more than these are data, and too slow to go through
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)

_ATOMS = {type(None), bool, int, float, complex, str, bytes}
_RECORDS = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)
_WEIGHTS = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}
_ENTRIES = ("_tensordict", "_param_td", "_source", "tensordicts")  # where TensorDicts keep theirs
_CONSTRUCTORS = {"__new__", "__init__", "__post_init__"}
_NOT_IN_A_CALL = _CONSTRUCTORS | {
    *("__repr__", "__str__", "__eq__", "__hash__", "__del__", "__copy__", "__deepcopy__"),
    *("__getstate__", "__setstate__", "__reduce__", "__init_subclass__"),
}
_WRAPPED = ("__wrapped__", "__func__", "__self__", "fget", "fset", "func")


@dataclass
class Table:
    """Places that lie together: a dict, list or set, a cell, an object's slots, or a class.

    Attributes:
        owner: Whose business a key is, whether it is there yet or not. None: nobody's that we know.
        label: What the user calls the place of a key.
        kind: The class of the object, if these are its attributes.
    """

    holder: Any
    owner: Callable[[Any], Owner | None]
    label: Callable[[Any], str]
    kind: type | None = None


def contents(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return dict.copy(holder) if type(holder) is dict else dict(dict.items(holder))
    if isinstance(holder, list | collections.deque):
        return dict(enumerate(holder))
    if isinstance(holder, set):
        return {item: item for item in holder}
    if isinstance(holder, type):
        return dict(vars(holder))
    found = {}
    for name in ["cell_contents"] if isinstance(holder, types.CellType) else _slots(type(holder)):
        with contextlib.suppress(AttributeError, ValueError):  # it is still empty
            found[name] = object.__getattribute__(holder, name)
    return found


@untraced
class Reach:
    """What can be reached from `roots`.

    Args:
        everything: Also follow the attributes that no code names.

    Attributes:
        leaves: The tensors, arrays, generators and iterators, each with its label and its owner.
        globals: The global names that the user's code uses, such as `next`.
    """

    def __init__(self, *roots: object, everything: bool = False) -> None:
        self.tables: list[Table] = []
        self.leaves: list[tuple[Any, str, Owner]] = []
        self.attributes, self.globals = set[str](), set[str]()
        self._reflects = everything
        self._seen: dict[object, object] = {}  # it keeps the objects, so that no id is used again
        self._globals: dict[int, set[str]] = {}
        self._waiting = [(root, type(root).__name__, Owner.USER, False) for root in roots]
        self._unfollowed: list[tuple[Table, dict[Any, Any], bool, str | None]] = []
        while self._waiting:
            while self._waiting:
                self._enter(*self._waiting.pop())
            self._follow_names()

    def _follow_names(self) -> None:
        """Code that was just found may name more of what was found before."""
        for table, rest, lends, importer in self._unfollowed:
            for key, value in list(rest.items()):
                if (owner := table.owner(key)) is None:
                    continue
                if owner is Owner.USER:
                    del rest[key]
                if not (importer and _is_imported(value, importer)):
                    self._add(value, table.label(key), owner, lends and owner is not Owner.USER)

    def _add(self, value: object, label: str, owner: Owner, lent: bool = False) -> None:
        """An object is `lent` to a library, which may call any of its methods."""
        if type(value) not in _ATOMS and (id(value), owner, lent) not in self._seen:
            self._seen[id(value), owner, lent] = value
            self._waiting.append((value, label, owner, lent))

    def _is_new(self, value: object, *aspect: object) -> bool:
        is_new = (key := (id(value), *aspect)) not in self._seen
        self._seen[key] = value
        return is_new

    def _table(self, table: Table, lends: bool = False, importer: str | None = None) -> None:
        self.tables.append(table)
        rest = {k: x for k, x in contents(table.holder).items() if type(x) not in _ATOMS}
        self._unfollowed.append((table, rest, lends, importer))

    def _enter(self, value: Any, label: str, owner: Owner, lent: bool) -> None:
        kind = type(value)  # not `isinstance`, which a proxy may answer with code of its own
        if issubclass(kind, (Tensor, np.ndarray, *GENERATORS)):
            self.leaves.append((value, label, owner))
        elif kind is types.FunctionType:
            self._function(value)
        elif issubclass(kind, types.ModuleType):
            if owner_of(name := value.__name__) is Owner.USER and self._is_new(value):
                self._table(Table(vars(value), self._if_named, _dotted(name)), importer=name)
        elif issubclass(kind, type):
            self._class(value, lent, constructed=True)
        elif issubclass(kind, dict | list | tuple | set | collections.deque):
            self._container(value, label, owner, lent)
            if owner_of_class(kind) is Owner.USER:
                self._object(value, lent)
        elif kind is functools.partial:
            if owner_of(getattr(value.func, "__module__", None)) is Owner.USER:
                owner = Owner.USER
            for name, part in [("func", value.func), *enumerate(value.args)]:
                self._add(part, f"{label}.args[{name}]", owner)
            self._add(value.keywords, f"{label}.keywords", owner)
        elif is_tensor_collection(kind):
            for name in vars(value).keys() & _ENTRIES:
                self._add(vars(value)[name], label, owner)
        elif owner_of_class(kind) is not Owner.PYTHON or issubclass(kind, _RECORDS):
            self._object(value, lent)
        elif issubclass(kind, Iterator) and not issubclass(kind, io.IOBase):
            self.leaves.append((value, label, owner))
        else:
            for name in _WRAPPED:  # of a method, a property or a cached function
                with contextlib.suppress(AttributeError):
                    self._add(object.__getattribute__(value, name), label, owner)

    def _container(self, value: Any, label: str, owner: Owner, lent: bool) -> None:
        if len(value) > MOST_ITEMS:
            return

        def item(key: object) -> str:
            return label if isinstance(value, set) else f"{label}[{key!r}]"

        if owner > Owner.OURS and not isinstance(value, tuple):
            self.tables.append(Table(value, lambda _: owner, item))
        for key, part in dict.items(value) if isinstance(value, dict) else enumerate(value):
            if type(part) not in _ATOMS:
                self._add(part, item(key), owner, lent)

    def _function(self, function: types.FunctionType) -> None:
        if not self._is_new(function):
            return
        code, module = function.__code__, function.__globals__.get("__name__")
        is_users = owner_of(module) is Owner.USER
        owner = Owner.USER if is_users else Owner.OURS
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__" and self._is_new(cell):
                if is_users:
                    self.tables.append(Table(cell, _users, _just(name)))
                for value in contents(cell).values():
                    self._add(value, name, owner)
        last_names = reversed(code.co_varnames[: code.co_argcount])
        defaults = zip(last_names, reversed(function.__defaults__ or ()), strict=False)
        for name, value in [*defaults, *(function.__kwdefaults__ or {}).items()]:
            self._add(value, name, owner)
        if not is_users:
            return
        names = code_names.names_in(code)
        self.attributes |= names.attributes
        self.globals |= names.globals
        self._reflects |= names.reflects
        self._table(Table(vars(function), self._if_named, _dotted(function.__name__)))
        if (used := self._globals.get(id(function.__globals__))) is None:
            used = self._globals[id(function.__globals__)] = set()
            table = Table(function.__globals__, lambda x: Owner.USER if x in used else None, str)
            self._table(table, importer=str(module))
        used |= names.globals

    def _class(self, kind: type, lent: bool, constructed: bool = False) -> None:
        if not self._is_new(kind, "class", lent, constructed):
            return
        inherited = code_names.inherited_names(kind)

        def owner(name: str) -> Owner | None:
            if name.startswith("__") and name.endswith("__"):
                is_method = isinstance(getattr(kind, name, None), types.FunctionType)
                is_used = name not in _NOT_IN_A_CALL or (constructed and name in _CONSTRUCTORS)
                return Owner.USER if is_method and is_used else None
            is_used = name in inherited or (lent and not inherited and not name.startswith("_"))
            return Owner.USER if is_used or self._reflects else self._if_named(name)

        for base in kind.__mro__:
            if owner_of_class(base) is Owner.USER:
                self._table(Table(base, owner, _dotted(base.__name__)))

    def _object(self, value: Any, lent: bool) -> None:
        kind: type = type(value)
        is_module = issubclass(kind, nn.Module)
        maker, inherited = owner_of_class(kind), code_names.inherited_names(kind)
        is_machinery = kind.__module__.startswith(("torch.fx", "torch._")) and not is_module
        if is_machinery or any(base in code_names.UNTRACED for base in kind.__mro__):
            return
        if not self._is_new(value, "object", lent := lent and not inherited):
            return
        own = {}
        with contextlib.suppress(AttributeError):
            own = object.__getattribute__(value, "__dict__")
        label = _dotted(kind.__name__)
        if maker is Owner.OURS and not is_module:
            # Transforms only call what they are given. The other layers take parts with methods.
            lends = "._transforms." not in kind.__module__
            for name, part in (own | contents(value)).items():
                self._add(part, label(name), Owner.OURS, lends)
            if lends:
                self.tables.append(Table(own, _if_public, label, kind))
            return
        remade = set()
        if is_module:
            for name in own.keys() & {*_WEIGHTS, *_HOOKS}:
                self._table(
                    Table(own[name], _users, label if name in _WEIGHTS else _just(label(name)))
                )
            # The older `spectral_norm`, `weight_norm` and `prune` set a weight before each call.
            for hook in own.get("_forward_pre_hooks", {}).values():
                remade |= {getattr(hook, "name", None), getattr(hook, "_tensor_name", None)}

        def owner(name: str) -> Owner | None:
            if is_module and name in _OF_EVERY_MODULE:
                return None
            if name in self.attributes and name not in remade:
                return Owner.USER
            if maker in (Owner.OURS, Owner.LIBRARY) or name in inherited or name in remade:
                return Owner.LIBRARY
            return Owner.USER if lent or self._reflects else None

        self._table(Table(own, owner, label, kind), lends=True)
        if _slots(kind):
            self._table(Table(value, owner, label, kind), lends=True)
        self._class(kind, lent)

    def _if_named(self, name: str) -> Owner | None:
        return Owner.USER if name in self.attributes and not name.startswith("__") else None


def _is_imported(value: object, importer: str) -> bool:
    """The globals of a dependency, such as SciPy, lead to more code than can be gone through."""
    if issubclass(type(value), types.ModuleType):
        return code_names.is_dependency(getattr(value, "__name__", None), importer)
    is_code = issubclass(type(value), types.FunctionType | type)
    return is_code and code_names.is_dependency(value.__module__, importer)


def _slots(kind: type) -> list[str]:
    members = (x for base in kind.__mro__ if "__slots__" in vars(base) for x in vars(base).items())
    return [name for name, x in members if isinstance(x, types.MemberDescriptorType)]


def _users(key: object) -> Owner:
    return Owner.USER


def _if_public(name: str) -> Owner | None:
    return None if name.startswith("_") else Owner.OURS


def _dotted(prefix: str) -> Callable[[object], str]:
    return lambda name: f"{prefix}.{name}"


def _just(label: str) -> Callable[[object], str]:
    return lambda _: label
