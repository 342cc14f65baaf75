"""Sends small matrix products to torch's `brgemm`, which on AMD is far faster than its BLAS."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from trl_agents._jit.compile.native.wrapper_calls import (
    KernelCall,
    Operation,
    Recording,
    storage,
    tensors_of,
)

aten = torch.ops.aten

_CACHED = 2**17  # numbers in a matrix that stays in a core's own cache
_WORTH_THREADS = 2**23  # multiplications in a product


def is_small(rows: int, inner: int, columns: int) -> bool:
    alone = torch.get_num_threads() == 1 or rows * inner * columns < _WORTH_THREADS
    return alone and 0 < inner * columns <= _CACHED


def with_small_products(recording: Recording) -> Recording:
    """`brgemm` takes matrices in rows, so others are transposed first, once while they last."""
    calls: list[KernelCall | Operation] = []
    transposed: dict[tuple[object, ...], Tensor] = {}

    def in_rows(matrices: Tensor) -> Tensor:
        if _row_step(matrices):
            return matrices
        key = storage(matrices), matrices.storage_offset(), matrices.shape, matrices.stride()
        if key not in transposed:
            transposed[key] = torch.empty(matrices.shape, dtype=matrices.dtype)
            shape, step = f"{matrices.shape[2]}, {matrices.shape[1]}", _row_step(matrices.mT)
            statement = f"transpose<{shape}>(x0, {step}, x1)"
            calls.append(_for_each(statement, matrices, transposed[key]))
        return transposed[key]

    for call in recording.calls:
        if found := _small_product(call):
            left, right, result = in_rows(found[0]), in_rows(found[1]), found[2]
            sizes = (*result.shape[1:], left.shape[2], *map(_row_step, (left, right, result)))
            arguments = f"{', '.join(map(str, sizes))}, false, x0, x1, x2, false"
            call = _for_each(f"at::native::cpublas::brgemm({arguments})", left, right, result)
        calls.append(call)
        written = _written(call)
        transposed = {key: x for key, x in transposed.items() if key[0] not in written}
    return dataclasses.replace(recording, calls=calls)


def _small_product(call: KernelCall | Operation) -> list[Tensor]:
    """Its factors and its result, as batches of matrices, if it is one."""
    if isinstance(call, KernelCall) or call.operator not in (aten.mm.out, aten.bmm.out):
        return []
    tensors: Any = call.arguments
    left, right, result = (x if x.ndim == 3 else x[None] for x in tensors)
    (batch, rows, inner), columns = left.shape, right.shape[-1]
    suits = (
        is_small(batch * rows, inner, columns)
        and result.dtype == torch.float32
        and result.numel()
        and _row_step(result)
        and all(_row_step(x) or _row_step(x.mT) for x in (left, right))
    )
    return [left, right, result] if suits else []


def _row_step(matrices: Tensor) -> int:
    """How far apart their rows are, or 0 if the numbers of a row aren't side by side."""
    (rows, columns), (step, inner_step) = matrices.shape[1:], matrices.stride()[1:]
    step = columns if rows == 1 else step
    return step if (inner_step == 1 or columns == 1) and step >= columns else 0


def _for_each(statement: str, *batches: Tensor) -> KernelCall:
    """A statement on the matrices x0, x1 and so on, all through their batches. It sets the last."""
    types = [*["const float*"] * (len(batches) - 1), "float*"]
    parameters = ", ".join(f"{kind} x{k}" for k, kind in enumerate(types))
    steps = ", ".join(f"x{k} += {x.stride(0)}" for k, x in enumerate(batches))
    loop = f"for (int k = 0; k < {len(batches[0])}; ++k, {steps}) {statement};"
    return KernelCall(f'extern "C" void kernel({parameters}) {{ {loop} }}', types, batches)


def _written(call: KernelCall | Operation) -> set[int]:
    """The storages that it may write to."""
    if isinstance(call, Operation):
        return set(map(storage, tensors_of(call)))
    pairs = zip(call.arguments, call.types, strict=True)
    return {storage(x) for x, kind in pairs if isinstance(x, Tensor) and "const" not in kind}
