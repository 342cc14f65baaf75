"""A stretch of a graph without loops, as a function that reads and writes numbered buffers."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode

from trl_agents._transforms import aliasing, tracing
from trl_agents._transforms.compiling import Kernel, compile_kernel


def kernel(
    nodes: Sequence[fx.Node],
    reads: Mapping[fx.Node, int],
    writes: Mapping[int, fx.Node],
    compiled: bool,
) -> tuple[Kernel, list[int]]:
    """Compute `nodes`, and leave some values in buffers. Also gives the buffers that it takes.

    Args:
        reads: The buffer of each value that was computed earlier.
        writes: The value for each buffer, which it gets after all has been read.
    """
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
    if compiled and nodes:
        return compile_kernel(module), list(buffers)

    def run(tensors: list[Tensor]) -> None:
        module.forward(*tensors)

    return run, list(buffers)


def buffer_for(node: fx.Node) -> Tensor:
    value = node.meta["val"]
    return torch.empty(value.shape, dtype=value.dtype, device=value.device)
