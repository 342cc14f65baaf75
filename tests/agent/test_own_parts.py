"""A user's optimizer, schedule and exploration."""

import copy

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.modules import QValueActor
from torchrl.objectives import DDPGLoss, DQNLoss, SoftUpdate

import trl_agents as ta

from helpers import KEY, assert_close, assert_same, batch_for, descend

ENV = "CartPole-v1"


def dqn_of(network, **parts):
    q = QValueActor(network, action_space="categorical")
    loss = DQNLoss(q, action_space="categorical")
    parts = {"optimizer": ta.optim.sgd(0.1), "updater": SoftUpdate(loss, tau=0.1)} | parts
    return ta.compose(env=ENV, policy=q, loss=loss, weights="keep", **parts), loss


class Adagrad:
    """Written as for `torch.optim`, in place, and with a tuple and a number as its state."""

    def __init__(self, lr):
        self.hyper = {"lr": lr}

    def init(self, weights):
        return [torch.zeros_like(weight) for weight in weights.values()], 0

    def update(self, weights, gradients, state, hyper):
        for (name, weight), total in zip(weights.items(), state[0], strict=True):
            total += gradients[name].square()
            weight -= hyper["lr"] * gradients[name] / (total.sqrt() + 1e-10)
        return weights, (state[0], state[1] + 1)


@pytest.mark.parametrize("backend", ["eager", "traced"])
def test_an_optimizer_and_a_schedule_equal_torchs(backend):
    agent, loss = dqn_of(nn.Linear(4, 2), optimizer=Adagrad(lambda count: 0.1 / (1 + count)))
    state, update = agent.init(KEY), ta.jit(agent.update, backend)
    stock = copy.deepcopy(loss)
    optimizer, updater = torch.optim.Adagrad(stock.parameters(), 0.1), SoftUpdate(stock, tau=0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: 1 / (1 + count))
    for seed in range(4):
        before, batch = state.clone(), batch_for("dqn", seed)
        after = update(state, batch, KEY)[0]
        assert_same(state, before)
        state = after
        descend(optimizer, stock(batch)["loss"])
        schedule.step()
        updater.step()
    agent.write_back(state)
    assert_close(loss.value_network_params.data, stock.value_network_params.data)


@pytest.mark.slow
def test_an_optimizer_can_call_a_shipped_one_and_vary_in_a_population():
    class Twice:
        inner = ta.optim.sgd(0.1)
        hyper = inner.hyper
        init = inner.init

        def update(self, weights, gradients, state, hyper):
            return self.inner.update(
                weights, {n: 2 * g for n, g in gradients.items()}, state, hyper
            )

    network, settings = nn.Linear(4, 2), {"steps": 8, "warmup": 4, "backend": "traced"}
    twice = ta.train(
        dqn_of(network, optimizer=Twice())[0], ENV, vary={"lr": [0.01, 0.05]}, **settings
    )
    assert_close(
        twice.state[1]["params"], ta.train(dqn_of(network)[0], ENV, **settings).state["params"]
    )


class Boltzmann(ta.explore.Exploration):
    def choose(self, step, hyper, key):
        return ta.random.categorical(key, step["action_value"] / hyper["temperature"])


def test_an_exploration_and_its_schedule():
    network = nn.Linear(4, 2)
    network.bias.data = torch.tensor([0.0, 1.0])
    agent = dqn_of(network, explore=Boltzmann({"temperature": lambda steps: 0.5 + steps / 20_000}))[
        0
    ]
    state, seen = agent.init(KEY), TensorDict(observation=torch.zeros(20_000, 4), batch_size=20_000)
    for temperature in (0.5, 1.5):
        state, step = ta.jit(agent.act, "traced")(state, seen, KEY)
        expected = torch.tensor(1 / temperature).sigmoid()
        assert step["action"].float().mean().item() == pytest.approx(expected.item(), abs=0.01)
    assert agent.act(state, seen, KEY, explore=False)[1]["action"].all()


def test_a_noise_that_draws_from_torch_gets_that_from_the_key():
    class Jitter(ta.explore.Noise):
        def advance(self, previous, hyper, key):
            return torch.randn_like(previous)

    env = "pure/Pendulum-v1"
    policy = ta.networks.deterministic_actor(env, ta.networks.Trunk(env))
    loss = DDPGLoss(policy, ta.networks.q_critic(env, ta.networks.Trunk(env, extra=1)))
    parts = {"optimizer": ta.optim.sgd(), "explore": Jitter({"scale": 0.1})}
    agent = ta.compose(env=env, policy=policy, loss=loss, weights="keep", **parts)
    state, seen = agent.init(KEY), TensorDict(observation=torch.zeros(3))
    keys = KEY, KEY, ta.random.fold_in(KEY, 1)
    first, again, other = (agent.act(state, seen, key)[1]["action"] for key in keys)
    assert first == again != other


def test_draws_come_from_the_key_and_the_state_is_left_alone():
    def shake(self, weights, gradients, state, hyper):
        hyper["lr"] *= 0.5
        return {name: torch.randn_like(x) for name, x in weights.items()}, state

    class Dice(Boltzmann):
        def choose(self, step, hyper, key):
            return torch.randint_like(step["action"], 2)

    optimizer = optimizer_with(shake)
    optimizer.hyper = {"lr": 1.0, "count": lambda count: count.add_(1)}
    agent = dqn_of(nn.Linear(4, 2), optimizer=optimizer, explore=Dice({}))[0]
    assert_same(
        *(ta.train(agent, ENV, steps=9, warmup=0, backend="eager").replay[:9] for _ in range(2))
    )
    state = agent.init(KEY)
    assert_same(*(agent.update(state, batch_for("dqn"), KEY)[0] for _ in range(2)))
    assert_same(state, agent.init(KEY))


def optimizer_with(update):
    return type("Odd", (), {"init": lambda self, weights: torch.zeros(2), "update": update})()


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (lambda: {"optimizer": optimizer_with(lambda self, w, g, s, h: w)}, r"\(weights, state\)"),
        (lambda: {"optimizer": optimizer_with(lambda self, w, g, s, h: ({}, s))}, "weights of Odd"),
        (lambda: {"optimizer": optimizer_with(lambda self, w, g, s, h: (w, s[0]))}, "state of Odd"),
        (lambda: {"optimizer": ta.optim.sgd(lambda count: torch.ones(2))}, "must give one number"),
        (lambda: {"optimizer": ta.optim.sgd(lambda count: -1)}, "lr at step 0 must be at least 0"),
        (lambda: {"explore": ta.explore.Exploration({})}, "must override `choose`"),
        (
            lambda: {"explore": type("Odd", (Boltzmann,), {"choose": lambda *_: KEY * 1.0})({})},
            r"Odd\.choose must give torch\.int64 \[1\]",
        ),
    ],
)
def test_mistakes_are_named(parts, message):
    with pytest.raises(ta.InputError, match=message):
        ta.train(dqn_of(nn.Linear(4, 2), **parts())[0], ENV, steps=1, backend="eager")
