"""Which entries of an environment an agent observes, under whatever names."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torchrl import envs as torchrl_envs

import trl_agents as ta

from helpers import SMALL, collected
from toy_envs import Ramp


def weights(run):
    return torch.cat([x.flatten() for x in run.state["params"].values(True, True)])


# Statistics


def transformed(*transforms):
    return torchrl_envs.TransformedEnv(
        torchrl_envs.GymWrapper(Ramp()), torchrl_envs.Compose(*transforms)
    )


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


@pytest.mark.slow(but=["a2c-False"])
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


@pytest.mark.slow
def test_a_run_that_observes_its_last_action_and_reward_resumes(tmp_path):
    env = Named(["action", "reward"], False)
    agent = ta.dqn(env, normalize=True, **SMALL)
    settings = {"warmup": 4, "batch_size": 4, "backend": "traced", "eval_every": 0}
    ta.train(agent, env, steps=6, out=tmp_path, **settings)
    whole = ta.train(agent, env, steps=12, **settings)
    assert torch.equal(weights(ta.resume(tmp_path, agent, env, steps=12)), weights(whole))
    assert whole.replay[:12]["next", "observed_reward"].shape == (12, 2)
