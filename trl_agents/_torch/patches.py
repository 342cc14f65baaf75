"""How we replace a function of torch or TorchRL, or intercept calls: for one thread alone."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trl_agents._base.versions import moved_name
from trl_agents._torch.private import skip_code

Function = Callable[..., Any]

SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class _OfThread(threading.local):
    value: Any = None


class _Applied:
    """No generator, as an eager step enters dozens."""

    def __init__(self, thread: _OfThread, value: object) -> None:
        self._thread, self._value = thread, value

    def __enter__(self) -> None:
        self._before, self._thread.value = self._thread.value, self._value

    def __exit__(self, *_: object) -> None:
        self._thread.value = self._before


class Patches:
    """Replacements that hold together, in a thread that is inside `applied`.

    The wrapper of a function stays in its place, and calls it for everyone else. Swapping it in and
    out would break the guards of code that another thread has compiled.
    """

    def __init__(self) -> None:
        self._thread = _OfThread()

    @property
    def value(self) -> Any:
        """What this thread gave `applied`, or None outside it."""
        return self._thread.value

    def applied(self, value: object = True) -> contextlib.AbstractContextManager[None]:
        return _Applied(self._thread, value)

    def replace(self, owner: object, name: str, ours: Function) -> None:
        """`ours` takes the stock function, and then its arguments."""
        try:
            stock = getattr(owner, name)
        except AttributeError as error:
            raise moved_name(error) from error

        def is_applied() -> bool:  # Dynamo can't follow a closure that holds `self`
            return self._thread.value is not None

        @functools.wraps(stock)
        def wrapper(*args: object, **kwargs: object) -> object:
            if not torch.compiler.is_dynamo_compiling() and is_applied():
                return ours(stock, *args, **kwargs)
            return stock(*args, **kwargs)

        # All share this code, so Dynamo would soon reach its limit of compiles for it.
        skip_code(wrapper.__code__)  # type: ignore[attr-defined]
        is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        setattr(owner, name, staticmethod(wrapper) if is_static else wrapper)


class FunctionMode(TorchFunctionMode):
    """While it is entered, each call of one of torch's functions goes to `call`."""

    def call(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        raise NotImplementedError

    def __torch_function__(
        self, func: Function, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> object:
        return self.call(func, args, dict(kwargs or {}))
