"""The one call of Inductor."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from trl_agents._base import hashing
from trl_agents._jit.compile import fidelity
from trl_agents._jit.compile.cache import INDUCTOR
from trl_agents._jit.trace import graphs
from trl_agents._jit.trace.simplify import CHECKS
from trl_agents._torch import private
from trl_agents._torch.private import FakeTensorMode

aten = torch.ops.aten

_PURE = {aten.copy_.default: aten.copy.default, aten.index_put_.default: aten.index_put.default}
_OPTIONS = {
    "realize_reads_threshold": 0,  # what is used twice is computed once, which makes less code
    "deterministic": True,  # a GPU's order of sums isn't chosen by timing them
    "graph_partition": False,  # it serves CUDA graphs of Inductor's own
}

# A CUDA build of torch says this when Inductor loads on a machine without a GPU.
logging.getLogger("torch.utils.cpp_extension").addFilter(
    lambda record: not record.getMessage().startswith("No CUDA runtime is found")
)


def compiled(
    module: fx.GraphModule, options: Mapping[str, object]
) -> tuple[Callable[..., object], list[Tensor]]:
    """`module` behind Inductor's Python wrapper, and the constants that Inductor has made."""
    _adapt_inductor()
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=private.ShapeEnv())
    with (
        private.inductor_config.patch({**_OPTIONS, **fidelity.OPTIONS, **options}),
        private.enable_python_dispatcher(),
    ):
        with mode:
            module = _decomposed(module, inputs := examples(module))
        with private.guards.tracing(private.guards.TracingContext(mode)):
            result: Any = private.compile_fx_inner(module, inputs, is_inference=True)
    constants = getattr(result, "constants", None) or {}
    return lambda *tensors: result(list(tensors)), list(constants.values())


def has_run() -> bool:
    return bool(_adapt_inductor.cache_info().currsize)


def _decomposed(module: fx.GraphModule, inputs: list[Tensor]) -> fx.GraphModule:
    """In Inductor's operators, with nothing written until the end, and then in the inputs' order.

    AOTAutograd would give the same, but traces twice, for graphs of any kind.
    """
    graph, places = module.graph, {node: node for node in graphs.placeholders(module)}
    last: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        if node.target is aten.copy_.default or node.target is aten.index_put_.default:
            last[places.setdefault(node, places[node.all_input_nodes[0]])] = node
            node.target = _PURE[node.target]
    with graph.inserting_before(graph.output_node()):
        for node in (node for node in graphs.placeholders(module) if node in last):
            graph.call_function(aten.copy_.default, (node, last[node]))
    run = fx.Interpreter(module, garbage_collect_values=False).run
    module = graphs.recorded(run, inputs, private.select_decomp_table())
    module.graph.eliminate_dead_code(lambda node: node.is_impure() or node.target in CHECKS)
    private.remove_noop_ops(module.graph)
    return module


def examples(module: fx.GraphModule) -> list[Tensor]:
    return list(map(graphs.empty_like, graphs.placeholders(module)))


@functools.cache
def _adapt_inductor() -> None:
    _lower_the_hash()
    _keep_order_of_writes()
    for check in CHECKS:  # torch 2.11 would drop that of a factorisation
        fx.node.has_side_effect(check)
    INDUCTOR.replace(sympy, "simplify", _simplified)


def _simplified(stock: Any, term: Any, *args: Any, **kwargs: Any) -> Any:
    """Most indices are a sum of variables with whole factors, which can't be any simpler."""
    plain = isinstance(term, sympy.Expr) and all(
        factor.is_Integer and (x.is_Symbol or x == 1)
        for x, factor in term.as_coefficients_dict().items()
    )
    return term if plain else stock(term, *args, **kwargs)


def _lower_the_hash() -> None:
    ops = private.loop_ops

    def of_words(key: Any, position: Any) -> Any:
        return hashing.formula(
            key, position, lambda x: ops.constant(x, torch.int64), ops.bitwise_right_shift
        )

    @private.register_lowering(hashing.HASH, broadcast=True)
    def _(key: Any, position: Any) -> Any:
        words = private.make_pointwise(of_words)(key, position)
        words.realize()  # a hash of a hash would otherwise be written out again for each draw
        return words


def _keep_order_of_writes() -> None:
    """When it reshapes a loop to fuse it, it forgets what must come before that loop."""
    if torch.__version__ >= "2.16":
        return

    def reshaped(stock: Any, node: Any, *args: Any, **kwargs: Any) -> None:
        orderings = [x for x in node.read_writes.reads if not isinstance(x, private.MemoryDep)]
        stock(node, *args, **kwargs)
        accesses = node.read_writes
        for ordering in orderings:
            accesses = accesses.with_read(ordering)
        node.set_read_writes(accesses.rename(node.mutation_renames))

    INDUCTOR.replace(private.SchedulerNode, "recompute_size_and_body", reshaped)
