"""An agent's update as a TorchRL program makes it: in place, with torch's optimizers."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl import compile_with_warmup
from torchrl.objectives import HardUpdate, SoftUpdate, group_optimizers

from trl_agents._agent.update.learning import Learning
from trl_agents._agent.update.phase_runner import PhaseRunner
from trl_agents._agent.update.stages import Stage, StageRunner
from trl_agents._tools.benchmark.workloads import UnsupportedError
from trl_agents.optim import BuiltinOptimizer
from trl_agents.schedules import Clock, Scalar, Schedule

Step = Callable[[TensorDictBase], None]


def gradient_step(
    learning: Learning,
    updater: SoftUpdate | HardUpdate | None,
    compiled: bool,
    autocast: torch.autocast,
    updates: int,
) -> Step:
    """As in TorchRL's examples: one loss call and backward pass serve all phases, optimizers are
    grouped, and the whole update is compiled after a first eager call.

    Args:
        updates: Those of the whole run.
    """
    phases = [runner.phase for runner in learning.phases]
    clipped, kinds, falling = [], defaultdict(list), []
    for runner in learning.phases:
        made = _optimizer(runner)
        kinds[runner.phase.every, type(made)].append(made)
        if limit := getattr(runner.optimizer, "hyper", {}).get("max_grad_norm"):
            clipped.append((made.param_groups[0]["params"], course(limit, 1)[0]))
        # A compiled update would be compiled again for each rate, and isn't scored.
        if isinstance(rate := runner.optimizer.hyper["lr"], Schedule) and not compiled:
            phase, weight = runner.phase, made.param_groups[0]["params"][0]
            steps = updates * phase.repeat * phase.minibatches
            falling.append((weight, phase.every, course(rate, steps)))
    optimizers = [_grouped(alike) for alike in kinds.values()]
    groups = {group["params"][0]: group for x in optimizers for group in x.param_groups}

    def update(batch: TensorDictBase, due: tuple[bool, ...], move_targets: bool) -> None:
        with autocast:
            outputs = learning.loss(batch)
        periods = [every for (every, _), is_due in zip(kinds, due, strict=True) if is_due]
        names = [name for x in phases if x.every in periods for name in x.objectives]
        names = names or [name for name, _ in outputs.items() if name.startswith("loss")]
        total: Any = sum(outputs[name].mean() for name in names)
        total.backward()
        for weights, limit in clipped:
            torch.nn.utils.clip_grad_norm_(weights, limit)
        for optimizer, is_due in zip(optimizers, due, strict=True):
            if is_due:
                optimizer.step()
            optimizer.zero_grad()
        if updater is not None and move_targets:
            updater.step()

    whole = compile_with_warmup(update, warmup=1) if compiled else update
    counter = itertools.count(1)

    def step(batch: TensorDictBase) -> None:
        count = next(counter)
        for weight, every, (start, end, length) in falling:
            groups[weight]["lr"] = start + (end - start) * min(1, (count - 1) // every / length)
        due = tuple(count % every == 0 for every, _ in kinds)
        whole(batch, due, count % learning.updater_every == 0)

    return step


def epochs(learning: Learning, step: Step, compiled: bool) -> Step:
    phase = learning.phases[0].phase
    estimator: Any = None
    if learning.estimating:
        estimator = learning.loss.value_estimator
        if learning.recurrence:  # which vmap can't take. This form has one call in place of two.
            estimator.shifted, estimator.deactivate_vmap = True, True
        estimator = torch.compile(estimator) if compiled else estimator

    def learn(rollout: TensorDictBase) -> None:
        for epoch in range(phase.repeat):
            if epoch == 0 or phase.fresh_advantages:
                with torch.no_grad():
                    batch = rollout if estimator is None else estimator(rollout)
                batch = batch if learning.recurrence else batch.reshape(-1)
            shuffled = batch[torch.randperm(len(batch))] if phase.minibatches > 1 else batch
            for part in shuffled.chunk(phase.minibatches):
                step(part)

    return learn


def with_stages(learning: Learning, whole: TensorDictBase, update: Step) -> Step:
    """Their functions are called as they are. The state lacks what TorchRL's own objects keep."""
    live = {*learning.inventory.originals, *(x for stage in learning.stages for x in stage.hyper)}
    theirs = [("hyper", name) for name in set(whole.get("hyper", {}).keys()) - live]
    state, first = whole.exclude("optimizers", *theirs), learning.first_phase
    before, after = stages(learning.steps[:first]), stages(learning.steps[first:])

    @torch.no_grad()
    def called(stage: Stage, given: TensorDictBase, batch: TensorDictBase) -> Any:
        return stage.function(given, batch, given["counters", "updates"].clone().random_())

    def run(due: list[Stage], batch: TensorDictBase) -> TensorDictBase:
        for stage in due:
            if (state["counters", "updates"] + 1) % stage.every == 0:
                changed, batch, *_ = called(stage, state.copy(), batch)
                for path, x in changed.items(include_nested=True, leaves_only=True):
                    if x is not (old := state[path]):
                        old.copy_(x)
        return batch

    def staged(batch: TensorDictBase) -> None:
        if not state["counters", "updates"]:  # so that one which can't run here fails at once
            trial = batch.clone()
            for stage in (*before, *after):
                trial = called(stage, state.clone(), trial)[1]
        update(batch := run(before, batch))
        run(after, batch)
        state["counters", "updates"] += 1

    return staged if learning.stages else update


def stages(steps: Iterable[PhaseRunner | StageRunner]) -> list[Stage]:
    return [x.stage for x in steps if isinstance(x, StageRunner)]


def updater(learning: Learning) -> SoftUpdate | HardUpdate | None:
    if learning.target_update is None:
        return None
    hyper = learning.target_update.hyper
    if "tau" in hyper:
        return SoftUpdate(learning.loss, tau=hyper["tau"])
    return HardUpdate(learning.loss, value_network_update_interval=hyper["target_every"])


def _grouped(optimizers: list[torch.optim.Optimizer]) -> torch.optim.Optimizer:
    return optimizers[0] if len(optimizers) == 1 else group_optimizers(*optimizers)


def _optimizer(runner: PhaseRunner) -> torch.optim.Optimizer:
    ours = runner.optimizer
    if not isinstance(ours, BuiltinOptimizer):
        raise UnsupportedError("torch.optim has no twin of this optimizer")
    hyper: dict[str, object] = {"weight_decay": 0.0, **ours.switches}
    hyper |= {name: course(x, 1)[0] for name, x in ours.hyper.items() if name != "max_grad_norm"}
    if "beta1" in hyper:
        hyper |= {"betas": (hyper.pop("beta1"), hyper.pop("beta2")), "fused": True}
    weights = [runner.inventory.originals[name] for name in runner.trained]
    optimizer: torch.optim.Optimizer = getattr(torch.optim, ours.name)(weights, **hyper)
    return optimizer


def course(scalar: Scalar, whole: int, clock: Clock | None = None) -> tuple[float, float, int]:
    """Its start, its end and its length, in a run that takes `clock` to `whole`."""
    if not isinstance(scalar, Schedule) and not callable(scalar):
        return scalar, scalar, 1
    if callable(scalar) or scalar.curve != "linear" or scalar.per not in (None, clock):
        raise UnsupportedError("the stock loop has only linear schedules, on their usual clocks")
    steps = scalar.steps
    return scalar.start, scalar.end, steps if isinstance(steps, int) else steps.of(whole)
