"""Mends a fault of Inductor before torch 2.16, by which it reads and writes out of order."""

import functools
from typing import Any

import torch

from trl_agents._transforms.cache import INDUCTOR


@functools.cache
def keep_order_of_writes() -> None:
    """When it reshapes a loop to fuse it, it forgets what must come before that loop."""
    if torch.__version__ >= "2.16":
        return
    from torch._inductor.dependencies import MemoryDep
    from torch._inductor.scheduler import SchedulerNode

    def reshaped(stock: Any, node: SchedulerNode, *args: Any, **kwargs: Any) -> None:
        orderings = [read for read in node.read_writes.reads if not isinstance(read, MemoryDep)]
        stock(node, *args, **kwargs)
        accesses = node.read_writes
        for ordering in orderings:
            accesses = accesses.with_read(ordering)
        node.set_read_writes(accesses.rename(node.mutation_renames))

    INDUCTOR.replace(SchedulerNode, "recompute_size_and_body", reshaped)
