"""A traced graph, the ways in which a trace can fail, and questions about nodes."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from trl_agents._base.errors import InputError
from trl_agents._jit.trace import readings
from trl_agents._torch import private, tree
from trl_agents._torch.private import proxy_tensor, tree_leaves

FlatFunction = Callable[..., Sequence[Tensor]]

BODIES: dict[str, fx.GraphModule] = {}  # of loops, by digest, as an operator can't take a function


class TraceError(InputError):
    """A function does something that a graph can't hold, such as branching on a tensor."""


class HiddenStateError(TraceError):
    """A function changes Python state, or draws from a generator that isn't torch's."""


@dataclasses.dataclass(frozen=True)
class Graph:
    """A traced function. Its module takes the function's inputs, then `constants`.

    Attributes:
        constants: The very tensors that the function captured, which may change.
        layouts: Those that the constants had in the trace.
        overwritten: The positions of the inputs that it wrote into. The graph takes copies.
        read: The captured tensors that Python read, with the values that the graph is for.
    """

    module: fx.GraphModule
    constants: list[Tensor]
    layouts: tuple[tree.Layout, ...] = ()
    overwritten: tuple[int, ...] = ()
    read: tuple[readings.Reading, ...] = ()

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.module.forward(*inputs, *self.placed())

    def placed(self) -> list[Tensor]:
        """The constants as they are now, on the devices where the graph uses them."""
        readings.add(self.read)  # it may be about to become part of another graph
        pairs = zip(self.constants, self._devices, strict=True)
        return [x if x.device == device else x.to(device) for x, device in pairs]

    @functools.cached_property
    def _devices(self) -> list[torch.device]:
        return [x.meta["val"].device for x in by_placeholder(self.module, self.constants)]

    def is_current(self) -> bool:
        """Whether it still holds for what it captured. `module.double()` keeps those objects."""
        layouts = tuple(map(tree.Layout.of, self.constants))
        return layouts == self.layouts and all(x.holds() for x in self.read)

    def reads(self, position: int) -> bool:
        """Whether it has a use for that input."""
        return bool(placeholders(self.module)[position].users)

    def digest(self) -> str:
        return digest(self.module)


class Loop(NamedTuple):
    """The arguments of the loop operator.

    Its body takes the carry, one of each of `rows`, and `shared`. It gives the next carry, then
    values to stack. It runs `length` times, or as often as the tensor `count` says.
    """

    body: str
    length: int
    count: fx.Node | None  # type: ignore[assignment]
    carry: list[fx.Node]
    rows: list[fx.Node]
    shared: list[fx.Node]

    @classmethod
    def of(cls, node: fx.Node) -> "Loop":
        arguments: Any = node.args
        return cls(*arguments)

    @property
    def given(self) -> list[fx.Node]:
        """What the inputs of its body come from."""
        return [*self.carry, *self.rows, *self.shared]


def recorded(
    function: Callable[..., object], fakes: Sequence[Tensor], decompositions: Any
) -> fx.GraphModule:
    # make_fx names inputs after the function's arguments, and a name could collide with a node's.
    record = proxy_tensor.make_fx(
        lambda *x: function(*x), decompositions, _disable_torch_fn_metadata_mode=True
    )
    with private.use_lazy_graph_module(True):  # most graphs are never run from Python
        return record(*fakes)


def placeholders(module: fx.GraphModule) -> list[fx.Node]:
    return list(module.graph.find_nodes(op="placeholder"))


def by_placeholder(module: fx.GraphModule, constants: Sequence[Tensor]) -> dict[fx.Node, Tensor]:
    """Constants are the last inputs."""
    nodes = placeholders(module)
    return dict(zip(nodes[len(nodes) - len(constants) :], constants, strict=True))


def results(module: fx.GraphModule) -> list[fx.Node]:
    return list(module.graph.output_node().args[0])  # type: ignore[arg-type]


def digest(module: fx.GraphModule) -> str:
    """A hash of all that a graph does, and of its values' layouts, but not of its nodes' names."""
    numbers = {node: f"%{number}" for number, node in enumerate(module.graph.nodes)}
    lines = []
    for node in module.graph.nodes:
        target = "" if node.op == "placeholder" else getattr(node.target, "_schema", node.target)
        arguments = fx.node.map_arg((node.args, node.kwargs), numbers.__getitem__)
        values = values_of(node)
        strides = [x.stride() for x in values if node.op != "placeholder"]
        lines.append(f"{target} {arguments} {list(map(tree.Layout.of, values))} {strides}")
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def is_loop(node: fx.Node) -> bool:
    return getattr(node.target, "_name", None) == "trl_agents::loop"


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def draws(module: fx.GraphModule) -> bool:
    """Whether it uses torch's global generator."""
    return any(map(is_random, module.graph.nodes))


def empty_like(node: fx.Node) -> Tensor:
    """A contiguous tensor for its value."""
    value = node.meta["val"]
    return torch.empty(value.shape, dtype=value.dtype, device=value.device)


def values_of(node: fx.Node) -> list[Tensor]:
    return [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, Tensor)]
