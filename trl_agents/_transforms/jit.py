"""`jit`, and the tracing that lets `torch.vmap` pass through any TorchRL loss."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Literal, ParamSpec, TypeVar

import torch
from torch import Tensor

from trl_agents._base.errors import InputError
from trl_agents._transforms import backends, tracing, tree
from trl_agents._transforms.compiling import compile_function

P = ParamSpec("P")
R = TypeVar("R")
Backend = Literal["auto", "eager", "traced", "compiled"]


def jit(function: Callable[P, R], backend: Backend = "auto") -> Callable[P, R]:
    """A faster `function`, which must be pure: `agent.act`, `agent.update`, or your own.

    It is traced once for each shape of its arguments. They may be tensors, TensorDicts, or dicts,
    lists and tuples of them. Any other argument is a constant, and a new value traces again.

    Args:
        backend: "compiled" needs a C++ compiler; "traced" runs the graph from Python; "eager" runs
            the function itself, so breakpoints work. "auto" takes the fastest that works, and
            says why when it falls back. All but "eager" give results without gradients.
    """
    backends.check(backend)
    return _Jitted(function, backend)


class _Jitted:
    def __init__(self, function: Callable[..., Any], backend: str) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._backend = function, backend
        self._graphs: dict[Hashable, tuple[tracing.Graph, tree.Structure]] = {}
        self._compiled: dict[Hashable, tracing.FlatFunction] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs, structure = tree.flatten((args, kwargs))
        mapped = any(map(tracing.is_mapped, inputs))
        if not mapped and (self._backend == "eager" or any(map(tracing.is_stand_in, inputs))):
            return self._function(*args, **kwargs)
        signature = _signature(inputs, structure)

        def traced() -> tracing.Graph:
            if signature not in self._graphs:
                self._graphs[signature] = tracing.trace_nested(
                    lambda args, kwargs: self._function(*args, **kwargs), args, kwargs
                )
            return self._graphs[signature][0]

        def compiled() -> tracing.FlatFunction:
            graph = traced()
            if signature not in self._compiled:
                self._compiled[signature] = compile_function(graph.module)
            return lambda *inputs: self._compiled[signature](*inputs, *graph.constants)

        run: tracing.FlatFunction | None
        if mapped:  # machine code can't be vmapped, but its graph can
            run = traced()
        else:
            builders = {"eager": lambda: None, "traced": traced, "compiled": compiled}
            run, used = backends.build(self._backend, builders)
            if used != "compiled":
                self._backend = used
        if run is None:
            return self._function(*args, **kwargs)
        with torch.no_grad():
            return tree.unflatten(run(*inputs), self._graphs[signature][1])


def _signature(inputs: list[Tensor], structure: tree.Structure) -> Hashable:
    signature = (structure, *((x.shape, x.dtype, x.device) for x in inputs))
    try:
        hash(signature)
    except TypeError as error:
        raise InputError(
            f"A jitted function takes tensors and hashable constants, but got an {error}."
        ) from None
    return signature


def vmap_by_loop(function: Callable[[Tensor], R]) -> Callable[[Tensor], R]:
    """Let `torch.vmap` pass through a function that has to read its argument's value."""

    def call(argument: Tensor) -> R:
        if not tracing.is_mapped(argument):
            return function(argument)
        structures = []

        class RowByRow(torch.autograd.Function):
            @staticmethod
            def forward(row: Tensor) -> tuple[Tensor, ...]:
                with tracing.outside_transforms():
                    leaves, structure = tree.flatten(function(row))
                structures.append(structure)
                return tuple(leaves)

            @staticmethod
            def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
                pass

            @staticmethod
            def vmap(info: Any, axes: tuple[int], rows: Tensor) -> tuple[Any, int]:
                results = [RowByRow.apply(row) for row in rows.unbind(axes[0])]
                return tuple(torch.stack(column) for column in zip(*results, strict=True)), 0

        leaves = RowByRow.apply(argument)
        return tree.unflatten(leaves, structures[0])

    return call
