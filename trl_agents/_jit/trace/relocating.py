"""Moves a graph's work on constants from the CPU to the device that uses the results."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from trl_agents._jit.trace.graphs import by_placeholder, is_loop, is_random, values_of
from trl_agents._jit.trace.simplify import simplify
from trl_agents._torch.context import is_fake
from trl_agents._torch.private import tree_map_only


def relocate(module: fx.GraphModule, constants: Sequence[Tensor], handed_out: bool) -> None:
    """Change `module` to take `constants`, its last inputs, where it uses them."""
    nodes = list(module.graph.nodes)
    devices = {x.device for node in nodes for x in values_of(node) if x.device.type != "cpu"}
    if len(devices) != 1:
        return
    (device,) = devices
    held = by_placeholder(module, constants)

    def must_stay(node: fx.Node) -> bool:
        if node.op == "placeholder" and (node not in held or is_fake(held[node])):
            return True
        was_fetched = not all(map(_on_cpu, node.all_input_nodes))
        leaves = any(user.op == "output" or is_loop(user) for user in node.users)
        return was_fetched or leaves or is_loop(node) or is_random(node)

    for group in _groups({node for node in nodes if _on_cpu(node)}):
        for node in () if any(map(must_stay, group)) else group:
            _move(node, device)
    simplify(module.graph, handed_out)
    module.recompile()


def _on_cpu(node: fx.Node) -> bool:
    return node.op != "output" and any(x.device.type == "cpu" for x in values_of(node))


def _groups(left: set[fx.Node]) -> Iterator[list[fx.Node]]:
    """The nodes that hang together, and so must share a device."""
    while left:
        group = [left.pop()]
        for node in group:
            found = left.intersection([*node.all_input_nodes, *node.users])
            left -= found
            group += found
        yield group


def _move(node: fx.Node, device: torch.device) -> None:
    schema: Any = getattr(node.target, "_schema", None)
    if schema and any(x.name == "device" and x.kwarg_only for x in schema.arguments):
        node.update_kwarg("device", device)
    node.meta["val"] = tree_map_only(Tensor, lambda x: x.to(device), node.meta["val"])
