"""Turns a function of tensors into a graph of plain, mutation-free operations."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import get_decompositions
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from trl_agents._base.errors import InputError, location, summary
from trl_agents._transforms import tree
from trl_agents._transforms.simplify import simplify

aten = torch.ops.aten
FlatFunction = Callable[..., Sequence[Tensor]]


class TraceError(InputError):
    """A function does something that a graph can't hold, such as branching on a tensor."""


@dataclass(frozen=True)
class Graph:
    """A traced function. Its module takes the function's inputs, then `constants`."""

    module: fx.GraphModule
    constants: list[Tensor]

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.module.forward(*inputs, *self.constants)

    def vmapped(self, inputs: Sequence[Tensor]) -> "Graph":
        """The graph for `inputs` that all have one more leading axis."""
        return trace(torch.vmap(self, randomness="different"), inputs)


def trace_nested(function: Callable[..., Any], *args: Any) -> tuple[Graph, tree.Structure]:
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
    layouts = [(x.shape, _strides(x), x.dtype, x.device) for x in inputs]
    with outside_transforms():
        with FakeTensorMode(allow_non_fake_inputs=True):
            fakes = [torch.empty_strided(*x[:2], dtype=x[2], device=x[3]) for x in layouts]
            try:
                module = _record(function, fakes)
                if any(_mutates(node) for node in module.graph.nodes):
                    constants = _lift_constants(module)
                    module = _record(_without_mutation(Graph(module, constants)), fakes)
            except InputError:
                raise
            except Exception as error:
                raise TraceError(
                    f"The code at {location(error)} can't be traced ({summary(error)})."
                ) from error
        simplify(module.graph)
        return Graph(module, [x.detach().contiguous() for x in _lift_constants(module)])


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Step out of any vmap or trace that is under way, so that a new trace starts clean."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(temporarily_clear_interpreter_stack())
        stack.enter_context(_disable_current_modes())
        for _ in _get_current_function_mode_stack():
            stack.enter_context(_pop_mode_temporarily())
        stack.enter_context(torch.inference_mode(False))
        # Inside a vmap rule, the dispatcher is told to skip vmap.
        skipped = torch._C._dispatch_tls_local_exclude_set()
        for name in ("FuncTorchDynamicLayerFrontMode", "FuncTorchBatched"):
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


def _strides(tensor: Tensor) -> tuple[int, ...]:
    strides = [1]
    for size in reversed(tensor.shape):
        strides.insert(0, strides[0] * max(size, 1))
    return tuple(strides[1:])


def _record(function: FlatFunction, fakes: list[Tensor]) -> fx.GraphModule:
    # make_fx names inputs after the function's arguments, and a name could collide with a node's.
    module: fx.GraphModule = make_fx(lambda *args: list(function(*args)), _DECOMPOSITIONS)(*fakes)
    for node in module.graph.find_nodes(op="get_attr"):
        if is_stand_in(getattr(module, str(node.target))):
            raise TraceError("A tensor that was kept from an earlier call can't be traced.")
    return module


def _mutates(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _without_mutation(graph: Graph) -> FlatFunction:
    def on_copies(*inputs: Tensor) -> Sequence[Tensor]:
        return graph.module.forward(*(tensor.clone() for tensor in inputs))

    return lambda *inputs: torch.func.functionalize(on_copies)(*inputs, *graph.constants)


def _lift_constants(module: fx.GraphModule) -> list[Tensor]:
    """Make captured tensors into inputs, so that the graph's text says all that it does."""
    graph, constants = module.graph, []
    first_operation = next(node for node in graph.nodes if node.op != "placeholder")
    for node in (captured := list(graph.find_nodes(op="get_attr"))):
        constants.append(getattr(module, str(node.target)))
        with graph.inserting_before(first_operation):
            placeholder = graph.placeholder(f"constant_{len(constants)}")
        placeholder.meta["val"] = constants[-1]
        node.replace_all_uses_with(placeholder)
    for node in captured:
        graph.erase_node(node)
    module.recompile()
    return constants


def _batch_norm(
    value: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: float
) -> Any:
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


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(target.device, target.dtype).expand(target.shape).clone()


_NORMS = get_decompositions(
    [aten._native_batch_norm_legit, aten._native_batch_norm_legit_functional]
)
# Operations that vmap has no rule for, or a wrong one, in terms of those that it has.
_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **get_decompositions(
        [
            aten.mse_loss,
            aten.mse_loss_backward,
            aten.smooth_l1_loss,
            aten.smooth_l1_loss_backward,
            aten.huber_loss,
            aten.huber_loss_backward,
            aten.native_batch_norm_backward,
            aten.native_layer_norm_backward,
            aten.softplus_backward,
            aten.elu_backward,
            aten.mish_backward,
            aten.silu_backward,
        ]
    ),
    aten.native_batch_norm.default: _batch_norm,  # type: ignore[dict-item]
    aten.copy.default: _copy,
}
