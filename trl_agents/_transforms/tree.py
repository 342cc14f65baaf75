"""Nests of tensors: TensorDicts, dicts, lists and tuples, with other values held as they are."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from tensordict import TensorDict, TensorDictBase, is_non_tensor
from torch import Tensor

T = TypeVar("T")
Path = tuple[str, ...]
Nest = dict[str, Any]  # of tensors, or of more such dicts


class Structure(NamedTuple):
    """A nest without its tensors. Unlike torch's own, it is hashable for TensorDicts too."""

    kind: type
    detail: Hashable = None
    names: tuple[Any, ...] = ()
    children: tuple["Structure", ...] | None = None


_LEAF = Structure(Tensor)


def flatten(nest: Any) -> tuple[list[Tensor], Structure]:
    leaves: list[Tensor] = []

    def visit(node: Any) -> Structure:
        if isinstance(node, Tensor):
            leaves.append(node)
            return _LEAF
        if isinstance(node, TensorDictBase):
            entries = {name: value for name, value in node.items() if not is_non_tensor(value)}
            names = tuple(sorted(entries))
            children = tuple(visit(entries[name]) for name in names)
            return Structure(TensorDict, node.batch_size, names, children)
        if isinstance(node, dict):
            return Structure(dict, None, tuple(node), tuple(map(visit, node.values())))
        if isinstance(node, list | tuple):
            return Structure(type(node), children=tuple(map(visit, node)))
        return Structure(type(node), node)

    return leaves, visit(nest)


def unflatten(leaves: Iterable[Tensor], structure: Structure) -> Any:
    return _build(iter(leaves), structure)


def _build(leaves: Iterator[Tensor], structure: Structure) -> Any:
    kind: Any
    kind, detail, names, children = structure
    if children is None:
        return next(leaves) if kind is Tensor else detail
    values = [_build(leaves, child) for child in children]
    if kind is TensorDict:
        return kind._new_unsafe(dict(zip(names, values, strict=True)), batch_size=detail)
    if kind is dict:
        return dict(zip(names, values, strict=True))
    return kind(*values) if hasattr(kind, "_fields") else kind(values)


def map_leaves(function: Callable[..., Tensor], first: T, *others: T) -> T:
    """Apply `function` to the matching leaves of nested dicts."""
    if isinstance(first, dict):
        return {  # type: ignore[return-value]
            name: map_leaves(function, value, *(other[name] for other in others))  # type: ignore[index]
            for name, value in first.items()
        }
    return function(first, *others)  # type: ignore[return-value]


def by_path(nest: Mapping[str, Any], prefix: Path = ()) -> dict[Path, Tensor]:
    """The leaves of nested dicts or TensorDicts, in sorted order."""
    leaves = {}
    for name, value in sorted(nest.items()):
        path = (*prefix, name)
        leaves.update({path: value} if isinstance(value, Tensor) else by_path(value, path))
    return leaves


def from_paths(leaves: Iterable[tuple[Path, T]]) -> dict[str, Any]:
    """Nested dicts from paths and their leaves."""
    nest: dict[str, Any] = {}
    for path, leaf in leaves:
        parent = nest
        for name in path[:-1]:
            parent = parent.setdefault(name, {})
        parent[path[-1]] = leaf
    return nest
