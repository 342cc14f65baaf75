"""A trained policy as an ordinary module, for TorchRL's collectors and `env.rollout`."""

from typing import TYPE_CHECKING, cast

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, dispatch
from torch import Tensor, nn
from torchrl.data import OneHot
from torchrl.envs.utils import ExplorationType, exploration_type

from trl_agents._agent.acting.actor import Acting
from trl_agents._agent.batches import UNCLIPPED
from trl_agents._agent.recurrent.recurrence import RECURRENT
from trl_agents._base.errors import InputError
from trl_agents._bind.noise import is_noisy
from trl_agents._torch import tree
from trl_agents._torch.tree import Nest

if TYPE_CHECKING:
    from torchrl.collectors import Collector


class Policy(TensorDictModule):  # type: ignore[misc]
    """Greedy, unless TorchRL's exploration type is RANDOM, as it is inside a collector.

    All that it took from the state is in its parameters and buffers, so a collector's weight
    update carries it over. Like TorchRL's own modules, it explores with the global generator.
    """

    def __init__(
        self, online: nn.Module, greedy: nn.Module | None, acting: Acting, state: Nest
    ) -> None:
        spaces = acting.spaces
        own = cast(TensorDictModule, online).in_keys
        in_keys: list[NestedKey] = [field.key for field in spaces.fields] if spaces else own
        if acting.recurrence:
            in_keys = [*in_keys, ("is_init",), *acting.recurrence.blanks]
        out_keys = [key for key in acting.out_keys if not (spaces and key in spaces.keys)]
        super().__init__(online, in_keys, out_keys + [UNCLIPPED] * acting.keeps_unclipped)
        self.greedy, self.acting = greedy, acting
        read: Nest = {
            name: state[name] for name in ("hyper", "normalizer", "counters") if name in state
        }
        leaves = tree.by_path(read)
        self.paths = list(leaves)
        for number, value in enumerate(leaves.values()):
            self.register_buffer(f"state_{number}", value.clone())
        # Not buffers: each copy in a collector has its own, which weight updates must leave alone.
        self.noise: Tensor | None = None
        self.recalled: Nest = {}  # for an environment with no primer, which drops the states
        self.steps = 0
        self.eval()

    @property
    def data(self) -> TensorDictBase:
        """The weights. A stock `Collector` asks whatever it is updated from for this.

        It takes those that it has a place for. So they are also there as the composed module has
        them, if that can act alone.
        """
        leaves = tree.by_path(TensorDict.from_module(self).data)
        if self.acting.normalizer is None:
            leaves = tree.by_path(TensorDict.from_module(self.module).data) | leaves
        return TensorDict(tree.from_paths(leaves.items()), [])

    def register_collector(self, collector: "Collector") -> None:
        """A collector calls this. A one-hot environment would take every index for action 0."""
        env, actions = collector.env, self.acting.actions
        if actions is not None and not actions.one_hot and type(env.action_spec) is OneHot:
            raise InputError(
                "This environment takes one-hot actions, and the policy gives indices. Make the "
                "agent from this environment, or pass categorical_action_encoding=True to it."
            )

    @dispatch(auto_batch_size=False)
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self.acting.recurrence and "is_init" not in tensordict:
            raise InputError(
                "A recurrent policy needs 'is_init', to forget an episode when it ends. Add "
                "TorchRL's InitTracker transform to the environment."
            )
        explore = exploration_type() is ExplorationType.RANDOM
        state = tree.from_paths(zip(self.paths, self.buffers(recurse=False), strict=True))
        counters = state["counters"]
        counters["steps"] = counters["steps"] + self.steps
        key = torch.zeros_like(counters["steps"])
        network = self.module if explore or self.greedy is None else self.greedy
        for layer in filter(is_noisy, network.modules()):
            layer.training = explore
            if explore:
                layer.reset_noise()  # type: ignore[operator]
        changes, step = self.acting(
            network,
            state | {"noise": self.noise, RECURRENT: self.recalled},
            self._observation(tensordict),
            key.random_() if explore else key,
            explore,
        )
        if (recurrence := self.acting.recurrence) and any(
            key not in tensordict for key in recurrence.blanks
        ):
            self.recalled = tree.map_leaves(Tensor.detach, changes[RECURRENT])
        if explore:
            self.noise = changes["noise"].detach() if "noise" in changes else None
            self.steps += step.numel()
        return tensordict.update(step.select(*self.out_keys, strict=False))

    def _observation(self, tensordict: TensorDictBase) -> TensorDictBase:
        seen = tensordict.select(*self.in_keys, "is_init", strict=False)
        field = self.acting.spaces.fields[0] if self.acting.spaces else None
        if field and not seen.ndim and field.key in seen:  # plain tensors bring no batch size
            seen.batch_size = seen[field.key].shape[: seen[field.key].ndim - len(field.shape)]
        return seen
