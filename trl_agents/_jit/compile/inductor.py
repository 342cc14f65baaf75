"""The one call of Inductor."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from trl_agents._jit.compile import fidelity
from trl_agents._jit.compile.cache import INDUCTOR
from trl_agents._jit.trace import graphs

# Compute a value once if it is used twice. Otherwise the keys' hash, which uses every intermediate
# twice, is written out exponentially often.
_FOR_HASHES = {"realize_reads_threshold": 0}

# A CUDA build of torch says this when Inductor loads on a machine without a GPU.
logging.getLogger("torch.utils.cpp_extension").addFilter(
    lambda record: not record.getMessage().startswith("No CUDA runtime is found")
)


def compiled(
    module: fx.GraphModule, options: Mapping[str, object]
) -> tuple[Callable[..., object], list[Tensor]]:
    """`module` behind Inductor's Python wrapper, and the constants that Inductor has made."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner  # takes a second

    constants: list[Tensor] = []

    def keep_constants(inner: fx.GraphModule, inputs: list[Tensor], **settings: Any) -> Any:
        result: Any = compile_fx_inner(inner, inputs, **settings)
        constants.extend((getattr(result, "constants", None) or {}).values())
        return result

    _keep_order_of_writes()
    patches = {**_FOR_HASHES, **fidelity.OPTIONS, **options}
    with torch._functorch.config.patch(enable_autograd_cache=False):
        function: Any = compile_fx(module, examples(module), keep_constants, config_patches=patches)
    return function, constants


def examples(module: fx.GraphModule) -> list[Tensor]:
    return list(map(graphs.empty_like, graphs.placeholders(module)))


@functools.cache
def _keep_order_of_writes() -> None:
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
