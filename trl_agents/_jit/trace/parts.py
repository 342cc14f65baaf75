"""Names for the parts of a computation, such as the phases of an update.

In a graph, a node marks where each begins. Large parts are compiled apart, so that an edit to one
leaves the machine code of the others in the cache.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import fx

from trl_agents._torch.context import assigned, in_trace

_CURRENT = ContextVar("part", default="")
_LIBRARY = torch.library.Library("trl_agents", "FRAGMENT")
_LIBRARY.define("part(str name) -> ()")
_LIBRARY.impl("part", lambda name: None, "CompositeExplicitAutograd")
torch.library.register_fake("trl_agents::part", lambda name: None, lib=_LIBRARY)
MARK = torch.ops.trl_agents.part.default


@contextlib.contextmanager
def part(name: str) -> Iterator[None]:
    """What is computed meanwhile goes by this name in messages."""
    with assigned(_CURRENT, name):
        mark()
        yield
    mark()


def current_part() -> str:
    """The innermost one, or "" outside all."""
    return _CURRENT.get()


def mark() -> None:
    if in_trace() and not torch.compiler.is_compiling():
        MARK(current_part())


def is_mark(node: fx.Node) -> bool:
    return node.target is MARK
