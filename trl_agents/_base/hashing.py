"""The hash behind every key and draw, as an operator of torch, and so one node of a graph."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("trl_agents", "FRAGMENT")
_LIBRARY.define("hash(Tensor key, Tensor position) -> Tensor", tags=[torch.Tag.pointwise])
HASH = torch.ops.trl_agents.hash.default


def hashed(key: Tensor, position: Tensor) -> Tensor:
    """Both are int64, and broadcast."""
    # What torch compiles or exports for a user mustn't need this package.
    return (formula if torch.compiler.is_compiling() else HASH)(key, position)


def formula(
    key: Any, position: Any, number: Callable[[int], Any] = int, shifted: Any = operator.rshift
) -> Any:
    """On any kind of signed 64-bit words that wrap. `number` makes a constant of that kind."""

    def folded(word: Any, shift: int) -> Any:
        return word ^ shifted(word, number(shift)) & number(2 ** (64 - shift) - 1)

    def mixed(word: Any) -> Any:  # SplitMix64's finaliser
        word = folded(word, 30) * number(0xBF58476D1CE4E5B9 - 2**64)
        word = folded(word, 27) * number(0x94D049BB133111EB - 2**64)
        return folded(word, 31)

    # The key enters twice, so that the streams of neighbouring keys don't overlap.
    return mixed(mixed(key + position) ^ key)


def _on_cpu(key: Tensor, position: Tensor) -> Tensor:
    """NumPy's operations cost a tenth of torch's. Its scalars warn when they wrap: arrays don't."""
    words = formula(key.numpy()[None], position.numpy()[None])
    return torch.from_numpy(words[0, ...].copy())


def _elsewhere(key: Tensor, position: Tensor) -> Tensor:
    return formula(key, position).contiguous()


def _fake(key: Tensor, position: Tensor) -> Tensor:
    total = key + position
    return total.new_empty(total.shape)


def _mapped(_: object, axes: tuple[int | None, ...], *given: Tensor) -> tuple[Tensor, int]:
    rows = [x[None] if k is None else x.movedim(k, 0) for x, k in zip(given, axes, strict=True)]
    ndim = max(x.ndim for x in rows)
    return HASH(*(x.reshape(len(x), *[1] * (ndim - x.ndim), *x.shape[1:]) for x in rows)), 0


_LIBRARY.impl("hash", _on_cpu, "CPU")
_LIBRARY.impl("hash", _elsewhere, "CompositeExplicitAutograd")
torch.library.register_fake(HASH, _fake, lib=_LIBRARY)
torch.library.register_vmap(HASH, _mapped, lib=_LIBRARY)
