"""The one way in which we replace a function of torch or TorchRL: for the calling thread alone."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code


class _OfThread(threading.local):
    value: Any = None


class Patches:
    """Replacements that hold together, in a thread that is inside `applied`.

    What stands in for a function stays there, and calls it for everyone else. Swapping it in and
    out would break the guards of code that another thread has compiled.
    """

    def __init__(self) -> None:
        self._thread = _OfThread()

    @property
    def value(self) -> Any:
        """What this thread gave `applied`, or None outside it."""
        return self._thread.value

    @contextlib.contextmanager
    def applied(self, value: object = True) -> Iterator[None]:
        before, self._thread.value = self._thread.value, value
        try:
            yield
        finally:
            self._thread.value = before

    def replace(self, owner: object, name: str, ours: Callable[..., object]) -> None:
        """`ours` takes the stock function, and then its arguments."""
        stock = getattr(owner, name)

        def is_applied() -> bool:  # Dynamo can't follow a closure that holds `self`
            return self._thread.value is not None

        @functools.wraps(stock)
        def stand_in(*args: object, **kwargs: object) -> object:
            if not torch.compiler.is_dynamo_compiling() and is_applied():
                return ours(stock, *args, **kwargs)
            return stock(*args, **kwargs)

        # All share this code, so Dynamo would soon reach its limit of compiles for it.
        skip_code(stand_in.__code__)  # type: ignore[attr-defined]
        is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        setattr(owner, name, staticmethod(stand_in) if is_static else stand_in)
