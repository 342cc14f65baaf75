"""Lets dispatch modes that only mind random operators sleep through the others.

A mode takes each operator through Python, which doubles the time of a small eager update. So while
it dozes it is off torch's stack, and a spare dispatch key is on in this thread. That key lets
through only the operators of `aten` that torch doesn't tag as random. For any other, such as a
custom one, the mode is put back. It is also put back, for good, when code enters another mode or
asks which are active, as a tracer does.
"""

import functools
import sys
from collections.abc import Sequence

import torch

from trl_agents._torch import private
from trl_agents._torch.patches import Function, Patches
from trl_agents._torch.private import (
    DispatchKey,
    HigherOrderOperator,
    TorchDispatchMode,
    convert_frame,
    lookup_op,
    python_dispatch,
)

_NAME = "TESTING_ONLY_GenericMode"  # torch has no kernel for this key, and tries it first
_SPARE = private.dispatch_key_named(_NAME)
_TO_MODES = (DispatchKey.Python, DispatchKey.PythonTLSSnapshot)
_DOZING = Patches()
_REGISTERED: set[str] = set()
_ASLEEP: list[
    Sequence[TorchDispatchMode]
] = []  # autograd may hand the key on to a thread of its own


class Dozing:
    """`modes` are all that are active. The caller holds `LOCK`."""

    def __init__(self, modes: Sequence[TorchDispatchMode]) -> None:
        self._modes, self._patched = modes, _DOZING.applied()

    def __enter__(self) -> None:
        _register(len(sys.modules), len(private.defined_operators), len(torch.ops.loaded_libraries))
        _ASLEEP.append(self._modes)
        self._patched.__enter__()
        _doze()

    def __exit__(self, *_: object) -> None:
        _wake()
        self._patched.__exit__(None, None, None)
        _ASLEEP.pop()


class Awake:
    """Afterwards, modes that dozed do so again."""

    def __enter__(self) -> None:
        self._woken = _wake()

    def __exit__(self, *_: object) -> None:
        if self._woken:
            _doze()


def _doze() -> None:
    for _ in _ASLEEP[-1]:
        private.pop_dispatch_mode(None)
    private.set_key_included(_SPARE, True)


def _wake() -> bool:
    """Gives whether any dozed."""
    if not private.is_key_included(_SPARE):
        return False
    # They may be on the stack already: leaving inference mode puts back the keys, and only those.
    active = list(map(private.dispatch_mode_at, range(private.dispatch_mode_count())))
    for mode in (mode for mode in _ASLEEP[-1] if mode not in active):
        private.push_dispatch_mode(mode)
    for key in (_SPARE, *_TO_MODES):
        private.set_key_included(key, key is not _SPARE)
    return True


def _while_awake(function: Function, /, *args: object, **kwargs: object) -> object:
    with Awake():
        return function(*args, **kwargs)


def _after_waking(function: Function, /, *args: object) -> object:
    _wake()
    return function(*args)


def _called(name: str, /, *args: object, **kwargs: object) -> object:
    return _while_awake(lookup_op(name), *args, **kwargs)


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    """It holds its kernels for as long as it is kept."""
    return torch.library.Library(namespace, "IMPL")


@functools.lru_cache(1)
def _register(*_signs_of_new_operators: int) -> None:
    """Give each operator its kernel for the spare key.

    The fallback only serves those that came since, as torch can't call it on a tensor subclass.
    """
    if not _REGISTERED:
        _library("_").fallback(_while_awake, _NAME)
    for name in set(private.all_operator_names()) - _REGISTERED:
        namespace, _, rest = name.partition("::")
        found = namespace == "aten" and private.get_operation_overload(*name.partition(".")[::2])
        passes = found and torch.Tag.nondeterministic_seeded not in found[2]
        kernel = torch.library.fallthrough_kernel if passes else functools.partial(_called, name)
        _library(namespace).impl(rest, kernel, _NAME)
        _REGISTERED.add(name)


_DOZING.replace(python_dispatch, "_push_mode", _after_waking)
_DOZING.replace(python_dispatch, "_len_torch_dispatch_stack", _after_waking)
_DOZING.replace(HigherOrderOperator, "__call__", _while_awake)  # it dispatches by itself
# Under a mode, what `torch.compile` gave runs as plain Python, and so draws as the rest does.
if hasattr(convert_frame, "any_torch_dispatch_mode_on_stack"):
    _DOZING.replace(convert_frame, "any_torch_dispatch_mode_on_stack", _after_waking)
