"""A user's own TorchRL replay buffer."""

import pytest
import torch
from torchrl.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    RandomSampler,
    SliceSampler,
    TensorDictReplayBuffer,
)
from torchrl.envs import RewardScaling

import trl_agents as ta

from helpers import TRACED_OR_LONG, assert_close, assert_same, small, stored, transitions
from pure_envs import Count, Recall

RUN = {"steps": 24, "warmup": 12, "backend": "traced"}


def buffer(size=100, **options):
    options = {"storage": LazyTensorStorage(size), "batch_size": 8} | options
    return TensorDictReplayBuffer(**options)


@pytest.mark.slow
@pytest.mark.parametrize("env", ["CartPole-v1", "pure/CartPole-v1"])
def test_it_is_filled_with_what_our_replay_would_hold(env, tmp_path):
    agent = small("dqn", lr=0.0)
    own = buffer(storage=LazyMemmapStorage(100, scratch_dir=tmp_path))
    run, plain = ta.train(agent, env, replay=own, **RUN), ta.train(agent, env, **RUN)
    assert run.replay is own
    assert run.state["counters", "updates"] == plain.state["counters", "updates"] == 12
    keys = ["observation", "action", "next"]
    assert_same(stored(run).select(*keys), stored(plain).select(*keys))


@pytest.mark.slow
@pytest.mark.parametrize("backend", TRACED_OR_LONG)
def test_the_agent_learns_from_exactly_what_it_samples(backend):
    batches, agent = [], small("dqn", Count())
    own = buffer(transform=RewardScaling(0.0, 7.0, in_keys=[("next", "reward")]))
    own.append_transform(lambda batch: batches.append(batch.clone()) or batch)
    run = ta.train(agent, Count(), replay=own, **RUN | {"backend": backend})
    state = ta.train(agent, Count(), **RUN | {"steps": 1}).state
    for batch in batches:
        assert (batch["next", "reward"] == 7).all()
        state = agent.update(state, batch, ta.random.key(0))[0]
    assert len(batches) == 12
    assert_close(run.state["params"], state["params"])


def test_priorities_are_the_errors_of_the_loss():
    agent, given = small("dqn", Count(), lr=0.0), []

    class Watched(RandomSampler):
        def update_priority(self, index, priority, **options):
            given.append((index, priority))

    own = buffer(sampler=Watched())
    run = ta.train(agent, Count(), replay=own, **RUN)
    index, priority = given[-1]
    metrics = agent.update(run.state, own.storage[index], ta.random.key(0))[1]
    torch.testing.assert_close(priority.reshape(-1), metrics["td_error"].reshape(-1))


def test_the_episodes_of_several_environments_stay_whole():
    run = ta.train(small("dqn", Count()), Count(), replay=buffer(), envs=4, **RUN | {"steps": 28})
    assert stored(run)["observation"][:, 0].tolist() == [0, 1, 2] * 8 + [0] * 4
    assert stored(run)["next", "truncated"][:, 0].tolist() == [False] * 24 + [True] * 4


def test_learning_starts_after_warmup_though_no_episode_has_ended():
    run = ta.train(small("dqn", Count(99)), Count(99), replay=buffer(), envs=2, **RUN)
    assert run.state["counters", "updates"] == 12


def test_a_storage_of_two_dimensions_gets_a_row_for_each_environment():
    own = buffer(storage=LazyTensorStorage(100, ndim=2))
    run = ta.train(small("dqn", Count()), Count(), replay=own, envs=4, **RUN)
    assert own[:]["observation"][..., 0].tolist() == [[0, 1, 2] * 2] * 4
    assert run.state["counters", "updates"] > 0


@pytest.mark.slow
def test_a_recurrent_agent_learns_from_slices():
    agent = small("dqn", Recall(), recurrent="gru", recurrent_size=4)
    own = buffer(sampler=SliceSampler(slice_len=4, end_key=("next", "done")))
    assert ta.train(agent, Recall(), replay=own, **RUN).state["counters", "updates"] == 12


@pytest.mark.parametrize("sampler", [None, SliceSampler(slice_len=3), SliceSampler(num_slices=16)])
def test_a_recurrent_agent_refuses_batches_that_make_no_sequences(sampler):
    with pytest.raises(ta.InputError, match="SliceSampler"):
        ta.train(small("dqn", recurrent="gru"), "CartPole-v1", replay=buffer(sampler=sampler))


@pytest.mark.slow
def test_resume_needs_it_again(tmp_path):
    agent, own = small("dqn"), buffer()
    ta.train(agent, "CartPole-v1", replay=own, out=tmp_path, eval_every=0, **RUN)
    with pytest.raises(ta.InputError, match="replay"):
        ta.resume(tmp_path, steps=28)
    assert len(ta.resume(tmp_path, replay=own, steps=28).replay) == 28
    with pytest.raises(ta.InputError, match="replay has 0 rows"):
        ta.resume(tmp_path, replay=buffer(), steps=30)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ppo", {}, "rollouts"),
        ("dqn", {"data": transitions("CartPole-v1", 2), "online": True}, "Put the data in it"),
        ("dqn", {"seeds": 2}, "one agent"),
        ("dqn", {"replay": []}, "not list"),
    ],
)
def test_what_can_not_be_honoured_is_refused(name, options, message):
    with pytest.raises(ta.InputError, match=message):
        ta.train(small(name), "CartPole-v1", steps=4, **{"replay": buffer()} | options)


def test_settings_that_it_overrules_are_named():
    with pytest.raises(ta.InputError, match="n_step, batch_size would have no effect"):
        ta.train(small("dqn"), "CartPole-v1", replay=buffer(), n_step=3, batch_size=5, **RUN)


def test_its_own_error_is_shown():
    own = buffer(transform=lambda batch: batch["goal"])
    with pytest.raises(ta.RunError, match=r"replay buffer raised KeyError.*test_user_replay"):
        ta.train(small("dqn"), "CartPole-v1", replay=own, **RUN)
