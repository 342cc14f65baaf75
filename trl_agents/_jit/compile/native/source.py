"""A recording as C++: Inductor's kernels, and one function that calls them on fixed memory.

That function, `segment`, takes the address of each input, then of its scratch memory, then of each
routine of ours that `needs` names.
"""

import collections
import dataclasses
import itertools
import json
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from trl_agents._jit.compile.native import convolutions, custom, small
from trl_agents._jit.compile.native.wrapper_calls import (
    Direct,
    KernelCall,
    Operation,
    Recorded,
    Recording,
    UnsuitedError,
    storage,
    tensors_of,
)

_CALL_OPERATOR = "operators.call_operator"
_NEEDS = 'extern "C" const char* const needs'
_ALIGNMENT = 64
# Kernels share this pointer, to report from their own threads. Ours would race for it.
_ERROR_FLAG = re.compile(r"inductor_cpu_integer_div_error_flag = .*;")
_QUICKER = {  # in prelude.h
    r"\b(\w+)\.tanh\(\)": r"quick_tanh(\1)",
    r"std::tanh\(": "quick_tanh(",
    r"at::vec::VecMask(<\w+,\d+>)::from\((?=\w+_ptr)": r"quick_mask\1(",
    r"\b(tmp\d+)\.store\(": r"quick_store(\1, ",
}
_CATCH = 'catch (...) { _Pragma("omp critical") failure = std::current_exception(); }'
_NONE, _INTEGER, _FLOAT, _BOOL, _STRING, _DEVICE, _TENSOR, _LIST = range(8)
_DTYPES = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool"
# As torch numbers them in C++.
_NUMBERED: dict[object, int] = {
    **{getattr(torch, name): number for number, name in enumerate(_DTYPES.split())},
    torch.bfloat16: 15,
    torch.strided: 0,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
}


def source_of(recording: Recording) -> str:
    calls = [new for call in recording.calls for new in _improved(call)]
    recording = dataclasses.replace(recording, constants=[*recording.constants, convolutions.ONE])
    scratch, size = _scratch_offsets(recording, calls)
    places = {key: f"scratch + {offset}" for key, offset in scratch.items()}
    places |= {storage(x): f"constant_{k}" for k, x in enumerate(recording.constants)}
    places |= {storage(x): f"given[{k}]" for k, x in enumerate(recording.inputs)}
    sources = dict.fromkeys(call.source for call in calls if isinstance(call, KernelCall))
    names = {source: f"kernel_{number}" for number, source in enumerate(sources)}

    def address(tensor: Tensor) -> str:
        return f"{places[storage(tensor)]} + {tensor.storage_offset() * tensor.element_size()}"

    def argument(value: object, kind: str) -> str:
        if not isinstance(value, Tensor | int):
            raise UnsuitedError(f"a kernel takes a {type(value).__name__}")
        return f"({kind})({address(value) if isinstance(value, Tensor) else value})"

    def statement(call: Recorded) -> str:
        if isinstance(call, KernelCall):
            arguments = map(argument, call.arguments, call.types)
            return f"{names[call.source]}({', '.join(arguments)});"
        if isinstance(call, Direct):
            name, words = call.name, [argument(x, "int64_t") for x in call.words]
        else:
            name, words = _CALL_OPERATOR, list(map(str, _encoded_call(call, address)))
        routine = f"((Routine)given[{needs.setdefault(name, count + 1 + len(needs))}])"
        return f"{{ const int64_t words[] = {{{', '.join(words)}}}; {routine}(words); }}"

    count, needs = len(recording.inputs), dict[str, int]()
    statements = list(map(statement, calls))
    return "\n".join(
        [
            *itertools.starmap(_definition, names.items()),
            *itertools.starmap(_constant, enumerate(recording.constants)),
            f'extern "C" const int64_t scratch_bytes = {size};',
            f'{_NEEDS} = "{" ".join(needs)}";',
            'extern "C" void segment(char* const* given) {',
            f"char* const scratch = given[{count}];",
            *statements,
            "}\n",
        ]
    )


def shipped_files(source: str) -> set[str]:
    """The names of those that have the routines which it needs."""
    return set(re.findall(r"(\w+)\.", source.partition(_NEEDS)[2].partition(";")[0]))


def _improved(call: Recorded) -> Sequence[Recorded]:
    if isinstance(call, Operation):
        return (
            small.as_routines(call)
            or convolutions.as_products(call)
            or custom.as_twin(call)
            or [call]
        )
    return [_unaliased(call) if isinstance(call, KernelCall) else call]


def _unaliased(call: KernelCall) -> KernelCall:
    """Tell the compiler which pointers are the only way to their memory."""
    uses = collections.Counter(map(storage, tensors_of(call)))
    alone = iter([isinstance(x, Tensor) and uses[storage(x)] == 1 for x in call.arguments])

    def marked(parameters: re.Match[str]) -> str:
        each = (
            x.replace("*", "* __restrict__ ") if next(alone) else x
            for x in parameters[0].split(",")
        )
        return ",".join(each)

    return call._replace(source=re.sub(r"(?<=void  kernel\()[^)]+", marked, call.source, count=1))


def _definition(source: str, name: str) -> str:
    source = re.sub(r"#include .*cpp_prefix\.h.", "", source)
    for stock, ours in _QUICKER.items():
        source = re.sub(stock, ours, source)
    # Pointers are unaliased only within a kernel, and GCC loses stores if it inlines several.
    head = f"__attribute__((noinline)) void {name}("
    source, found = re.subn(r'extern "C"\s+void\s+kernel\(', head, source)
    if found != 1:
        raise UnsuitedError("Inductor's kernels have a form that we don't know")
    source = _catching(source) if "omp parallel" in source else _ERROR_FLAG.sub("", source)
    return f"namespace {{ {source} }}"


def _catching(source: str) -> str:
    """An error that left a parallel loop would end the process. So it is raised after them all."""
    lines = source.rstrip().splitlines()
    openings = [k for k, line in enumerate(lines) if line.strip() == "{"]
    for number, line in enumerate(lines):
        if shared := re.search(r"#pragma omp (?:single|for(?: collapse\((\d+)\))?)", line):
            start = [k for k in openings if k > number][int(shared[1] or 1) - 1]
            end = lines.index(lines[start].replace("{", "}"), start)
            lines[start], lines[end] = "{ try {", f"}} {_CATCH} }}"
    lines[openings[0]] = "{ std::exception_ptr failure;"
    return "\n".join([*lines[:-1], "if (failure) std::rethrow_exception(failure); }"])


def _constant(number: int, tensor: Tensor) -> str:
    values = ", ".join(map(str, [*tensor.untyped_storage().tolist(), 0]))
    return f"alignas({_ALIGNMENT}) static const unsigned char constant_{number}[] = {{{values}}};"


def _scratch_offsets(recording: Recording, calls: list[Recorded]) -> tuple[dict[int, int], int]:
    """The lowest place for each temporary that no other holds in its time, and their extent."""
    given = set(map(storage, [*recording.inputs, *recording.constants]))
    first, last, sizes = dict[int, int](), dict[int, int](), dict[int, int]()
    for time, call in enumerate(calls):
        for tensor in tensors_of(call):
            if (key := storage(tensor)) not in given:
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


def _encoded_call(operation: Operation, address: Callable[[Tensor], str]) -> Iterator[object]:
    """The words that `operators.cpp` reads. Each is a number, or an expression in C++."""
    schema = operation.operator._schema

    def encoded(value: object, kind: Any) -> Iterator[object]:
        if value is None:
            yield _NONE
        elif isinstance(kind, torch.OptionalType):
            yield from encoded(value, kind.getElementType())
        elif isinstance(kind, torch.ListType) and isinstance(value, list | tuple):
            yield from (_LIST, len(value))
            for item in value:
                yield from encoded(item, kind.getElementType())
        elif isinstance(value, Tensor) and value.dtype in _NUMBERED and not value.is_conj():
            yield from (_TENSOR, f"int64_t({address(value)})", _NUMBERED[value.dtype], value.ndim)
            yield from (*value.shape, *value.stride())
        elif not (found := _plain(value, kind)):
            raise UnsuitedError(f"{schema.name} takes a {type(value).__name__} as its {kind}")
        else:
            yield from found

    yield from (_text(schema.name), _text(schema.overload_name))
    for argument, value in zip(schema.arguments, operation.arguments, strict=True):
        yield from encoded(value, argument.type)
    for result, value in zip(schema.returns, operation.results, strict=True):
        yield from encoded(value, result.type)


def _plain(value: Any, kind: object) -> tuple[object, ...]:
    if isinstance(kind, torch.TensorType | torch.ListType):
        return ()
    if isinstance(value, float) or isinstance(kind, torch.FloatType):
        return _FLOAT, _integer(*struct.unpack("q", struct.pack("d", value)))
    if isinstance(kind, torch.BoolType) or (isinstance(value, bool) and str(kind) == "number"):
        return _BOOL, int(value)
    if isinstance(value, int) or value in _NUMBERED:
        return _INTEGER, _integer(_NUMBERED.get(value, value))
    if isinstance(value, str):
        return _STRING, _text(value)
    return (_DEVICE,) if value == torch.device("cpu") else ()


def _integer(number: int) -> str:
    return f"int64_t({number % 2**64}ULL)"  # the lowest has no literal of its own


def _text(text: str) -> str:
    return f"int64_t({json.dumps(text, ensure_ascii=False)})"
