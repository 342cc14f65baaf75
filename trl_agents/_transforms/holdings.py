"""What modules hold besides their weights, such as specs and caches: put back, or described."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor, nn

from trl_agents._transforms import tracing, tree

_LIBRARIES = ("torch", "torchrl", "tensordict")
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}
# What the libraries' code sets in a call, even on a class of the user's.
_SET_BY_LIBRARIES = ("training", "_in_keys", "_out_keys", "_vmap_randomness", "_tensor_keys")
_DEEPEST, _WIDEST = 8, 1_000  # beyond these it is data, and too slow to go through


def is_of_library(value: object) -> bool:
    """Whether its class is one of torch, TorchRL or tensordict, and no subclass of the user's."""
    return type(value).__module__.partition(".")[0] in _LIBRARIES


def holders(modules: Sequence[nn.Module]) -> list[object]:
    """The modules, and the dicts, lists and other objects in them, at any depth."""
    found = {id(x): x for _, x in _reachable(modules) if _is_mutable(x)}
    return list(found.values())


@contextlib.contextmanager
def restored(objects: list[object]) -> Iterator[None]:
    """Undo what a call does to these `holders`.

    What the user's code keeps in its own objects is its own business, unless a trace leaked in.
    """
    modules = [x for x in objects if isinstance(x, nn.Module)]
    tables: list[Any] = [table for m in modules for table in (m._parameters, m._buffers)]
    tables += [vars(x) for x in objects if is_of_library(x) and not isinstance(x, dict | list)]
    whole = [(table, table.copy()) for table in tables]
    partly = [(x, _contents(x).copy()) for x in objects if not is_of_library(x)]
    for module in modules:
        if "_cache" in vars(module):  # a loss caches views of whichever weights it saw last
            vars(module)["_cache"] = {}
    try:
        yield
    finally:
        for table, before in whole:
            if list(table) != list(before) or any(x is not table[n] for n, x in before.items()):
                table.clear()
                table.update(before)
        traced = tracing.in_trace()
        for holder, before in reversed(partly):  # the innermost first
            _mend(holder, before, traced)


def description(modules: Sequence[nn.Module]) -> dict[tuple[int, str], object]:
    """Every value that they hold, by its place, in a form that `==` compares."""
    found: dict[tuple[int, str], object] = {}
    for place, value in _reachable(modules):
        if tracing.is_stand_in(value):
            found[place] = "a tensor of a trace"
        elif isinstance(value, Tensor):
            found[place] = _fingerprint(value)
        elif isinstance(value, int | float | str | None):
            found[place] = repr(value)
        else:
            found[place] = type(value), len(value) if isinstance(value, list | dict) else None
    return found


def _mend(holder: object, before: Any, traced: bool) -> None:
    now = _contents(holder)
    if isinstance(now, list):
        if traced and _has_stand_in(now):
            now[:] = before
        return
    ours: set[str] = set()
    if isinstance(holder, nn.Module):
        ours = {*holder._parameters, *holder._buffers, *holder._modules, "_cache"}
        ours.update(_SET_BY_LIBRARIES)
        now.update(before | now)  # a lazy value may have given way to a buffer
    for name, value in list(now.items()):
        if name in ours or (traced and value is not before.get(name) and _has_stand_in(value)):
            if name in before:
                now[name] = before[name]
            else:
                del now[name]


def _has_stand_in(value: object) -> bool:
    return any(tracing.is_stand_in(x) for _, x in _walk("", value, set(), 0))


def _reachable(modules: Sequence[nn.Module]) -> Iterator[tuple[tuple[int, str], object]]:
    seen = {id(module) for module in modules}
    for number, module in enumerate(modules):
        seen.remove(id(module))
        for label, value in _walk(type(module).__name__, module, seen, 0):
            yield (number, label), value


def _walk(label: str, value: object, seen: set[int], depth: int) -> Iterator[tuple[str, object]]:
    yield label, value
    if id(value) in seen or depth > _DEEPEST:
        return
    parts = _parts(value)
    if parts:
        seen.add(id(value))
    for name, part in parts:
        yield from _walk(f"{label}.{name}", part, seen, depth + 1)


def _parts(value: object) -> list[tuple[object, object]]:
    if isinstance(value, TensorDictBase):
        return [(".".join(path), leaf) for path, leaf in tree.by_path(value).items()]
    if isinstance(value, nn.Module):
        own = vars(value) | value._parameters | value._buffers | value._modules
        return [(name, x) for name, x in own.items() if name not in _OF_EVERY_MODULE]
    if not (isinstance(value, tuple) or _is_mutable(value)):
        return []
    contents = _contents(value)
    if len(contents) > _WIDEST:
        return []
    return list(contents.items() if isinstance(contents, dict) else enumerate(contents))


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


def _contents(value: object) -> Any:
    return value if isinstance(value, dict | list | tuple) else vars(value)


def _fingerprint(tensor: Tensor) -> object:
    numbers = b""
    if not tensor.is_meta and not tensor.is_sparse:
        numbers = tensor.detach().cpu().double().numpy().tobytes()
    return tensor.shape, tensor.dtype, tensor.requires_grad, hash(numbers)
