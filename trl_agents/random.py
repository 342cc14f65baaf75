"""Explicit random keys. The same key gives the same draw, and no global generator is used."""

from trl_agents._base.keys import (
    bernoulli,
    categorical,
    fold_in,
    key,
    normal,
    permutation,
    randint,
    split,
    uniform,
)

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
