"""One update: prepare the batch, run the phases and stages in order, move the targets."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from tensordict import NestedKey, TensorDictBase
from torch import nn
from torchrl.objectives.value import ValueEstimatorBase

from trl_agents import random, schedules
from trl_agents._agent.batches import BatchFormat, explain_missing_keys, tensors_of
from trl_agents._agent.phases import Estimate, PhaseRunner, module_tensors, priority_key
from trl_agents._agent.stages import StageRunner
from trl_agents._base.errors import InputError
from trl_agents._parts import advantages
from trl_agents._parts.normalization import Normalizer
from trl_agents._parts.targets import TargetUpdate
from trl_agents._transforms.binding import bound
from trl_agents._transforms.inventory import Inventory, Role
from trl_agents._transforms.randomness import KeyedRandomness
from trl_agents._transforms.tree import Nest
from trl_agents.optim import Tensors

Watch = Callable[[PhaseRunner, Nest, TensorDictBase], None]

_ROLES: tuple[Role, ...] = ("params", "targets", "buffers", "hyper")


@dataclass(frozen=True)
class Learning:
    loss: nn.Module
    inventory: Inventory
    steps: list[PhaseRunner | StageRunner]
    target_update: TargetUpdate | None
    updater_every: int
    batch_format: BatchFormat
    normalizer: Normalizer | None
    on_policy: bool

    @property
    def phases(self) -> list[PhaseRunner]:
        return [runner for runner in self.steps if isinstance(runner, PhaseRunner)]

    @property
    def stages(self) -> list[StageRunner]:
        return [runner for runner in self.steps if isinstance(runner, StageRunner)]

    @property
    def _mover(self) -> PhaseRunner:
        """The phase whose changes to buffers are kept: the first of those that run most often."""
        return min(self.phases, key=lambda runner: runner.phase.every)

    def init(self, values: Tensors, key: random.Key) -> Nest:
        """A state around the modules' tensors."""
        state: Nest = {r: {name: values[name] for name in self.inventory.names(r)} for r in _ROLES}
        numbers = dict(self.target_update.hyper) if self.target_update else {}
        state["optimizers"] = {}
        for runner in self.phases:
            optimizer = runner.optimizer
            numbers |= schedules.as_numbers(optimizer.hyper, runner.name)
            with KeyedRandomness(random.fold_in(key, -4)):
                first = optimizer.init({name: values[name] for name in runner.trained})
            state["optimizers"][runner.name] = first
        state["stages"] = {}
        for stage in self.stages:
            numbers |= stage.hyper
            state["stages"] |= stage.init(key)
        state["hyper"] |= {name: torch.tensor(float(value)) for name, value in numbers.items()}
        state["counters"] = {name: torch.tensor(0) for name in ("steps", "updates")}
        state["normalizer"] = self.normalizer.init() if self.normalizer else {}
        return {name: group for name, group in state.items() if group}

    def __call__(
        self, state: Nest, batch: TensorDictBase, key: random.Key, watch: Watch | None = None
    ) -> tuple[Nest, Tensors]:
        """`watch` is shown what each phase starts from."""
        metrics: Tensors = {}
        of_stages: Tensors = {}
        batch, estimate = tensors_of(batch, "batch"), None
        first = next(x for x in self.steps if isinstance(x, PhaseRunner) or x.stage.prepared)
        for runner in self.steps:
            if runner is first:
                state, batch, estimate = self._prepared(state, batch, key)
            if isinstance(runner, StageRunner):
                state, batch, found = runner(state, batch, key)
                of_stages = _joined(of_stages, found)
                continue
            if watch is not None:
                watch(runner, state, runner.arranged(batch, estimate is not None))
            # Phases share the key, so they see the same noise, as one call of the loss would.
            before, (state, found) = state, runner(state, batch, key, estimate)
            # For the same reason, running statistics move once in an update.
            if runner is not self._mover and "buffers" in state:
                state = state | {"buffers": before["buffers"]}
            # By-products come from the first phase, so later ones compute only their objective.
            objectives = {name: found[name] for name in runner.phase.objectives}
            metrics = found | metrics | objectives
        updates = state["counters"]["updates"] + 1
        state = state | {"counters": state["counters"] | {"updates": updates}}
        return self._with_moved_targets(state), _joined(metrics, of_stages)

    def _prepared(
        self, state: Nest, batch: TensorDictBase, key: random.Key
    ) -> tuple[Nest, TensorDictBase, Estimate | None]:
        """The state with the batch in its statistics, the batch for the loss, and our estimator."""
        estimator = self._advantage_estimator()
        given = self._has_advantages(batch)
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
            return state, batch, None
        if estimator is None:
            if any(x.phase.minibatches > 1 and not x.phase.sequences for x in self.phases):
                raise InputError(
                    "This loss estimates its advantages itself, so shuffled minibatches would be "
                    "taken for time. Use sequences=True, or a plain GAE and no target critic, or "
                    "put advantages in the batch."
                )
            return state, batch, None

        def estimate(state: Nest, batch: TensorDictBase) -> TensorDictBase:
            draws = KeyedRandomness(random.fold_in(key, -2))
            with bound(self.inventory, module_tensors(state)), draws, explain_missing_keys():
                return advantages.with_advantages(estimator, batch)

        return state, estimate(state, batch), estimate

    def _has_advantages(self, batch: TensorDictBase) -> bool:
        name = advantage_key(self.loss)
        return name is not None and name in batch

    def _advantage_estimator(self) -> ValueEstimatorBase | None:
        """The loss's estimator if we stand in for it. Otherwise the loss calls it itself."""
        if advantage_key(self.loss) is None:
            return None
        estimator = self.loss.value_estimator
        has_target = any(name.startswith("target_critic") for name in self.inventory.sources)
        return estimator if advantages.can_estimate(estimator) and not has_target else None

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


def _joined(metrics: Tensors, more: Tensors) -> Tensors:
    if taken := sorted(metrics.keys() & more.keys()):
        raise InputError(f"A stage's metric is named '{taken[0]}', and so is another. Rename it.")
    return metrics | more


def advantage_key(loss: nn.Module) -> NestedKey | None:
    """Where a policy-gradient loss reads advantages. None for a loss that ranks by replay error."""
    names = getattr(loss, "tensor_keys", None)
    return None if hasattr(names, "priority") else getattr(names, "advantage", None)
