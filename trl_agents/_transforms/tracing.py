"""Turns a function of tensors into a graph of plain, mutation-free operations."""

import contextlib
import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import get_decompositions
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from trl_agents._base.errors import InputError, location, summary
from trl_agents._transforms import control_flow, devices, hidden_state, tree
from trl_agents._transforms.captures import Captures, layers
from trl_agents._transforms.indexing import ScalarIndexing
from trl_agents._transforms.relocating import relocated
from trl_agents._transforms.simplify import is_random, simplify

aten = torch.ops.aten
FlatFunction = Callable[..., Sequence[Tensor]]

# Torch's tracer and Inductor keep their state in globals, and agents may share modules. So one
# thread traces, compiles or binds at a time. Each may lead to the others, hence a single lock.
LOCK = threading.RLock()

_CAPTURING = ContextVar("capturing", default=False)
_UNROLLING = ContextVar("unrolling", default=False)


_REMEDIES: dict[type, str] = {
    DataDependentOutputException: " It reads a tensor's value: choose with torch.where.",
    DynamicOutputShapeException: " Its result's shape depends on values: use a mask or index_add.",
}


class TraceError(InputError):
    """A function does something that a graph can't hold, such as branching on a tensor."""


class HiddenStateError(TraceError):
    """A function changes Python state, or draws from a generator that isn't torch's."""


class SecondDerivative(BaseException):
    """A loop's backward pass has none of its own, so the trace starts again with loops unrolled.

    It is no `Exception`, which the code between the two might catch.
    """


@dataclass(frozen=True)
class Graph:
    """A traced function. Its module takes the function's inputs, then `constants`."""

    module: fx.GraphModule
    constants: list[Tensor]

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.module.forward(*inputs, *self.constants)

    def vmapped(self, inputs: Sequence[Tensor], axes: Sequence[int | None] = ()) -> "Graph":
        """The graph for `inputs` that have one more axis: each at its `axes`, or else in front."""
        return trace(torch.vmap(self, tuple(axes) or 0, randomness="different"), inputs)

    @property
    def draws(self) -> bool:
        """Whether it uses torch's global generator."""
        return any(map(is_random, self.module.graph.nodes))

    def giving(self, positions: Sequence[int]) -> "Graph":
        """The graph that computes only these of its results."""
        graph = fx.Graph()
        outputs: Any = graph.graph_copy(self.module.graph, {})
        graph.output([outputs[position] for position in positions])
        simplify(graph)
        return Graph(fx.GraphModule(self.module, graph), self.constants)


def trace_nested(function: Callable[..., object], *args: object) -> tuple[Graph, tree.Structure]:
    """Trace a function of nests. The graph is flat, and comes with its result's structure."""
    inputs, structure = tree.flatten(args)
    structures = []

    def flat(*leaves: Tensor) -> list[Tensor]:
        outputs, result = tree.flatten(function(*tree.unflatten(leaves, structure)))
        structures.append(result)
        return outputs

    return trace(flat, inputs), structures[0]


def trace(function: FlatFunction, inputs: Sequence[Tensor]) -> Graph:
    """Trace on stand-ins for `inputs`: no arithmetic is done, and no value is read."""
    graph = _trace(function, inputs, FakeTensorMode(allow_non_fake_inputs=True))
    if any(map(is_stand_in, graph.constants)):
        raise TraceError("A tensor that was kept from an earlier call can't be traced.")
    with outside_transforms():
        return Graph(graph.module, [x.detach().contiguous() for x in graph.constants])


def trace_closure(function: FlatFunction, inputs: Sequence[Tensor]) -> Graph:
    """Like `trace`, but the constants may be tensors of a trace or a vmap that is under way."""
    mode = _fake_mode() or FakeTensorMode(allow_non_fake_inputs=True)
    if not (in_transform() or _CAPTURING.get()):
        return _trace(function, inputs, mode)
    captures = Captures()

    def capturing(*leaves: Tensor) -> list[Tensor]:
        with captures:
            outputs = function(*leaves)
        return list(map(captures.stand_in, outputs))

    token = _CAPTURING.set(True)
    try:
        graph = _trace(capturing, inputs, mode)
    finally:
        _CAPTURING.reset(token)
    return Graph(graph.module, list(map(captures.original, graph.constants)))


def _trace(function: FlatFunction, inputs: Sequence[Tensor], mode: FakeTensorMode) -> Graph:
    with outside_transforms():
        return hidden_state.guarded(function, lambda f: _graph(f, inputs, mode), HiddenStateError)


def _graph(function: FlatFunction, inputs: Sequence[Tensor], mode: FakeTensorMode) -> Graph:
    layouts = list(map(tree.Layout.of, inputs))
    with outside_transforms():
        with mode:
            fakes = [torch.empty(shape, dtype=kind, device=on) for shape, kind, on in layouts]
            try:
                module = _record_with_loops(_made_traceable(function), fakes)
                if any(_mutates(node) for node in module.graph.nodes):
                    constants = _lift_constants(module)
                    module = _record(_without_mutation(Graph(module, constants)), fakes)
            except InputError:
                raise
            except Exception as error:
                raise TraceError(
                    f"The code at {location(error)} can't be traced ({summary(error)})."
                    + _REMEDIES.get(type(error), "")
                ) from error
        simplify(module.graph)
        return Graph(module, relocated(module, _lift_constants(module)))


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Step out of any vmap or trace that is under way, and wait for that of another thread."""
    with LOCK, contextlib.ExitStack() as stack:
        stack.enter_context(temporarily_clear_interpreter_stack())
        stack.enter_context(_disable_current_modes())
        for _ in _get_current_function_mode_stack():
            stack.enter_context(_pop_mode_temporarily())
        stack.enter_context(torch.inference_mode(False))
        # Inside a vmap rule, the dispatcher is told to skip vmap, and in torch 2.11 more.
        skipped = torch._C._dispatch_tls_local_exclude_set()
        for name in ("FuncTorchDynamicLayerFrontMode", "FuncTorchBatched", "PythonTLSSnapshot"):
            skipped = skipped.remove(getattr(torch._C.DispatchKey, name))
        included = torch._C._dispatch_tls_local_include_set()
        stack.enter_context(torch._C._ForceDispatchKeyGuard(included, skipped))
        yield


def is_mapped(tensor: Tensor) -> bool:
    """Whether `tensor` is one row of a `torch.vmap`."""
    return torch._C._functorch.is_batchedtensor(tensor)


def is_stand_in(value: object) -> bool:
    """Whether `value` is a tensor that is being traced."""
    return isinstance(value, FakeTensor)


def is_plain(tensor: Tensor) -> bool:
    """Whether `tensor` is only numbers in memory: not traced, mapped or differentiated."""
    return not (is_stand_in(tensor) or len(layers(tensor)) > 1 or tensor.requires_grad)


def in_trace() -> bool:
    return _fake_mode() is not None


def unrolls() -> bool:
    """Whether the trace that is under way needs the loops that it differentiates unrolled."""
    return _UNROLLING.get()


def in_transform() -> bool:
    """Whether a `torch.vmap`, or another transform of `torch.func`, is under way."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def is_differentiated(tensors: Iterable[Tensor]) -> bool:
    """Whether derivatives may be asked of what is computed from `tensors`, in either mode."""
    if torch.autograd.forward_ad._current_level >= 0:
        return True
    return torch.is_grad_enabled() and any(x.requires_grad for t in tensors for x in layers(t))


def placeholders(module: fx.GraphModule) -> list[fx.Node]:
    return list(module.graph.find_nodes(op="placeholder"))


def results(module: fx.GraphModule) -> list[fx.Node]:
    return list(module.graph.output_node().args[0])  # type: ignore[arg-type]


def digest(module: fx.GraphModule) -> str:
    """A hash of all that a graph does, and of its inputs' shapes, but not of its nodes' names."""
    numbers = {node: f"%{number}" for number, node in enumerate(module.graph.nodes)}
    lines = []
    for node in module.graph.nodes:
        if node.op == "placeholder":
            value = node.meta["val"]
            lines.append(repr((value.shape, value.dtype, value.device)))
        else:
            arguments = fx.node.map_arg((node.args, node.kwargs), numbers.__getitem__)
            lines.append(f"{node.target} {arguments}")
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def _fake_mode() -> FakeTensorMode | None:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)


def _record(function: FlatFunction, fakes: list[Tensor]) -> fx.GraphModule:
    # make_fx names inputs after the function's arguments, and a name could collide with a node's.
    module = make_fx(lambda *args: list(function(*args)), _DECOMPOSITIONS)(*fakes)
    for node in module.graph.nodes:
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            raise control_flow.refusal(node.target)
    return module


def _record_with_loops(function: FlatFunction, fakes: list[Tensor]) -> fx.GraphModule:
    with contextlib.suppress(SecondDerivative):
        return _record(function, fakes)
    token = _UNROLLING.set(True)
    try:
        return _record(function, fakes)
    finally:
        _UNROLLING.reset(token)


def _made_traceable(function: FlatFunction) -> FlatFunction:
    def call(*inputs: Tensor) -> Sequence[Tensor]:
        with control_flow.in_python(), devices.resumed(), ScalarIndexing() as indexing:
            outputs = function(*inputs)
        indexing.check(outputs)
        return outputs

    return call


def _mutates(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _without_mutation(graph: Graph) -> FlatFunction:
    def on_copies(*inputs: Tensor) -> Sequence[Tensor]:
        return graph.module.forward(*(tensor.clone() for tensor in inputs))

    return lambda *inputs: torch.func.functionalize(on_copies)(*inputs, *graph.constants)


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


def _batch_norm(
    value: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor,
    training: bool,
    *rest: float,
) -> tuple[Tensor, ...]:
    """BatchNorm with its change to the running statistics spelt out: its schema hides it."""
    if mean is None:
        return _NORMS[aten._native_batch_norm_legit.no_stats](value, weight, bias, training, *rest)
    *outputs, new_mean, new_variance = _NORMS[aten._native_batch_norm_legit_functional.default](
        value, weight, bias, mean, variance, training, *rest
    )
    if training:
        mean.copy_(new_mean)
        variance.copy_(new_variance)
    return tuple(outputs)


def _cudnn_batch_norm(value: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return *_batch_norm(value, *rest), value.new_empty(0, dtype=torch.uint8)  # and a workspace


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(target.device, target.dtype).expand(target.shape).clone()


_NORMS = get_decompositions(
    [aten._native_batch_norm_legit, aten._native_batch_norm_legit_functional]
)
# Operations that vmap has no rule for, or a wrong one, in terms of those that it has.
_DECOMPOSITIONS: dict[Any, Callable[..., object]] = {
    **get_decompositions(
        [
            aten.mse_loss,
            aten.mse_loss_backward,
            aten.smooth_l1_loss,
            aten.smooth_l1_loss_backward,
            aten.huber_loss,
            aten.huber_loss_backward,
            aten.native_batch_norm_backward,
            aten.cudnn_batch_norm_backward,
            aten.miopen_batch_norm_backward,
            aten.native_layer_norm_backward,
            aten.softplus_backward,
            aten.elu_backward,
            aten.mish_backward,
            aten.silu_backward,
            aten.fill,
        ]
    ),
    aten.native_batch_norm.default: _batch_norm,  # type: ignore[dict-item]
    aten.cudnn_batch_norm.default: _cudnn_batch_norm,
    aten.miopen_batch_norm.default: _batch_norm,
    aten.copy.default: _copy,
    aten.zero.default: torch.zeros_like,
}
