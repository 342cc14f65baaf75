"""Runs a module that carries a state over [sequences, time], as a loop that compiles.

As in TorchRL's recurrent mode, a sequence starts from the state in its first row, and starts again
from that of each row where "is_init" is set. Unlike there, every row gets its next state.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from tensordict.utils import expand_as_right
from torch import Tensor, nn
from torch.nn.functional import dropout, linear
from torchrl.modules import GRU, LSTM, GRUModule, LSTMModule, set_recurrent_mode

from trl_agents._bind.torchrl_patches import is_altered
from trl_agents._jit import scan, unkeyed_scan
from trl_agents._torch import tree
from trl_agents._torch.tree import Nest, Path, path_of

Step = Callable[[TensorDictBase], TensorDictBase]

IS_INIT = "is_init"


def state_keys(module: TensorDictModuleBase) -> list[Path]:
    """What it reads, and writes again under "next"."""
    written = set(map(path_of, module.out_keys))
    return [key for key in map(path_of, module.in_keys) if ("next", *key) in written]


def over_time(module: TensorDictModuleBase, as_written: bool) -> Callable[[TensorDictBase], Nest]:
    """From rows that have its inputs, its states and "is_init", to its outputs."""
    network = _stock_network(module)
    if network is None:
        return functools.partial(_step_by_step, module.forward, module, scan)
    if as_written and not network.dropout:  # which would draw in another order
        return functools.partial(_step_by_step, module.forward, module, unkeyed_scan)
    return functools.partial(_layer_by_layer, network, module)


def is_blank(states: list[Tensor], batch: torch.Size) -> Tensor:
    """Where all of them are zero, as at an episode's start: [*batch, 1]."""
    numbers = [x.reshape(*batch, x.shape[len(batch) :].numel()) != 0 for x in states]
    return ~torch.cat(numbers, -1).any(-1, keepdim=True)


def _stock_network(module: nn.Module) -> nn.RNNBase | None:
    """The GRU or LSTM in a stock module, if nothing about either was changed."""
    if type(module) not in (GRUModule, LSTMModule) or is_altered(module):
        return None
    network: Any = module.gru if type(module) is GRUModule else module.lstm
    plain = type(network) in (nn.GRU, nn.LSTM, GRU, LSTM) and not is_altered(network)
    return network if plain and not network.proj_size else None


def _layer_by_layer(network: nn.RNNBase, keys: TensorDictModuleBase, rows: TensorDictBase) -> Nest:
    """The outputs of a stock module with these `keys`. Only products with the state are looped."""
    value, stored = rows[keys.in_keys[0]], [rows[key] for key in state_keys(keys)]
    layers = []
    for layer in range(network.num_layers):
        if layer and network.dropout:
            value = dropout(value, network.dropout, network.training)
        starts = [x[:, :, layer] for x in stored]
        layers.append(_layer(network, layer, value, starts, rows[IS_INIT]))
        value = layers[-1][0]
    states = (torch.stack(parts, 2) for parts in zip(*layers, strict=True))
    return tree.from_paths(zip(map(path_of, keys.out_keys), [value, *states], strict=True))


def _step_by_step(
    step: Step, keys: TensorDictModuleBase, scan: Callable[..., Any], rows: TensorDictBase
) -> Nest:
    """The outputs of a module that takes one step. It sees "is_init" only with a blank state."""
    names, count = state_keys(keys), rows.shape[0]

    def advance(carried: list[Tensor], row: TensorDictBase) -> tuple[list[Tensor], Nest]:
        states = _restarted(carried, [row[name] for name in names], row[IS_INIT])
        row = row.copy().update(dict(zip(names, states, strict=True)))
        row[IS_INIT] = row[IS_INIT] & is_blank(states, row.batch_size)
        with set_recurrent_mode(False):
            outputs = step(row).select(*keys.out_keys)
        return [outputs["next", *name] for name in names], tree.as_nest(outputs)

    first = [rows[name][:, 0] for name in names]
    by_time = rows.select(*keys.in_keys, IS_INIT, strict=False).transpose(0, 1)
    if len(by_time) == 1:
        return tree.map_leaves(lambda x: x[:, None], advance(first, by_time[0])[1])
    leaves = TensorDict(tree.as_nest(by_time), [len(by_time), count])
    return tree.map_leaves(
        lambda x: x.transpose(0, 1), scan(advance, first, leaves, len(leaves))[1]
    )


def _layer(
    network: nn.RNNBase, layer: int, value: Tensor, stored: list[Tensor], restarts: Tensor
) -> list[Tensor]:
    """Its states after each step. The first of them is its output."""
    of_input, of_state, input_bias, state_bias = (
        getattr(network, f"{name}_l{layer}", None)
        for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    )
    assert of_input is not None
    assert of_state is not None
    cell = _gru if len(stored) == 1 else _lstm

    def advance(carried: list[Tensor], row: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        given, restart, *fresh = row
        states = _restarted(carried, fresh, restart)
        after = cell(given, linear(states[0], of_state, state_bias), *states)
        return after, after

    value, restarts, *stored = (x.transpose(0, 1) for x in (value, restarts, *stored))
    rows = [linear(value.contiguous(), of_input, input_bias), restarts, *stored]
    first = [x[0] for x in stored]
    if len(value) == 1:
        return [x[:, None] for x in advance(first, [x[0] for x in rows])[0]]
    return [x.transpose(0, 1) for x in unkeyed_scan(advance, first, rows, len(value))[1]]


def _gru(given: Tensor, recalled: Tensor, hidden: Tensor) -> list[Tensor]:
    (reset, keep, new), (of_reset, of_keep, of_new) = given.chunk(3, -1), recalled.chunk(3, -1)
    new = torch.tanh(new + torch.sigmoid(reset + of_reset) * of_new)
    return [new + torch.sigmoid(keep + of_keep) * (hidden - new)]


def _lstm(given: Tensor, recalled: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
    admit, keep, new, show = (given + recalled).chunk(4, -1)
    cell = torch.sigmoid(keep) * cell + torch.sigmoid(admit) * torch.tanh(new)
    return [torch.sigmoid(show) * torch.tanh(cell), cell]


def _restarted(carried: list[Tensor], stored: list[Tensor], restart: Tensor) -> list[Tensor]:
    pairs = zip(carried, stored, strict=True)
    return [torch.where(expand_as_right(restart[:, 0], new), new, old) for old, new in pairs]
