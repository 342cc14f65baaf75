"""Nests of tensors: TensorDicts, dicts, lists, tuples and dataclasses. Other values are kept."""

import dataclasses
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from numbers import Number
from pathlib import PurePath
from types import NoneType
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np
import torch
from tensordict import (
    NonTensorData,
    TensorDict,
    TensorDictBase,
    is_non_tensor,
    is_tensorclass,
    unravel_key,
)
from torch import Tensor

from trl_agents._base.errors import InputError

T = TypeVar("T")
Path = tuple[str, ...]
Nest = dict[str, Any]  # of tensors, or of more such dicts


class Structure(NamedTuple):
    """A nest without its tensors. Unlike torch's own, it is hashable for TensorDicts too."""

    kind: Any
    detail: Any = None  # a TensorDict's batch size, or a constant
    names: tuple[Hashable, ...] = ()
    children: tuple["Structure", ...] | None = None

    def ends(self, prefix: Path = ()) -> Iterator[tuple[Path, "Structure"]]:
        """Its tensors and its constants, each with where it lies."""
        if self.children is None:
            yield prefix, self
            return
        for name, child in zip(self.names or range(len(self.children)), self.children, strict=True):
            yield from child.ends((*prefix, str(name)))

    def paths(self) -> list[Path]:
        return [path for path, end in self.ends() if end.kind is Tensor]

    def constants(self) -> dict[Path, object]:
        return {path: end.detail for path, end in self.ends() if end.kind is not Tensor}

    def first_object(self, given: "Structure | None" = None) -> str | None:
        """Words for a constant that may hold tensors, or change. What was `given` doesn't count."""
        known = {id(x) for x in (given.constants().values() if given else ()) if x is not _UNREAD}
        for path, value in self.constants().items():
            if value is _UNREAD:
                return f"the entry{label(path)}, which is neither a tensor nor one text: exclude it"
            if not (id(value) in known or _is_plain(value)):
                return f"a {type(value).__name__}{label(path)}"
        return None

    def resized(self, change: Callable[[tuple[int, ...]], Sequence[int]]) -> "Structure":
        """The same, with another batch size for each TensorDict."""
        if self.children is None:
            return self
        detail = torch.Size(change(self.detail)) if self.kind is TensorDict else self.detail
        children = tuple(child.resized(change) for child in self.children)
        return self._replace(detail=detail, children=children)


class Layout(NamedTuple):
    """A tensor without its values."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tensor.shape, tensor.dtype, tensor.device)


class _Unread:
    """Stands for a TensorDict's entry that a nest can't hold. Code may only ignore it."""

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("a TensorDict's entry that is neither a tensor nor one text is read")

    __eq__ = __bool__ = __str__ = __iter__ = __getitem__ = __float__ = __index__ = _refuse
    __hash__ = object.__hash__


ADVICE = "Keep tensors in dicts, tuples, lists, dataclasses or TensorDicts."
_LEAF, _UNREAD = Structure(Tensor), _Unread()
_PLAIN = (
    *(NoneType, Number, np.generic, str, bytes, Enum, range, slice, PurePath, type),
    *(torch.dtype, torch.device),
)
_NUMBERS = (bool, int, float, np.number, np.bool_, np.ndarray)


def flatten(nest: object, numbers: bool = False) -> tuple[list[Tensor], Structure]:
    """The tensors of `nest`. With `numbers`, Python's and NumPy's become tensors too."""
    leaves: list[Tensor] = []

    def branch(kind: type, entries: Mapping[Any, object], detail: object = None) -> Structure:
        return Structure(kind, detail, tuple(entries), tuple(map(visit, entries.values())))

    def visit(node: Any) -> Structure:
        if isinstance(node, Tensor) or (numbers and isinstance(node, _NUMBERS)):
            leaves.append(node if isinstance(node, Tensor) else torch.tensor(node))
            return _LEAF
        if type(node) is dict:  # before the slow checks
            return branch(dict, node)
        if isinstance(node, TensorDictBase):
            if is_non_tensor(node):  # a value for each row, which would be new in every batch
                return Structure(NonTensorData, _UNREAD)
            return branch(TensorDict, dict(sorted(node.items())), node.batch_size)
        if isinstance(node, NonTensorData):
            return Structure(NonTensorData, node.data if isinstance(node.data, _PLAIN) else _UNREAD)
        if isinstance(node, dict):
            return branch(dict, node)
        if isinstance(node, list | tuple):
            names = getattr(node, "_fields", ())
            return Structure(type(node), None, names, tuple(map(visit, node)))
        if dataclasses.is_dataclass(node) and not isinstance(node, type):
            before, found = len(leaves), branch(type(node), _attributes(node))
            if len(leaves) > before:
                return found
        return Structure(type(node), node)

    return leaves, visit(nest)


def _is_plain(value: object) -> bool:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return flatten(_attributes(value))[1].first_object() is None
    return isinstance(value, _PLAIN)


def _attributes(instance: Any) -> dict[str, object]:
    if is_tensorclass(instance):
        return {"fields": instance._tensordict}
    fields = {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
    return fields | getattr(instance, "__dict__", {})


def unflatten(leaves: Iterable[Tensor], structure: Structure) -> Any:
    return _build(iter(leaves), structure)


def _build(leaves: Iterator[Tensor], structure: Structure) -> object:
    kind, detail, names, children = structure
    if children is None:
        return next(leaves) if kind is Tensor else detail
    values = [_build(leaves, child) for child in children]
    if kind is TensorDict:
        pairs = zip(children, values, strict=True)
        values = [
            NonTensorData(x, batch_size=detail) if end.kind is NonTensorData else x
            for end, x in pairs
        ]
        return kind._new_unsafe(dict(zip(names, values, strict=True)), batch_size=detail)
    if kind is dict:
        return dict(zip(names, values, strict=True))
    if issubclass(kind, list | tuple):
        return kind(*values) if hasattr(kind, "_fields") else kind(values)
    if is_tensorclass(kind):
        return kind._from_tensordict(*values)
    instance = object.__new__(kind)  # its __init__ has done its work, and it may be frozen
    for name, value in zip(names, values, strict=True):
        object.__setattr__(instance, str(name), value)
    return instance


class Template:
    """The structure, shapes and types that a nest must keep from one step to the next."""

    def __init__(self, leaves: Sequence[Tensor], structure: Structure, noun: str) -> None:
        self.layouts = dict(zip(structure.paths(), map(Layout.of, leaves), strict=True))
        self._constants, self._noun = structure.constants(), noun

    def leaves_of(self, nest: object, untyped: Container[Path] = ()) -> list[Tensor]:
        """Its leaves, in the template's order. Those at `untyped` may have any type."""
        leaves, structure = flatten(nest, numbers=True)
        found, constants = dict(zip(structure.paths(), leaves, strict=True)), structure.constants()
        if missing := sorted(self.layouts.keys() - found.keys()):
            self._refuse("structure", missing[0], "a tensor", "none")
        if added := sorted(found.keys() - self.layouts.keys()):
            self._refuse("structure", added[0], "no tensor", "one")
        for path, (shape, dtype, _) in self.layouts.items():
            if found[path].shape != shape:
                self._refuse("shape", path, list(shape), list(found[path].shape))
            if found[path].dtype != dtype and path not in untyped:
                self._refuse("type", path, dtype, found[path].dtype)
        for path, value in self._constants.items():
            if (now := constants.get(path)) is not value and now != value:
                raise InputError(
                    f"{self._noun} has a {type(value).__name__}{label(path)} that changes. Only "
                    "tensors can, in dicts, tuples, lists, dataclasses and TensorDicts."
                )
        return [found[path] for path in self.layouts]

    def _refuse(self, what: str, path: Path, before: object, after: object) -> NoReturn:
        raise InputError(
            f"{self._noun} must keep its {what}{label(path)}, but goes from {before} to {after}."
        )


def label(path: Path) -> str:
    return f" at '{'.'.join(path)}'" if path else ""


def map_leaves(function: Callable[..., Tensor], first: T, *others: T) -> T:
    """Apply `function` to the matching leaves of nested dicts."""
    if isinstance(first, dict):
        return {  # type: ignore[return-value]
            name: map_leaves(function, value, *(other[name] for other in others))  # type: ignore[index]
            for name, value in first.items()
        }
    return function(first, *others)  # type: ignore[return-value]


def by_path(nest: Nest | TensorDictBase, prefix: Path = ()) -> dict[Path, Tensor]:
    """The leaves of nested dicts or TensorDicts, in sorted order."""
    leaves: dict[Path, Tensor] = {}
    for name, value in sorted(nest.items()):
        path = (*prefix, name)
        leaves.update({path: value} if isinstance(value, Tensor) else by_path(value, path))
    return leaves


def from_paths(leaves: Iterable[tuple[Path, object]]) -> Nest:
    """Nested dicts from paths and their leaves."""
    nest: Nest = {}
    for path, leaf in leaves:
        parent = nest
        for name in path[:-1]:
            parent = parent.setdefault(name, {})
        parent[path[-1]] = leaf
    return nest


def as_nest(data: Nest | TensorDictBase) -> Nest:
    """New nested dicts of the same tensors."""
    nest: Nest = {}
    for name, value in sorted(data.items()):
        if isinstance(value, Tensor):
            nest[name] = value
        elif inner := as_nest(value):
            nest[name] = inner
    return nest


def as_tensordict(nest: Nest, batch_size: Sequence[int] = ()) -> TensorDict:
    """Of entries that are known to fit. TensorDict's own checks take longer than a small layer."""
    size = torch.Size(batch_size)
    entries = {n: as_tensordict(x, size) if type(x) is dict else x for n, x in nest.items()}
    return TensorDict._new_unsafe(entries, batch_size=size, nested=False)


def size_in_bytes(nest: Nest | TensorDictBase) -> int:
    return sum(leaf.numel() * leaf.element_size() for leaf in by_path(nest).values())


def first_row(nest: Nest) -> Nest:
    return map_leaves(lambda leaf: leaf[0], nest)


def equal(first: object, second: object) -> bool:
    """Whether two nests of one structure hold the same numbers. NaN equals NaN."""
    pairs = zip(flatten(first)[0], flatten(second)[0], strict=True)
    return all(((a == b) | (a.isnan() & b.isnan())).all() for a, b in pairs)


def path_of(key: object) -> Path:
    """A TensorDict's key, which may be text or nested tuples."""
    found = unravel_key(key)
    return (found,) if isinstance(found, str) else found
