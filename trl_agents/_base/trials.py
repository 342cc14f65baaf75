"""Calls of the user's code that are no part of training, announced to whoever watches them.

A `print` writes to standard output, and so does pdb when it stops. So a trial is announced just
before its first output, or at its start if a debugger is attached. Otherwise it is silent.
"""

import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, TextIO

_DEBUGGERS = ("bdb", "pdb", "_pydev", "pydev", "debugpy")


class _Trial:
    def __init__(self, what: str) -> None:
        self.what, self.is_announced = what, False

    def announce(self) -> None:
        if not self.is_announced:
            self.is_announced = True
            _say(f"{self.what}. ta.is_trial() is true until that ends.")


_CURRENT: ContextVar[_Trial | None] = ContextVar("trial", default=None)


def is_trial() -> bool:
    """Whether the library is now only trying, tracing or repeating your code, and not training.

    Use it as the condition of a breakpoint or a `print`. What you compute must not depend on it.

    Example:
        >>> ta.is_trial()
        False
    """
    return _CURRENT.get() is not None


@contextlib.contextmanager
def trial(what: str) -> Iterator[None]:
    """`what` says what is being done. One inside another is a part of that."""
    if is_trial():
        yield
        return
    token, output = _CURRENT.set(current := _Trial(what)), sys.stdout
    sys.stdout = watched = output and _Watched(output)
    try:
        if _is_debugged():
            current.announce()
        yield
    finally:
        _CURRENT.reset(token)
        if sys.stdout is watched:
            sys.stdout = output
        if current.is_announced:
            _say("That trial has ended.")


class _Watched:
    """Stands in for standard output. To other threads, and after its trial, it is just that."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stream"), name)

    def write(self, text: str) -> int:
        if current := _CURRENT.get():
            current.announce()
        return self._stream.write(text)


def _is_debugged() -> bool:
    monitoring: Any = getattr(sys, "monitoring", None)  # from Python 3.12
    if monitoring and monitoring.get_tool(monitoring.DEBUGGER_ID):
        return True
    tracer = sys.gettrace()  # which may also be one that measures coverage
    return str(getattr(tracer, "__module__", "")).startswith(_DEBUGGERS)


def _say(text: str) -> None:
    if sys.stdout:  # so that the lines stay in order in one log
        sys.stdout.flush()
    print(f"trl-agents: {text}", file=sys.stderr, flush=True)
