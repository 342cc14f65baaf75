"""Cuts a graph into segments: at its loops, and between its large parts."""

import functools
from operator import getitem
from typing import NamedTuple

from torch import fx

from trl_agents._jit.trace import aliasing
from trl_agents._jit.trace.graphs import is_loop, is_random
from trl_agents._jit.trace.parts import is_mark

# Nodes on either side. Each segment costs the C++ compiler a second, and nothing is fused across.
_WORTH_A_CUT = 120
_LARGEST = 800  # nodes of one part. Beyond that it is cut, so that several cores can compile it.


class Segment(NamedTuple):
    """Nodes without a loop, the names of their parts, and the loop that follows them, if any."""

    nodes: list[fx.Node]
    parts: list[str]
    loop: fx.Node | None = None


def cut(module: fx.GraphModule, between_parts: bool) -> list[Segment]:
    """It may add nodes to the graph."""
    graph, segments = module.graph, list[Segment]()
    pieces, name, homes = [Segment([], [])], "", dict[fx.Node, Segment]()
    for node in list(graph.nodes):
        if is_mark(node):
            if node.args[0] != name:
                pieces.append(Segment([], [name := str(node.args[0])]))
        elif is_loop(node) or node.op == "output":
            *first, last = _joined(pieces, between_parts)
            segments += [*first, last._replace(loop=node if is_loop(node) else None)]
            pieces = [Segment([], [name])]
        elif node.op == "call_function" and not any(map(is_loop, node.all_input_nodes)):
            if node.target is not getitem and len(pieces[-1].nodes) >= _LARGEST:
                pieces.append(Segment([], [name]))
            # A tuple can't be stored, so its items are taken where it is made.
            homes[node] = homes[node.all_input_nodes[0]] if node.target is getitem else pieces[-1]
            homes[node].nodes.append(node)
    return segments


def _joined(pieces: list[Segment], between_parts: bool) -> list[Segment]:
    found, left = [Segment([], [])], sum(len(piece.nodes) for piece in pieces)
    for piece in (piece for piece in pieces if piece.nodes):
        sizes = len(found[-1].nodes), left, 2 * len(piece.nodes)
        if between_parts and min(sizes) >= _WORTH_A_CUT:
            found.append(Segment([], []))
        found[-1].nodes.extend(piece.nodes)
        found[-1].parts.extend(filter(None, piece.parts))
        left -= len(piece.nodes)
    for k, segment in enumerate(found[1:], 1):
        _make_own_views(segment, {node for earlier in found[:k] for node in earlier.nodes})
    return found


def _make_own_views(segment: Segment, earlier: set[fx.Node]) -> None:
    """A value that crosses a cut is stored. So each segment makes its own views and constants."""
    nodes = segment.nodes[:]
    segment.nodes.clear()

    @functools.cache
    def own(node: fx.Node) -> fx.Node:
        if node not in earlier or not _is_cheap(node):
            return node
        segment.nodes.append(copy := node.graph.node_copy(node, own))
        return copy

    for node in nodes:
        with node.graph.inserting_before(node):
            for given in node.all_input_nodes:
                node.replace_input_with(given, own(given))
        segment.nodes.append(node)


def _is_cheap(node: fx.Node) -> bool:
    return aliasing.is_view(node) or not (node.all_input_nodes or is_random(node))
