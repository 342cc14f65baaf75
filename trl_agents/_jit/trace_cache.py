"""Keeps traced graphs for later processes, where all that they depend on is known.

A program of the user's can change what a step does in ways that nobody can list, so its steps are
traced every time. A command that runs only shipped code depends on its settings, the files of its
modules and its environment variables.
"""

import contextlib
import functools
import operator
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.utils.serialization  # unpickling would import it, and so outdate the next kept trace
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._pytree import tree_map_only

from trl_agents._base import processes
from trl_agents._jit.compile import cache
from trl_agents._jit.trace import graphs
from trl_agents._jit.trace.graphs import BODIES, is_loop
from trl_agents._torch.context import assigned
from trl_agents._torch.tree import Layout

T = TypeVar("T")
Stamps = dict[str, tuple[int, ...] | None]

_FACTS: ContextVar[object] = ContextVar("facts", default=None)
# These differ from one terminal or job to the next. Any other variable might be read by a library.
_IRRELEVANT = re.compile(
    r"_|(OLD)?PWD|SHLVL|COLUMNS|LINES|DISPLAY|WINDOWID|TMPDIR|"
    r"(TERM|TMUX|SSH_|SLURM_|PBS_|XDG_SESSION_|VSCODE_).*"
)
_AT_THE_START = dict(os.environ)  # compiling sets a few more
_CLOCKS_AGREE = 2  # seconds, between the start of a process and the times of files


def determined_by(facts: object) -> contextlib.AbstractContextManager[None]:
    """A promise that only these and the code decide what is traced meanwhile. None makes none."""
    return assigned(_FACTS, facts)


def traced(name: object, trace: Callable[[], tuple[graphs.Graph, T]]) -> tuple[graphs.Graph, T]:
    """What `trace` gives. `name` tells it from the others under the same promise."""
    if _FACTS.get() is None:
        return trace()
    entry = cache.Entry(cache.cache_folder() / f"t{cache.hashed((_FACTS.get(), name))}")
    file = entry.path / "trace.pickle"
    with entry.locked():
        kept = file.read_bytes() if entry.is_intact() else None
    if kept is not None:
        stamps, variables, contents, rest = pickle.loads(kept)
        is_current = _files() <= stamps.keys() and stamps == _stamps(stamps.keys())
        if is_current and _are_older(stamps) and variables == _variables():
            return loads(contents), rest

    graph, rest = trace()
    if _are_older(stamps := _stamps(_files())):
        with entry.locked():
            file.write_bytes(pickle.dumps((stamps, _variables(), dumps(graph), rest)))
            entry.seal([file])
    return graph, rest


def _are_older(stamps: Stamps) -> bool:
    """A file that changed since the start may differ from what was imported."""
    started = (processes.STARTED - _CLOCKS_AGREE) * 1e9
    return all(stamp is None or stamp[0] < started for stamp in stamps.values())


def _files() -> set[str]:
    # Not by `getattr`, which would wake a module that loads lazily.
    names = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    return {name for name in names if isinstance(name, str)}


def _stamps(files: Iterable[str]) -> Stamps:
    found: Stamps = dict.fromkeys(files)
    for file in found:
        with contextlib.suppress(OSError):
            facts = os.stat(file)
            found[file] = facts.st_ctime_ns, facts.st_mtime_ns, facts.st_size, facts.st_ino
    return found


def _variables() -> str:
    return cache.hashed(sorted(x for x in _AT_THE_START.items() if not _IRRELEVANT.fullmatch(x[0])))


def dumps(graph: graphs.Graph) -> bytes:
    bodies = {digest: _nodes(BODIES[digest]) for digest in _bodies(graph.module)}
    return pickle.dumps((_nodes(graph.module), bodies, graph.constants))


def loads(contents: bytes) -> graphs.Graph:
    """It unpickles, so it is only for the private cache."""
    main, bodies, constants = pickle.loads(contents)
    for digest, body in bodies.items():
        BODIES.setdefault(digest, _module(body))
    return graphs.Graph(_module(main), constants, tuple(map(Layout.of, constants)))


@dataclass(frozen=True)
class _Use:
    position: int


@dataclass(frozen=True)
class _Value:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def _bodies(module: fx.GraphModule) -> Iterator[str]:
    for digest in (str(node.args[0]) for node in module.graph.nodes if is_loop(node)):
        yield digest
        yield from _bodies(BODIES[digest])


def _nodes(module: fx.GraphModule) -> list[tuple[Any, ...]]:
    uses = {node: _Use(position) for position, node in enumerate(module.graph.nodes)}

    def value(x: Tensor) -> _Value:
        return _Value(tuple(x.shape), x.stride(), x.dtype, x.device)

    return [
        (
            node.op,
            node.target.name() if isinstance(node.target, torch._ops.OpOverload) else node.target,
            fx.node.map_arg((node.args, node.kwargs), uses.__getitem__),  # type: ignore[arg-type]
            tree_map_only(Tensor, value, node.meta.get("val")),
        )
        for node in uses
    ]


def _module(nodes: list[tuple[Any, ...]]) -> fx.GraphModule:
    graph, made = fx.Graph(), list[fx.Node]()
    for kind, target, arguments, value in nodes:
        if kind == "call_function" and isinstance(target, str):
            name = target.replace("::", ".") + ("" if "." in target else ".default")
            target = operator.attrgetter(name)(torch.ops)
        args, kwargs = fx.node.map_aggregate(
            arguments, lambda x: made[x.position] if isinstance(x, _Use) else x
        )
        made.append(graph.create_node(kind, target, args, kwargs))
        made[-1].meta["val"] = tree_map_only(_Value, _fake, value)
    return _LazyGraphModule({}, graph)


@functools.cache
def _fake(value: _Value) -> Tensor:
    with _mode():
        return torch.empty_strided(
            value.shape, value.strides, dtype=value.dtype, device=value.device
        )


_mode = functools.cache(FakeTensorMode)
