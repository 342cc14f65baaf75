"""The functions, classes and plain values that the user's code reaches, as text without layout."""

import argparse
import ast
import contextlib
import enum
import functools
import importlib.util
import inspect
import math
import sys
import types
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import torch
from torchrl.objectives import LossModule

from trl_agents._envs.hosts.contents import attributes
from trl_agents._python_state.code_names import (
    Owner,
    is_dependency,
    names_in,
    owner_of,
    owner_of_class,
)
from trl_agents._python_state.holders import contents
from trl_agents._python_state.imported_state import INSTALLED
from trl_agents._recipe.recipe import Recipe
from trl_agents._store.definitions import assignments, bytecode, definition, text_of

_CONSTANTS = (bool, int, float, str, bytes, types.NoneType)
_SPELT_OUT = (enum.Enum, complex, range, slice, torch.dtype, np.dtype)
_WRAPPERS = (
    *(Recipe, functools.partial, type(functools.cache(print)), functools.cached_property),
    *(types.MethodType, property, staticmethod, classmethod),
)
_CHANGERS = {
    *("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop", "clear"),
    *("popitem", "remove", "discard", "add_", "copy_", "fill_", "fill", "mul_", "sub_", "zero_"),
}
_CONSTRUCTORS = ("__init__", "__post_init__")
_OF_AN_OPTIMIZER = ("init", "update")  # which we call
_FREE_ARGUMENTS = ("device", "render_mode", "max_episode_steps")  # the last has its own check
_FEW, _MANY = 1_000, 1_000_000  # entries of an array. Of a still larger one, a sample counts.


@dataclass
class Walk:
    """Follows names from function to function, and notes their source and their plain values.

    Stored runs have checksums of what this finds, so a change to it is a change of format.

    Attributes:
        package: Installed code counts only if it is of this one.
        settings: Dataclasses whose defaults don't count.
        held: Names with their values, which count unless the code changes them as it runs.
        written: The names that it does change, such as a cache's. An attribute is ".name".
        mentioned: The attributes in the code, and its `strings`. A configuration also has entries
            such as `steps`, and only those that are mentioned count.
        of_self: The attributes of `self` that the methods of each name mention.
        reflects: Whether the code may read attributes that it doesn't mention.
    """

    package: str = "__main__"
    settings: Sequence[type] = ()
    parts: list[object] = field(default_factory=list)
    texts: set[str] = field(default_factory=set)
    held: list[tuple[str, str]] = field(default_factory=list)
    written: set[str] = field(default_factory=set)
    mentioned: set[object] = field(default_factory=set)
    strings: set[object] = field(default_factory=set)
    of_self: dict[object, set[str]] = field(default_factory=dict)
    reflects: bool = False

    def texts_of(self, parts: list[object]) -> list[str]:
        for _ in range(2):  # only the second time is it known what the code mentions and changes
            self.parts, self.texts, self.held, seen = list(parts), set(), [], set[int]()
            for part in self.parts:  # which also keeps each alive
                if id(part) not in seen:
                    seen.add(id(part))
                    self._read(part)
        held = {f"{name} = {text}" for name, text in self.held if not self._is_written(name)}
        return sorted(self.texts | held)

    def spelt(self, value: object, depth: int = 6) -> str:
        """Its text, or none if it is no plain data. The code that it holds is added to `parts`."""
        if type(value) in _CONSTANTS or isinstance(value, _SPELT_OUT):
            return repr(value)
        if isinstance(value, np.ndarray | np.generic) or type(value) is torch.Tensor:
            return self._array(value)
        self.parts.append(value)
        if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            return value.__name__
        texts = [self.spelt(x, depth - 1) for x in self._items(value)] if depth else []
        texts = sorted(texts) if isinstance(value, set | frozenset) else texts
        return type(value).__name__ * is_layer(value) + f"[{', '.join(texts)}]" * any(texts)

    def _array(self, value: Any) -> str:
        shape = list(value.shape)
        if isinstance(value, torch.Tensor):
            if value.requires_grad or value.is_meta or value.layout is not torch.strided:
                return str(shape)
            value = (value.float() if value.dtype is torch.bfloat16 else value).cpu()
        entries = np.asarray(value).flat[:: 1 + math.prod(shape) // _MANY]
        if entries.dtype.kind in "fc":
            # Among many numbers, another machine would round some otherwise. Not so their sum.
            weights = np.linspace(1, 2, len(entries))
            sums = [x @ weights for x in (np.abs(entries), entries.real > 0)]
            return f"{shape} {[f'{x:.5g}' for x in (entries if len(entries) <= _FEW else sums)]}"
        if entries.dtype.hasobject:
            return f"{shape} {self.spelt(entries.tolist(), 2)}"
        return f"{shape} {zlib.crc32(entries.tobytes())}"

    def _items(self, value: object) -> Iterable[object]:
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, dict | list | tuple | set | frozenset):
            return value.items() if isinstance(value, dict) else value
        if isinstance(value, torch.nn.Sequential | torch.nn.ModuleList):
            return value
        found = _fields(value) or {n: self._used(x) for n, x in self._arguments(value).items()}
        found = {name: x for name, x in found.items() if not self._is_written(f".{name}")}
        own = list(filter(self._is_the_users, bases := type(value).__mro__[:-1]))
        is_open = len(own) < len(bases)  # a library may call any of its methods
        if self.reflects or (is_open and not _fields(value)):
            return found.items()
        called = [name for x in own for name in vars(x) if is_open or name.startswith("__")]
        read = list({*self.mentioned, *called, *_OF_AN_OPTIMIZER} - {*_CONSTRUCTORS})
        for name in read:
            read += self.of_self.get(name, set()).difference(read)
        return [(name, x) for name, x in found.items() if name in read]

    def _arguments(self, value: object) -> dict[str, object]:
        """What it keeps under the names of its constructor's parameters, but for defaults."""
        found, kept = {}, attributes(value)
        for name, default in _parameters(type(value)) if kept else ():
            x = kept.get(key := name if name in kept else f"_{name}", default)
            is_default = x is default or (type(x) in _CONSTANTS and repr(x) == repr(default))
            if not (is_default or name in _FREE_ARGUMENTS) and self._counts(x, value):
                found[key] = x
        return found

    def _counts(self, argument: object, holder: object) -> bool:
        """Little does in a library's object, whose insides may change with its next release."""
        if self._is_the_users(type(holder)) or is_layer(holder):
            return True
        if isinstance(holder, LossModule):  # its numbers are in the state
            return isinstance(argument, bool | str)
        if not callable(argument) or isinstance(argument, type | torch.nn.Module):
            return False
        if hasattr(type(holder), "step"):  # a wrapper of an environment
            return self._is_the_users(getattr(argument, "func", argument))
        return isinstance(holder, torch.nn.Module)

    def _used(self, value: Any) -> Any:
        """Of a dict whose entries the code takes by name, those."""
        if type(value) is not dict or self.reflects:
            return value
        return {k: x for k, x in value.items() if k in self.strings | self.mentioned} or value

    def _is_written(self, name: str) -> bool:
        *holders, last = names = name.split(".")
        return not self.written.isdisjoint([*names, f".{last}"] if holders else names)

    def _is_the_users(self, code: Any) -> bool:
        module = getattr(code, "__name__" if inspect.ismodule(code) else "__module__", None)
        return owner_of(module) is Owner.USER and not is_dependency(module, self.package)

    def _read(self, part: object) -> None:
        if not isinstance(part, type | types.FunctionType):
            inner = ("func", "__wrapped__", "__func__", "fget")
            wraps = isinstance(part, _WRAPPERS)
            self.parts += [getattr(part, x, None) for x in inner] if wraps else [type(part)]
        elif self._is_the_users(part):
            self._class(part) if isinstance(part, type) else self._function(part)
        self.parts += part.children() if isinstance(part, torch.nn.Module) else ()
        is_call = isinstance(part, functools.partial | types.MethodType)
        if is_call or is_layer(part) or self._arguments(part):
            self._named(type(part).__name__, part)

    def _class(self, kind: type) -> None:
        self.parts += kind.__bases__
        fields = getattr(kind, "__dataclass_fields__", {})
        for name, value in vars(kind).items():
            # What `dataclass`, `enum` and `abc` add differs between versions of Python.
            is_added = name.startswith("_abc") or (
                name.endswith("__") and (fields or not callable(value))
            )
            is_added = is_added or (issubclass(kind, enum.Enum) and name.startswith("_"))
            if name not in fields and (not is_added or name in ("__post_init__", "__call__")):
                self._named(f"{kind.__name__}.{name}", value)
        for name, x in {} if kind in self.settings else fields.items():
            self._named(f"{kind.__name__}.{name}", (x.default, x.default_factory))

    def _function(self, function: types.FunctionType) -> None:
        if owner_of(function.__globals__.get("__name__")) is not Owner.USER:  # as `no_grad` gives
            self.parts.append(getattr(function, "__wrapped__", None))
            return
        self._source(function.__code__)
        names = names_in(function.__code__)
        self.reflects |= names.reflects
        for path in sorted(names.paths):
            label, value = [path[0]], function.__globals__.get(path[0], print)
            for name in path[1:]:
                is_module = type(value) is types.ModuleType
                if is_module and not self._is_the_users(value):
                    break  # a library may get this attribute only when it is first used
                if is_module or name in _fields(value):
                    label, value = [name] if is_module else [*label, name], vars(value).get(name)
            if type(value) is dict and label[-1] not in names.whole:  # it may hold `steps` too
                value = {key: x for key, x in value.items() if key in names.keys}
            self._named(".".join(label), value)
        for name, x in inspect.signature(function, follow_wrapped=False).parameters.items():
            if x.default is not x.empty:
                self._named(name, x.default)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            self._named(name, self._used(contents(cell).get("cell_contents")))
        for name in names.imports:  # these may not have been imported yet
            if file := _own_file(name, function.__globals__.get("__package__")):
                self.texts.add(text_of(ast.parse(file.read_bytes())))

    def _named(self, name: str, value: object) -> None:
        if text := self.spelt(value):
            self.held.append((name, text))

    def _source(self, code: types.CodeType) -> None:
        if (tree := definition(code)) is None:
            self.texts.add(bytecode(code))
            self.written.update(() if _CHANGERS.isdisjoint(code.co_names) else code.co_names)
            self.mentioned.update(code.co_names)
            self.strings.update(x for x in code.co_consts if type(x) is str)
            return
        self.texts.add(text_of(tree))
        constructs = code.co_name in _CONSTRUCTORS
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                (self.mentioned if "getattr" in code.co_names else self.strings).add(node.value)
            if isinstance(node, ast.Attribute):
                is_own = getattr(node.value, "id", "") == "self"
                known = self.of_self.setdefault(code.co_name, set()) if is_own else self.mentioned
                known.add(node.attr)
                if not isinstance(node.ctx, ast.Load):
                    self.written.update(() if is_own and constructs else [f".{node.attr}"])
                    continue
            self.written.update(node.names if isinstance(node, ast.Nonlocal) else _changed_by(node))


def is_layer(value: object) -> bool:
    """One of torch's that no weight gives away, such as an activation."""
    if not (isinstance(value, torch.nn.Module) and value.__module__.startswith("torch.nn.modules")):
        return False
    return not ([*value.children()] or value.state_dict() or "container" in value.__module__)


def _parameters(kind: type) -> list[tuple[str, object]]:
    """Of its constructor and those of its bases, with their defaults, and their other names."""
    found: dict[str, object] = {}
    for base in reversed(kind.__mro__):
        if inspect.isfunction(init := vars(base).get("__init__")):
            given = {name: x.default for name, x in inspect.signature(init).parameters.items()}
            is_users = owner_of_class(base) is Owner.USER
            found |= dict.fromkeys(_renamed(init, given.keys()) if is_users else ()) | given
    return sorted(found.items())


def _renamed(init: types.FunctionType, parameters: Iterable[str]) -> Iterator[str]:
    """As in `self.friction = 1 - drag`. What a call gives may be random, so it is left out."""
    given = {*parameters} - {"self", *_FREE_ARGUMENTS}
    for node in assignments(init):
        parts = list(ast.walk(node.value))
        is_plain = not any(isinstance(x, ast.Call) for x in parts)
        if is_plain and any(getattr(x, "id", None) in given for x in parts):
            yield from (x.attr for x in ast.walk(node) if _is_set(x))


def _is_set(node: ast.AST) -> TypeGuard[ast.Attribute]:
    return isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)


def _fields(value: object) -> dict[str, object]:
    is_record = isinstance(value, types.SimpleNamespace | argparse.Namespace) or (
        is_dataclass(value) and not isinstance(value, type)
    )
    return getattr(value, "__dict__", {}) if is_record else {}


def _changed_by(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Global):
        yield from node.names
    elif isinstance(node, ast.Attribute | ast.Subscript) and (
        not isinstance(node.ctx, ast.Load) or getattr(node, "attr", "") in _CHANGERS
    ):
        holder = node.value
        while isinstance(holder, ast.Subscript):
            holder = holder.value
        yield getattr(holder, "id", getattr(holder, "attr", ""))


def _own_file(module: str, package: str | None) -> Path | None:
    """Unless it is installed. Only packages of the user's are imported to find it."""
    with contextlib.suppress(ImportError, ValueError, AttributeError):
        name = importlib.util.resolve_name(module, package)
        top = importlib.util.find_spec(name.partition(".")[0])
        if top and top.name not in (*sys.stdlib_module_names, "trl_agents", "__main__"):
            place = top.origin or next(iter(top.submodule_search_locations or ()), "")
            spec = None if place.startswith(INSTALLED) else importlib.util.find_spec(name)
            return (
                Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None
            )
    return None
