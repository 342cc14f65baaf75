"""Choosing among the eager, traced and compiled ways to run a function."""

import typing
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Literal, TypeVar

from trl_agents._base.errors import InputError, notify, suggestion
from trl_agents._base.versions import MovedNameError, naming_untested_torch
from trl_agents._jit.compile.compiling import CompileError
from trl_agents._jit.trace.graphs import TraceError
from trl_agents._torch.context import assigned

T = TypeVar("T")

Backend = Literal["auto", "eager", "traced", "compiled"]

_CURRENT: ContextVar[Backend] = ContextVar("backend", default="traced")


def check(backend: str) -> None:
    if backend not in (known := typing.get_args(Backend)):
        raise InputError(f"Unknown backend '{backend}'. {suggestion(backend, known)}")


@naming_untested_torch()
def build(backend: Backend, plan: Callable[[bool], T]) -> tuple[T | None, Backend]:
    """`plan(compiled)`, or None for "eager", and the backend which that is.

    "auto" takes the fastest that works, and tells the user why if that isn't the compiled one.
    """
    if backend == "auto":
        try:
            return plan(True), "compiled"
        except (TraceError, CompileError, MovedNameError) as error:
            backend = "eager" if isinstance(error, TraceError) else "traced"
            notify(f"{error} Using the {backend} backend, which is slower.")
    return (None if backend == "eager" else plan(backend == "compiled")), backend


def current_backend() -> Backend:
    """The backend for a loop that is called now: that of the `jit` around it, if there is one."""
    return _CURRENT.get()


def using_backend(backend: Backend) -> AbstractContextManager[None]:
    return assigned(_CURRENT, backend)
