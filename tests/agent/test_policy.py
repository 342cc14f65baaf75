"""Our policies in TorchRL's collectors, and its batches in our update."""

import functools

import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import GymEnv
from torchrl.envs.utils import ExplorationType

import trl_agents as ta

from helpers import KEY, TASKS, assert_same, small


def make(name):
    return GymEnv(TASKS[name], categorical_action_encoding=True)


@pytest.mark.slow(but=["a2c"])
@pytest.mark.parametrize("name", TASKS)
def test_a_policy_is_greedy_in_a_rollout_and_explores_in_a_collector(name):
    agent = small(name, normalize=True)
    state = agent.init(KEY)
    policy = agent.policy(state)
    assert isinstance(policy, TensorDictModule)

    def greedy(steps):
        return agent.act(state, steps.select("observation"), KEY, explore=False)[1]["action"]

    steps = make(name).rollout(5, policy)
    torch.testing.assert_close(steps["action"], greedy(steps))
    collector = Collector(make(name), policy, frames_per_batch=32, total_frames=32)
    (steps,) = collector
    assert not torch.allclose(steps["action"], greedy(steps))
    assert agent.update(state, steps, KEY)[0]["counters", "updates"] == 1


@pytest.mark.slow(but=["Collector"])
@pytest.mark.parametrize("kind", [Collector, MultiSyncCollector, MultiAsyncCollector])
def test_collectors_take_new_weights(kind):
    agent = small("ddpg", normalize=True)
    old, new = (agent.init(key) for key in ta.random.split(KEY))
    new["normalizer", "observation", "mean"] += 0.5
    env = functools.partial(GymEnv, "Pendulum-v1")
    collector = kind(
        env if kind is Collector else [env],
        agent.policy(old),
        frames_per_batch=4,
        exploration_type=ExplorationType.DETERMINISTIC,
    )
    try:
        batches = iter(collector)
        first = next(batches).clone()
        collector.update_policy_weights_(agent.policy(new))
        last = [next(batches).clone() for _ in range(4)][-1]  # some may have been under way
    finally:
        collector.shutdown()
    for state, steps in ((old, first), (new, last)):
        torch.testing.assert_close(
            steps["action"], agent.policy(state)(steps.select("observation"))["action"]
        )


@pytest.mark.slow(but=["eager-LazyMemmapStorage"])
@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
@pytest.mark.parametrize("backend", ["eager", "traced"])
def test_update_takes_batches_from_a_users_buffer(storage, backend):
    agent = small("dqn")
    state, replay = agent.init(KEY), TensorDictReplayBuffer(storage=storage(50))
    replay.extend(make("dqn").rollout(30, break_when_any_done=False))
    for batch in (replay.sample(8), replay[:8]):
        plain = batch.select("observation", "action", "next").to_tensordict().apply(torch.as_tensor)
        assert_same(
            ta.jit(agent.update, backend)(state, batch, KEY)[0], agent.update(state, plain, KEY)[0]
        )
