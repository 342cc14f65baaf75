"""The Python state that a function can reach: to compare with later, or to put back."""

import collections
import contextlib
import pickle
import random
from collections.abc import Iterator
from types import BuiltinMethodType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trl_agents._python_state.code_names import Owner, untraced
from trl_agents._python_state.holders import ABSENT, PlaceGroup, View, contents
from trl_agents._python_state.imported_state import GENERATORS
from trl_agents._python_state.reach import MOST_BYTES, STREAMS, Reach
from trl_agents._torch import private
from trl_agents._torch.context import layers
from trl_agents._torch.private import DisableTorchFunction

_NUMBERS = (int, float, complex, np.generic)
_BY_VALUE = (*_NUMBERS, str, bytes, torch.dtype, torch.device)
_KEEP = "Keep what changes in a buffer or in the state, and report numbers as metrics."
_READ = "Read it beforehand, and keep it in a tensor or pass it in."
_DRAW = "Draw with torch, or from the key with ta.random."
_GLOBAL_GENERATORS = {
    "Python's global generator, `random`": random.random.__self__,  # type: ignore[attr-defined]
    "NumPy's global generator, `np.random`": np.random.random.__self__,  # type: ignore[attr-defined]
}


class Change(NamedTuple):
    group: PlaceGroup
    key: Any
    old: Any
    new: Any

    @property
    def label(self) -> str:
        return self.group.label(self.key)

    @property
    def matters(self) -> bool:
        """The libraries fill caches as they like, but a number of theirs that moves is a count."""
        is_count = isinstance(self.old, _NUMBERS) and isinstance(self.new, _NUMBERS)
        return is_count or self.group.owner(self.key) is Owner.USER


@untraced
class Places:
    """What some groups of places held. It keeps no value alive that is nobody's business."""

    def __init__(self, groups: list[PlaceGroup]) -> None:
        self.groups = [
            (x, {key: value if x.owner(key) else None for key, value in contents(x.holder).items()})
            for x in groups
        ]

    def changes(self) -> Iterator[Change]:
        for group, before in self.groups:
            now = contents(group.holder)
            for key in before | now:
                old, new = before.get(key, ABSENT), now.get(key, ABSENT)
                if old is not new and group.owner(key) and not same(old, new):
                    yield Change(group, key, old, new)

    def put_back(self, changes: list[Change]) -> None:
        before = {id(group): held for group, held in self.groups}
        # A sequence is put back whole, so only once.
        for change in {(id(x.group), _is_whole(x.group) or x.key): x for x in changes}.values():
            holder, key, old = change.group.holder, change.key, change.old
            if _is_whole(change.group):
                holder.clear()
                fill = holder.update if isinstance(holder, set) else holder.extend
                fill(before[id(change.group)].values())
            elif type(holder) is View:
                holder.write(key, old)
            elif isinstance(holder, dict):
                holder.pop(key, None) if old is ABSENT else holder.__setitem__(key, old)
            elif old is not ABSENT:
                (setattr if isinstance(holder, type) else object.__setattr__)(holder, key, old)
            elif key in contents(holder):
                (delattr if isinstance(holder, type) else object.__delattr__)(holder, key)


@untraced
class Snapshot:
    """The places, and also the values of the user's arrays and tensors, and every generator."""

    def __init__(self, *roots: object) -> None:
        self.reach = Reach(*roots)
        self._places = Places(self.reach.groups)
        leaves = {id(x): (x, label) for x, label, owner in self.reach.leaves if owner is Owner.USER}
        generators = [(x, f"the generator '{label}'") for x, label, _ in self.reach.leaves]
        generators[:0] = [(x, label) for label, x in _GLOBAL_GENERATORS.items()]
        self._generators = [(x, label, _state(x)) for x, label in generators if _has_state(x)]
        with unrecorded():
            self._values = [_Values(x, label) for x, label in leaves.values() if _has_values(x)]

    def unwatchable(self) -> str | None:
        """What a trace would freeze though no snapshot can show it, and the way out."""
        for value, label, owner in self.reach.leaves:
            if owner is Owner.USER and isinstance(value, STREAMS):
                kind = "iterator" if isinstance(value, Iterator) else "queue"
                return f"A trace would freeze what the {kind} '{label}' gives. {_KEEP}"
            if isinstance(value, random.SystemRandom):
                return frozen_draws(f"the generator '{label}'")
        return next((f"A trace would freeze {x}. {_READ}" for x in self.reach.unwatchable), None)

    def hidden_state(self, with_places: bool = True) -> str | None:
        """What has changed since, and the way out."""
        if drawn := self.drawn():
            return frozen_draws(drawn[0])
        changed = self.written() + [x.label for x in self.changes() if with_places]
        return changing(changed[0]) if changed else None

    def drawn(self) -> list[str]:
        """The generators that were drawn from, including those that were only just made."""
        found = [label for x, label, state in self._generators if _state(x) != state]
        for change in self._changes():
            if isinstance(change.new, GENERATORS):
                found.append(f"the generator '{change.label}'")
        return found

    def written(self) -> list[str]:
        """The arrays and tensors that were changed in place."""
        with unrecorded():
            return [values.label for values in self._values if values.differ()]

    def changes(self) -> list[Change]:
        """Those of the places, without the libraries' caches."""
        return [change for change in self._changes() if change.matters]

    def undo(self, only_caches: bool = False) -> None:
        changes = [x for x in self._changes() if not (only_caches and x.matters)]
        self._places.put_back(changes)
        for generator, _, state in self._generators:
            if _state(generator) != state:
                _set_state(generator, pickle.loads(state))
        with unrecorded():
            for values in self._values:
                values.put_back()

    def _changes(self) -> list[Change]:
        """Our own objects may note what they like in a trace."""
        return [x for x in self._places.changes() if x.group.owner(x.key) is not Owner.OURS]


class _Values:
    """Of an array or a tensor. A trace really adds a number to a tensor that it only captured."""

    def __init__(self, array: Any, label: str) -> None:
        self._array, self.label = array, label
        self._is_tensor, self._version = isinstance(array, Tensor), getattr(array, "_version", 0)
        self._copy: Any = None
        if array.nbytes <= MOST_BYTES:
            self._copy = array.clone() if self._is_tensor else array.copy()

    def differ(self) -> bool:
        return getattr(self._array, "_version", 0) != self._version or not self._are_equal()

    def put_back(self) -> None:
        if not self._are_equal() and self._array.shape == self._copy.shape:
            (self._array.data if self._is_tensor else self._array)[...] = self._copy
        self._version = getattr(self._array, "_version", 0)

    def _are_equal(self) -> bool:
        now, before = self._array, self._copy
        if before is None or not self._is_tensor:
            return before is None or now.tobytes() == before.tobytes()
        return torch.equal(now, before) or (
            now.shape == before.shape and torch.allclose(now, before, 0, 0, equal_nan=True)
        )


def frozen_draws(source: str) -> str:
    return f"A trace would freeze the draws from {source}. {_DRAW}"


def changing(label: str) -> str:
    return f"'{label}' is hidden state: it changes in a call, but not in a graph. {_KEEP}"


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """For work on real tensors that no trace and no gradient should see."""
    with private.without_dispatch_modes(), DisableTorchFunction(), torch.no_grad():
        yield


def is_real(value: object) -> bool:
    """Whether it is a tensor with numbers in memory."""
    if type(value) not in (Tensor, nn.Parameter):
        return False
    assert isinstance(value, Tensor)
    return len(layers(value)) == 1 and value.layout is torch.strided and not value.is_meta


def _has_values(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (is_real(value) and not value.is_inference())


def _is_whole(group: PlaceGroup) -> bool:
    return isinstance(group.holder, list | set | collections.deque)


def same(old: Any, new: Any, sequences: tuple[type, ...] = (tuple,)) -> bool:
    """Whether no code can tell them apart. The `sequences` count by their items."""
    if old is new or type(old) is not type(new):
        return old is new
    if issubclass(type(old), sequences):
        pairs = zip(old, new, strict=True)
        return len(old) == len(new) and all(same(a, b, sequences) for a, b in pairs)
    if isinstance(old, MethodType | BuiltinMethodType):
        return bool(old == new)
    return isinstance(old, _BY_VALUE) and repr(old) == repr(new)  # NaN, and the sign of 0


def _has_state(value: object) -> bool:
    return isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)


def _state(generator: Any) -> bytes:
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(getattr(generator, "bit_generator", generator).state)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).state = state
