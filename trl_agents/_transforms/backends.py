"""Choosing among the eager, traced and compiled ways to run a function."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from trl_agents._base.errors import InputError, notify, suggestion
from trl_agents._transforms.compiling import CompileError
from trl_agents._transforms.tracing import TraceError

T = TypeVar("T")

BACKENDS = ("auto", "eager", "traced", "compiled")


def check(backend: str) -> None:
    if backend not in BACKENDS:
        raise InputError(f"Unknown backend '{backend}'. {suggestion(backend, BACKENDS)}")


def build(backend: str, builders: Mapping[str, Callable[[], T]]) -> tuple[T, str]:
    """Call the builder for `backend`, and say which one that was.

    "auto" takes the fastest that works, and tells the user why if that isn't the compiled one.
    """
    if backend != "auto":
        return builders[backend](), backend
    try:
        return builders["compiled"](), "compiled"
    except (TraceError, CompileError) as error:
        backend = "eager" if isinstance(error, TraceError) else "traced"
        notify(f"{error} Using the {backend} backend, which is slower.")
    return builders[backend](), backend
