"""Finds the places in Python that a function may read or write.

It follows closures, and the attributes and globals that the user's code names. So a count of steps
that lies beside a jitted method, which never mentions it, is not among them.
"""

import argparse
import collections
import contextlib
import dataclasses
import functools
import gc
import importlib.util
import io
import multiprocessing.queues
import operator
import os
import queue
import random
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
from tensordict import is_tensor_collection
from torch import Tensor, nn

from trl_agents._python_state import code_names, holders, outside
from trl_agents._python_state.code_names import Owner, owner_of, owner_of_class, untraced
from trl_agents._python_state.holders import PlaceGroup, contents, slots
from trl_agents._python_state.imported_state import GENERATORS

MOST_ITEMS = 100_000  # more than these are data, and too slow to go through
MOST_BYTES = 2**24  # so is a larger array, which is too slow to copy
STREAMS = (Iterator, queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue)
# A generator that is made in the call is in no snapshot, and without a seed it draws anew.
MAKERS = (np.random.default_rng, random.SystemRandom, *GENERATORS[:3])

_ATOMS = {type(None), bool, int, float, complex, str, bytes}
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_WEIGHTS = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}
_ENTRIES = ("_tensordict", "_param_td", "_source", "tensordicts")  # where TensorDicts keep theirs
_CONSTRUCTORS = {"__new__", "__init__", "__post_init__"}
_NOT_IN_A_CALL = _CONSTRUCTORS | {
    *("__repr__", "__str__", "__hash__", "__del__", "__copy__", "__deepcopy__"),
    *("__getstate__", "__setstate__", "__reduce__", "__init_subclass__"),
}
_WRAPPED = ("__wrapped__", "__func__", "__self__", "fget", "fset", "func", "_obj")


@untraced
class Reach:
    """What can be reached from `roots`.

    Args:
        everything: Also follow the attributes that no code names.
        captured: The tensors of a trace. A weight that a hook remakes counts only if it is one.

    Attributes:
        leaves: The tensors, arrays, generators and streams, each with its label and its owner.
        imports: The modules that the user's functions import, whether they have yet or not.
        reflects: Whether the code may use attributes that it doesn't name.
        unwatchable: What they may read that can't be watched.
    """

    def __init__(
        self, *roots: object, everything: bool = False, captured: Sequence[Tensor] | None = None
    ) -> None:
        self.groups: list[PlaceGroup] = []
        self.leaves: list[tuple[Any, str, Owner]] = []
        self.attributes, self.globals, self.imports = set[str](), set[str](), set[str]()
        self.unwatchable: list[str] = []
        self._files, self._paths = list[str](), set[tuple[str, ...]]()
        self.reflects, self._captured = everything, captured
        self._seen: dict[object, object] = {}  # it keeps the objects, so that no id is used again
        self._globals: dict[int, set[str]] = {}
        self._keys, self._whole_names, self._whole = set[object](), set[str](), set(map(id, roots))
        self._instances = collections.Counter[type]()
        self._waiting = [(root, type(root).__name__, Owner.USER, False) for root in roots]
        self._unfollowed: list[tuple[PlaceGroup, dict[Any, Any], bool, str | None]] = []
        known = None
        while known != (now := (len(self._seen), len(self._whole))):
            known = now
            while self._waiting:
                self._enter(*self._waiting.pop())
            self._follow_names()
        for name in sorted(self.attributes & outside.FILE_METHODS):
            self.unwatchable += [f"what {label}.{name} gives" for label in self._files]
        if names := self.attributes & {"grad", "requires_grad"}:
            for x, label, _ in self.leaves:
                if isinstance(x, Tensor) and x.is_leaf:
                    view = holders.attributes(x, names.__iter__)
                    self.groups.append(PlaceGroup(view, _users, _dotted(label)))

    def has(self, value: object) -> bool:
        return any(x is value for x in self._seen.values())

    def _follow_names(self) -> None:
        """Code that was just found may name more of what was found before."""
        for group, rest, exposes, importer in self._unfollowed:
            for key, value in list(rest.items()):
                if (owner := group.owner(key)) is None:
                    continue
                name = group.name(key) if type(value) is dict and not self.reflects else None
                by_keys = name is not None and name not in self._whole_names
                if owner is Owner.USER and not by_keys:
                    del rest[key]
                if not (importer and _is_imported(value, importer)):
                    exposed = exposes and owner is not Owner.USER
                    self._add(value, group.label(key), owner, exposed, by_keys)

    def _add(
        self, value: object, label: str, owner: Owner, exposed: bool = False, by_keys: bool = False
    ) -> None:
        """An object is `exposed` to a library, which may call any of its methods.

        A dict is reached `by_keys` if all that code does with its name is to look up literals.
        """
        if type(value) is dict and not by_keys:
            self._whole.add(id(value))
        key = id(value), owner, exposed, issubclass(type(value), type) and label
        if type(value) not in _ATOMS and key not in self._seen:
            self._seen[key] = value
            self._waiting.append((value, label, owner, exposed))

    def _is_new(self, value: object, *aspect: object) -> bool:
        is_new = (key := (id(value), *aspect)) not in self._seen
        self._seen[key] = value
        return is_new

    def _group(self, group: PlaceGroup, exposes: bool = False, importer: str | None = None) -> None:
        self.groups.append(group)
        rest = {k: x for k, x in contents(group.holder).items() if type(x) not in _ATOMS}
        self._unfollowed.append((group, rest, exposes, importer))

    def _enter(self, value: Any, label: str, owner: Owner, exposed: bool) -> None:
        kind = type(value)  # not `isinstance`, which a proxy may answer with code of its own
        if any(value is maker for maker in MAKERS):
            self.globals.add(value.__name__)  # under whatever name it was imported
        if owner is Owner.USER and outside.reads_outside(value):
            self.unwatchable.append(f"what '{label}' gives")
        if owner is Owner.USER and outside.is_file(value):
            self._files.append(label)
        if owner is Owner.USER and (view := holders.view(value)):
            self._group(PlaceGroup(view, lambda x: self._if_named(x) if x else owner, _just(label)))
        if issubclass(kind, (Tensor, np.ndarray, *GENERATORS)):
            self.leaves.append((value, label, owner))
            if owner is Owner.USER and issubclass(kind, np.ndarray) and value.nbytes > MOST_BYTES:
                self.unwatchable.append(f"the {value.size:,} items of '{label}'")
        elif kind is types.FunctionType:
            self._function(value)
        elif issubclass(kind, types.ModuleType):
            if owner_of(name := value.__name__) is Owner.USER and self._is_new(value):
                self._group(
                    PlaceGroup(vars(value), self._if_named, _dotted(name), name=str), False, name
                )
        elif issubclass(kind, type):
            self._class(value, exposed, label)
        elif issubclass(kind, dict | list | tuple | set | collections.deque):
            self._container(value, label, owner, exposed)
            if owner_of_class(kind) is Owner.USER:
                self._object(value, exposed)
        elif kind is functools.partial:
            if owner_of(getattr(value.func, "__module__", None)) is Owner.USER:
                owner = Owner.USER
            for name, part in [("func", value.func), *enumerate(value.args)]:
                self._add(part, f"{label}.args[{name}]", owner)
            self._add(value.keywords, f"{label}.keywords", owner)
        elif is_tensor_collection(kind):
            for name in vars(value).keys() & _ENTRIES:
                self._add(vars(value)[name], label, owner)
        elif owner_of_class(kind) is not Owner.PYTHON or issubclass(kind, _NAMESPACES):
            self._object(value, exposed)
        elif issubclass(kind, (weakref.ref, *weakref.ProxyTypes)):  # a proxy passes for an iterator
            self._add(holders.referent(value) if owner is Owner.USER else None, label, owner)
        elif issubclass(kind, STREAMS) and not issubclass(kind, io.IOBase):
            self.leaves.append((value, label, owner))
        elif kind is operator.attrgetter:
            names = ".".join(value.__reduce__()[1]).split(".")
            self.attributes.update(names)
            self._whole_names.update(names)
        elif owner is Owner.USER and issubclass(kind, Collection):  # a wrapper, or a view
            for part in [vars(value)] if hasattr(value, "__dict__") else gc.get_referents(value):
                self._add(part, label, owner)
        else:
            for name in _WRAPPED:  # of a method, a property, a cached function or a shared value
                with contextlib.suppress(AttributeError):
                    self._add(object.__getattribute__(value, name), label, owner)

    def _container(self, value: Any, label: str, owner: Owner, exposed: bool) -> None:
        if len(value) > MOST_ITEMS:
            self.unwatchable += [f"the {len(value):,} items of '{label}'"] * (owner is Owner.USER)
            return

        def item(key: object) -> str:
            return label if isinstance(value, set) else f"{label}[{key!r}]"

        def if_read(key: object) -> Owner | None:
            return owner if id(value) in self._whole or key in self._keys else None

        if type(value) is dict and id(value) not in self._whole:
            self._group(PlaceGroup(value, if_read, item))
            return
        if owner > Owner.OURS and not isinstance(value, tuple):
            self.groups.append(PlaceGroup(value, lambda _: owner, item))
        if owner is Owner.USER and isinstance(value, dict) and len(value) > 1:
            self.groups.append(PlaceGroup(holders.order(value), _users, _just(label)))
        for key, part in dict.items(value) if isinstance(value, dict) else enumerate(value):
            if type(part) not in _ATOMS:
                self._add(part, item(key), owner, exposed)

    def _function(self, function: types.FunctionType) -> None:
        if not self._is_new(function):
            return
        code, module = function.__code__, function.__globals__.get("__name__")
        is_users = owner_of(module) is Owner.USER
        owner = Owner.USER if is_users else Owner.OURS
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__" and is_users and self._is_new(cell):
                self._group(PlaceGroup(cell, _users, _just(name), name=_just(name)))
            elif name != "__class__" and not is_users:
                self._add(contents(cell).get("cell_contents"), name, owner)
        last_names = reversed(code.co_varnames[: code.co_argcount])
        defaults = zip(last_names, reversed(function.__defaults__ or ()), strict=False)
        for name, value in [*defaults, *(function.__kwdefaults__ or {}).items()]:
            self._add(value, name, owner)
        if not is_users:
            return
        names = code_names.names_in(code)
        self.attributes |= names.attributes
        self.globals |= names.globals
        enclosed = [contents(cell).get("cell_contents") for cell in function.__closure__ or ()]
        calls = [
            *outside.among([*enclosed, *map(sys.modules.get, names.imports)], names.attributes),
            *outside.named(names.paths, function.__globals__),
            *names.attributes & outside.METHODS,
        ]
        self.unwatchable += [f"what {name} gives in {function.__qualname__}" for name in calls]
        self._keys |= names.keys
        self._paths |= names.paths
        self._whole_names |= names.whole
        self.reflects |= names.reflects
        for searched in map(function.__globals__.get, names.searched):
            is_module = type(searched) is types.ModuleType
            self.reflects |= not is_module
            if is_module and owner_of(searched.__name__) is Owner.USER:  # type: ignore[union-attr]
                self.attributes.update(vars(searched))
                self._whole_names.update(vars(searched))
        if not {"environ", "getenv"}.isdisjoint(names.attributes | names.globals):
            self._add(os.environ, "os.environ", owner)
        for name in names.imports:
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
            for part in {name, name.partition(".")[0]}:
                if not code_names.is_dependency(part, module):
                    self.imports.add(part)
                    self._add(sys.modules.get(part), part, owner)
        if function.__defaults__ or function.__kwdefaults__:
            self.groups.append(PlaceGroup(function, _users, _dotted(function.__name__)))
        self._group(PlaceGroup(vars(function), self._if_named, _dotted(function.__name__)))
        if (used := self._globals.get(id(function.__globals__))) is None:
            used = self._globals[id(function.__globals__)] = set()
            group = PlaceGroup(
                function.__globals__, lambda x: Owner.USER if x in used else None, str, name=str
            )
            self._group(group, importer=str(module))
        used |= names.globals

    def _class(self, kind: type, exposed: bool, label: str | None = None) -> None:
        """It has a `label` if code can reach the class itself, and so may make an instance."""
        if not self._is_new(kind, "class", exposed, label):
            return
        inherited = code_names.inherited_names(kind)
        makers = {k for x in kind.__mro__ for k, y in vars(x).items() if type(y) is classmethod}

        def owner(name: str) -> Owner | None:
            is_only_read = label in self.globals and (label,) not in self._paths
            constructed = label is not None and not (
                is_only_read and self.attributes.isdisjoint(makers)
            )
            if name == "__eq__":  # that of a dataclass reads nothing without a second instance
                has_two = constructed or self._instances[kind] > 1
                is_used = has_two or not dataclasses.is_dataclass(kind)
                return Owner.USER if is_used and name in self.attributes else None
            if name.startswith("__") and name.endswith("__"):
                is_method = isinstance(getattr(kind, name, None), types.FunctionType)
                is_used = name not in _NOT_IN_A_CALL or (constructed and name in _CONSTRUCTORS)
                return Owner.USER if is_method and is_used else None
            is_used = name in inherited or (exposed and not inherited and not name.startswith("_"))
            return Owner.USER if is_used or self.reflects else self._if_named(name)

        for base in kind.__mro__:
            if owner_of_class(base) is Owner.USER:
                self._group(PlaceGroup(base, owner, _dotted(base.__name__)))

    def _object(self, value: Any, exposed: bool) -> None:
        kind: type = type(value)
        is_module = issubclass(kind, nn.Module)
        maker, inherited = owner_of_class(kind), code_names.inherited_names(kind)
        is_machinery = kind.__module__.startswith(("torch.fx", "torch._")) and not is_module
        if is_machinery or any(base in code_names.UNTRACED for base in kind.__mro__):
            return
        if not self._is_new(value, "object", exposed := exposed and not inherited):
            return
        self._instances[kind] += 1
        own = {}
        with contextlib.suppress(AttributeError):
            own = object.__getattribute__(value, "__dict__")
        label = _dotted(kind.__name__)
        if maker is Owner.OURS and not is_module:
            exposes = not kind.__module__.startswith(tuple(code_names.ONLY_CALLING))
            for name, part in (own | contents(value)).items():
                self._add(part, label(name), Owner.OURS, exposes)
            if exposes:
                self.groups.append(PlaceGroup(own, _if_public, label, kind))
            return
        remade = set()
        if is_module:
            for name in own.keys() & {*_WEIGHTS, *_HOOKS}:
                self._group(
                    PlaceGroup(own[name], _users, label if name in _WEIGHTS else _just(label(name)))
                )
            # The older `spectral_norm`, `weight_norm` and `prune` set a weight before each call.
            for hook in own.get("_forward_pre_hooks", {}).values():
                remade |= {getattr(hook, "name", None), getattr(hook, "_tensor_name", None)}
        unread = set()
        if self._captured is not None:
            unread = {x for x in remade if all(own.get(x) is not y for y in self._captured)}
        matched = getattr(kind, "__match_args__", ())

        def owner(name: str) -> Owner | None:
            if (is_module and name in OF_EVERY_MODULE) or name in unread:
                return None
            if name in self.attributes and name not in remade:
                return Owner.USER
            if maker in (Owner.OURS, Owner.LIBRARY) or name in inherited or name in remade:
                return Owner.LIBRARY
            is_matched = name in matched and "__match_args__" in self.attributes
            is_exposed = exposed and not issubclass(type(own.get(name)), STREAMS)
            return Owner.USER if is_exposed or is_matched or self.reflects else None

        def only_name(name: str) -> str | None:
            is_matched = name in matched and "__match_args__" in self.attributes
            is_open = exposed or is_matched or maker is not Owner.USER or name in inherited
            return None if is_open else name

        for holder in [own, value] if slots(kind) else [own]:
            self._group(PlaceGroup(holder, owner, label, kind, only_name), exposes=True)
        self._class(kind, exposed)

    def _if_named(self, name: str) -> Owner | None:
        return Owner.USER if name in self.attributes and not name.startswith("__") else None


def _is_imported(value: object, importer: str) -> bool:
    """The globals of a dependency, such as SciPy, lead to more code than can be gone through."""
    if issubclass(type(value), types.ModuleType):
        return code_names.is_dependency(getattr(value, "__name__", None), importer)
    is_code = issubclass(type(value), types.FunctionType | type) and value not in MAKERS
    return is_code and code_names.is_dependency(value.__module__, importer)


def _users(key: object) -> Owner:
    return Owner.USER


def _if_public(name: str) -> Owner | None:
    return None if name.startswith("_") else Owner.OURS


def _dotted(prefix: str) -> Callable[[object], str]:
    return lambda name: f"{prefix}.{name}"


def _just(label: str) -> Callable[[object], str]:
    return lambda _: label
