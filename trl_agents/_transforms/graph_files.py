"""A traced graph as bytes, with the bodies of its loops."""

import functools
import operator
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.serialization  # unpickling would import it, and so outdate the next kept trace
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._pytree import tree_map_only

from trl_agents._transforms import tracing
from trl_agents._transforms.plan import BODIES
from trl_agents._transforms.simplify import is_loop


def dumps(graph: tracing.Graph) -> bytes:
    bodies = {digest: _nodes(BODIES[digest]) for digest in _bodies(graph.module)}
    return pickle.dumps((_nodes(graph.module), bodies, graph.constants))


def loads(contents: bytes) -> tracing.Graph:
    """It unpickles, so it is only for the private cache."""
    main, bodies, constants = pickle.loads(contents)
    for digest, body in bodies.items():
        BODIES.setdefault(digest, _module(body))
    return tracing.Graph(_module(main), constants)


@dataclass(frozen=True)
class _Use:
    position: int


@dataclass(frozen=True)
class _Value:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def _bodies(module: fx.GraphModule) -> Iterator[str]:
    for digest in (str(node.args[0]) for node in module.graph.nodes if is_loop(node)):
        yield digest
        yield from _bodies(BODIES[digest])


def _nodes(module: fx.GraphModule) -> list[tuple[Any, ...]]:
    uses = {node: _Use(position) for position, node in enumerate(module.graph.nodes)}

    def value(x: Tensor) -> _Value:
        return _Value(tuple(x.shape), x.stride(), x.dtype, x.device)

    return [
        (
            node.op,
            node.target.name() if isinstance(node.target, torch._ops.OpOverload) else node.target,
            fx.node.map_arg((node.args, node.kwargs), uses.__getitem__),  # type: ignore[arg-type]
            tree_map_only(Tensor, value, node.meta.get("val")),
        )
        for node in uses
    ]


def _module(nodes: list[tuple[Any, ...]]) -> fx.GraphModule:
    graph, made = fx.Graph(), list[fx.Node]()
    for kind, target, arguments, value in nodes:
        if kind == "call_function" and isinstance(target, str):
            name = target.replace("::", ".") + ("" if "." in target else ".default")
            target = operator.attrgetter(name)(torch.ops)
        args, kwargs = fx.node.map_aggregate(
            arguments, lambda x: made[x.position] if isinstance(x, _Use) else x
        )
        made.append(graph.create_node(kind, target, args, kwargs))
        made[-1].meta["val"] = tree_map_only(_Value, _stand_in, value)
    return _LazyGraphModule({}, graph)


@functools.cache
def _stand_in(value: _Value) -> Tensor:
    with _mode():
        return torch.empty_strided(
            value.shape, value.strides, dtype=value.dtype, device=value.device
        )


_mode = functools.cache(FakeTensorMode)
