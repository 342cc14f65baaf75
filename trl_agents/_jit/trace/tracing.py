"""Turns a function of tensors into a graph of plain, mutation-free operations."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx

from trl_agents._base.errors import InputError, location, summary
from trl_agents._base.garbage import rarely_collecting
from trl_agents._jit.trace import aliasing, hidden_state, parts, readings
from trl_agents._jit.trace.decompositions import DECOMPOSITIONS
from trl_agents._jit.trace.graphs import (
    FlatFunction,
    Graph,
    HiddenStateError,
    TraceError,
    placeholders,
    recorded,
)
from trl_agents._jit.trace.indexing import Indexing
from trl_agents._jit.trace.relocating import relocate
from trl_agents._jit.trace.simplify import simplify
from trl_agents._torch import control_flow, devices, generators, private, tree
from trl_agents._torch.context import (
    assigned,
    fake_mode,
    in_transform,
    is_fake,
    layers,
    outside_transforms,
)
from trl_agents._torch.patches import Function, FunctionMode
from trl_agents._torch.private import (
    DataDependentOutputException,
    DisableTorchFunction,
    DynamicOutputShapeException,
    FakeTensorMode,
    HigherOrderOperator,
    is_functorch_wrapped_tensor,
    peek_interpreter_stack,
    proxy_tensor,
    tree_map_only,
)

_CAPTURING = ContextVar("capturing", default=False)
_UNROLLING = ContextVar("unrolling", default=False)


_REMEDIES: dict[type, str] = {
    DataDependentOutputException: " It reads a tensor's value: choose with torch.where.",
    DynamicOutputShapeException: " Its result's shape depends on values: use a mask or index_add.",
}


class Unroll(BaseException):
    """A loop can't give a derivative, such as a second, so the trace starts again without loops.

    It is no `Exception`, which the code between the two might catch.
    """


def trace_nested(function: Callable[..., object], *args: object) -> tuple[Graph, tree.Structure]:
    """Trace a function of nests. The graph is flat, and comes with its result's structure.

    Its results share memory, with each other or with an input, just where the function's do.
    """
    inputs, structure = tree.flatten(args)
    structures = []

    def flat(*leaves: Tensor) -> list[Tensor]:
        outputs, result = tree.flatten(function(*tree.unflatten(leaves, structure)))
        if found := result.first_object(structure):
            raise TraceError(f"A traced function can't return {found}. {tree.ADVICE}")
        structures.append(result)
        return outputs

    return trace(flat, inputs, handed_out=True), structures[0]


def trace(function: FlatFunction, inputs: Sequence[Tensor], handed_out: bool = False) -> Graph:
    """Trace on fake tensors like `inputs`: no arithmetic is done, and no value is read."""
    graph = _trace(function, inputs, FakeTensorMode(allow_non_fake_inputs=True), handed_out)
    if any(map(is_fake, graph.constants)):
        raise TraceError("A tensor that was kept from an earlier call can't be traced.")
    return graph


def vmapped(graph: Graph, inputs: Sequence[Tensor], axes: Sequence[int | None] = ()) -> Graph:
    """The graph for `inputs` that have one more axis: each at its `axes`, or else in front."""
    return trace(torch.vmap(graph, tuple(axes) or 0, randomness="different"), inputs)


def trace_closure(function: FlatFunction, inputs: Sequence[Tensor]) -> Graph:
    """Like `trace`, but the constants may be tensors of a trace or a vmap that is under way."""
    mode = fake_mode() or FakeTensorMode(allow_non_fake_inputs=True)
    if not (in_transform() or _CAPTURING.get()):
        return _trace(function, inputs, mode)
    captures = _Captures()

    def capturing(*leaves: Tensor) -> list[Tensor]:
        with captures:
            outputs = function(*leaves)
        return list(map(captures.as_fake, outputs))

    with assigned(_CAPTURING, True):
        graph = _trace(capturing, inputs, mode)
    return dataclasses.replace(graph, constants=list(map(captures.original, graph.constants)))


def _trace(
    function: FlatFunction, inputs: Sequence[Tensor], mode: FakeTensorMode, handed_out: bool = False
) -> Graph:
    trace = functools.partial(_graph, inputs=inputs, mode=mode, handed_out=handed_out)
    with outside_transforms(), rarely_collecting():
        return hidden_state.guarded(function, trace)


def _graph(
    function: FlatFunction, inputs: Sequence[Tensor], mode: FakeTensorMode, handed_out: bool
) -> Graph:
    layouts = list(map(tree.Layout.of, inputs))
    read: dict[int, readings.Reading] = {}
    with mode, readings.collected(read):
        fakes = [torch.empty(shape, dtype=kind, device=on) for shape, kind, on in layouts]
        try:
            module = _record_with_loops(_made_traceable(function), fakes)
            aliasing.replace_private_writes(module.graph)
            written = aliasing.overwritten(module.graph)
            if any(node.op == "get_attr" for node in written):
                raise HiddenStateError(
                    "A traced function can't write into a tensor that it wasn't given, such as "
                    "one in its closure. Pass that in, and return its new value."
                )
            if any(map(aliasing.may_overlap, written)):  # removing that mutation goes wrong
                raise TraceError("A traced function can't write through `unfold` or `expand`.")
            copied = tuple(k for k, node in enumerate(placeholders(module)) if node in written)
            if written:
                module = _record(_without_mutation(module, copied), fakes)
        except InputError:
            raise
        except Exception as error:
            raise TraceError(
                f"The code at {location(error)} can't be traced ({summary(error)})."
                + _REMEDIES.get(type(error), "")
            ) from error
    simplify(module.graph, handed_out)
    constants = _lift_constants(module)
    relocate(module, constants, handed_out)
    return Graph(
        module, constants, tuple(map(tree.Layout.of, constants)), copied, tuple(read.values())
    )


def unrolls() -> bool:
    """Whether the trace that is under way needs the loops that it differentiates unrolled."""
    return _UNROLLING.get()


def _record(function: FlatFunction, fakes: list[Tensor]) -> fx.GraphModule:
    module = recorded(lambda *args: list(function(*args)), fakes, DECOMPOSITIONS)
    for node in module.graph.nodes:
        if isinstance(node.target, HigherOrderOperator):
            raise control_flow.refusal(node.target)
        if node.op == "get_attr" and not isinstance(held := getattr(module, node.target), Tensor):
            raise TraceError(f"A graph can't hold a {type(held).__name__}. Draw from a key.")
    return module


def _record_with_loops(function: FlatFunction, fakes: list[Tensor]) -> fx.GraphModule:
    try:
        return _record(function, fakes)
    except Unroll:
        pass
    except RuntimeError as error:
        # Autograd visits all that leads to a loop, even what only an unused result depends on.
        if not re.search("derivative for .* is not implemented", str(error)):
            raise
    with assigned(_UNROLLING, True):
        return _record(function, fakes)


def _made_traceable(function: FlatFunction) -> FlatFunction:
    def call(*inputs: Tensor) -> Sequence[Tensor]:
        with (
            control_flow.in_python(),
            devices.resumed(),
            generators.unseedable(),
            torch.autograd.set_multithreading_enabled(False),  # a loop's backward pass traces
            private.tracking_views(True),  # or a view's gradient would depend on strides
            readings.Conversions(),
            readings.Scalars(),
            Indexing() as indexing,
        ):
            if parts.current_part():  # a loop's body lies in the part that the loop does
                parts.mark()
            outputs = function(*inputs)
        indexing.check(outputs)
        return outputs

    return call


def _without_mutation(module: fx.GraphModule, copied: Sequence[int]) -> FlatFunction:
    constants = _lift_constants(module)

    def on_copies(*inputs: Tensor) -> Sequence[Tensor]:
        with torch.no_grad():
            return module.forward(*(x.clone() if k in copied else x for k, x in enumerate(inputs)))

    return lambda *inputs: torch.func.functionalize(on_copies)(*inputs, *constants)


def _lift_constants(module: fx.GraphModule) -> list[Tensor]:
    """Make captured tensors into inputs, so that the graph's text says all that it does."""
    graph, constants = module.graph, []
    lifted: dict[int, fx.Node] = {}
    first_operation = next(node for node in graph.nodes if node.op != "placeholder")
    for node in (captured := list(graph.find_nodes(op="get_attr"))):
        value = getattr(module, str(node.target))
        if id(value) not in lifted:
            constants.append(value)
            with graph.inserting_before(first_operation):
                lifted[id(value)] = graph.placeholder(f"constant_{len(constants)}")
            # Not the value itself: a graph may be kept for longer than a data set should be.
            lifted[id(value)].meta["val"] = node.meta["val"]
        node.replace_all_uses_with(lifted[id(value)])
    for node in captured:
        graph.erase_node(node)
    module.recompile()
    return constants


class _Captures(FunctionMode):
    """Lets a loop's body close over rows of a `torch.vmap` around it, by tracing on fake ones."""

    def __init__(self) -> None:
        super().__init__()
        self._pairs: dict[int, tuple[Tensor, Tensor]] = {}

    def call(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        args, kwargs = tree_map_only(Tensor, self.as_fake, (args, kwargs))
        return func(*args, **kwargs)

    def as_fake(self, tensor: Tensor) -> Tensor:
        if not is_functorch_wrapped_tensor(tensor):
            return tensor
        if peek_interpreter_stack() is not None:  # the body has a vmap of its own
            mode = proxy_tensor.get_proxy_mode()
            if mode and not proxy_tensor.has_proxy_slot(layers(tensor)[-1], mode.tracer):
                raise ValueError("a vmap inside a loop uses a tensor from outside the loop")
            return tensor
        if id(tensor) not in self._pairs:
            with DisableTorchFunction(), proxy_tensor.disable_proxy_modes_tracing():
                fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            self._pairs[id(tensor)] = fake, tensor
        return self._pairs[id(tensor)][0]

    def original(self, tensor: Tensor) -> Tensor:
        return next((row for fake, row in self._pairs.values() if fake is tensor), tensor)
