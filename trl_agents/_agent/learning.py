"""One update: prepare the batch, run the phases in order, move the targets."""

from dataclasses import dataclass

import torch
from tensordict import NestedKey, TensorDictBase
from torch import nn
from torchrl.objectives.value import ValueEstimatorBase

from trl_agents import random, schedules
from trl_agents._agent.batches import BatchFormat, explain_missing_keys
from trl_agents._agent.phases import PhaseRunner, module_tensors, priority_key
from trl_agents._base.errors import InputError
from trl_agents._parts import returns
from trl_agents._parts.normalization import Normalizer
from trl_agents._parts.targets import TargetUpdate
from trl_agents._transforms.binding import bound
from trl_agents._transforms.inventory import Inventory, Role
from trl_agents._transforms.randomness import KeyedRandomness
from trl_agents._transforms.tree import Nest
from trl_agents.optim import Tensors

_ROLES: tuple[Role, ...] = ("params", "targets", "buffers", "hyper")


@dataclass(frozen=True)
class Learning:
    loss: nn.Module
    inventory: Inventory
    phases: list[PhaseRunner]
    target_update: TargetUpdate | None
    updater_every: int
    batch_format: BatchFormat
    normalizer: Normalizer | None
    on_policy: bool

    def init(self, values: Tensors) -> Nest:
        """A state around the modules' tensors."""
        state: Nest = {r: {name: values[name] for name in self.inventory.names(r)} for r in _ROLES}
        numbers = dict(self.target_update.hyper) if self.target_update else {}
        state["optimizers"] = {}
        for runner in self.phases:
            optimizer = runner.phase.optimizer
            numbers |= schedules.as_numbers(optimizer.hyper, runner.name)
            state["optimizers"][runner.name] = optimizer.init(
                {n: values[n] for n in runner.trained}
            )
        state["hyper"] |= {name: torch.tensor(float(value)) for name, value in numbers.items()}
        state["counters"] = {name: torch.tensor(0) for name in ("steps", "updates")}
        state["normalizer"] = self.normalizer.init() if self.normalizer else {}
        return {name: group for name, group in state.items() if group}

    def __call__(self, state: Nest, batch: TensorDictBase, key: random.Key) -> tuple[Nest, Tensors]:
        state, batch = self.prepared(state, batch, key)
        metrics: Tensors = {}
        for runner in self.phases:
            # Phases share the key, so they see the same noise, as one call of the loss would.
            state, found = runner(state, batch, key)
            # By-products come from the first phase, so later ones compute only their objective.
            objectives = {name: found[name] for name in runner.phase.objectives}
            metrics = found | metrics | objectives
        updates = state["counters"]["updates"] + 1
        state = state | {"counters": state["counters"] | {"updates": updates}}
        return self._with_moved_targets(state), metrics

    def prepared(
        self, state: Nest, batch: TensorDictBase, key: random.Key
    ) -> tuple[Nest, TensorDictBase]:
        """The batch as the loss gets it, and the state with that batch in its statistics."""
        estimator = self._advantage_estimator()
        given = isinstance(batch, TensorDictBase) and self._has_advantages(batch)
        batch = self.batch_format.checked(batch, needs_outcome=not given)
        batch = batch.exclude(priority_key(self.loss))
        if self.normalizer is not None:
            updated = self.normalizer.update(state["normalizer"], batch)
            # A rollout is seen as the policy saw it, so that probability ratios start at 1.
            statistics = state["normalizer"] if self.on_policy else updated
            state, batch = state | {"normalizer": updated}, self.normalizer.apply(statistics, batch)
            if "next" in batch and not given:
                batch["next"] = self.normalizer.apply(statistics, batch["next"])
        if given or advantage_key(self.loss) is None:
            return state, batch
        if estimator is None:
            if any(runner.phase.minibatches > 1 for runner in self.phases):
                raise InputError(
                    "This loss estimates its advantages itself, so shuffled minibatches would be "
                    "taken for time. Use a plain GAE and no target critic, or put advantages in "
                    "the batch."
                )
            return state, batch
        draws = KeyedRandomness(random.fold_in(key, -2))
        with bound(self.inventory, module_tensors(state)), draws, explain_missing_keys():
            return state, returns.with_advantages(estimator, batch).reshape(-1)

    def _has_advantages(self, batch: TensorDictBase) -> bool:
        name = advantage_key(self.loss)
        return name is not None and name in batch

    def _advantage_estimator(self) -> ValueEstimatorBase | None:
        """The loss's estimator if we stand in for it. Otherwise the loss calls it itself."""
        if advantage_key(self.loss) is None:
            return None
        estimator = self.loss.value_estimator
        has_target = any(name.startswith("target_critic") for name in self.inventory.sources)
        return estimator if returns.can_estimate(estimator) and not has_target else None

    def _with_moved_targets(self, state: Nest) -> Nest:
        if self.target_update is None:
            return state
        updates, every, targets = state["counters"]["updates"], self.updater_every, {}
        count = updates if every == 1 else updates // every
        for name, target in state["targets"].items():
            online = state["params"][self.inventory.sources[name].name]
            moved = self.target_update(target, online, state["hyper"], count)
            targets[name] = (
                moved if every == 1 else torch.where(updates % every == 0, moved, target)
            )
        return state | {"targets": targets}


def advantage_key(loss: nn.Module) -> NestedKey | None:
    """Where a policy-gradient loss reads advantages. None for a loss that ranks by replay error."""
    names = getattr(loss, "tensor_keys", None)
    return None if hasattr(names, "priority") else getattr(names, "advantage", None)
