"""What modules hold besides their weights, such as specs and caches, and putting that back."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from operator import is_not
from types import SimpleNamespace
from typing import Any, NamedTuple

from tensordict import TensorDictBase
from torch import Tensor, nn

from trl_agents._python_state.reach import OF_EVERY_MODULE

_LIBRARIES = ("torch", "torchrl", "tensordict")
# What the libraries' code sets in a call, even on a class of the user's.
_SET_BY_LIBRARIES = ("training", "_in_keys", "_out_keys", "_vmap_randomness", "_tensor_keys")
_DEEPEST, _WIDEST = 8, 1_000  # beyond these it is data, and too slow to go through


def is_of_library(value: object) -> bool:
    """Whether its class is one of torch, TorchRL or tensordict, and no subclass of the user's."""
    return type(value).__module__.partition(".")[0] in _LIBRARIES


class Stateful(NamedTuple):
    """The objects that a call may change. A library's module is in the first two."""

    modules: list[nn.Module]
    of_libraries: list[object]
    of_the_user: list[nn.Module]


def stateful_objects(modules: Sequence[nn.Module]) -> Stateful:
    """The modules, and the libraries' objects in them, at any depth."""
    seen = {id(module) for module in modules}
    parts = (x for module in modules for part in _parts(module) for x in _walk(part, seen, 1))
    inner = [x for x in parts if isinstance(x, nn.Module) or (is_of_library(x) and _is_mutable(x))]
    everything = [*modules, *inner]
    return Stateful(
        [x for x in everything if isinstance(x, nn.Module)],
        [x for x in everything if is_of_library(x) and not isinstance(x, dict | list)],
        [x for x in everything if isinstance(x, nn.Module) and not is_of_library(x)],
    )


@contextlib.contextmanager
def restored(objects: Stateful) -> Iterator[None]:
    """Undo what a call does to `stateful_objects`, but for the user's own attributes."""
    modules = objects.modules
    tables: list[Any] = [table for m in modules for table in (m._parameters, m._buffers)]
    tables += map(vars, objects.of_libraries)
    whole = [(table, table.copy()) for table in tables if table]
    empty = [table for table in tables if not table]
    partly = [(x, vars(x).copy()) for x in objects.of_the_user]
    for module in modules:
        if "_cache" in vars(module):  # a loss caches views of whichever weights it saw last
            vars(module)["_cache"] = {}
    try:
        yield
    finally:
        for table in filter(None, empty):
            table.clear()
        for table, before in whole:
            if any(map(is_not, table.values(), before.values())) or [*table] != [*before]:
                table.clear()
                table.update(before)
        for module, before in partly:
            _restore_partly(module, before)


def _restore_partly(module: nn.Module, before: dict[str, object]) -> None:
    now = vars(module)
    now.update(before | now)  # a lazy value may have given way to a buffer
    ours = {*module._parameters, *module._buffers, *module._modules, "_cache", *_SET_BY_LIBRARIES}
    for name in ours & now.keys():
        if name in before:
            now[name] = before[name]
        else:
            del now[name]


def _walk(value: object, seen: set[int], depth: int) -> Iterator[object]:
    if id(value) not in seen and depth <= _DEEPEST:
        seen.add(id(value))
        yield value
        for part in _parts(value):
            yield from _walk(part, seen, depth + 1)


def _parts(value: object) -> list[object]:
    if isinstance(value, nn.Module):
        own = vars(value) | value._modules
        return [x for name, x in own.items() if name not in OF_EVERY_MODULE]
    if not (isinstance(value, tuple) or _is_mutable(value)):
        return []
    contents: Any = value if isinstance(value, dict | list | tuple) else vars(value)
    if len(contents) > _WIDEST:
        return []
    return list(contents.values() if isinstance(contents, dict) else contents)


def _is_mutable(value: object) -> bool:
    if isinstance(value, dict | list):
        return len(value) <= _WIDEST
    if isinstance(value, Tensor | TensorDictBase | type) or not hasattr(value, "__dict__"):
        return False
    if isinstance(value, nn.Module | SimpleNamespace):
        return True
    # A logger has caches that are nobody's business, and so has an agent that serves as a teacher.
    package = type(value).__module__.partition(".")[0]
    return package != "trl_agents" and package not in sys.stdlib_module_names
