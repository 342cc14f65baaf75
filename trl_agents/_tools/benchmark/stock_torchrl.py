"""The agent's own modules and loss in an ordinary TorchRL loop. It trains them in place."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torchrl import compile_with_warmup
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import EnvBase, GymWrapper, InitTracker, TransformedEnv
from torchrl.modules import (
    AdditiveGaussianModule,
    EGreedyModule,
    OrnsteinUhlenbeckProcessModule,
    get_primers_from_module,
    set_recurrent_mode,
)
from torchrl.objectives import HardUpdate, SoftUpdate, group_optimizers
from torchrl.objectives.value import ValueEstimatorBase

from trl_agents import explore, random
from trl_agents._agent.acting import Acting
from trl_agents._agent.composed import Composed
from trl_agents._agent.update.learning import Learning
from trl_agents._agent.update.phases import PhaseRunner
from trl_agents._run.evaluation import evaluate_on
from trl_agents._tools.benchmark.workloads import Play, Tick, UnsupportedError, Workload
from trl_agents.optim import BuiltinOptimizer
from trl_agents.schedules import Scalar, Schedule

_FRAMES_AT_A_TIME = 100  # fewer would charge TorchRL the collector's overhead more often
# Compiling unrolls GAE, which takes minutes for a long rollout. There, its eager form is vectorized
# and is a small part of the time.
_LONGEST_UNROLLED = 64


def run(
    workload: Workload, seed: int, tick: Tick, compiled: bool = False, precision: str = "float32"
) -> Play:
    agent, s = workload.agent, workload.settings
    if not isinstance(agent, Composed):
        raise UnsupportedError("the stock loop has no teams")
    if workload.source.spaces.composite:
        raise UnsupportedError("the stock loop has no Dict or Tuple actions")
    learning = agent.learning
    normalises = learning.normalizer or learning.scales_returns
    if normalises or (not workload.on_policy and (s.prioritized or s.n_step > 1)):
        raise UnsupportedError("the stock loop has no normalisation, priorities or n-step returns")
    phases = [runner.phase for runner in learning.phases]
    if learning.stages or any(x.sequences or x.fresh_advantages or x.until for x in phases):
        raise UnsupportedError("the stock loop has no stages, and only plain epochs")
    epochs = {(x.repeat, x.minibatches) for x in phases}
    if len(epochs) > 1 or (not workload.on_policy and epochs != {(1, 1)}):
        raise UnsupportedError(
            "the stock loop has epochs only on rollouts, and alike for all phases"
        )
    if learning.recurrence and not workload.on_policy:
        raise UnsupportedError("the stock loop has recurrent networks only on rollouts")
    logging.disable(logging.WARNING)  # TorchRL and the compiler say a lot
    torch.set_flush_denormal(True)
    torch.distributions.Distribution.set_default_validate_args(False)
    torch.manual_seed(seed)
    state, device = agent.init(random.key(seed)), torch.device(s.device)
    _move(agent, device)
    updater = _updater(learning)  # first, as making one overwrites the targets
    agent.write_back(state)
    env, exploration = _env_and_exploration(workload, agent.acting, seed)
    # A recurrent critic's state must keep up too.
    after = [*learning.acting_networks[1:], *([exploration.to(device)] if exploration else [])]
    policy = TensorDictSequential(agent.policy_module, *after) if after else agent.policy_module
    if learning.recurrence:
        env = TransformedEnv(env, InitTracker())
        env.append_transform(get_primers_from_module(policy))
    frames = s.envs * (s.rollout if workload.on_policy else max(1, _FRAMES_AT_A_TIME // s.envs))
    collector = Collector(
        env,
        policy,
        frames_per_batch=frames,
        init_random_frames=None if workload.on_policy else s.warmup,
        compile_policy=compiled,
        **({} if device.type == "cpu" else {"policy_device": device, "storing_device": device}),
        auto_register_policy_transforms=False,
    )
    lower = torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16")
    step = gradient_step(learning, updater, compiled, lower)
    if workload.on_policy:
        learn = _from_rollouts(learning, step, compiled and s.rollout <= _LONGEST_UNROLLED)
    else:
        learn = _from_replay(workload, step)
    for number, batch in enumerate(collector, 1):
        with set_recurrent_mode(learning.recurrence is not None):
            learn(batch.reshape(s.envs, -1), (number - 1) * frames, number * frames)
        if exploration:
            exploration.step(frames)
        if tick(number * frames):
            break
    collector.shutdown()

    for role in ("params", "targets"):
        for name in learning.inventory.names(role):
            state[role, name] = learning.inventory.originals[name].detach().cpu()
    return lambda episodes: evaluate_on(
        agent, state, workload.source, episodes, 0, None
    ).overall.tolist()


Step = Callable[[TensorDictBase], None]
Learn = Callable[[TensorDictBase, int, int], None]


def _move(agent: Composed, device: torch.device) -> None:
    """The tensors go first, in place, so that the agent's inventory still holds them."""
    if device.type != "cpu":
        for tensor in agent.learning.inventory.originals.values():
            tensor.data = tensor.data.to(device)
        agent.learning.loss.to(device)
        agent.policy_module.to(device)


def _from_replay(workload: Workload, step: Step) -> Learn:
    s = workload.settings
    replay = TensorDictReplayBuffer(
        storage=LazyTensorStorage(s.buffer_size, device=s.device), batch_size=s.batch_size
    )
    stored = [*(field.key for field in workload.source.spaces.fields), "action", "next"]

    def learn(batch: TensorDictBase, before: int, after: int) -> None:
        replay.extend(batch.reshape(-1).select(*stored))
        rounds = after // s.update_every - max(before, s.warmup) // s.update_every
        for _ in range(rounds * s.updates):
            step(replay.sample())

    return learn


def _from_rollouts(learning: Learning, step: Step, compiled: bool) -> Learn:
    phase = learning.phases[0].phase
    estimator: ValueEstimatorBase = learning.loss.value_estimator
    if learning.recurrence:  # which vmap can't take. This form has one call in place of two.
        estimator.shifted, estimator.deactivate_vmap = True, True
    estimator = torch.compile(estimator) if compiled else estimator

    def learn(batch: TensorDictBase, before: int, after: int) -> None:
        with torch.no_grad():
            batch = estimator(batch)
        batch = batch if learning.recurrence else batch.reshape(-1)
        for _ in range(phase.repeat):
            shuffled = batch[torch.randperm(len(batch))] if phase.minibatches > 1 else batch
            for part in shuffled.chunk(phase.minibatches):
                step(part)

    return learn


def gradient_step(
    learning: Learning,
    updater: SoftUpdate | HardUpdate | None,
    compiled: bool,
    autocast: torch.autocast,
) -> Step:
    """As in TorchRL's examples: one loss call and backward pass serve all phases, optimizers are
    grouped, and the whole update is compiled after a first eager call.
    """
    phases = [runner.phase for runner in learning.phases]
    clipped, kinds = [], defaultdict(list)
    for runner in learning.phases:
        made = _optimizer(runner)
        kinds[runner.phase.every, type(made)].append(made)
        if limit := getattr(runner.optimizer, "hyper", {}).get("max_grad_norm"):
            clipped.append((made.param_groups[0]["params"], _course(limit)[0]))
    optimizers = [_grouped(alike) for alike in kinds.values()]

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
        due = tuple(count % every == 0 for every, _ in kinds)
        whole(batch, due, count % learning.updater_every == 0)

    return step


def _grouped(optimizers: list[torch.optim.Optimizer]) -> torch.optim.Optimizer:
    return optimizers[0] if len(optimizers) == 1 else group_optimizers(*optimizers)


def _optimizer(runner: PhaseRunner) -> torch.optim.Optimizer:
    ours = runner.optimizer
    if not isinstance(ours, BuiltinOptimizer):
        raise UnsupportedError("torch.optim has no twin of this optimizer")
    hyper: dict[str, object] = {"weight_decay": 0.0, **ours.switches}
    hyper |= {name: _course(x)[0] for name, x in ours.hyper.items() if name != "max_grad_norm"}
    if "beta1" in hyper:
        hyper |= {"betas": (hyper.pop("beta1"), hyper.pop("beta2")), "fused": True}
    weights = [runner.inventory.originals[name] for name in runner.trained]
    optimizer: torch.optim.Optimizer = getattr(torch.optim, ours.name)(weights, **hyper)
    return optimizer


def _updater(learning: Learning) -> SoftUpdate | HardUpdate | None:
    if learning.target_update is None:
        return None
    hyper = learning.target_update.hyper
    if "tau" in hyper:
        return SoftUpdate(learning.loss, tau=hyper["tau"])
    return HardUpdate(learning.loss, value_network_update_interval=hyper["target_every"])


def _env_and_exploration(
    workload: Workload, acting: Acting, seed: int
) -> tuple[EnvBase, TensorDictModuleBase | None]:
    source, count = workload.host, workload.settings.envs
    made: Any = source.make
    inner = (
        made()
        if count == 1
        else SyncVectorEnv([made] * count, autoreset_mode=AutoresetMode.SAME_STEP)
    )
    one_hot = acting.actions is not None and acting.actions.one_hot
    env = GymWrapper(inner, categorical_action_encoding=not one_hot)
    env.set_seed(seed)
    ours, spec = acting.exploration, env.action_spec
    if ours is None:
        return env, None
    if isinstance(ours, explore.EpsilonGreedy):
        return env, EGreedyModule(spec, *_course(ours.hyper["epsilon"]))
    if not isinstance(ours, explore.Gaussian | explore.OrnsteinUhlenbeck):
        raise UnsupportedError("TorchRL has no twin of this exploration")
    low, high = source.spaces.bounds()
    sigma = _course(ours.hyper["sigma"])[0] * float((high - low).mean()) / 2
    start, end, steps = _course(ours.hyper["scale"])
    if isinstance(ours, explore.Gaussian):
        return env, AdditiveGaussianModule(spec, start, end, steps, std=sigma)
    noise = OrnsteinUhlenbeckProcessModule(
        spec, start, end, steps, theta=ours.hyper["theta"], sigma=sigma, dt=ours.hyper["dt"]
    )
    return TransformedEnv(env, InitTracker()), noise


def _course(scalar: Scalar) -> tuple[float, float, int]:
    if callable(scalar):
        raise UnsupportedError("the stock loop has no schedules that are functions")
    return (
        (scalar.start, scalar.end, scalar.usual_steps)
        if isinstance(scalar, Schedule)
        else (scalar, scalar, 1)
    )
