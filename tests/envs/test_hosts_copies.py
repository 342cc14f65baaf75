"""A run plays the environment that the user made, and reports what happened in it."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector
from tensordict import TensorDict
from torchrl import envs as torchrl_envs

import trl_agents as ta

from helpers import assert_same, small

SMALL = {"hidden": (4,), "preset": False}
COLLECT = {"warmup": 10**6, "buffer_size": 100, "backend": "eager"}


class Ramp(gym.Env):
    """Observes 0 to 8, and pays 3 for each step."""

    observation_space, action_space = Box(0, 8, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        return np.full(1, self.count, np.float32), 3.0, self.count == 8, False, {}


def collected(env, steps, name="dqn", **settings):
    run = ta.train(getattr(ta, name)(env, **SMALL), env, steps=steps, **COLLECT | settings)
    return run, run.replay[: len(run.replay)]


def weights(run):
    return torch.cat([x.flatten() for x in run.state["params"].values(True, True)])


# Copies


def on_the_moon():
    env = gym.make("InvertedPendulum-v5")
    env.unwrapped.model.opt.gravity[2] = -1.62
    return env


def in_the_wind():
    env = gym.make("LunarLander-v3", continuous=True)
    env.unwrapped.gravity, env.unwrapped.enable_wind = -1.62, True
    return env


class Holder(gym.Env):
    """Has another environment inside it, without being a wrapper."""

    def __init__(self):
        self.parts = {"inner": on_the_moon()}
        self.observation_space = self.parts["inner"].observation_space
        self.action_space = self.parts["inner"].action_space

    def reset(self, *, seed=None, options=None):
        return self.parts["inner"].reset(seed=seed)

    def step(self, action):
        return self.parts["inner"].step(action)


@pytest.mark.parametrize(
    ("make", "workers"),
    [
        (on_the_moon, 0),
        (on_the_moon, 2),
        (in_the_wind, 0),
        (in_the_wind, 2),
        (Holder, 0),
        (lambda: torchrl_envs.GymWrapper(on_the_moon()), 0),
    ],
)
def test_copies_of_an_instance_keep_its_changes(make, workers):
    pytest.importorskip("Box2D" if make is in_the_wind else "mujoco")
    used = make()
    used.reset()
    _, from_copies = collected(used, 12, "ddpg", envs=3, workers=workers)
    _, from_factory = collected(make, 12, "ddpg", envs=3)
    assert torch.equal(from_copies["next", "observation"], from_factory["next", "observation"])


def test_copies_of_a_team_keep_its_changes():
    spread = pytest.importorskip("mpe2.simple_spread_v4")

    def make():
        env = spread.parallel_env(continuous_actions=True)
        env.unwrapped.world.damping = 0.9
        return env

    rows = [collected(env, 8, "iddpg", envs=2)[1] for env in (make(), make)]
    assert torch.equal(*(x["next", "agent", "observation"] for x in rows))


def tied_to_the_original():
    inner = wrappers.TransformAction(Ramp(), lambda action: 0, Box(-1, 1, (1,)))
    return wrappers.TransformObservation(inner, lambda x: x + inner.unwrapped.count, None)


def test_a_copy_that_plays_differently_is_refused():
    with pytest.raises(ta.InputError, match=r"copy of this one plays differently.*function"):
        collected(tied_to_the_original(), 4, "ddpg", envs=2)


def test_a_change_inside_native_code_is_refused_and_its_absence_is_not():
    pytest.importorskip("Box2D")
    plain, heavy = gym.make("BipedalWalker-v3"), gym.make("BipedalWalker-v3")
    heavy.unwrapped.world.gravity = (0, -30)
    assert collected(plain, 4, "ddpg", envs=2)[0].steps == 4
    with pytest.raises(ta.InputError, match=r"copy of this one plays differently.*function"):
        collected(heavy, 4, "ddpg", envs=2)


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


# What is observed


def with_bookkeeping():
    return transformed(
        torchrl_envs.StepCounter(step_count_key="clock"),
        torchrl_envs.InitTracker("first"),
        torchrl_envs.RewardSum(in_keys=["reward"], out_keys=["total"]),
        torchrl_envs.TrajCounter("game"),
        torchrl_envs.Timer(),
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: transformed(torchrl_envs.TrajCounter()),
        with_bookkeeping,
        lambda: torchrl_envs.SerialEnv(2, lambda: transformed(torchrl_envs.TrajCounter("game"))),
    ],
)
def test_bookkeeping_is_not_observed(make):
    env = make()
    agent = ta.dqn(env, **SMALL)
    assert agent.policy(agent.init(ta.random.key(0))).in_keys == ["observation"]
    _, rows = collected(env, 18, envs=2)
    assert rows["observation"][::2].flatten().tolist() == [*range(8), 0]


class Named(gym.Env):
    """Its observations are the same, whatever its entries are called."""

    def __init__(self, names, continuous):
        self.names = sorted(names)
        self.observation_space = Dict(dict.fromkeys(names, Box(-1, 1, (2,))))
        self.action_space = Box(-1, 1, (2,)) if continuous else Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observation(), {}

    def step(self, action):
        return self._observation(), float(np.sum(action)), self.np_random.random() < 0.3, False, {}

    def _observation(self):
        return {name: self.np_random.random(2, np.float32) for name in self.names}


NAMES = (
    "action reward observed_reward next done terminated truncated is_init collector index td_error "
    "priority_weight steps_to_next_obs unclipped_action advantage value_target state_value "
    "action_log_prob loc scale logits action_value chosen_action_value state_action_value gamma "
    "observation score length mask"
)


@pytest.mark.parametrize(
    ("name", "continuous"),
    [("dqn", False), ("td3", True), ("sac", True), ("a2c", False), ("ppo", False), ("ppo", True)],
)
def test_the_names_of_entries_change_nothing(name, continuous):
    def trained(names):
        env = Named(names, continuous)
        own = {"epochs": 2, "minibatches": 1} if name == "ppo" else {}
        settings = {"warmup": 6, "batch_size": 4, "prioritized": True, "n_step": 2}
        settings = {"rollout": 4} if name in ("a2c", "ppo") else settings | {"buffer_size": 16}
        agent = getattr(ta, name)(env, **SMALL, **own)
        run = ta.train(agent, env, steps=8, envs=1, backend="eager", **settings)
        assert run.metrics[-1]["updates"] > 0
        return weights(run)

    names = ["", *NAMES.split()]
    assert torch.equal(trained(names), trained([f"x{k:02}" for k in range(len(names))]))


def test_a_run_that_observes_its_last_action_and_reward_resumes(tmp_path):
    env = Named(["action", "reward"], False)
    agent = ta.dqn(env, normalize=True, **SMALL)
    settings = {"warmup": 4, "batch_size": 4, "backend": "traced", "eval_every": 0}
    ta.train(agent, env, steps=6, out=tmp_path, **settings)
    whole = ta.train(agent, env, steps=12, **settings)
    assert torch.equal(weights(ta.resume(tmp_path, agent, env, steps=12)), weights(whole))
    assert whole.replay[:12]["next", "observed_reward"].shape == (12, 2)


class Stuck(Ramp):
    """The middle entry of its action has one possible value."""

    action_space = Box(np.float32([-2, 0.5, 0]), np.float32([2, 0.5, 1]))

    def step(self, action):
        assert self.action_space.contains(action)
        return super().step(action)


def test_crossq_trains_with_an_action_entry_whose_bounds_are_equal():
    agent = ta.crossq(Stuck, **SMALL)
    run = ta.train(agent, Stuck, steps=12, warmup=4, batch_size=4, backend="eager")
    assert weights(run).isfinite().all()
    assert float(agent.learning.loss.target_entropy) == pytest.approx(-2)


def test_sac_trains_with_an_action_entry_whose_bounds_are_equal():
    agent = ta.sac(Stuck, **SMALL)
    run = ta.train(agent, Stuck, steps=12, warmup=4, batch_size=4, backend="traced")
    assert run.metrics[-1]["updates"] > 0
    assert weights(run).isfinite().all()
    assert ta.evaluate(agent, run.state, Stuck, episodes=1).tolist() == [24]

    # The entry adds nothing to the entropy, or to its target.
    loss = agent.learning.loss
    assert float(loss.target_entropy) == pytest.approx(math.log(2) + math.log(0.5) - 2)
    seen = TensorDict(observation=torch.zeros(5, 1), batch_size=[5])
    with loss.actor_network_params.to_module(loss.actor_network):
        distribution = loss.actor_network.get_dist(seen)
    action, log_prob = distribution.rsample_and_log_prob()
    others = torch.distributions.TransformedDistribution(
        torch.distributions.Normal(seen["loc"][:, ::2], seen["scale"][:, ::2]),
        [
            torch.distributions.TanhTransform(),
            torch.distributions.AffineTransform(torch.tensor([0, 0.5]), torch.tensor([2, 0.5])),
        ],
    )
    assert (action[:, 1] == 0.5).all()
    for found in (log_prob, distribution.log_prob(action)):
        torch.testing.assert_close(found, others.log_prob(action[:, ::2]).sum(1), atol=1e-3, rtol=0)


def test_a_total_that_a_partial_reset_cleared_is_not_reported():
    def make():
        mode = {"autoreset_mode": gym.vector.AutoresetMode.DISABLED}
        envs = gym.make_vec("CartPole-v1", 4, "sync", vector_kwargs=mode)
        return gym.wrappers.vector.RecordEpisodeStatistics(envs)

    row = ta.train(ta.a2c(make), make, steps=160, backend="eager").metrics[-1]
    assert row["return"] == row["length"] > 8
