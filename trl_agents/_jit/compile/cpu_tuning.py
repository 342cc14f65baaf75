"""What Inductor is told, and how a graph is rewritten, to suit small networks on a CPU."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, fx

from trl_agents._jit.compile.large_layers import keep_onednn_calls, tuned_for_large_layers
from trl_agents._jit.compile.native import small
from trl_agents._torch import private

aten = torch.ops.aten

CPU_OPTIONS: dict[str, object] = {
    # Inductor's masked vector tails are slow, and their idle lanes can raise "division by zero".
    "cpp.enable_loop_tail_vec": False,
    "compile_threads": 1,  # a pool takes longer to start than one file takes to compile
    "cpp.vec_isa_ok": True,  # trust the processor's flags, which saves several trial builds
    "pattern_matcher": False,  # slow to load, and it would undo `tuned_for_cpu`
    "post_grad_custom_pre_pass": keep_onednn_calls,
}

_THIN = 4
_SMALL = 2**14  # numbers in a matrix that stays in the nearest caches


def tuned_for_cpu(module: fx.GraphModule) -> fx.GraphModule:
    """Rewrite matrix products. On small networks, library calls cost the most."""
    graph = module.graph
    for node in list(graph.nodes):
        if (
            node.target not in (aten.mm.default, aten.bmm.default, aten.addmm.default)
            or node.kwargs
        ):
            continue
        *bias, left, right = node.args
        node.target = _product(left.meta["val"], right.meta["val"])  # type: ignore[union-attr]
        node.args = (left, right)
        if bias:  # added afterwards it fuses with the activation, where addmm would copy it first
            with graph.inserting_before(node):
                node.args = (graph.call_function(node.target, node.args), *bias)
            node.target = aten.add.Tensor
    return tuned_for_large_layers(module)


def _product(left: Tensor, right: Tensor) -> Callable[..., Tensor]:
    """The matrix library pads thin products, such as a first or last layer's, to its blocks."""
    (rows, inner), columns = left.shape[-2:], right.shape[-1]
    library = aten.mm.default if left.ndim == 2 else aten.bmm.default
    if left.dtype not in (torch.float32, torch.float64):  # a fused sum would have a wider type
        return library
    if 0 < inner <= _THIN:
        return _unrolled
    if left.dtype == torch.float32 and small.takes(rows, inner, columns, left.shape[:-2].numel()):
        return library
    if columns <= _THIN or max(rows, columns) < small.LANES:
        return _dot_products if left.stride(-1) == 1 else _sum_of_columns
    if rows <= 2 and inner * columns <= _SMALL:
        return _dot_products if right.stride(-2) == 1 else _sum_of_rows
    return library


def _dot_products(left: Tensor, right: Tensor) -> Tensor:
    return (left.unsqueeze(-2) * right.mT.unsqueeze(-3)).sum(-1)


def _sum_of_rows(left: Tensor, right: Tensor) -> Tensor:
    return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)


def _sum_of_columns(left: Tensor, right: Tensor) -> Tensor:
    return _sum_of_rows(right.mT, left.mT).mT


def _unrolled(left: Tensor, right: Tensor) -> Tensor:
    packed = right.contiguous()  # Inductor would skip this copy, and gather in its inner loop
    packed = private.force_stride_order(packed, list(packed.stride()))
    first, *rest = (
        (left[..., k : k + 1], packed[..., k : k + 1, :]) for k in range(left.shape[-1])
    )
    return functools.reduce(lambda total, pair: private.fma(*pair, total), rest, torch.mul(*first))
