"""A stretch of a graph without loops, as a function that reads and writes numbered buffers."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx._lazy_graph_module import _LazyGraphModule

from trl_agents._jit.compile import compiling
from trl_agents._jit.compile.compiling import InPython, Kernel
from trl_agents._jit.plan import self_check
from trl_agents._jit.plan.self_check import Checks
from trl_agents._jit.trace import aliasing
from trl_agents._torch import context

aten = torch.ops.aten


def kernel(
    nodes: Sequence[fx.Node],
    reads: Mapping[fx.Node, int],
    writes: Mapping[int, fx.Node],
    checks: Checks | None,
) -> tuple[Callable[[], Kernel], list[int]]:
    """Compute `nodes`, and leave some values in buffers.

    Gives a function that waits for the kernel to be built, and the buffers that the kernel takes.

    Args:
        reads: The buffer of each value that was computed earlier.
        writes: The value for each buffer, in an order in which it is safe to write them.
        checks: How its machine code is checked. None for none.
    """
    if not nodes:
        devices = (x.meta["val"].device for x in writes.values())
        native = checks is not None and all(map(compiling.has_native_loops, devices))
        pairs = [n for number, node in writes.items() for n in (number, reads[node])]
        return lambda: compiling.copies(native), pairs

    graph, stand_ins = fx.Graph(), FakeTensorMode()
    old = {number: node for node, number in reads.items()}
    buffers: dict[int, fx.Node] = {}
    for number, node in (dict(writes) | old).items():  # Inductor writes in the order of its inputs
        buffers[number] = graph.placeholder(f"buffer_{len(buffers)}")
        with context.outside_transforms(), stand_ins:  # and takes its strides from this
            buffers[number].meta["val"] = buffer_for(node)
    copies = {node: buffers[number] for node, number in reads.items()}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    for number, node in writes.items():
        puts = aliasing.puts(nodes, old[number], node, writes.values()) if number in old else []
        for put in puts:
            copies[put].target = aten.index_put_.default
        if not puts:
            graph.call_function(aten.copy_.default, (buffers[number], copies[node]))
    graph.output([])

    if checks is None:
        return lambda: InPython(fx.GraphModule({}, graph).forward), list(buffers)
    wait = compiling.start(module := _LazyGraphModule({}, graph))
    return lambda: self_check.checked(wait(), module, list(buffers), checks), list(buffers)


def buffer_for(node: fx.Node) -> Tensor:
    value = node.meta["val"]
    return torch.empty(value.shape, dtype=value.dtype, device=value.device)
