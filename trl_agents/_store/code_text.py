"""The functions, classes and plain values that the user's code reaches, as text without layout."""

import argparse
import ast
import contextlib
import enum
import functools
import importlib.util
import inspect
import math
import re
import sys
import textwrap
import types
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path

import numpy as np
import torch

from trl_agents._python_state.code_names import Owner, is_dependency, names_in, owner_of
from trl_agents._python_state.holders import contents
from trl_agents._python_state.imported_state import INSTALLED
from trl_agents._recipe.recipe import Recipe

_CONSTANTS = (bool, int, float, str, bytes, types.NoneType)
_WRAPPERS = (
    *(Recipe, functools.partial, type(functools.cache(print)), functools.cached_property),
    *(types.MethodType, property, staticmethod, classmethod),
)
_CHANGERS = {
    *("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop", "clear"),
    *("popitem", "remove", "discard", "add_", "copy_", "fill_", "fill", "mul_", "sub_", "zero_"),
}


def texts_of(parts: list[object], package: str, settings: Sequence[type]) -> list[str]:
    """Installed code counts only if it is of this `package`. The defaults of `settings` don't."""
    walk, seen = _Walk(package, settings, list(parts)), set[int]()
    for part in walk.parts:  # which also keeps each alive
        if id(part) not in seen:
            seen.add(id(part))
            walk.read(part)
    held = {f"{name} = {x}" for name, x in walk.held if walk.written.isdisjoint(name.split("."))}
    return sorted(walk.texts | held)


@dataclass
class _Walk:
    """What has been found so far.

    Attributes:
        held: Names with their values, which count unless the code changes them as it runs.
        written: The names that it does change, such as those of a cache or a log.
    """

    package: str
    settings: Sequence[type]
    parts: list[object]
    texts: set[str] = field(default_factory=set)
    held: list[tuple[str, str]] = field(default_factory=list)
    written: set[str] = field(default_factory=set)

    def read(self, part: object) -> None:
        if not isinstance(part, type | types.FunctionType):
            inner = ("func", "__wrapped__", "__func__", "fget")
            wraps = isinstance(part, _WRAPPERS)
            self.parts += [getattr(part, x, None) for x in inner] if wraps else [type(part)]
        elif owner_of(part.__module__) is not Owner.USER:
            return
        elif not is_dependency(part.__module__, self.package):
            self._class(part) if isinstance(part, type) else self._function(part)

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
        self._source(function)
        names = names_in(function.__code__)
        for path in sorted(names.paths):
            label, value = [path[0]], function.__globals__.get(path[0], print)
            for name in path[1:]:
                if (is_module := type(value) is types.ModuleType) or name in _fields(value):
                    label, value = [name] if is_module else [*label, name], vars(value).get(name)
            if type(value) is dict and label[-1] not in names.whole:  # it may hold `steps` too
                value = {key: x for key, x in value.items() if key in names.keys}
            self._named(".".join(label), value)
        for name, x in inspect.signature(function, follow_wrapped=False).parameters.items():
            if x.default is not x.empty:
                self._named(name, x.default)
        cells = (contents(cell).get("cell_contents") for cell in function.__closure__ or ())
        self.parts += (x for x in cells if isinstance(x, type | types.FunctionType))
        for name in names.imports:  # these may not have been imported yet
            if file := _own_file(name, function.__globals__.get("__package__")):
                self.texts.add(_plain(ast.parse(file.read_bytes())))

    def _named(self, name: str, value: object) -> None:
        if text := spelt(value, self.parts):
            self.held.append((name, text))

    def _source(self, function: types.FunctionType) -> None:
        try:
            text = textwrap.dedent(inspect.getsource(function.__code__))
            tree = ast.parse(text)
        except OSError:  # it was typed at a prompt
            code = function.__code__
            self.texts.add(
                str([code.co_names, [x for x in code.co_consts if type(x) in _CONSTANTS]])
            )
            self.written.update(() if _CHANGERS.isdisjoint(code.co_names) else code.co_names)
        except SyntaxError:  # a lambda, amid other code
            self.texts.add("".join(text.split()))
            self.written.update(re.findall(rf"(\w+)\.(?:{'|'.join(_CHANGERS)})\(", text))
        else:
            self.texts.add(_plain(tree))
            self.written.update(_written(tree))


def spelt(value: object, parts: list[object], depth: int = 6) -> str:
    """Its text, or none if it is no plain data. The code that it holds is added to `parts`."""
    if type(value) in _CONSTANTS or isinstance(value, enum.Enum):
        return repr(value)
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        parts.append(value)
        return value.__name__
    if isinstance(value, np.ndarray | np.generic) or type(value) is torch.Tensor:
        # Rounded, as another machine may compute another last digit.
        few = math.prod(value.shape) <= 1_000 and not getattr(value, "requires_grad", False)
        numbers = value.flatten().tolist() if few else [*value.shape]
        return str([f"{x:.5g}" if isinstance(x, int | float) else "" for x in numbers])
    parts.append(value)
    items: Iterable[object] = _fields(value).items()
    if isinstance(value, functools.partial):
        items = value.args, value.keywords
    elif isinstance(value, dict | list | tuple | set | frozenset):
        items = value.items() if isinstance(value, dict) else value
    texts = [spelt(x, parts, depth - 1) for x in items] if depth else []
    texts = sorted(texts) if isinstance(value, set | frozenset) else texts
    return f"[{', '.join(texts)}]" if any(texts) else ""


def _fields(value: object) -> dict[str, object]:
    is_record = isinstance(value, types.SimpleNamespace | argparse.Namespace) or (
        is_dataclass(value) and not isinstance(value, type)
    )
    return getattr(value, "__dict__", {}) if is_record else {}


def _written(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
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


def _plain(tree: ast.AST) -> str:
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.FunctionDef | ast.ClassDef) and ast.get_docstring(
            node
        ):
            del node.body[0]
    return "".join(ast.unparse(tree).split())
