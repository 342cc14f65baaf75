"""From an observation to an action: in a run, as a TorchRL module, and for export."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, dispatch
from torch import Tensor, nn
from torchrl.envs.utils import ExplorationType, exploration_type, set_exploration_type
from torchrl.modules import set_recurrent_mode

from trl_agents import random, schedules
from trl_agents._agent import encoding_guard
from trl_agents._agent.batches import UNCLIPPED, checked_observation, explain_missing_keys
from trl_agents._agent.normalization import Normalizer
from trl_agents._agent.recurrent.recurrence import RECURRENT, Recurrence
from trl_agents._agent.recurrent.unrolling import IS_INIT, is_blank
from trl_agents._base import streams
from trl_agents._base.errors import InputError
from trl_agents._bind.noise import is_noisy
from trl_agents._bind.torchrl_patches import own_modes
from trl_agents._envs.actions import Actions
from trl_agents._envs.spaces import Field, Spaces, as_taken
from trl_agents._torch import tree
from trl_agents._torch.randomness import KeyedRandomness
from trl_agents._torch.tree import Nest, Path
from trl_agents.explore import Exploration

RunPolicy = Callable[[TensorDictBase], TensorDictBase]
if TYPE_CHECKING:
    from torchrl.collectors import Collector


@dataclass(frozen=True)
class Acting:
    """All that happens around the policy. `Agent.act` and `Policy` share it."""

    actions: Actions | None  # None for an agent without an environment
    out_keys: list[NestedKey]
    exploration: Exploration | None
    normalizer: Normalizer | None
    keeps_unclipped: bool
    recurrence: Recurrence | None = None

    def __post_init__(self) -> None:
        encoding_guard.guard(self.actions)

    def __setstate__(self, fields: dict[str, object]) -> None:
        vars(self).update(fields)
        self.__post_init__()  # a pickled policy may be the first in its process

    @property
    def spaces(self) -> Spaces | None:
        return self.actions.spaces if self.actions else None

    @property
    def remembers_noise(self) -> bool:
        return self.exploration is not None and self.exploration.remembers

    def __call__(
        self,
        run_policy: RunPolicy,
        state: Nest,
        observation: TensorDictBase,
        key: random.Key,
        explore: bool,
    ) -> tuple[Nest, TensorDictBase]:
        """The changes to `state`, and `observation` with the policy's outputs added."""
        spaces = self.spaces
        step = checked_observation(observation, spaces) if spaces else observation.copy()
        if self.recurrence:
            step = self.recurrence.recalled(state, step)
        seen = self.normalizer.apply(state["normalizer"], step) if self.normalizer else step.copy()
        seen = seen.exclude(*(key for key in self.out_keys if key not in self._observed))
        mode = ExplorationType.RANDOM if explore else ExplorationType.DETERMINISTIC
        single_steps = set_recurrent_mode(False) if self.recurrence else nullcontext()
        with own_modes(), set_exploration_type(mode), single_steps, explain_missing_keys():
            # Many modules need a batch dimension.
            outputs = run_policy(seen) if seen.ndim else run_policy(seen.unsqueeze(0))[0]
        step.update(outputs.select(*self.out_keys, strict=False).exclude(*self._observed))

        changes: Nest = self.recurrence.after(step) if self.recurrence else {}
        if explore:
            counters = state["counters"]
            changes["counters"] = counters | {"steps": counters["steps"] + step.numel()}
        for place, form in self.actions.parts.items() if self.actions else ():
            action = step[place]
            if explore and self.exploration is not None:
                action, noise = self._explored(self.exploration, state, step, key)
                changes |= {"noise": noise} if self.remembers_noise else {}
            if self.keeps_unclipped and form.continuous:
                step[UNCLIPPED, *place[1:]] = action
            step[place] = form.in_space(action)
        return changes, step

    @property
    def _observed(self) -> list[str | Path]:
        return self.spaces.keys if self.spaces else []

    def _explored(
        self, exploration: Exploration, state: Nest, step: TensorDictBase, key: random.Key
    ) -> tuple[Tensor, Tensor | None]:
        assert self.actions is not None
        counters, key = state["counters"], random.fold_in(key, streams.EXPLORATION)
        hyper = schedules.current(
            exploration.hyper, "explore", state.get("hyper", {}), counters, counters["steps"]
        )
        with (
            KeyedRandomness(random.fold_in(key, streams.IMPLICIT))
            if exploration.may_draw
            else nullcontext()
        ):
            return exploration.explored(step, self.actions, state.get("noise"), hyper, key)


class Policy(TensorDictModule):  # type: ignore[misc]
    """A trained policy as an ordinary module, for TorchRL's collectors and `env.rollout`.

    It is greedy, unless TorchRL's exploration type is RANDOM, as it is inside a collector.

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
        """A collector calls this, before it makes its buffers in the environment's shapes."""
        encoding_guard.check_fits(self.acting.actions, collector.env)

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


class PlainPolicy(nn.Module):
    """A greedy policy on plain tensors: from a batch for each of `fields` to the `outputs`.

    With `actions` the outputs are its parts, as Gymnasium takes them. Recurrent `states` follow
    the inputs, and their next values follow the outputs.
    """

    def __init__(
        self,
        policy: nn.Module,
        fields: list[Field],
        outputs: list[tree.Path],
        actions: Actions | None = None,
        recurrence: Recurrence | None = None,
    ) -> None:
        super().__init__()
        self.policy = policy.requires_grad_(False)
        self.fields, self.outputs, self.actions = fields, outputs, actions
        self._recurrence = recurrence or Recurrence({}, {})
        self.states = self._recurrence.blanks

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        keys, rows = [*(field.key for field in self.fields), *self.states], inputs[0].shape[:1]
        seen = TensorDict(tree.from_paths(zip(keys, inputs, strict=True)), rows)
        if self.states:
            seen[IS_INIT] = is_blank([seen[key] for key in self.states], rows)
        with self._recurrence.reading_time():  # a stock module would fix the batch's size
            step = self.policy(seen)
        if self.actions is None:
            return tuple(step[key] for key in self.outputs)
        parts = self.actions.parts.items()
        outputs = [as_taken(x.playable(step[key]), x.spaces.action) for key, x in parts]
        outputs += [step["next", *key] for key in self.states]
        return tuple(outputs) if outputs[1:] else outputs[0]
