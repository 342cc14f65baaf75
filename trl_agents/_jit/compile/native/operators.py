"""A call of any operator of torch, as the words that `operators.cpp` reads."""

import json
import struct
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from trl_agents._jit.compile.native.wrapper_calls import Operation, UnsuitedError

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


def words(operation: Operation, address: Callable[[Tensor], str]) -> Iterator[object]:
    """Each is a number, or an expression in C++."""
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
