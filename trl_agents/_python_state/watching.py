"""Notices that something which a trace may have read was changed since, from outside."""

import collections
import gc
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any

import numpy as np
from torch import Tensor

from trl_agents._base.errors import notify
from trl_agents._python_state.code_names import Owner, untraced
from trl_agents._python_state.holders import ABSENT, View, contents
from trl_agents._python_state.reach import MOST_BYTES, Reach
from trl_agents._python_state.snapshot import Change, Places
from trl_agents._torch.locks import LOCK

_OFTEN = 10


@untraced
class Watch:
    """Over all that can be reached from `roots`. Asking costs a comparison for each place."""

    def __init__(self, *roots: object, captured: Sequence[Tensor] | None = None) -> None:
        with LOCK:  # another thread may have bound the modules
            reach = Reach(*roots, captured=captured)
            self._places = Places([x for x in reach.groups if type(x.holder) is not View])
            self._views = Places([x for x in reach.groups if type(x.holder) is View])
            arrays = [(x, label) for x, label, owner in reach.leaves if owner is Owner.USER]
            self._arrays = [
                (x, label, bytearray(x.tobytes()))
                for x, label in arrays
                if isinstance(x, np.ndarray) and x.nbytes <= MOST_BYTES
            ]
            self._is_untouched = self._quick_test()

    def change(self) -> str | None:
        """The label of a place that has changed."""
        for array, label, before in self._arrays:
            # The first comparison copies nothing, but only takes a contiguous array.
            if before.__eq__(array) is not True and before != array.tobytes():
                return label
        for moved in self._views.changes() if self._views.groups else ():
            return moved.label
        if self._is_untouched():
            return None
        with LOCK:
            if change := next(filter(_could_be_read, self._places.changes()), None):
                return change.label
            self._is_untouched = self._quick_test()
        return None

    def _quick_test(self) -> Callable[[], bool]:
        """Whether each place still holds the very object of now. The loops are all in C."""
        sized: list[Any] = []
        readers: list[Callable[[], Iterable[object]]] = []
        for group, _ in self._places.groups:
            holder = vars(group.holder) if isinstance(group.holder, type) else group.holder
            if isinstance(holder, dict | MappingProxyType):
                sized.append(holder)
                if keys := [key for key in contents(group.holder) if group.owner(key)]:
                    # With two keys or more, it gives a tuple.
                    readers.append(partial(operator.itemgetter(*keys, keys[0]), holder))
            elif isinstance(holder, list | set | collections.deque):
                sized.append(holder)
                readers.append(holder.__iter__)
            else:
                readers.append(partial(gc.get_referents, holder))  # of a cell, a function or slots

        def values() -> Iterator[object]:
            return itertools.chain.from_iterable(map(operator.call, readers))

        sizes, before = list(map(len, sized)), [*values(), ABSENT]

        def is_untouched() -> bool:
            try:
                now = itertools.chain(values(), [ABSENT])
                return list(map(len, sized)) == sizes and all(map(operator.is_, now, before))
            except KeyError:
                return False

        return is_untouched


@untraced
class Renewals:
    """Counts how often a change has led to a new trace, and says when that is often."""

    def __init__(self) -> None:
        self._count = 0

    def add(self, label: str) -> None:
        self._count += 1
        if self._count == _OFTEN:
            notify(
                f"'{label}' keeps changing, and each change means a new trace, which is slow. Keep "
                "the number in a tensor that isn't a buffer, and change that in place."
            )


def _could_be_read(change: Change) -> bool:
    """A new attribute of a library's object is a cache, unless it hides one of the class."""
    group, key = change.group, change.key
    if change.old is not ABSENT or group.kind is None or group.owner(key) is Owner.USER:
        return True
    return hasattr(group.kind, key) and not isinstance(getattr(group.kind, key), cached_property)
