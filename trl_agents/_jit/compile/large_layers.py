"""How a graph is rewritten to suit convolutions and wide layers on a CPU."""

import functools
import math
import sys
from typing import Any

import torch
from torch import Tensor, fx

from trl_agents._jit.compile.native import small
from trl_agents._torch import private

aten = torch.ops.aten

# How many of each one's first arguments are pictures or filters.
_CONVOLUTIONS = {aten.convolution.default: 2, aten.convolution_backward.default: 3}
_SCALINGS = (aten._to_copy.default, aten.div.Tensor, aten.mul.Tensor, aten.sub.Tensor)
_WORTH_A_SLOWER_CALL = 2**21  # multiplications
_WIDE = 2**19  # weights of one layer
_FEWEST_USES = 8  # of each number. With fewer, memory sets the pace.


def tuned_for_large_layers(module: fx.GraphModule) -> fx.GraphModule:
    """Changes only how values lie in memory, and which of torch's libraries multiplies them."""
    _fuse_single_rows(module.graph)
    if torch.backends.mkldnn.is_available():
        _put_channels_last(module.graph)
        if _mkl_leaves_half_idle():
            _multiply_with_onednn(module.graph)
    module.recompile()
    return module


def keep_onednn_calls(graph: fx.Graph) -> None:
    """For Inductor's own graph. Its way to lower these takes only weights that never change."""
    for node in graph.nodes:
        if str(node.target) == "mkldnn._linear_pointwise.default":
            node.meta["should_fallback"] = True


def _fuse_single_rows(graph: fx.Graph) -> None:
    """Acting reads each weight once, so a kernel keeps up, and needs no copy in bfloat16 first.

    It thus skips their rounding, which only a wide layer is worth.
    """
    for node in graph.find_nodes(op="call_function", target=aten.mm.default):
        left, right = (operand.meta["val"] for operand in node.args)
        worth_it = left.dtype.is_floating_point and (left.itemsize > 2 or right.numel() >= _WIDE)
        worth_it &= not (left.dtype == torch.float32 and small.takes(1, *right.shape))
        if len(left) == 1 and right.T.is_contiguous() and worth_it:
            node.target = _row_product


def _row_product(row: Tensor, right: Tensor) -> Tensor:
    row = private.force_stride_order(row, [row.shape[1], 1])  # or each column computes it again
    return (row * right.T).sum(1)[None]


def _put_channels_last(graph: fx.Graph) -> None:
    """Inductor does so for the forward pass alone, and then keeps each activation in both ways."""
    if any("as_strided" in str(node.target) for node in graph.nodes):  # it would see the change
        return
    copies: dict[fx.Node, fx.Node] = {}
    for node in [node for node in graph.nodes if node.target in _CONVOLUTIONS]:
        operands: Any = node.args[: _CONVOLUTIONS[node.target]]
        for position, operand in enumerate(operands):
            if operand.meta["val"].ndim == 4:
                if operand not in copies:
                    _interleave_while_bytes(operand)
                    with graph.inserting_before(node):
                        copies[operand] = graph.call_function(_channels_last, (operand,))
                node.update_arg(position, copies[operand])


def _interleave_while_bytes(node: fx.Node) -> None:
    """Four channels are too few for a vectorized transposition. As bytes they fit in one word."""
    while node.target in _SCALINGS and len(node.all_input_nodes) == 1:
        source = node.all_input_nodes[0]
        if (value := source.meta.get("val")) is None:
            return
        if value.dtype == torch.uint8 and value.shape[1] == 4 and value.is_contiguous():
            with node.graph.inserting_before(node):
                node.update_arg(0, node.graph.call_function(_interleaved, (source,)))
            return
        node = source


def _interleaved(stacks: Tensor) -> Tensor:
    # Without this, frames are fetched byte by byte.
    stacks = private.force_stride_order(stacks, list(stacks.stride()))
    a, b, c, d = stacks.to(torch.int32).unbind(1)[:: 1 if sys.byteorder == "little" else -1]
    words = a | b << 8 | c << 16 | d << 24
    # Flat, as torch 2.11 can't view a last axis of length 1 as bytes.
    return words.flatten().view(torch.uint8).view(*words.shape, 4).permute(0, 3, 1, 2)


def _channels_last(pictures: Tensor) -> Tensor:
    return pictures.contiguous(memory_format=torch.channels_last)


@functools.cache
def _mkl_leaves_half_idle() -> bool:
    """On AMD's processors it stops at AVX2. oneDNN, which torch also has, doesn't."""
    processor = torch.cpu.get_capabilities()
    is_amd = "AMD" in str(processor.get("cpu_name"))
    return is_amd and bool(processor.get("avx512_f")) and torch.backends.mkl.is_available()


def _multiply_with_onednn(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.mm.default):
        left, right = (operand.meta["val"] for operand in node.args)
        sides = (*left.shape, right.shape[1])
        if (
            left.dtype == torch.float32
            and math.prod(sides) >= _WORTH_A_SLOWER_CALL
            and not small.takes(*sides)
            and min(sides) >= _FEWEST_USES
            and all(x.is_contiguous() or x.T.is_contiguous() for x in (left, right))
        ):
            node.target = _onednn_product


def _onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """oneDNN packs its second operand anew in each call, so that is not the largest of all."""
    (rows, inner), columns = left.shape, right.shape[1]
    if rows < min(inner, columns) and right.T.is_contiguous():
        return _linear(right.T, left).T
    return _linear(left, right.T)


def _linear(inputs: Tensor, weights: Tensor) -> Tensor:
    outputs: Tensor = private.linear_pointwise(inputs, weights, None, "none", [], "")
    return outputs
