"""The optimizers against torch's, and schedules."""

import pytest
import torch

import trl_agents as ta
from trl_agents import schedules

from helpers import KEY, assert_same, small, transitions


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
