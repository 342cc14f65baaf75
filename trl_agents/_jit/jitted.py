"""`jit`, and the tracing that lets `torch.vmap` pass through any TorchRL loss."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from trl_agents._base.errors import InputError, notify
from trl_agents._jit import backends, derivatives
from trl_agents._jit.backends import Backend
from trl_agents._jit.plan.planning import Plan
from trl_agents._jit.trace import graphs, tracing
from trl_agents._python_state.code_names import untraced
from trl_agents._python_state.watching import Renewals, Watch
from trl_agents._torch import context, locks, precision, tree
from trl_agents._torch.randomness import KeyedRandomness

P = ParamSpec("P")
R = TypeVar("R")

_KEPT = 4  # traces for one signature, as when a module goes between training and evaluation


def jit(function: Callable[P, R], backend: Backend = "auto") -> Callable[P, R]:
    """A faster `function`, which must be pure: `agent.act`, `agent.update`, or your own.

    It is traced once for each shape of its arguments. They may be tensors, TensorDicts, or dicts,
    lists, tuples and dataclasses of them. Any other argument is a constant, and a new value traces
    again. So does a change to an attribute, a closure variable or a global that it uses.

    Example:
        >>> norm = ta.jit(lambda batch: batch["x"].square().sum().sqrt())
        >>> norm({"x": torch.tensor([3.0, 4.0])})
        tensor(5.)

    Args:
        backend: "compiled" needs a C++ compiler; "traced" runs the graph from Python; "eager" runs
            the function itself, so breakpoints work. "auto" takes the fastest that works, and
            says why when it falls back. All but "eager" give results that `backward` can't pass
            through. Under `torch.func.grad` the function itself is run.
    """
    backends.check(backend)
    return _Jitted(function, backend)


@dataclass
class _Trace:
    graph: graphs.Graph
    result: tree.Structure
    plan: Plan | None = None


def transformable(function: Callable[P, R]) -> Callable[P, R]:
    """`function` as it is, but traced wherever `torch.vmap` or `torch.func.grad` passes through."""
    return _Jitted(function, "eager", differentiable=True)


class _Jitted:
    def __init__(
        self, function: Callable[..., object], backend: Backend, differentiable: bool = False
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._backend, self._differentiable = function, backend, differentiable
        self._traces, self._falls_back = Traces(), backend == "auto"

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if self._backend == "eager" and not (context.in_transform() or context.in_trace()):
            with backends.using_backend("eager"):  # nothing is mapped, so skip looking at it all
                return self._function(*args, **kwargs)
        inputs, structure = tree.flatten((args, kwargs))
        mapped = any(map(context.is_mapped, inputs))
        tracked = any(map(derivatives.is_tracked, inputs))
        if tracked and not self._differentiable:  # its graph has lost every `detach`
            return self._function(*args, **kwargs)
        # Inside an agent's or an environment's function it may draw, or be differentiated.
        if not (mapped or tracked) and (context.in_trace() or KeyedRandomness.active()):
            return self._function(*args, **kwargs)
        if not (mapped or tracked) and self._backend == "eager":
            with backends.using_backend("eager"):
                return self._function(*args, **kwargs)

        def traced() -> _Trace:
            anew = functools.partial(self._trace, args, kwargs, structure)
            signature = _signature(inputs, structure)
            return self._traces.get(signature, anew, lambda: (self._function, structure))

        if tracked:
            trace = traced()
            return tree.unflatten(derivatives.differentiably(trace.graph, inputs), trace.result)
        if mapped:  # machine code can't be vmapped, but its graph can, and its loops then compile
            try:
                trace = traced()
            except graphs.HiddenStateError as error:
                if not self._falls_back:
                    raise
                notify(f"{error} Using the eager backend, which is slower.")
                return self._function(*args, **kwargs)
            with torch.no_grad(), backends.using_backend(self._backend):
                return tree.unflatten(trace.graph(*inputs), trace.result)

        def planned(compiled: bool) -> tuple[_Trace, Plan]:
            trace = traced()
            if trace.plan is None:
                with locks.compiler():
                    names = map(".".join, trace.result.paths())
                    trace.plan = trace.plan or Plan(trace.graph.module, compiled, names=names)
            return trace, trace.plan

        found, used = backends.build(self._backend, planned)
        if used != "compiled":  # it has been said why, and there is no point in trying again
            self._backend = used
        if found is None:
            return self(*args, **kwargs)
        trace, plan = found
        return tree.unflatten(plan(*inputs, *trace.graph.placed()), trace.result)

    def _trace(self, args: object, kwargs: object, structure: tree.Structure) -> _Trace:
        graph, result = tracing.trace_nested(lambda a, k: self._function(*a, **k), args, kwargs)
        for position in graph.overwritten:
            raise graphs.TraceError(
                "A traced function can't write into its argument"
                f"{tree.label(structure.paths()[position][1:])}. Clone it, and return the clone."
            )
        return _Trace(graph, result)


def _signature(inputs: list[Tensor], structure: tree.Structure) -> Hashable:
    casts = [torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")]
    modes = (precision.in_bfloat16(), torch.get_default_dtype(), *casts, *context.current_modes())
    signature = (structure, modes, *map(tree.Layout.of, inputs))
    try:
        hash(signature)
    except TypeError as error:
        raise InputError(
            f"A jitted function takes tensors and hashable constants, but got an {error}."
        ) from None
    return signature


@untraced
class Traces:
    """A function's traces, each for one signature and for the Python state that it was made in."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, list[tuple[Watch, _Trace]]] = {}
        self._renewals = Renewals()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Traces, ()  # a copy of the function traces again

    def __len__(self) -> int:
        return sum(map(len, self._kept.values()))

    def get(
        self, signature: Hashable, trace: Callable[[], _Trace], roots: Callable[[], object]
    ) -> _Trace:
        """`roots` gives the function, and those of its arguments that aren't tensors."""
        kept, labels = self._kept.get(signature, []), []
        for watch, found in kept:
            if label := watch.change():
                labels.append(label)
            elif found.graph.is_current():
                return found
        with locks.LOCK:
            if self._kept.get(signature, kept) is not kept:  # another thread has traced it
                return self.get(signature, trace, roots)
            if labels:
                self._renewals.add(labels[0])
            found = trace()
            captured = [*found.graph.constants, *(x.tensor for x in found.graph.read)]
            watch = Watch(roots(), captured=captured)
            self._kept[signature] = [(watch, found), *kept][:_KEPT]
        return found
