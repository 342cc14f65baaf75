"""Keeps threads apart wherever torch has only one state for all of them."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch

from trl_agents._torch.private import compile_lock, symbolic_trace

# Torch's tracer, Inductor and dispatch modes keep state in globals, and agents may share modules.
# So one thread traces, compiles or binds at a time. Each may lead to the others: hence one lock.
LOCK = threading.RLock()

if hasattr(os, "register_at_fork"):  # a child would wait for ever for a thread that it lacks
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )


@contextlib.contextmanager
def compiler() -> Iterator[None]:
    """Have torch's tracer and Inductor to ourselves: `torch.compile` uses the same globals."""
    with LOCK, compile_lock:
        yield


def _is_traced_here() -> bool:
    tracer: Any = symbolic_trace  # only an older one has this flag
    if not (tracer._is_fx_tracing_flag and compile_lock.acquire(blocking=False)):
        return False
    try:
        return tracer._is_fx_tracing_flag and not torch.compiler.is_compiling()
    finally:
        compile_lock.release()


# An older torch has one flag for "a trace is under way", and a function from `torch.compile` raises
# in any thread while it is set. Those that exist already hold this test, so it is changed in place.
if hasattr(symbolic_trace, "_is_fx_tracing_flag"):
    symbolic_trace.is_fx_symbolic_tracing.__defaults__ = (_is_traced_here,)
    symbolic_trace.is_fx_symbolic_tracing.__code__ = (lambda answer: answer()).__code__
