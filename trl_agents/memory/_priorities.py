"""Drawing rows in proportion to their priorities, at a cost that hardly grows with the replay.

The priorities are a square. One number picks a line of it, and another a row in that line. Each
pick goes down a tree of "sums", whose nodes have up to `_FAN` children.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from trl_agents import random
from trl_agents._torch import tables
from trl_agents._torch.tree import Nest

_FLOOR = 1e-6  # so that no transition is out of reach for good
_FAN = 32


class _Level(NamedTuple):
    """Its nodes lie in lines of this length, and no parent has children in two lines."""

    line: int

    @property
    def parents_in_line(self) -> int:
        return -(-self.line // _FAN)

    def parents(self, nodes: Tensor) -> Tensor:
        return nodes // self.line * self.parents_in_line + nodes % self.line // _FAN

    def children(self, table: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
        """Each parent's first child, and the values of them all."""
        start = parents // self.parents_in_line * self.line
        first = parents % self.parents_in_line * _FAN
        places = first[:, None] + torch.arange(min(_FAN, self.line), device=table.device)
        values = table[start[:, None] + places.clamp(max=self.line - 1)]
        # In double precision the order of a sum doesn't show, so a resume can work them out again.
        return start + first, torch.where(places < self.line, values.double(), 0.0)


def blank(capacity: int) -> Nest:
    count, sums = (math.isqrt(capacity - 1) + 1) ** 2, {}
    priority = tables.blank((count,), torch.float32)
    for height, level in enumerate(_levels(priority)[:-1]):
        count = count // level.line * level.parents_in_line
        sums[str(height)] = tables.blank((count,), torch.float64)
    return {"priority": priority, "sums": sums}


def draw(replay: Nest, count: int, key: random.Key) -> tuple[Tensor, Tensor]:
    """Indices in proportion to their priorities, and importance weights that are at most 1."""
    stack = [replay["priority"], *(replay["sums"][str(k)] for k in range(len(replay["sums"])))]
    shares = iter(1 - random.uniform(key, (2, count, 1)))
    index, rest = (
        torch.zeros(count, dtype=torch.int64, device=key.device),
        torch.zeros(count, 1, device=key.device),
    )
    for level, table in reversed(list(zip(_levels(stack[0]), stack, strict=True))):
        first, values = level.children(table, index)
        totals = values.cumsum(-1)
        whole = totals[:, -1:]
        # Rounding must not lead past the last child that has a priority.
        rest = next(shares) * whole if level.parents_in_line == 1 else rest.minimum(whole)
        passed = totals < rest
        index = first + passed.sum(-1)
        rest = rest - torch.where(passed, totals, 0.0).amax(-1, keepdim=True)
    priority = replay["priority"][index].clamp(min=torch.finfo(torch.float32).tiny)
    return index, (priority.min() / priority) ** replay["priority_beta"]


def written(replay: Nest, index: Tensor, priority: Tensor) -> Nest:
    """The entries of `replay` that change when these rows get these priorities."""
    below = table = tables.put(replay["priority"], (index,), priority)
    sums = {}
    for height, level in enumerate(_levels(table)[:-1]):
        index, name = level.parents(index), str(height)
        totals = level.children(below, index)[1].sum(-1)
        below = sums[name] = tables.put(replay["sums"][name], (index,), totals)
    return {"priority": table, "sums": sums}


def from_errors(replay: Nest, index: Tensor, squared_error: Tensor) -> Nest:
    """A priority is the absolute error, to the power alpha."""
    priority = (squared_error.abs().sqrt() + _FLOOR) ** replay["priority_alpha"]
    priority = torch.where(priority.isfinite(), priority, replay["highest"])
    highest = torch.maximum(replay["highest"], priority.max())
    return written(replay, index, _last_of_repeats(index, priority)) | {"highest": highest}


def _last_of_repeats(index: Tensor, values: Tensor) -> Tensor:
    """A row that was drawn twice keeps its last value on a CPU. A GPU would keep either."""
    if index.is_cpu:
        return values
    places = torch.arange(len(index), dtype=torch.int32, device=index.device)
    return values[torch.where(index[:, None] == index, places, 0).amax(-1).long()]


def restore_sums(replay: Nest) -> None:
    """Work out in place what a checkpoint leaves out."""
    below = replay["priority"]
    nodes = torch.arange(int(replay["size"]), device=below.device)
    for height, level in enumerate(_levels(below)[:-1]):
        nodes, table = level.parents(nodes).unique_consecutive(), replay["sums"][str(height)]
        table[nodes] = level.children(below, nodes)[1].sum(-1)
        below = table


def _levels(priority: Tensor) -> list[_Level]:
    """From the rows up to the lines' sums, and again from those up to the whole."""
    levels = [_Level(math.isqrt(len(priority)))]
    while levels[-1].parents_in_line > 1:
        levels.append(_Level(levels[-1].parents_in_line))
    return levels * 2
