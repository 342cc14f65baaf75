"""From an observation to an action: all that happens around the policy."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.envs.utils import ExplorationType, set_exploration_type
from torchrl.modules import set_recurrent_mode

from trl_agents import random, schedules
from trl_agents._agent.batches import UNCLIPPED, checked_observation, explain_missing_keys
from trl_agents._agent.normalization import Normalizer
from trl_agents._agent.recurrent.recurrence import Recurrence
from trl_agents._base import streams
from trl_agents._base.errors import InputError
from trl_agents._bind.torchrl_patches import own_modes
from trl_agents._envs.actions import Actions
from trl_agents._envs.spaces import MASK, Path, Spaces
from trl_agents._torch.randomness import KeyedRandomness
from trl_agents._torch.tree import Nest
from trl_agents.explore import EpsilonGreedy, Exploration, Noise

RunPolicy = Callable[[TensorDictBase], TensorDictBase]


@dataclass(frozen=True)
class Acting:
    """Shared by `Agent.act` and by the module that TorchRL's collectors run."""

    actions: Actions | None  # None for an agent without an environment
    out_keys: list[NestedKey]
    exploration: Exploration | None
    normalizer: Normalizer | None
    keeps_unclipped: bool
    recurrence: Recurrence | None = None

    @property
    def spaces(self) -> Spaces | None:
        return self.actions.spaces if self.actions else None

    @property
    def remembers_noise(self) -> bool:
        return isinstance(self.exploration, Noise) and self.exploration.remembers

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
        if self.actions is not None:
            action = step["action"]
            if explore and self.exploration is not None:
                action, noise = self._disturbed(action, state, step, key)
                changes |= {"noise": noise} if self.remembers_noise else {}
            if self.keeps_unclipped:
                step[UNCLIPPED] = action
            step["action"] = self.actions.in_space(action)
        return changes, step

    @property
    def _observed(self) -> list[str | Path]:
        return self.spaces.keys if self.spaces else []

    def _disturbed(
        self, action: Tensor, state: Nest, step: TensorDictBase, key: random.Key
    ) -> tuple[Tensor, Tensor | None]:
        exploration, actions, counters = self.exploration, self.actions, state["counters"]
        assert actions is not None
        assert exploration is not None
        hyper = schedules.current(
            exploration.hyper, "explore", state.get("hyper", {}), counters, counters["steps"]
        )
        key = random.fold_in(key, streams.EXPLORATION)
        if isinstance(exploration, EpsilonGreedy):
            return exploration.disturb(action, actions, step.get(MASK, None), hyper, key), None

        if not isinstance(exploration, Noise):
            with KeyedRandomness(random.fold_in(key, streams.IMPLICIT)):
                chosen = exploration.choose(step.clone(), hyper, key)
            return _like(action, chosen, exploration), None

        previous = state.get("noise")
        if previous is None or previous.shape != action.shape:  # these are other environments
            previous = torch.zeros_like(action)
        elif "is_init" in step:
            starts = step["is_init"].reshape((*step.batch_size, *[1] * len(actions.shape)))
            previous = torch.where(starts.bool(), 0.0, previous)
        noise = exploration.advance(previous, hyper, key)
        low, high = actions.bounds(action)
        return action + noise * (high - low) * (hyper.get("scale", 1.0) / 2), noise


def _like(action: Tensor, chosen: object, exploration: Exploration) -> Tensor:
    if isinstance(chosen, Tensor) and (chosen.shape, chosen.dtype) == (action.shape, action.dtype):
        return chosen
    found = f"{chosen.dtype} {list(chosen.shape)}" if isinstance(chosen, Tensor) else repr(chosen)
    raise InputError(
        f"{type(exploration).__name__}.choose must give {action.dtype} {list(action.shape)}, as "
        f"the policy does, not {found}."
    )
