"""Finds out what Inductor's wrapper does, by running it once with nothing behind its calls."""

import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from trl_agents._base.errors import summary
from trl_agents._jit.compile import cache, inductor
from trl_agents._torch import private
from trl_agents._torch.patches import Patches
from trl_agents._torch.private import (
    FakeTensorMode,
    OpOverload,
    TorchDispatchMode,
    tree_leaves,
    tree_map_only,
)

aten = torch.ops.aten

_RECORDING = Patches()  # the value is the list of calls


class UnsuitedError(Exception):
    """A graph or a platform can't do without Python. The message says why."""


class KernelCall(NamedTuple):
    source: str
    types: list[str]  # of its arguments, in C++
    arguments: Sequence[object]


class Operation(NamedTuple):
    """A call into torch's library. A result that is one of its arguments is None."""

    operator: OpOverload
    arguments: Sequence[object]
    results: Sequence[object]


class Direct(NamedTuple):
    """A call of our routine `file.function`, with whole numbers and the addresses of tensors."""

    name: str
    words: Sequence[object]


Recorded = KernelCall | Operation | Direct


@dataclass(frozen=True)
class Recording:
    """Only the constants hold values. The other tensors show which calls share memory."""

    inputs: list[Tensor]
    constants: list[Tensor]
    calls: list[Recorded]


def record(module: fx.GraphModule, options: Mapping[str, object]) -> Recording:
    _record_kernels()
    calls: list[Recorded] = []
    with (
        tempfile.TemporaryDirectory(dir=cache.cache_folder()) as folder,
        cache.for_inductor(Path(folder)),
        _RECORDING.applied(calls),
    ):
        function, constants = inductor.compiled(module, {**options, "fx_graph_cache": False})
    inputs = inductor.examples(module)
    with _Operations(calls):
        function(*inputs)
    return Recording(inputs, constants, calls)


@functools.cache
def _record_kernels() -> None:

    def kernel(_: object, __: object, types: list[str], source: str) -> Callable[..., None]:
        calls = _RECORDING.value
        return lambda *arguments: calls.append(KernelCall(source, types, arguments))

    _RECORDING.replace(private.AsyncCompile, "cpp_pybinding", kernel)
    # A guess that takes a tenth of Inductor's time, for the sake of activations that fill a GPU.
    _RECORDING.replace(private.Scheduler, "can_fusion_increase_peak_memory", lambda *_: False)
    # Nothing draws here. It would start CUDA, which takes memory, and fails in a fork.
    _RECORDING.replace(private.dynamo_utils, "preserve_rng_state", lambda *_, **__: nullcontext())


def tensors_of(call: Recorded) -> Iterator[Tensor]:
    return (leaf for leaf in tree_leaves(tuple(call)[1:]) if isinstance(leaf, Tensor))


def storage(tensor: Tensor) -> int:
    """The same for tensors that share memory."""
    return private.identity(tensor.untyped_storage())


class _Operations(TorchDispatchMode):
    def __init__(self, calls: list[Recorded]) -> None:
        super().__init__()
        self._calls = calls

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[object] = (), kwargs: Any = None
    ) -> object:
        schema, kwargs = func._schema, kwargs or {}
        takes_tensors = any(isinstance(x, Tensor) for x in tree_leaves((args, kwargs)))
        only_describes = func.is_view or func.namespace == "profiler"
        if only_describes or (schema.name.startswith("aten::empty") and not takes_tensors):
            return func(*args, **kwargs)
        result, is_new = _result(func, args, kwargs)
        rest = [kwargs.get(x.name, x.default_value) for x in schema.arguments[len(args) :]]
        results = [result] if len(schema.returns) == 1 else result or []
        new = tree_map_only(Tensor, lambda x: x if is_new(x) else None, list(results))
        self._calls.append(Operation(func, [*args, *rest], new))
        return result


def _result(func: Any, args: object, kwargs: object) -> tuple[Any, Callable[[Tensor], bool]]:
    """What the operator would give, without its values, and which tensors in that are new."""
    mode, given = FakeTensorMode(), {}

    def fake(tensor: Tensor) -> Tensor:
        given[id(faked := mode.from_tensor(tensor))] = tensor
        return faked

    def real(x: Tensor) -> Tensor:
        return (
            given[id(x)]
            if id(x) in given
            else torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)
        )

    fake_args, fake_kwargs = tree_map_only(Tensor, fake, (args, kwargs))
    try:
        with mode:
            result = func(*fake_args, **fake_kwargs)
    except Exception as error:
        raise UnsuitedError(f"what {func} gives depends on values ({summary(error)})") from error
    if not all(isinstance(leaf, Tensor | None) for leaf in tree_leaves(result)):
        raise UnsuitedError(f"{func} gives something else than tensors")
    return tree_map_only(Tensor, real, result), lambda x: all(x is not y for y in given.values())
