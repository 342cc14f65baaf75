"""What Inductor is told, and how a graph is rewritten, to suit small networks on a CPU."""

from typing import Any

import torch
from torch import fx

aten = torch.ops.aten

CPU_OPTIONS: dict[str, Any] = {
    "cpp_wrapper": True,  # no Python between kernels
    "size_asserts": False,  # we trace again for each shape
    "compile_threads": 1,  # a pool takes longer to start than one file takes to compile
    "cpp.vec_isa_ok": True,  # trust the processor's flags, which saves several trial builds
    # Compute a value once if it is used twice. Otherwise the keys' hash, which uses every
    # intermediate twice, is written out exponentially often.
    "realize_reads_threshold": 0,
    "pattern_matcher": False,  # slow to load, and it would undo `tuned_for_cpu`
}


def tuned_for_cpu(module: fx.GraphModule) -> fx.GraphModule:
    """Add each bias after its product, where it fuses with the activation.

    `addmm` would first copy the bias into every row of the result.
    """
    for node in module.graph.find_nodes(op="call_function", target=aten.addmm.default):
        if not node.kwargs:
            bias, *factors = node.args
            with module.graph.inserting_before(node):
                product = module.graph.call_function(aten.mm.default, tuple(factors))
            node.target, node.args = aten.add.Tensor, (product, bias)
    module.recompile()
    return module
