"""Importing, tracing and compiling make millions of objects, and few of them are garbage."""

import contextlib
import gc
from collections.abc import Iterator

_RARELY = 200_000  # new objects between two collections, where Python has 700 to 2,000


@contextlib.contextmanager
def rarely_collecting() -> Iterator[None]:
    before, *older = gc.get_threshold()
    if not 0 < before < _RARELY:  # it is off, or another caller has seen to it
        yield
        return
    gc.set_threshold(_RARELY, *older)
    try:
        yield
    finally:
        gc.set_threshold(before, *older)
