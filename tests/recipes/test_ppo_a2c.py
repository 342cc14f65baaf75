"""What PPO and A2C can be given, against the same written out in plain torch."""

import math

import pytest
import torch
from torch.nn.functional import linear

import trl_agents as ta

from helpers import (
    KEY,
    TRACED_OR_LONG,
    assert_close,
    batch_for,
    descend,
    small,
    trains_as_a_population,
    transitions,
)

EVERYTHING = {
    "normalize_returns": True,
    "fresh_advantages": True,
    "value_clip": 0.05,
    "max_kl": 0.01,
    "first_sigma": 0.5,
}


def network(weights, name, x):
    by_name = {
        key.rpartition("module.")[2]: w for key, w in weights.items() if key.startswith(name)
    }
    for layer in ("trunk.layers.0", "trunk.layers.2"):
        x = linear(x, by_name[f"{layer}.weight"], by_name[f"{layer}.bias"]).tanh()
    return linear(x, by_name["head.0.weight"], by_name["head.0.bias"])


@torch.no_grad()
def estimate(weights, batch, scale):
    """The values, and GAE's advantages."""
    after = batch["next"]
    value = network(weights, "critic", batch["observation"])
    future = network(weights, "critic", after["observation"]) * ~after["terminated"]
    error = after["reward"] / scale + 0.99 * future - value
    for t in reversed(range(batch.shape[1] - 1)):
        error[:, t] += 0.99 * 0.95 * ~after["done"][:, t] * error[:, t + 1]
    return value, error


@pytest.mark.slow(but=["value_clip"])
@pytest.mark.parametrize(
    "options",
    [
        {"normalize_returns": True},
        {"fresh_advantages": True},
        {"value_clip": 0.05},
        {"max_kl": 0.02},
        {"normalize_returns": True, "fresh_advantages": True, "value_clip": 0.05},
    ],
    ids="+".join,
)
def test_ppo(options):
    plain = {"optimizer": "sgd", "lr": 0.1, "max_grad_norm": 0, "entropy_coeff": 0.0}
    agent = small("ppo", epochs=5, minibatches=1, normalize_advantage=False, **plain, **options)
    state = agent.init(KEY)
    weights = {name: x.clone().requires_grad_() for name, x in state["params"].items()}
    optimizer, passes = torch.optim.SGD(weights.values(), 0.1), []
    returns, so_far = torch.empty(0, 1), 0.0

    def log_prob(batch):
        chances = network(weights, "actor", batch["observation"]).log_softmax(-1)
        return chances.gather(-1, batch["action"][..., None])

    for number in range(4):
        batch = transitions("CartPole-v1", 4, 4, seed=number)
        batch["next", "reward"] *= 3
        old = log_prob(batch).detach()
        state, _ = agent.update(state, batch.set("action_log_prob", old[..., 0]), KEY)
        for step in batch["next"].unbind(1):
            so_far = 0.99 * so_far + step["reward"]
            returns, so_far = torch.cat([returns, so_far]), so_far * ~step["done"]
        scale = returns.std(correction=0) if "normalize_returns" in options else 1.0
        before, advantage = estimate(weights, batch, scale)
        for count in range(1, 6):  # noqa: B007
            if "fresh_advantages" in options:
                before, advantage = estimate(weights, batch, scale)
            shift = log_prob(batch) - old
            gain = torch.minimum(shift.exp() * advantage, shift.exp().clamp(0.8, 1.2) * advantage)
            value = network(weights, "critic", batch["observation"])
            reach = options.get("value_clip", math.inf)
            held = before + (value - before).clamp(-reach, reach)
            errors = [(x - before - advantage).square() for x in (value, held)]
            descend(optimizer, 0.5 * torch.maximum(*errors).mean() - gain.mean())
            if -shift.mean() > options.get("max_kl", math.inf):
                break
        passes.append(count)
    assert_close(state["params"], weights, atol=1e-4)
    assert (min(passes) < 5) == ("max_kl" in options)
    if "normalize_returns" in options:
        torch.testing.assert_close(state["returns", "variance"], returns.var(correction=0))


def test_with_normalised_returns_a2c_learns_alike_in_any_unit_of_reward():
    agent, learned = small("a2c", normalize_returns=True), []
    for unit in (1.0, 1024.0):
        state = agent.init(KEY)
        for number in range(3):
            batch = batch_for("a2c", number)
            batch["next", "reward"] *= unit
            state, _ = agent.update(state, batch, KEY)
        learned.append(state["params"])
    assert_close(*learned)


@pytest.mark.parametrize("reward", [0.0, 5.0])
def test_returns_that_never_differ_stay_small(reward):
    agent, batch = small("a2c", normalize_returns=True, gamma=0.0), batch_for("a2c")
    batch["next", "reward"].fill_(reward)
    state = agent.init(KEY)
    for _ in range(3):
        state, metrics = agent.update(state, batch, KEY)
        assert metrics["loss_critic"] < 100


@pytest.mark.parametrize("name", ["a2c", "ppo"])
def test_the_first_spread_of_actions(name):
    agent = small(name, "Pendulum-v1", first_sigma=0.25)
    seen = transitions("Pendulum-v1", 4000).select("observation")
    actions = agent.act(agent.init(KEY), seen, KEY)[1]["action"]
    assert actions.std().item() == pytest.approx(0.25 * 2, rel=0.05)
    with pytest.raises(ta.InputError, match="first_sigma would have no effect"):
        small(name, first_sigma=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("backend", TRACED_OR_LONG)
def test_all_of_them_in_a_population(backend):
    agent = small("ppo", "Pendulum-v1", **EVERYTHING)
    trains_as_a_population(agent, "pure/Pendulum-v1", backend, 1e-4, envs=2, rollout=4)


def test_the_scale_of_returns_resumes_and_goes_with_the_weights(tmp_path):
    agent, env = small("a2c", normalize_returns=True), "CartPole-v1"
    settings = {"envs": 2, "backend": "eager", "eval_every": 0}
    half = ta.train(agent, env, steps=20, out=tmp_path, **settings).state
    assert_close(
        ta.resume(tmp_path, steps=40).state, ta.train(agent, env, steps=40, **settings).state
    )
    warm = ta.train(agent, env, steps=2, state=half, weights_only=True, **settings).state
    assert_close(warm["returns"], half["returns"])


@pytest.mark.parametrize(("shape", "counted"), [((6,), 6), ((2, 3, 4), 24), ((70, 2), 128)])
def test_the_scale_follows_at_most_64_environments(shape, counted):
    agent = small("a2c", normalize_returns=True)
    state, _ = agent.update(agent.init(KEY), transitions("CartPole-v1", *shape), KEY)
    assert state["returns", "count"] == counted


@pytest.mark.slow
def test_each_member_sums_with_its_own_discount():
    agent, varied = small("a2c", normalize_returns=True), {"gamma": [0.5, 1.0]}
    run = ta.train(agent, "CartPole-v1", steps=3, envs=1, rollout=3, vary=varied, backend="traced")
    assert run.state["returns", "mean"].tolist() == pytest.approx([(1 + 1.5 + 1.75) / 3, 2])


def test_returns_that_cannot_be_normalised_are_refused():
    agent = small("a2c", normalize_returns=True)
    batch = batch_for("a2c").set("advantage", torch.ones(4, 4, 1))
    with pytest.raises(ta.InputError, match="a batch that has its advantages"):
        agent.update(agent.init(KEY), batch.set("value_target", batch["advantage"]), KEY)
    env = "CartPole-v1"
    policy = ta.networks.q_actor(env, ta.networks.Trunk(env, (4,)))
    parts = {"env": env, "optimizer": ta.optim.sgd(0.1), "weights": "keep"}
    with pytest.raises(ta.InputError, match="needs a loss whose value estimator"):
        ta.compose(
            policy=policy, loss=torch.nn.ModuleList([policy]), normalize_returns=True, **parts
        )
