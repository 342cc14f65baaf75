"""Keeps traced graphs for later processes, where all that they depend on is known.

A program of the user's can change what a step does in ways that nobody can list, so its steps are
traced every time. A command that runs only shipped code depends on its settings, the files of its
modules and its environment variables.
"""

import contextlib
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from trl_agents._base import processes
from trl_agents._transforms import cache, graph_files, tracing

T = TypeVar("T")
Stamps = dict[str, tuple[int, ...] | None]

_FACTS: ContextVar[object] = ContextVar("facts", default=None)
# These differ from one terminal or job to the next. Any other variable might be read by a library.
_IDLE = re.compile(
    r"_|(OLD)?PWD|SHLVL|COLUMNS|LINES|DISPLAY|WINDOWID|TMPDIR|"
    r"(TERM|TMUX|SSH_|SLURM_|PBS_|XDG_SESSION_|VSCODE_).*"
)
_AT_THE_START = dict(os.environ)  # compiling sets a few more
_CLOCKS_AGREE = 2  # seconds, between the start of a process and the times of files


@contextlib.contextmanager
def determined_by(facts: object) -> Iterator[None]:
    """A promise that only these and the code decide what is traced meanwhile. None makes none."""
    token = _FACTS.set(facts)
    try:
        yield
    finally:
        _FACTS.reset(token)


def traced(name: object, trace: Callable[[], tuple[tracing.Graph, T]]) -> tuple[tracing.Graph, T]:
    """What `trace` gives. `name` tells it from the others under the same promise."""
    if _FACTS.get() is None:
        return trace()
    entry = cache.Entry(cache.folder() / f"t{cache.hashed((_FACTS.get(), name))}")
    file = entry.path / "trace.pickle"
    with entry.locked():
        kept = file.read_bytes() if entry.is_sound() else None
    if kept is not None:
        stamps, variables, contents, rest = pickle.loads(kept)
        is_current = _files() <= stamps.keys() and stamps == _stamps(stamps.keys())
        if is_current and _are_older(stamps) and variables == _variables():
            return graph_files.loads(contents), rest

    graph, rest = trace()
    if _are_older(stamps := _stamps(_files())):
        with entry.locked():
            file.write_bytes(pickle.dumps((stamps, _variables(), graph_files.dumps(graph), rest)))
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
    return cache.hashed(sorted(x for x in _AT_THE_START.items() if not _IDLE.fullmatch(x[0])))
