"""Names for the parts of a computation, such as the phases of an update."""

from contextlib import AbstractContextManager
from contextvars import ContextVar

from trl_agents._torch.context import assigned

_CURRENT = ContextVar("part", default="")


def part(name: str) -> AbstractContextManager[None]:
    """What is computed meanwhile goes by this name in messages."""
    return assigned(_CURRENT, name)


def current_part() -> str:
    """The innermost one, or "" outside all."""
    return _CURRENT.get()
