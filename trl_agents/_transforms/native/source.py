"""A recording as C++: Inductor's kernels, and one function that calls them on fixed memory.

That function, `stretch`, takes the address of each input, then of its scratch memory, then of
`call_operator`.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from trl_agents._transforms.native import operators
from trl_agents._transforms.native.recording import (
    KernelCall,
    Operation,
    Recording,
    UnsuitedError,
    tensors_of,
)

aten = torch.ops.aten

_ALIGNMENT = 64
_CACHED = 2**17  # numbers in a matrix that stays in a core's own cache
_WORTH_THREADS = 2**23  # multiplications in a product
# Kernels share this pointer, to report from their own threads. Ours would race for it.
_ERROR_FLAG = re.compile(r"inductor_cpu_integer_div_error_flag = .*;")


def calls_of(recording: Recording) -> list[KernelCall | Operation]:
    return [step for call in recording.calls for step in _with_small_products(call)]


def source_of(recording: Recording) -> str:
    calls = calls_of(recording)
    scratch, size = _scratch_offsets(recording, calls)
    places = {key: f"scratch + {offset}" for key, offset in scratch.items()}
    places |= {_storage(x): f"constant_{k}" for k, x in enumerate(recording.constants)}
    places |= {_storage(x): f"given[{k}]" for k, x in enumerate(recording.inputs)}
    sources = dict.fromkeys(call.source for call in calls if isinstance(call, KernelCall))
    names = {source: f"kernel_{number}" for number, source in enumerate(sources)}

    def address(tensor: Tensor) -> str:
        return f"{places[_storage(tensor)]} + {tensor.storage_offset() * tensor.element_size()}"

    def argument(value: object, kind: str) -> str:
        if not isinstance(value, Tensor | int):
            raise UnsuitedError(f"a kernel takes a {type(value).__name__}")
        return f"({kind})({address(value) if isinstance(value, Tensor) else value})"

    def statement(call: KernelCall | Operation) -> str:
        if isinstance(call, KernelCall):
            arguments = map(argument, call.arguments, call.types)
            return f"{names[call.source]}({', '.join(arguments)});"
        words = ", ".join(map(str, operators.words(call, address)))
        return f"{{ const int64_t words[] = {{{words}}}; call_operator(words); }}"

    count = len(recording.inputs)
    calls_operators = any(isinstance(call, Operation) for call in calls)
    return "\n".join(
        [
            *itertools.starmap(_definition, names.items()),
            *itertools.starmap(_constant, enumerate(recording.constants)),
            f'extern "C" const int64_t scratch_bytes = {size};',
            f'extern "C" const bool calls_operators = {str(calls_operators).lower()};',
            'extern "C" void stretch(char* const* given) {',
            f"char* const scratch = given[{count}];",
            f"const auto call_operator = (void (*)(const int64_t*))given[{count + 1}];",
            *map(statement, calls),
            "}\n",
        ]
    )


def _definition(source: str, name: str) -> str:
    source = re.sub(r"#include .*cpp_prefix\.h.", "", source)
    source, found = re.subn(r'extern "C"\s+void\s+kernel\(', f"void {name}(", source)
    if found != 1:
        raise UnsuitedError("Inductor's kernels have a form that we don't know")
    source = source if "omp parallel" in source else _ERROR_FLAG.sub("", source)
    return f"namespace {{ {source} }}"


def _constant(number: int, tensor: Tensor) -> str:
    values = ", ".join(map(str, [*tensor.untyped_storage().tolist(), 0]))
    return f"alignas({_ALIGNMENT}) static const unsigned char constant_{number}[] = {{{values}}};"


def _with_small_products(call: KernelCall | Operation) -> Iterator[KernelCall | Operation]:
    """Torch has a product for small matrices, which is as fast as its BLAS or, on AMD, faster."""
    if isinstance(call, KernelCall) or call.operator not in (aten.mm.out, aten.bmm.out):
        yield call
        return
    tensors: Any = call.arguments
    left, right, result = (x if x.ndim == 3 else x[None] for x in tensors)
    (batch, rows, inner), columns = left.shape, right.shape[-1]
    alone = torch.get_num_threads() == 1 or batch * rows * inner * columns < _WORTH_THREADS
    if not (
        alone
        and result.dtype == torch.float32
        and result.numel()
        and 0 < inner * columns <= _CACHED
        and _row_step(result)
        and all(_row_step(x) or _row_step(x.mT) for x in (left, right))
    ):
        yield call
        return

    operands = []
    for matrices in (left, right):
        operands.append(matrices if _row_step(matrices) else torch.empty(matrices.shape))
        if operands[-1] is not matrices:
            shape, step = f"{matrices.shape[2]}, {matrices.shape[1]}", _row_step(matrices.mT)
            yield _for_each(f"transpose<{shape}>(x0, {step}, x1)", matrices, operands[-1])
    sizes = ", ".join(map(str, (rows, columns, inner, *map(_row_step, (*operands, result)))))
    product = f"at::native::cpublas::brgemm({sizes}, false, x0, x1, x2, false)"
    yield _for_each(product, *operands, result)


def _row_step(matrices: Tensor) -> int:
    """How far apart their rows are, or 0 if the numbers of a row aren't side by side."""
    (rows, columns), (step, inner_step) = matrices.shape[1:], matrices.stride()[1:]
    step = columns if rows == 1 else step
    return step if (inner_step == 1 or columns == 1) and step >= columns else 0


def _for_each(statement: str, *batches: Tensor) -> KernelCall:
    """A statement on the matrices x0, x1 and so on, for each position in their batches."""
    parameters = ", ".join(f"float* x{k}" for k in range(len(batches)))
    steps = ", ".join(f"x{k} += {x.stride(0)}" for k, x in enumerate(batches))
    loop = f"for (int k = 0; k < {len(batches[0])}; ++k, {steps}) {statement};"
    source = f'extern "C" void kernel({parameters}) {{ {loop} }}'
    return KernelCall(source, ["float*"] * len(batches), batches)


def _scratch_offsets(
    recording: Recording, calls: list[KernelCall | Operation]
) -> tuple[dict[int, int], int]:
    """The lowest place for each temporary that no other holds in its time, and their extent."""
    given = set(map(_storage, [*recording.inputs, *recording.constants]))
    first, last, sizes = dict[int, int](), dict[int, int](), dict[int, int]()
    for time, call in enumerate(calls):
        for tensor in tensors_of(call):
            if (key := _storage(tensor)) not in given:
                first.setdefault(key, time)
                last[key] = time
                sizes[key] = -(-tensor.untyped_storage().nbytes() // _ALIGNMENT) * _ALIGNMENT
    offsets: dict[int, int] = {}
    for key in first:
        offset = 0
        for other in sorted((x for x in offsets if last[x] >= first[key]), key=offsets.__getitem__):
            if offsets[other] - offset >= sizes[key]:
                break
            offset = max(offset, offsets[other] + sizes[other])
        offsets[key] = offset
    return offsets, max((offsets[key] + sizes[key] for key in offsets), default=0)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata
