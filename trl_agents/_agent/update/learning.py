"""One update: prepare the batch, run the phases and stages in order, move the targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn

from trl_agents import random
from trl_agents._agent import normalization
from trl_agents._agent.batches import BatchFormat, tensors_of
from trl_agents._agent.normalization import Normalizer
from trl_agents._agent.recurrent.recurrence import Recurrence
from trl_agents._agent.update import reporting, time_order
from trl_agents._agent.update.advantages import Advantages
from trl_agents._agent.update.phase_runner import PhaseRunner, Prepared, priority_key
from trl_agents._agent.update.skipping import when_due
from trl_agents._agent.update.stages import StageRunner
from trl_agents._agent.update.targets import TargetUpdate
from trl_agents._base import streams
from trl_agents._base.errors import InputError
from trl_agents._bind.binding import bound, evaluating, module_tensors
from trl_agents._bind.inventory import ROLES, Inventory
from trl_agents._bind.noise import KeptNoise
from trl_agents._datasets.transitions import STEPS
from trl_agents._jit import part
from trl_agents._torch.randomness import KeyedRandomness
from trl_agents._torch.tree import Nest
from trl_agents.losses._stock_facts import advantage_key, objective_behind
from trl_agents.optim import Tensors

Watch = Callable[[PhaseRunner, Nest, TensorDictBase], None]


@dataclass(frozen=True)
class Learning:
    """All that happens around the loss, as `Acting` is all that happens around the policy."""

    loss: nn.Module
    inventory: Inventory
    steps: list[PhaseRunner | StageRunner]
    target_update: TargetUpdate | None
    updater_every: int
    batch_format: BatchFormat
    normalizer: Normalizer | None
    on_policy: bool
    estimating: Advantages | None
    noise: KeptNoise
    time_axis: int | None
    recurrence: Recurrence | None = None
    acting_networks: Sequence[nn.Module] = ()  # the policy, then the networks that acting also runs
    scales_returns: bool = False

    @property
    def phases(self) -> list[PhaseRunner]:
        return [runner for runner in self.steps if isinstance(runner, PhaseRunner)]

    @property
    def stages(self) -> list[StageRunner]:
        return [runner for runner in self.steps if isinstance(runner, StageRunner)]

    @property
    def first_phase(self) -> int:
        """Its place among the steps, or their number if all are stages."""
        return self.steps.index(self.phases[0]) if self.phases else len(self.steps)

    @property
    def numbers(self) -> dict[str, float]:
        """The first values of its entries in "hyper" that no module holds."""
        found = self.target_update.hyper if self.target_update else {}
        for runner in self.phases:
            found |= runner.numbers
        return found | {name: x for stage in self.stages for name, x in stage.hyper.items()}

    def init(self, values: Tensors, key: random.Key) -> Nest:
        """A state around the modules' tensors."""
        state: Nest = {r: {name: values[name] for name in self.inventory.names(r)} for r in ROLES}
        state["optimizers"] = {}
        for runner in self.phases:
            with KeyedRandomness(random.fold_in(key, streams.OPTIMIZER)):
                first = runner.optimizer.init({name: values[name] for name in runner.trained})
            state["optimizers"][runner.name] = first
        state["stages"] = {}
        for stage in self.stages:
            state["stages"] |= stage.init(key)
        state["hyper"] |= {name: torch.tensor(float(x)) for name, x in self.numbers.items()}
        state["counters"] = {name: torch.tensor(0) for name in ("steps", "updates")}
        state["normalizer"] = self.normalizer.init() if self.normalizer else {}
        if self.scales_returns:
            state["returns"] = normalization.blank_return_statistics(self.on_policy)
        return {name: group for name, group in state.items() if group}

    def __call__(
        self, state: Nest, batch: TensorDictBase, key: random.Key, watch: Watch | None = None
    ) -> tuple[Nest, Tensors]:
        """`watch` is shown what each phase starts from."""
        metrics: Tensors = {}
        state, prepared, of_stages = self.opening(state, batch, key)
        unmoved = _statistics(state)
        for runner in self.steps[self.first_phase :]:
            if isinstance(runner, StageRunner):
                state, batch, found = runner(state, prepared.batch, key)
                prepared, unmoved = prepared._replace(batch=batch), _statistics(state)
                of_stages = reporting.joined(of_stages, found)
                continue
            # The phases stand for one call of the loss. So they share the key and its noise, start
            # from the same running statistics, and move those once.
            if watch is not None:
                watch(runner, state | unmoved, runner.arranged(prepared))
            after, found = self._phase(runner, state | unmoved, prepared, key, metrics)
            state = after if self._moves_statistics(runner) else after | _statistics(state)
            metrics = metrics | found
        updates = state["counters"]["updates"] + 1
        state = state | {"counters": state["counters"] | {"updates": updates}}
        return self._with_moved_targets(state), reporting.joined(metrics, of_stages)

    def opening(
        self, state: Nest, batch: TensorDictBase, key: random.Key
    ) -> tuple[Nest, Prepared, Tensors]:
        """All that comes before the first phase. Also gives the metrics of its stages."""
        metrics: Tensors = {}
        prepared = Prepared(tensors_of(batch, "batch"))
        needing = (x for x in self.steps if isinstance(x, PhaseRunner) or x.stage.prepared)
        first = next(needing, None)
        for runner in self.steps:
            if runner is first:
                state, prepared = self._prepared(state, prepared.batch, key)
            if isinstance(runner, PhaseRunner):
                break
            state, batch, found = runner(state, prepared.batch, key)
            prepared, metrics = prepared._replace(batch=batch), reporting.joined(metrics, found)
        return state, prepared, metrics

    def burned_in(
        self, state: Nest, batch: TensorDictBase, steps: int, key: random.Key
    ) -> TensorDictBase:
        if self.recurrence is None or not self.recurrence.blanks:
            return batch[:, steps:]
        start = self.recurrence.marked(batch[:, : steps + 1])
        start = self.normalizer.apply(state["normalizer"], start) if self.normalizer else start
        fresh, rest = self._refreshed(state, start, key), batch[:, steps:]
        for name in self.recurrence.stored[1:]:
            if name in rest and not (name[0] == "next" and STEPS in rest):
                rest[name] = torch.cat([fresh[name][:, steps:], rest[name][:, 1:]], 1)
        return rest

    def _refreshed(self, state: Nest, batch: TensorDictBase, key: random.Key) -> TensorDictBase:
        assert self.recurrence is not None
        with (
            bound(self.inventory, module_tensors(state)),
            evaluating(nn.ModuleList(self.acting_networks)),
            KeyedRandomness(random.fold_in(key, streams.RECURRENT_STATES)),
        ):
            return self.recurrence.refreshed(batch, self.acting_networks)

    def _phase(
        self, runner: PhaseRunner, state: Nest, prepared: Prepared, key: random.Key, known: Tensors
    ) -> tuple[Nest, Tensors]:
        """By-products come from the first phase, so later ones compute only their objective."""
        own = runner.phase.objectives
        others = {name for x in self.phases for name in x.phase.objectives} - set(own)

        def is_reported(name: str) -> bool:
            output = reporting.summarised(name)  # left to a phase that computes it anyway, if any
            is_left = output is not None and objective_behind(self.loss, output) in others
            return name in own or not (name in known or is_left)

        def work(state: Nest) -> tuple[Nest, Tensors]:
            after, found = runner(state, prepared, key)
            return after, {name: x for name, x in found.items() if is_reported(name)}

        with part(f"the phase '{runner.name}'"):
            return when_due(runner, runner.phase.every, state["counters"]["updates"], work, state)

    def _prepared(
        self, state: Nest, batch: TensorDictBase, key: random.Key
    ) -> tuple[Nest, Prepared]:
        """The state with the batch in its statistics, and the batch for the loss."""
        name = advantage_key(self.loss)
        given = name is not None and name in batch
        batch = self.batch_format.checked(batch, needs_outcome=not given)
        batch.pop(priority_key(self.loss), None)  # from our own copy
        if self.normalizer is not None:
            updated = self.normalizer.update(state["normalizer"], batch)
            # A rollout is seen as the policy saw it, so that probability ratios start at 1.
            statistics = state["normalizer"] if self.on_policy else updated
            state, batch = state | {"normalizer": updated}, self.normalizer.apply(statistics, batch)
            if "next" in batch and not given:
                batch["next"] = self.normalizer.apply(statistics, batch["next"])
        recurrent = self.recurrence is not None
        if self.recurrence is not None:
            batch = self.recurrence.marked(batch)
            if self.recurrence.lacks_states(batch):
                batch = self._refreshed(state, batch, key).update(batch)
        if self.scales_returns:
            if given:
                raise InputError("normalize_returns can't scale a batch that has its advantages.")
            state, batch = self._scaled(state, batch)
        unknown = self.on_policy and batch.ndim > 1 and time_order.is_unknown(self.loss)
        if given:
            return state, Prepared(batch, None, unknown, recurrent)
        phases = [runner.phase for runner in self.phases]
        if not self.on_policy:
            time_order.check_has_time(self.time_axis, batch, sampled=False)
        estimating = self.estimating
        if estimating and (found := estimating(state, batch, key)):

            def again(state: Nest, batch: TensorDictBase) -> TensorDictBase:
                fresh = estimating(state, batch, key)
                assert fresh is not None
                return fresh[1]

            time_order.check_sequences(self.loss, batch, phases)
            return found[0], Prepared(found[1], again, unknown, recurrent)
        in_time = unknown or self.time_axis is not None
        time_order.check_minibatches(self.loss, batch, phases)
        return state, Prepared(batch, None, in_time, recurrent)

    def _scaled(self, state: Nest, batch: TensorDictBase) -> tuple[Nest, TensorDictBase]:
        estimator: Any = self.loss.value_estimator
        gamma = module_tensors(state).get(self.inventory.name_of(estimator.gamma) or "")
        keys, gamma = estimator.tensor_keys, estimator.gamma if gamma is None else gamma
        scaled = normalization.scaled_rewards if self.on_policy else normalization.scaled_samples
        ends = keys.done if self.on_policy else keys.terminated
        statistics, batch = scaled(state["returns"], batch, keys.reward, ends, gamma)
        return state | {"returns": statistics}, batch

    def _moves_statistics(self, runner: PhaseRunner) -> bool:
        """Whether its changes to buffers are kept: it is the first of those that run most often."""
        return runner is min(self.phases, key=lambda other: other.phase.every)

    def _with_moved_targets(self, state: Nest) -> Nest:
        if self.target_update is None:
            return state
        updates, every, targets = state["counters"]["updates"], self.updater_every, state["targets"]
        count = updates if every == 1 else updates // every
        online = {name: state["params"][self.inventory.sources[name].name] for name in targets}
        moved = self.target_update(targets, online, state["hyper"], count)
        if every > 1:
            due = updates % every == 0
            moved = {name: torch.where(due, moved[name], x) for name, x in targets.items()}
        return state | {"targets": moved}


def _statistics(state: Nest) -> Nest:
    """All that a call of the loss may change. Its own scalar buffers are among "hyper"."""
    return {role: state[role] for role in ("buffers", "hyper") if role in state}
