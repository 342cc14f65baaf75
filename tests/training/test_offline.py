"""Learning from stored transitions."""

import gymnasium as gym
import pytest
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import GymEnv

import trl_agents as ta

from helpers import (
    KEY,
    TRACED_OR_LONG,
    assert_close,
    assert_same,
    small,
    stored,
    transitions,
)
from pure_envs import Cards

ENV = "pure/Pendulum-v1"
RUN = {"steps": 6, "batch_size": 8, "backend": "eager"}


class Aim(ta.Env):
    """One step, which pays for an action near the observation."""

    observation_space = action_space = Box(-1, 1, (1,))

    def reset(self, key):
        return (goal := ta.random.uniform(key, (1,), -0.8, 0.8)), goal

    def step(self, goal, action, key):
        return goal, goal, -(action - goal).abs().sum(), True


def random_aims(count=2_000):
    goal, action = 1.6 * torch.rand(count, 1) - 0.8, 2 * torch.rand(count, 1) - 1
    after = {"observation": goal, "reward": -(action - goal).abs(), "terminated": goal < 9}
    return TensorDict({"observation": goal, "action": action, "next": after}, [count])


@pytest.fixture
def data():
    return transitions("Pendulum-v1", 40)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "weight"), [("iql", "temperature"), ("td3_bc", "q_weight")])
def test_it_does_better_than_its_data_and_cloning_does_not(name, weight):
    agent, vary = small(name, Aim(), lr=5e-3), {weight: [0.0, 10.0]}
    settings = {"steps": 400, "batch_size": 64, "vary": vary, "backend": "traced"}
    run = ta.train(agent, Aim(), data=random_aims(), **settings)
    cloned, learned = ta.evaluate(agent, run.state, Aim(), episodes=100).mean(1)
    assert cloned < -0.3 < -0.15 < learned


@pytest.mark.slow(but=["iql-traced"])
@pytest.mark.parametrize("backend", TRACED_OR_LONG)
@pytest.mark.parametrize("name", ["iql", "td3_bc"])
def test_a_member_learns_what_it_would_alone(name, backend, data):
    agent = small(name, ENV)
    run = ta.train(agent, ENV, data=data, **RUN | {"seeds": 2, "backend": backend})
    alone = ta.train(agent, ENV, data=data, seed=1, **RUN)
    assert run.backend == backend
    assert_close(run.state[1]["params"], alone.state["params"], atol=2e-4)


def test_statistics_are_those_of_the_data(data):
    agent = small("iql", ENV)
    data["observation"] += 5
    run = ta.train(agent, ENV, data=data, **RUN | {"batch_size": 1_000})
    mean = run.state["normalizer", "observation", "mean"].float()
    torch.testing.assert_close(mean, data["observation"].mean(0), rtol=0, atol=0.05)


@pytest.mark.long
def test_members_share_the_data():
    """A copy for each would take 80 GB."""
    rows = transitions("Pendulum-v1", 1_000_000)
    agent = small("td3_bc", ENV, hidden=(2,))
    run = ta.train(agent, ENV, data=rows, **RUN | {"steps": 1, "seeds": 2_000, "backend": "traced"})
    assert (run.state["counters", "updates"] == 1).all()


def test_every_form_of_the_same_data_gives_the_same(data):
    agent = small("td3_bc", ENV)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100))
    buffer.extend(data.clone())
    flat = data.exclude(("next", "done")).apply(lambda x: x.squeeze(-1).double())
    before = data.clone()
    first, *others = (
        ta.train(agent, ENV, data=x, **RUN).state
        for x in (data, buffer, data.reshape(4, 10), [data[:15], data[15:]], flat)
    )
    for other in others:
        assert_same(other, first)
    assert_same(data, before)


def test_a_torchrl_rollout_with_one_hot_actions_is_data():
    rows = GymEnv("CartPole-v1").rollout(30, break_when_any_done=False)
    plain = rows.clone().set("action", rows["action"].argmax(-1))
    first, second = (ta.train(small("dqn"), "CartPole-v1", data=x, **RUN) for x in (rows, plain))
    assert_same(first.state, second.state)


def spoiled(key, row, value):
    def spoil(data):
        data[key] = data[key].to(torch.as_tensor(value).dtype)
        data[key][row] = value
        return data

    return spoil


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (spoiled("observation", 7, torch.nan), "nan for 'observation' in row 7"),
        (spoiled(("next", "reward"), 3, torch.inf), "inf for 'next.reward' in row 3"),
        (spoiled("action", 11, 2.5), "2.5 for 'action' in row 11, which isn't in Box"),
        (spoiled("action", 12, torch.nan), "nan for 'action' in row 12"),
        (spoiled(("next", "terminated"), 5, 0.5), "'next.terminated' in row 5.*neither"),
        (lambda x: x.exclude(("next", "terminated")), "no 'next.terminated', from row 0"),
        (lambda x: x.exclude(("next", "observation")), "no 'next.observation', from row 0"),
        (lambda x: x.set(("next", "done"), ~x["next", "done"]), "'next.done' in row 0.*disagrees"),
        (lambda x: transitions("CartPole-v1", 5), r"'observation' of shape \[4\], from row 0"),
        (lambda x: [x, spoiled("action", 1, 9.0)(x.clone())], "Part 1 .*'action' in row 1"),
        (lambda x: x[:0], "no rows"),
        (lambda x: [], "empty list"),
        (lambda x: x.set("steps_to_next_obs", torch.zeros(40)), "'steps_to_next_obs' in row 0"),
        (lambda x: x.set("steps_to_next_obs", torch.full((40,), 3)), "loss that raises gamma"),
        (lambda x: x.to_dict(), "not dict"),
        (lambda x: "nowhere", "no Minari data set in nowhere"),
    ],
)
def test_bad_data_is_named_by_field_and_row(spoil, message, data, tmp_path):
    with pytest.raises(ta.InputError, match=message):
        ta.train(small("iql", ENV), ENV, data=spoil(data), out=tmp_path / "run", **RUN)
    assert not (tmp_path / "run" / "config.toml").exists()


def test_an_action_that_a_discrete_space_lacks_is_named():
    rows = spoiled("action", 2, 2)(transitions("CartPole-v1", 5))
    with pytest.raises(ta.InputError, match=r"2 for 'action' in row 2, which isn't in Discrete"):
        ta.train(small("dqn"), "CartPole-v1", data=rows, **RUN)


def test_an_action_against_its_mask_is_named():
    rows = stored(ta.train(agent := small("dqn", Cards()), Cards(), steps=4, backend="eager"))
    ta.train(agent, Cards(), data=rows, **RUN)
    rows["next", "action_mask"][1] = False
    with pytest.raises(ta.InputError, match=r"'next.action_mask' in row 1, which allows no action"):
        ta.train(agent, Cards(), data=rows, **RUN)
    rows["action"][2] = rows["action_mask"][2].long().argmin()
    with pytest.raises(ta.InputError, match="'action' in row 2, which its mask forbids"):
        ta.train(agent, Cards(), data=rows, **RUN)


def test_agents_that_can_not_use_data_say_so():
    rows = transitions("CartPole-v1", 5)
    for agent, message in (
        (small("ppo"), "rollouts"),
        (small("dqn", recurrent="gru"), "recurrent"),
    ):
        with pytest.raises(ta.InputError, match=message):
            ta.train(agent, "CartPole-v1", data=rows, steps=2)


@pytest.mark.slow
@pytest.mark.parametrize("online", [False, True])
def test_resume_is_exact_and_needs_the_same_data(online, data, tmp_path):
    agent, settings = small("iql", ENV), RUN | {"online": online, "eval_every": 0}
    ta.train(agent, ENV, data=data, out=tmp_path, **settings | {"steps": 3})
    with pytest.raises(ta.InputError, match="Pass it again"):
        ta.resume(tmp_path, steps=6)
    with pytest.raises(ta.InputError, match="checksum"):
        ta.resume(tmp_path, data=data[1:], steps=6)
    whole = ta.train(agent, ENV, data=data, **settings)
    assert_same(ta.resume(tmp_path, data=data, steps=6).state, whole.state)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"n_step": 3, "prioritized": True, "envs": 2}])
def test_a_run_goes_on_online_with_the_data_in_its_replay(settings, data):
    agent = small("td3_bc", ENV)
    offline = ta.train(agent, ENV, data=data, **RUN)
    run = ta.train(agent, ENV, data=data, online=True, state=offline.state, **RUN | settings)
    assert run.state["counters", "updates"] == 12
    assert len(run.replay) == 46
    if not settings:
        assert torch.equal(stored(run)["action"][:40], data["action"])


@pytest.mark.slow
def test_returns_over_several_steps_join_only_rows_that_follow():
    env = gym.make("Pendulum-v1")
    rows = transitions(env, 6).update({"next": {"reward": torch.ones(6, 1)}})
    for flag in ("done", "terminated", "truncated"):
        rows["next", flag][:] = False
    rows["observation"][1:3] = rows["next", "observation"][:2]
    agent = small("td3", gamma=1.0)
    training = ta.training(agent, ENV, data=rows, online=True, n_step=3)
    replay = ta.memory.Replay(batch_size=500, n_step=3)
    batch = replay.sample(training.init(KEY)["memory"].to_dict(), KEY, {"gamma": torch.tensor(1.0)})
    for row, total in enumerate([3, 2, 1, 1, 1, 1]):
        drawn = (batch["action"] == rows["action"][row])[:, 0]
        assert set(batch["next", "reward"][drawn, 0].tolist()) == {total}


@pytest.mark.slow
def test_the_pure_run_learns_from_data_as_train_does(data):
    agent = small("iql", ENV)
    training = ta.training(agent, ENV, data=data, batch_size=8)
    state = training.init(KEY)
    for _ in range(6):
        state = training.step(state)[0]
    assert_close(state["agent"], ta.train(agent, ENV, data=data, **RUN).state)
