"""Wrappers that keep statistics or scale rewards, and the returns that a run then reports."""

import gymnasium as gym
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector
from torchrl import envs as torchrl_envs

import trl_agents as ta

from helpers import assert_same, collected, small
from toy_envs import Ramp

# Statistics


def transformed(*transforms):
    return torchrl_envs.TransformedEnv(
        torchrl_envs.GymWrapper(Ramp()), torchrl_envs.Compose(*transforms)
    )


def normalized():
    return wrappers.NormalizeObservation(Ramp())


def running_norm():
    return transformed(torchrl_envs.VecNormV2(in_keys=["observation"]))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (normalized, "NormalizeObservation"),
        (lambda: vector.NormalizeObservation(SyncVectorEnv([Ramp])), "NormalizeObservation"),
        (lambda: AsyncVectorEnv([normalized], context="fork"), "NormalizeObservation"),
        (running_norm, "VecNormV2"),
        (lambda: torchrl_envs.SerialEnv(2, running_norm), "VecNormV2"),
    ],
)
def test_running_statistics_in_an_environment_are_refused(make, name):
    with pytest.raises(ta.InputError, match=f"{name} keeps running statistics.*normalize=True"):
        collected(make, 2)


def test_statistics_that_a_factory_measures_are_refused_and_fixed_ones_are_not():
    means = iter(range(100))

    def make(mean=None):
        env = normalized()
        env.obs_rms.mean += next(means) if mean is None else mean
        env.update_running_mean = False
        return env

    _, rows = collected(lambda: make(2), 4, envs=2)
    assert rows["observation"].flatten().tolist() == pytest.approx([-2, -2, -1, -1])
    with pytest.raises(
        ta.InputError, match=r"other statistics in each environment.*normalize=True"
    ):
        collected(make, 4, envs=2)


def scaled(**options):
    return wrappers.NormalizeReward(wrappers.RecordEpisodeStatistics(Ramp(), **options))


@pytest.mark.slow(but=["0"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_resume_goes_on_with_the_statistics_of_rewards(workers, tmp_path):
    def make():
        return wrappers.NormalizeReward(gym.make("CartPole-v1", max_episode_steps=5))

    agent = small("dqn")
    settings = {"warmup": 8, "batch_size": 8, "envs": 2, "workers": workers, "backend": "eager"}
    ta.train(agent, make, steps=26, out=tmp_path, eval_every=0, **settings)
    whole = ta.train(agent, make, steps=40, eval_every=0, **settings)
    assert_same(ta.resume(tmp_path, agent, make, steps=40).state, whole.state)


# Returns


class OwnRecorder(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, _ = self.env.step(action)
        info = {"episode": {"r": 3.0 * self.unwrapped.count}} if terminated else {}
        return observation, reward / 10, terminated, truncated, info


def scaled_vector(mode, recorded_inside):
    make = (lambda: wrappers.RecordEpisodeStatistics(Ramp())) if recorded_inside else Ramp
    env = SyncVectorEnv([make] * 2, autoreset_mode=mode)
    env = env if recorded_inside else vector.RecordEpisodeStatistics(env)
    return vector.TransformReward(env, lambda reward: reward / 10)


SCALED = {
    "single": scaled,
    "other key": lambda: scaled(stats_key="game"),
    "own recorder": lambda: OwnRecorder(Ramp()),
    "vector": lambda: scaled_vector(AutoresetMode.NEXT_STEP, False),
    "inside a vector": lambda: scaled_vector(AutoresetMode.DISABLED, True),
    "same step": lambda: scaled_vector(AutoresetMode.SAME_STEP, True),
    "torchrl": lambda: transformed(torchrl_envs.RewardSum(), torchrl_envs.RewardScaling(0, 0.1)),
}


@pytest.mark.slow(but=["vector", "same step"])
@pytest.mark.parametrize("kind", SCALED)
def test_the_recorded_return_is_reported_and_the_scaled_reward_learned_from(kind):
    run, rows = collected(SCALED[kind], 20)
    assert (run.metrics[-1]["return"], run.metrics[-1]["length"]) == (24, 8)
    assert rows["next", "reward"][-1] != 3
    assert ta.evaluate(run.agent, run.state, SCALED[kind], episodes=2).tolist() == [24, 24]


def test_an_episode_that_is_cut_off_has_its_true_return_too():
    run, _ = collected(lambda: wrappers.TimeLimit(scaled(), 5), 10)
    assert run.metrics[-1]["return"] == 15
    assert ta.evaluate(run.agent, run.state, scaled, episodes=1, max_steps=2).tolist() == [6]


def test_returns_that_would_be_left_scaled_are_refused():
    with pytest.raises(ta.InputError, match="Put RecordEpisodeStatistics inside it"):
        collected(lambda: vector.NormalizeReward(SyncVectorEnv([Ramp])), 2)
    limits = iter([9, 5] * 9)
    with pytest.raises(ta.RunError, match="Only some episodes end with their true return"):
        collected(lambda: wrappers.TimeLimit(OwnRecorder(Ramp()), next(limits)), 16, envs=2)


def test_a_total_that_a_partial_reset_cleared_is_not_reported():
    def make():
        mode = {"autoreset_mode": gym.vector.AutoresetMode.DISABLED}
        envs = gym.make_vec("CartPole-v1", 4, "sync", vector_kwargs=mode)
        return gym.wrappers.vector.RecordEpisodeStatistics(envs)

    row = ta.train(ta.a2c(make), make, steps=160, backend="eager").metrics[-1]
    assert row["return"] == row["length"] > 8
