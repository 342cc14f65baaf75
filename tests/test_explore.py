"""Exploration noise and epsilon."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from tensordict import TensorDict

import trl_agents as ta

from helpers import KEY, small
from toy_envs import Counter


def blank(rows):
    return TensorDict(observation=torch.zeros(rows, 1), batch_size=[rows])


def zeroed(agent):
    state = agent.init(KEY)
    return state.set("params", state["params"].apply(torch.zeros_like))


@pytest.mark.parametrize("noise", ["gaussian", "ou"])
def test_noise_follows_the_bounds(noise):
    agent = small(
        "ddpg",
        Counter(actions=Box(np.float32([0, -10]), np.float32([1, 30]))),
        noise=noise,
        sigma=0.3,
    )
    action = agent.act(zeroed(agent), blank(20_000), KEY)[1]["action"]
    assert action.mean(0).tolist() == pytest.approx([0.5, 10], rel=0.01)
    assert (action.amin(0).tolist(), action.amax(0).tolist()) == ([0, -10], [1, 30])
    assert action.std(0).tolist() == pytest.approx([0.15, 6], rel=0.03)
    pairs = torch.stack([action[:-1, 0], action[1:, 0], action[1:, 1]])
    torch.testing.assert_close(torch.corrcoef(pairs), torch.eye(3), atol=0.03, rtol=0)


def test_ou_noise():
    agent = small("ddpg", Counter(actions=Box(-1, 1)), noise="ou", sigma=0.2, theta=0.15, dt=1)
    state, history = zeroed(agent), []
    for key in ta.random.split(KEY, 40):
        state, step = agent.act(state, blank(10_000), key)
        history.append(state["noise"][:, 0])
    assert torch.equal(step["action"], state["noise"].clamp(-1, 1))
    correlation = torch.corrcoef(torch.stack(history[-2:]))[0, 1]
    assert (history[-1].mean(), history[-1].std(), correlation) == pytest.approx(
        (0, 0.38, 0.85), abs=0.012
    )

    state["hyper", "explore.sigma"] = torch.tensor(0.0)
    after, _ = agent.act(
        state, blank(10_000).set("is_init", torch.arange(10_000)[:, None] == 1), KEY
    )
    expected = state["noise"].index_fill(0, torch.tensor(1), 0) * 0.85
    torch.testing.assert_close(after["noise"], expected)


@pytest.mark.parametrize(("per", "counter"), [("step", "steps"), ("update", "updates")])
def test_epsilon_falls_on_its_own_clock(per, counter):
    env = Counter(actions=Discrete(4))
    agent = small("dqn", env, epsilon_start=1, epsilon_end=0.2, epsilon_steps=100, epsilon_per=per)
    for count, epsilon in ((0, 1), (50, 0.6), (500, 0.2)):
        state = zeroed(agent).set(("counters", counter), torch.tensor(count))
        shares = agent.act(state, blank(20_000), KEY)[1]["action"].bincount() / 20_000
        assert shares[1:].tolist() == pytest.approx([epsilon / 4] * 3, abs=0.01)
