import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.objectives.value.functional import generalized_advantage_estimate

import trl_agents as ta
from trl_agents import returns, schedules

from helpers import KEY, assert_same, small, transitions
from toy_envs import Counter


@pytest.mark.parametrize("clip", [None, 0.5])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {}),
        ("Adam", {"betas": (0.0, 0.9), "weight_decay": 0.1, "eps": 1e-3}),
        ("AdamW", {}),
        ("RMSprop", {}),
        ("RMSprop", {"momentum": 0.9, "alpha": 0.9, "weight_decay": 0.1}),
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    ],
)
def test_optimizers_match_torch(name, options, clip):
    weights = {"a": torch.randn(3, 2), "b": torch.randn(4), "unused": torch.randn(2)}
    stock_weights = {key: torch.nn.Parameter(value.clone()) for key, value in weights.items()}
    stock = getattr(torch.optim, name)(stock_weights.values(), lr=0.01, **options)
    ours = getattr(ta.optim, name.lower())(0.01, **options, max_grad_norm=clip)
    state, hyper = ours.init(weights), {key: torch.tensor(x) for key, x in ours.hyper.items()}
    for _ in range(30):
        gradients = {key: torch.randn_like(weights[key]) for key in "ab"}
        weights, state = ours.update(weights, gradients, state, hyper)
        for key, gradient in gradients.items():
            stock_weights[key].grad = gradient.clone()
        if clip:
            torch.nn.utils.clip_grad_norm_(stock_weights.values(), clip)
        stock.step()
    torch.testing.assert_close(weights, {key: x.data for key, x in stock_weights.items()})


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (ta.schedules.linear(1, 0.2, 4), [1, 0.8, 0.6, 0.2, 0.2]),
        (ta.schedules.cosine(1, 0, 4), [1, 0.85355, 0.5, 0, 0]),
        (ta.schedules.exponential(16, 1, 4), [16, 8, 4, 1, 1]),
    ],
)
def test_schedules(schedule, expected):
    hyper = {
        k: torch.tensor(float(x)) for k, x in schedules.as_numbers({"x": schedule}, "p").items()
    }
    values = schedules.current({"x": schedule}, "p", hyper, {}, torch.tensor([0, 1, 2, 4, 9]))["x"]
    assert values.tolist() == pytest.approx(expected, abs=1e-5)


def test_a_decayed_learning_rate_stops_learning():
    agent, batch = small("dqn", lr_decay_updates=2), transitions("CartPole-v1", 8)
    states = [agent.init(KEY)]
    for _ in range(3):
        states.append(agent.update(states[-1], batch, KEY)[0])
    assert (states[1]["params"] != states[2]["params"]).any()
    assert_same(states[2]["params"], states[3]["params"])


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


@given(st.integers(1, 40), st.floats(0, 1), st.floats(0, 1), st.integers(0, 1000))
def test_advantages_match_torchrl(length, gamma, lmbda, seed):
    after = transitions("CartPole-v1", 3, length, seed=seed)["next"]
    value, next_value = after["observation"][..., :1], after["observation"][..., 1:2]
    expected, _ = generalized_advantage_estimate(
        gamma, lmbda, value, next_value, after["reward"], after["done"], after["terminated"]
    )
    torch.testing.assert_close(
        returns.gae(value, next_value, after, gamma, lmbda, 1), expected, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("terminated", [True, False])
def test_advantages_do_not_leak_across_episodes(terminated):
    done = torch.arange(8)[:, None] == 2
    value, reward = torch.randn(8, 1), torch.ones(8, 1)

    def advantages():
        outcome = {"reward": reward, "done": done, "terminated": done & terminated}
        return returns.gae(value, value, outcome, 0.9, 0.95, 0)[:3]

    before = advantages()
    reward[3:] = 1000
    assert torch.equal(advantages(), before)


def test_normalisation_has_the_statistics_of_all_batches():
    agent = small("dqn", normalize=True)
    state, seen = agent.init(KEY), []
    for size in (5, 50, 20):
        batch = transitions("CartPole-v1", size, seed=size)
        seen.append(batch["observation"].mul_(50).add_(1000 + size))
        state, _ = agent.update(state, batch, KEY)
    statistics = state["normalizer", "observation"]
    torch.testing.assert_close(statistics["mean"], torch.cat(seen).mean(0))
    torch.testing.assert_close(
        statistics["variance"], torch.cat(seen).var(0, correction=0), rtol=1e-4, atol=0
    )
    assert_same(agent.act(state, batch.select("observation"), KEY, explore=False)[0], state)
