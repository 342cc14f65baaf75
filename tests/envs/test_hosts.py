"""Any ordinary environment, and what reaches the replay from it."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from torchrl.envs import GymEnv, GymWrapper, PendulumEnv, SerialEnv

import trl_agents as ta
from trl_agents._base.errors import Notice

from helpers import KEY, assert_same, observe, small, stored
from toy_envs import Constant, Counter

ONLY_COLLECT = {"warmup": 10**6, "backend": "traced"}


def collect(env, steps, agent=None, **settings):
    return ta.train(agent or small("dqn", env), env, steps=steps, **ONLY_COLLECT | settings)


def moves(rows):
    before, after = rows["observation"][:, 0], rows["next", "observation"][:, 0]
    return list(zip(before.tolist(), after.tolist(), strict=True))


def copying(env):
    return gym.wrappers.TransformObservation(env, np.copy, None)


def test_final_observations_that_gymnasium_overwrites_are_refused():
    env = VectorWrapper(SyncVectorEnv([Counter], autoreset_mode=AutoresetMode.SAME_STEP))
    with pytest.raises(ta.InputError, match=r"in place.*another autoreset_mode"):
        collect(env, 5)


VECTORS = {
    "sync": SyncVectorEnv,
    "async": AsyncVectorEnv,
    "wrapped": lambda makers, **options: VectorWrapper(
        SyncVectorEnv([lambda make=make: copying(make()) for make in makers], **options)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", VECTORS)
def test_automatic_reset_stores_only_real_transitions(kind, mode):
    # Each pays its own reward, by which its rows are told apart.
    env = VECTORS[kind]([lambda: Counter(3, (1,)), lambda: Counter(5, (2,))], autoreset_mode=mode)
    run = collect(env, 40)
    env.close()
    rows = stored(run)
    assert len(rows) == run.steps
    for reward, length in ((1, 3), (2, 5)):
        own = rows[rows["next", "reward"][:, 0] == reward]
        assert moves(own) == [(n % length, n % length + 1) for n in range(len(own))]
        assert len(own) > 2 * length
        assert torch.equal(own["next", "terminated"], own["next", "observation"] == length)


@pytest.mark.slow
def test_a_rollout_leaves_out_the_steps_that_only_reset():
    def value_after_training(env):
        agent = small("a2c", env, gamma=0.0, lr=0.01)
        state = ta.train(agent, env, steps=3000, backend="traced").state
        agent.write_back(state)
        return agent.learning.loss.critic_network(observe([1.0]))["state_value"].item()

    makers = [functools.partial(Constant, 1)] * 4  # half of the steps are resets, which pay 0
    assert value_after_training(VECTORS["wrapped"](makers)) == pytest.approx(1, abs=0.05)


def test_an_environment_that_reuses_its_array():
    assert moves(stored(collect(Counter(), 6))) == [(0, 1), (1, 2), (2, 3)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("envs", [1, 2])
def test_episode_statistics(envs):
    run = collect("Counter-v0", 15 * envs, envs=envs, log_every=3 * envs)
    assert [(row["return"], row["length"]) for row in run.metrics] == [(3, 3)] * 5
    assert run.metrics[-1]["episodes"] == 5 * envs
    assert ta.evaluate(run.agent, run.state, "Counter-v0", episodes=5).tolist() == [3] * 5


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "value"), [("truncated", 10), ("terminated", 3.57)])
def test_a_time_limit_is_not_the_end_of_the_world(ending, value):
    env = Constant(5, ending=ending, actions=Discrete(1))
    agent = small("dqn", env, gamma=0.9, target_every=10, lr=0.02, lr_decay_updates=1500)
    run = ta.train(agent, env, steps=1600, warmup=100, batch_size=256, backend="traced")
    assert agent.policy(run.state)(observe([1.0]))["action_value"].item() == pytest.approx(
        value, abs=0.1
    )


@pytest.mark.slow
def test_both_flags_are_stored():
    last = stored(collect(Counter(ending="both"), 3))[-1]["next"]
    assert [last[flag].item() for flag in ("terminated", "truncated", "done")] == [True] * 3


@pytest.mark.slow(but=["ddpg"])
@pytest.mark.parametrize("name", ["ddpg", "a2c"])
def test_float64_spaces_and_an_integer_first_reward(name):
    env = Counter(
        rewards=(1, 0.7, np.array([2])), dtype="float64", actions=Box(-0.1, 0.1, (2,), np.float64)
    )
    agent = small(name, env, **({"sigma": 5.0} if name == "ddpg" else {}))
    run = ta.train(
        agent, env, steps=30, envs=1, backend="traced", **({"warmup": 5} if name == "ddpg" else {})
    )
    assert run.metrics[-1]["updates"] > 0
    assert np.abs(env.actions).max() == 0.1  # the environment itself checks the bounds
    if run.replay is not None:
        assert stored(run)["next", "reward"][:3, 0].tolist() == pytest.approx([1, 0.7, 2])


@pytest.mark.slow
def test_an_integer_box_gets_whole_actions():
    env = Counter(actions=Box(-2, 2, (2,), np.int32))
    collect(env, 50, small("ddpg", env))
    assert np.unique(env.actions).tolist() == [-2, -1, 0, 1, 2]


@pytest.mark.slow
def test_clipped_rewards_are_learned_from_and_whole_ones_reported():
    run = collect(Counter(rewards=(7,)), 6, clip_rewards=True)
    assert (run.metrics[-1]["return"], stored(run)["next", "reward"].max()) == (21, 1)


def test_an_id_an_instance_a_factory_and_workers_give_the_same_run():
    agent = small("dqn")
    settings = {"steps": 120, "envs": 3, "warmup": 60, "update_every": 6, "backend": "traced"}
    limit = {"env_kwargs": {"max_episode_steps": 9}}
    expected = ta.train(agent, "CartPole-v1", **settings, **limit)
    assert expected.metrics[-1]["length"] <= 9
    for env, more in (
        (gym.make("CartPole-v1", max_episode_steps=9), {}),
        (functools.partial(gym.make, "CartPole-v1"), limit),
        (gym.make_vec("CartPole-v1", 3, "sync", max_episode_steps=9), {}),
        ("CartPole-v1", {"workers": 2, **limit}),
    ):
        assert_same(ta.train(agent, env, **settings, **more).state, expected.state)


@pytest.mark.slow
def test_the_seed_alone_decides_a_run():
    first = collect("CartPole-v1", 40, envs=4, warmup=20)
    torch.seed(), np.random.seed()
    before = torch.get_rng_state()
    second = collect("CartPole-v1", 40, envs=4, warmup=20)
    assert torch.equal(torch.get_rng_state(), before)
    assert_same(stored(first), stored(second))
    assert_same(first.state, second.state)
    assert len(stored(first)["observation"][:4].unique(dim=0)) == 4
    other = stored(collect("CartPole-v1", 40, envs=4, seed=1))["observation"][:4]
    assert not torch.isin(other, stored(first)["observation"][:4]).any()


def test_a_population_of_vector_environments_from_a_factory():
    def make(mode=AutoresetMode.SAME_STEP):
        return VECTORS["wrapped"]([lambda: Counter(3), lambda: Counter(9)], autoreset_mode=mode)

    run = collect(make, 12, seeds=2)
    assert [row["episodes"] for row in run.metrics] == [2, 2]
    assert ta.evaluate(run.agent, run.state, make, 4, max_steps=5).tolist() == [[3, 5, 3, 5]] * 2
    with pytest.raises(ta.InputError, match="next-step mode"):
        collect(lambda: make(AutoresetMode.NEXT_STEP), 12, seeds=2)


@pytest.mark.slow
def test_a_native_vector_environment():
    env = gym.make_vec("CartPole-v1", 4, "vector_entry_point")
    run = collect(env, 400)
    rows = stored(run)
    assert (rows["next", "reward"] == 1).all()
    assert (rows["next", "observation"][:, 1] - rows["observation"][:, 1]).abs().min() > 0.15
    assert ta.evaluate(run.agent, run.state, env, episodes=6).shape == (6,)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("dqn", lambda: GymEnv("CartPole-v1")),
        ("a2c", lambda: GymEnv("CartPole-v1")),
        ("dqn", lambda: GymEnv("FrozenLake-v1", categorical_action_encoding=True)),
        ("dqn", lambda: SerialEnv(2, lambda: GymEnv("CartPole-v1"))),
        ("ddpg", PendulumEnv),
    ],
)
def test_torchrl_environments(name, make):
    env = make()
    agent, settings = small(name, env), {"envs": 2} if name == "a2c" else {"warmup": 20}
    before = torch.get_rng_state()
    runs = [ta.train(agent, env, steps=60, backend="traced", **settings) for _ in range(2)]
    assert torch.equal(torch.get_rng_state(), before)
    assert_same(runs[0].state, runs[1].state)
    assert runs[0].metrics[-1]["updates"] > 0
    assert ta.evaluate(agent, runs[0].state, env, episodes=2, max_steps=5).shape == (2,)
    steps = env.rollout(3, agent.policy(runs[0].state))
    assert env.action_spec.is_in(steps["action"].select(env.ndim, 0))


@pytest.mark.slow
def test_a_batched_torchrl_environment_keeps_final_observations():
    env = SerialEnv(2, [lambda: GymWrapper(Counter(3)), lambda: GymWrapper(Counter(5))])
    assert moves(stored(collect(env, 12))[::2]) == [(0, 1), (1, 2), (2, 3)] * 2


def test_evaluation_is_seeded_and_cuts_off_an_endless_episode(monkeypatch):
    agent = small("ddpg")
    state = agent.init(KEY)
    returns = ta.evaluate(agent, state, "Pendulum-v1", episodes=3, max_steps=10)
    assert len(set(returns)) == 3
    one_by_one = ta.evaluate(agent, state, gym.make("Pendulum-v1"), episodes=2, max_steps=10)
    np.testing.assert_allclose(one_by_one, returns[:2], rtol=1e-5)

    monkeypatch.setattr("trl_agents._run.evaluation.LONGEST_WITHOUT_LIMIT", 20)
    endless = small("dqn", Constant(-1))
    with pytest.warns(Notice, match="didn't end"):
        assert ta.evaluate(endless, endless.init(KEY), Constant(-1), episodes=2).tolist() == [
            20,
            20,
        ]


def test_a_vector_environments_episodes_start_afresh_after_a_cut():
    def make():
        return VectorWrapper(SyncVectorEnv([lambda: Counter(9, range(1, 10))] * 2))

    agent = small("dqn", make)
    assert ta.evaluate(agent, agent.init(KEY), make, episodes=5, max_steps=3).tolist() == [6] * 5
