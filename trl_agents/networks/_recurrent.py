"""A trunk with a memory."""

from typing import Literal

from tensordict import NestedKey
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import nn
from torchrl.modules import GRUModule, LSTMModule

from trl_agents._base.errors import InputError
from trl_agents._envs.spaces import Spaces
from trl_agents._settings.fields import checked
from trl_agents._settings.limits import WIDTH
from trl_agents.networks._trunk import Network, Trunk


class Recurrent(TensorDictSequential):  # type: ignore[misc]
    """`trunk`, then a stock `GRUModule` or `LSTMModule` of `size` features.

    It takes a trunk's place in `q_actor`, `stochastic_actor` and `value_critic`. Its state is
    "NAME_state", and an LSTM's also "NAME_cell". Each that an agent has needs a `name` of its own.
    """

    def __init__(
        self,
        trunk: Trunk,
        kind: Literal["gru", "lstm"] = "gru",
        size: int = 64,
        name: str = "recurrent",
    ) -> None:
        if kind not in ("gru", "lstm"):
            raise InputError(f"A Recurrent is a 'gru' or an 'lstm', not {kind!r}.")
        size = checked("size", size, int, low=1, high=WIDTH)
        given, features, state, cell = (f"{name}_{x}" for x in ("input", "output", "state", "cell"))
        if taken := [key for key in (given, features, state, cell) if key in trunk.in_keys]:
            raise InputError(f"The observation has an entry '{taken[0]}'. Choose another name.")
        states = [state] if kind == "gru" else [state, cell]
        memory = (GRUModule if kind == "gru" else LSTMModule)(
            trunk.features,
            size,
            in_keys=[given, *states],
            out_keys=[features, *(("next", key) for key in states)],
        )
        super().__init__(TensorDictModule(trunk, trunk.in_keys, [given]), memory)
        self.features, self.features_key = size, features


def with_head(
    env: Spaces, trunk: Trunk | Recurrent, head: nn.Module, out_keys: list[NestedKey]
) -> TensorDictModuleBase:
    if isinstance(trunk, Recurrent):
        return TensorDictSequential(trunk, TensorDictModule(head, [trunk.features_key], out_keys))
    return TensorDictModule(Network(trunk, head), env.keys, out_keys)
