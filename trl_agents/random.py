"""Counter-based random numbers: a draw is a hash of a key and a position.

A key is an int64 scalar. Everything here is tensor arithmetic, so it traces, compiles and
vmaps, and one member's draws never depend on how many others there are. The interface
follows JAX's, and the hash is two rounds of SplitMix64's finaliser.

Example:
    >>> first, second = ta.random.split(ta.random.key(0))
    >>> ta.random.normal(first, (2, 3)).shape
    torch.Size([2, 3])
    >>> torch.equal(ta.random.uniform(second), ta.random.uniform(second))
    True
"""

import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from trl_agents._base.errors import InputError
from trl_agents._base.hashing import hashed

__all__ = [
    "bernoulli",
    "categorical",
    "fold_in",
    "key",
    "normal",
    "permutation",
    "randint",
    "split",
    "uniform",
]

Key = Tensor
Shape = Sequence[int]

# Unrelated constants keep the streams of `key`, `split`, `fold_in` and the draws apart.
_SEED, _SPLIT, _FOLD = 0x243F6A8885A308D3, 0x13198A2E03707344, 0x452821E638D01377
_FLOAT_BITS = 24


def key(seed: int, device: torch.device | str | None = None) -> Key:
    """The key for a seed."""
    if not hasattr(seed, "__index__") or not 0 <= seed < 2**63:
        raise InputError(f"A seed is a whole number from 0 to 2**63 - 1, not {seed!r}.")
    return _hash(torch.tensor(_SEED, device=device), operator.index(seed))


def split(key: Key, count: int = 2) -> Key:
    """`count` independent keys. The first ones are the same whatever `count` is."""
    return bits(check(key) ^ _SPLIT, (count,))


def fold_in(key: Key, data: int | Tensor) -> Key:
    """An independent key for each value of the integer `data`, such as a step count."""
    return _hash(check(key) ^ _FOLD, data)


def uniform(
    key: Key, shape: Shape = (), low: float | Tensor = 0.0, high: float | Tensor = 1.0
) -> Tensor:
    """Floats from [low, high)."""
    return _unit(_top(bits(key, shape), _FLOAT_BITS)) * (high - low) + low


def normal(key: Key, shape: Shape = ()) -> Tensor:
    """Floats from the standard normal distribution, by the Box-Muller transform."""
    words = bits(key, shape)
    radius = torch.sqrt(-2 * torch.log(1 - _unit(_top(words, _FLOAT_BITS))))
    return radius * torch.cos(2 * math.pi * _unit(words & (2**_FLOAT_BITS - 1)))


def randint(key: Key, shape: Shape, low: int | Tensor, high: int | Tensor) -> Tensor:
    """Integers from [low, high)."""
    if isinstance(low, int) and isinstance(high, int) and high <= low:
        raise InputError(f"randint needs low < high, but got {low} and {high}.")
    return _top(bits(key, shape), 63) % (high - low) + low


def bernoulli(key: Key, p: float | Tensor = 0.5, shape: Shape | None = None) -> Tensor:
    """Booleans that are true with probability `p`, by default in the shape of `p`."""
    if shape is None:
        shape = p.shape if isinstance(p, Tensor) else ()
    return uniform(key, shape) < p


def categorical(key: Key, logits: Tensor) -> Tensor:
    """One index into the last dimension of `logits`, for each row, with softmax probabilities.

    It is the argmax of `logits` plus Gumbel noise.
    """
    return (logits + gumbel(key, logits.shape)).argmax(-1)


def permutation(key: Key, count: int) -> Tensor:
    """The numbers below `count`, shuffled."""
    return bits(key, (count,)).argsort()


def gumbel(key: Key, shape: Shape) -> Tensor:
    # The half step keeps both logarithms finite.
    inside_unit = (_top(bits(key, shape), _FLOAT_BITS - 1).float() + 0.5) * 2.0 ** (1 - _FLOAT_BITS)
    return -torch.log(-torch.log(inside_unit))


def bits(key: Key, shape: Shape) -> Tensor:
    """64 random bits for each position."""
    check(key)
    return _hash(key, torch.arange(math.prod(shape), device=key.device).reshape(tuple(shape)))


def check(key: Key) -> Key:
    if not isinstance(key, Tensor) or key.dtype != torch.int64 or key.ndim:
        found = f"{key.dtype} {list(key.shape)}" if isinstance(key, Tensor) else repr(key)
        raise InputError(
            f"Expected one key, such as ta.random.key(0), but got {found}. "
            "For a batch of keys, use torch.vmap."
        )
    return key


def _hash(key: Key, position: int | Tensor) -> Tensor:
    if not isinstance(position, Tensor) and hasattr(position, "__index__"):
        signed = (operator.index(position) + 2**63) % 2**64 - 2**63
        position = torch.full((), signed, device=key.device)
    if not isinstance(position, Tensor) or position.is_floating_point() or position.is_complex():
        found = position.dtype if isinstance(position, Tensor) else repr(position)
        raise InputError(f"A key is folded with whole numbers, not {found}.")
    return hashed(key, position.long())


def _top(word: Tensor, count: int) -> Tensor:
    return torch.bitwise_right_shift(word, 64 - count) & (2**count - 1)


def _unit(integers: Tensor) -> Tensor:
    return integers.float() * 2.0**-_FLOAT_BITS
