"""The agent's own modules and loss in an ordinary TorchRL loop. It trains them in place."""

import dataclasses
import functools
import itertools
import logging
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, MultiBinary
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TransformAction
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import Bounded, Categorical, LazyTensorStorage, OneHot, TensorDictReplayBuffer
from torchrl.envs import ClipTransform, EnvBase, GymWrapper, InitTracker, SerialEnv, VecNormV2
from torchrl.modules import (
    AdditiveGaussianModule,
    EGreedyModule,
    OrnsteinUhlenbeckProcessModule,
    get_primers_from_module,
    set_recurrent_mode,
)

from trl_agents import explore, random
from trl_agents._agent.acting import Acting
from trl_agents._agent.agent import Agent
from trl_agents._agent.composed import Composed
from trl_agents._agent.normalization import LIMIT
from trl_agents._agent.teams.team import Team
from trl_agents._agent.update.learning import Learning
from trl_agents._bind.binding import evaluating
from trl_agents._envs.spaces import MASK, AnySpace, GymEnv
from trl_agents._envs.teams import Group
from trl_agents._run.evaluation import evaluate_on
from trl_agents._tools.benchmark import stock_update
from trl_agents._tools.benchmark.stock_update import Step, course
from trl_agents._tools.benchmark.workloads import Tick, UnsupportedError, Workload
from trl_agents._torch.tree import by_path

_STEPS = ("counters", "steps")
# Compiling unrolls GAE, which takes minutes for a long rollout. There, its eager form is vectorized
# and is a small part of the time.
_LONGEST_UNROLLED = 64


def run(
    workload: Workload,
    seed: int,
    tick: Tick,
    compiled: bool = False,
    precision: str = "float32",
    stages: bool = True,
) -> None:
    agent, s = workload.agent, workload.settings
    team, learners = agent if isinstance(agent, Team) else None, _learners(agent)
    if not learners:
        raise UnsupportedError("the stock loop runs only composed agents")
    logging.disable(logging.WARNING)  # TorchRL and the compiler say a lot
    torch.set_flush_denormal(True)
    torch.backends.cudnn.allow_tf32 = False  # float32, as ours is
    torch.distributions.Distribution.set_default_validate_args(False)
    torch.manual_seed(seed)
    key, device = random.key(seed), torch.device(s.device)
    state = agent.init(key)
    lower = torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16")
    policies, explorations, updates = {}, [], {}
    for name, learner in learners.items():
        learning, own = learner.learning, state["groups", name] if team else state
        learning = learning if stages else dataclasses.replace(learning, steps=[*learning.phases])
        _check(learning, workload)
        _move(learner, device)
        updater = stock_update.updater(learning)  # first, as making one overwrites the targets
        learner.write_back(own)
        for place, tensor in learning.inventory.originals.items():  # so that the state keeps up
            own[learning.inventory.roles[place], place] = tensor.detach()
        exploration = [x.to(device) for x in _exploration(learner.acting, s.steps)]
        explorations += exploration
        exploration = [_InAGroup(x) for x in exploration] if team else exploration
        # A recurrent critic's state must keep up too.
        modules = [*learning.acting_networks[1:], *exploration]
        policy = learner.policy_module
        policies[name] = TensorDictSequential(policy, *modules) if modules else policy
        update = stock_update.gradient_step(learning, updater, compiled, lower, workload.updates)
        if workload.on_policy:
            unrolls = compiled and s.rollout <= _LONGEST_UNROLLED
            update = stock_update.epochs(learning, update, unrolls)
        updates[name] = stock_update.with_stages(learning, own, update)

    def update_groups(batch: TensorDictBase) -> None:
        assert team is not None
        for name, (_, rows) in team.shares(state, batch, key).items():
            updates[name](learners[name].learning.batch_format.checked(rows, needs_outcome=True))

    policy = team.played_by(policies) if team else policies[""]
    update = update_groups if team else updates[""]
    normalizer = None if team else learners[""].learning.normalizer
    env, norms = _env(workload, seed), {}
    for name, field in normalizer.fields.items() if normalizer else ():
        norms[name] = VecNormV2([field.key], decay=1.0, reduce_batch_dims=True)
        clip = ClipTransform([field.key], low=-LIMIT, high=LIMIT)
        env = env.append_transform(norms[name]).append_transform(clip)
    recurrent = agent.traits.in_sequences
    if recurrent or any(isinstance(x, OrnsteinUhlenbeckProcessModule) for x in explorations):
        env = env.append_transform(InitTracker())
    if recurrent:
        env.append_transform(get_primers_from_module(policy))
    frames = workload.frames
    places = {"env_device": "cpu", "policy_device": device, "storing_device": device}
    with evaluating(policy):
        collector = Collector(
            env,
            policy,
            frames_per_batch=frames,
            init_random_frames=None if workload.on_policy else s.warmup,
            compile_policy=compiled,
            **({} if device.type == "cpu" else places),
            auto_register_policy_transforms=False,
        )

    def play(episodes: int) -> list[float]:
        for name, norm in norms.items():
            loc, scale = (next(iter(x.values(True, True))) for x in (norm.loc, norm.scale))
            state["normalizer", name].update({"mean": loc, "variance": scale.square()})
        returns = evaluate_on(agent, state.cpu(), workload.source, episodes, seed, None)
        return list(map(float, returns.overall))

    learn = update if workload.on_policy else _from_replay(workload, update)
    batches, counters = iter(collector), [x for k, x in by_path(state).items() if k[-2:] == _STEPS]
    for steps in itertools.count(frames, frames):
        with evaluating(policy):
            batch = next(batches)
        for counter in counters:  # which a stage may read
            counter.fill_(steps)
        with set_recurrent_mode(recurrent):
            learn(batch.reshape(s.envs, -1))
        for module in explorations:
            module.step(frames)
        if tick(steps, play):
            break
    collector.shutdown()


def _learners(agent: Agent) -> dict[str, Composed]:
    found = agent.learners if isinstance(agent, Team) else {"": agent}
    return {name: x for name, x in found.items() if isinstance(x, Composed)}


def has_stages(agent: Agent) -> bool:
    return any(learner.learning.stages for learner in _learners(agent).values())


def _check(learning: Learning, workload: Workload) -> None:
    if workload.source.spaces.composite:
        raise UnsupportedError("the stock loop has no Dict or Tuple actions")
    s = workload.settings
    if learning.scales_returns or (learning.normalizer and isinstance(workload.agent, Team)):
        raise UnsupportedError("the stock loop normalises only a single agent's observations")
    if not workload.on_policy and (s.prioritized or s.n_step > 1):
        raise UnsupportedError("the stock loop has no priorities or n-step returns")
    phases = [runner.phase for runner in learning.phases]
    if not phases:
        raise UnsupportedError("the agent has only stages, and no loss for the stock loop")
    if any(x.sequences or x.until for x in phases):
        raise UnsupportedError("the stock loop has only plain epochs")
    early = learning.steps[: learning.first_phase]
    between = learning.steps[len(early) :][: len(phases)] != learning.phases
    if between or (learning.estimating and any(x.prepared for x in stock_update.stages(early))):
        raise UnsupportedError("the stock loop has stages only before and after its one loss call")
    if workload.on_policy and not learning.estimating and learning.time_axis is not None:
        raise UnsupportedError("the stock loop shuffles rollouts, and this loss reads time")
    epochs = {(x.repeat, x.minibatches, x.fresh_advantages) for x in phases}
    if len(epochs) > 1 or (not workload.on_policy and epochs != {(1, 1, False)}):
        raise UnsupportedError(
            "the stock loop has epochs only on rollouts, and alike for all phases"
        )
    if learning.noise.names:
        raise UnsupportedError("the stock loop doesn't redraw the noise of noisy layers")
    if learning.recurrence and not workload.on_policy:
        raise UnsupportedError("the stock loop has recurrent networks only on rollouts")


def _move(agent: Composed, device: torch.device) -> None:
    """The tensors go first, in place, so that the agent's inventory still holds them."""
    if device.type != "cpu":
        for tensor in agent.learning.inventory.originals.values():
            tensor.data = tensor.data.to(device)
        agent.learning.loss.to(device)
        agent.policy_module.to(device)


def _from_replay(workload: Workload, step: Step) -> Step:
    s, seen = workload.settings, 0
    replay = TensorDictReplayBuffer(
        storage=LazyTensorStorage(s.buffer_size, device=s.device), batch_size=s.batch_size
    )
    stored = [*(field.key for field in workload.source.spaces.fields), "action", "next"]

    def learn(batch: TensorDictBase) -> None:
        nonlocal seen
        before, seen = seen, seen + batch.numel()
        replay.extend(batch.reshape(-1).select(*stored))
        rounds = seen // s.update_every - max(before, s.warmup) // s.update_every
        for _ in range(rounds * s.updates):
            step(replay.sample())

    return learn


def _env(workload: Workload, seed: int) -> EnvBase:
    def make() -> Any:
        env, space = workload.host.make(), workload.source.spaces.action
        if workload.on_policy and isinstance(space, Box):  # the loss gets them as they were drawn
            env = TransformAction(env, lambda action: action.clip(space.low, space.high), None)
        return env

    count, actions = workload.settings.envs, workload.agent.traits.actions
    wrap = functools.partial(
        GymWrapper, categorical_action_encoding=not (actions and actions.one_hot)
    )
    if count == 1:
        env = wrap(_with_boxed_flags(make()))
    elif isinstance(workload.source.spaces.observation, Dict):
        # From a vector environment, TorchRL reads zeros as the last observation of an episode.
        env = SerialEnv(count, lambda: wrap(_with_boxed_flags(make())))
    else:
        env = wrap(SyncVectorEnv([make] * count, autoreset_mode=AutoresetMode.SAME_STEP))
    env.set_seed(seed)
    return env


def _with_boxed_flags(env: GymEnv) -> GymEnv:
    """TorchRL can't read a MultiBinary with two axes, as a team has."""

    def boxed(space: AnySpace) -> AnySpace:
        if isinstance(space, Dict):
            return Dict({name: boxed(x) for name, x in space.items()})
        is_table = isinstance(space, MultiBinary) and len(space.shape) > 1
        return Box(0, 1, space.shape, np.int8) if is_table else space

    env.observation_space = boxed(env.observation_space)
    return env


def _exploration(acting: Acting, steps: int) -> list[TensorDictModuleBase]:
    ours, actions = acting.exploration, acting.actions
    if ours is None or actions is None:
        return []
    if isinstance(ours, explore.EpsilonGreedy):
        spaces = actions.spaces
        each: Any = spaces.each if isinstance(spaces, Group) else spaces
        count, shape = int(each.action.n), actions.shape if each is spaces else ()
        spec = OneHot(count) if actions.one_hot else Categorical(count, shape)
        mask = MASK if spaces.masked else None
        return [
            EGreedyModule(spec, *course(ours.hyper["epsilon"], steps, "step"), action_mask_key=mask)
        ]
    if not isinstance(ours, explore.Gaussian | explore.OrnsteinUhlenbeck):
        raise UnsupportedError("TorchRL has no twin of this exploration")
    low, high = actions.spaces.bounds()
    spec = Bounded(low, high, low.shape)
    sigma = course(ours.hyper["sigma"], steps, "step")[0] * float((high - low).mean()) / 2
    start, end, steps = course(ours.hyper["scale"], steps, "step")
    if isinstance(ours, explore.Gaussian):
        return [AdditiveGaussianModule(spec, start, end, steps, std=sigma)]
    options = {"theta": ours.hyper["theta"], "sigma": sigma, "dt": ours.hyper["dt"]}
    return [OrnsteinUhlenbeckProcessModule(spec, start, end, steps, **options)]


class _InAGroup(TensorDictModuleBase):  # type: ignore[misc]
    """A team passes on only the actions, so this keeps the noise. Each agent draws for itself."""

    def __init__(self, exploration: TensorDictModuleBase) -> None:
        super().__init__()
        self.exploration, self.kept = exploration, dict[str, Any]()
        self.in_keys, self.out_keys = ["action"], ["action"]

    def forward(self, step: TensorDictBase) -> TensorDictBase:
        rows = step.select(*self.exploration.in_keys, MASK, strict=False).update(self.kept)
        if isinstance(self.exploration, EGreedyModule):
            rows.batch_size = rows["action"].shape
        rows = self.exploration(rows)
        self.kept = rows.exclude("action", "is_init", MASK).to_dict()
        return step.set("action", rows["action"])
