"""Prioritized sampling and n-step returns, as pure functions of one member's replay."""

import math

import torch
from torch import Tensor

from trl_agents import random
from trl_agents._transforms import tables, tree
from trl_agents._transforms.tree import Nest

_FLOOR = 1e-6  # so that no transition is out of reach for good


def padded(capacity: int) -> int:
    """The smallest square that holds `capacity` priorities."""
    return (math.isqrt(capacity - 1) + 1) ** 2


def by_priority(replay: Nest, count: int, key: random.Key) -> tuple[Tensor, Tensor]:
    """Indices in proportion to their priorities, and importance weights that are at most 1.

    It picks a block of the square, then a row in it. That costs one vectorised pass over the
    priorities, and needs no tree to be kept up to date.
    """
    side = math.isqrt(len(replay["priority"]))
    blocks = replay["priority"].reshape(side, side)
    first, second = random.uniform(key, (2, count, 1))
    block = _pick(blocks.sum(-1), first)
    index = block * side + _pick(blocks[block], second)
    priority = replay["priority"][index].clamp(min=torch.finfo(torch.float32).tiny)
    return index, (priority.min() / priority) ** replay["priority_beta"]


def with_priorities(replay: Nest, index: Tensor, squared_error: Tensor) -> Nest:
    """A priority is the absolute error, to the power alpha."""
    priority = (squared_error.abs().sqrt() + _FLOOR) ** replay["priority_alpha"]
    priority = torch.where(priority.isfinite(), priority, replay["highest"])
    return {
        "priority": tables.put(replay["priority"], (index,), priority),
        "highest": torch.maximum(replay["highest"], priority.max()),
    }


def looking_ahead(replay: Nest, index: Tensor, steps: int, gamma: Tensor) -> Nest:
    """The outcome of up to `steps` steps from each row, stopping where its episode does."""
    outcomes = replay["rows"]["next"]
    reward, taken = outcomes["reward"][index], torch.ones_like(index).unsqueeze(-1)
    for step in range(1, steps):
        following = replay["successor"][index]
        goes_on, index = (following != index).unsqueeze(-1), following
        reward = reward + torch.where(goes_on, outcomes["reward"][index] * gamma**step, 0.0)
        taken = taken + goes_on
    last = tree.map_leaves(lambda leaf: leaf[index], outcomes)
    return {"next": last | {"reward": reward}, "steps_to_next_obs": taken}


def _pick(weights: Tensor, uniform: Tensor) -> Tensor:
    totals = weights.cumsum(-1)
    return (totals < (1 - uniform) * totals[..., -1:]).sum(-1)
