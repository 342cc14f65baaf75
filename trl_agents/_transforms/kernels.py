"""A stretch of a graph without loops, as a function that reads and writes numbered buffers."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode

from trl_agents._transforms import aliasing, compiling, tracing
from trl_agents._transforms.compiling import InPython, Kernel


def kernel(
    nodes: Sequence[fx.Node],
    reads: Mapping[fx.Node, int],
    writes: Mapping[int, fx.Node],
    compiled: bool,
) -> tuple[Callable[[], Kernel], list[int]]:
    """Compute `nodes`, and leave some values in buffers.

    Gives a function that waits for the kernel to be built, and the buffers that the kernel takes.

    Args:
        reads: The buffer of each value that was computed earlier.
        writes: The value for each buffer, which it gets after all has been read.
    """
    native = compiled and all(
        compiling.has_native_loops(x.meta["val"].device) for x in writes.values()
    )
    if native and not nodes and writes.keys().isdisjoint(reads.values()):
        return compiling.copies, [
            n for number, node in writes.items() for n in (number, reads[node])
        ]

    graph, copies, stand_ins = fx.Graph(), {}, FakeTensorMode()
    buffers: dict[int, fx.Node] = {}
    for node, number in [*reads.items(), *((node, number) for number, node in writes.items())]:
        if number not in buffers:
            buffers[number] = graph.placeholder(f"buffer_{len(buffers)}")
            with tracing.outside_transforms(), stand_ins:  # Inductor takes its strides from this
                buffers[number].meta["val"] = buffer_for(node)
        if node in reads:
            copies[node] = buffers[reads[node]]
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    aliasing.write_back(graph, {buffers[number]: copies[node] for number, node in writes.items()})

    module = fx.GraphModule({}, graph)
    if native or (compiled and nodes):
        return compiling.start(module), list(buffers)
    return lambda: InPython(module.forward), list(buffers)


def buffer_for(node: fx.Node) -> Tensor:
    value = node.meta["val"]
    return torch.empty(value.shape, dtype=value.dtype, device=value.device)
