"""Fifty updates of each agent beside an ordinary TorchRL loop, on every backend."""

import pytest
import torch
from torchrl.objectives import A2CLoss, DDPGLoss, DQNLoss, HardUpdate, SoftUpdate, TD3Loss
from torchrl.objectives.value import GAE

import trl_agents as ta

from helpers import BACKENDS, KEY, descend, small, transitions

UPDATES = 50


def networks_of(agent, *names):
    """A recipe's modules. The stock loops build losses of their own around them."""
    return [getattr(agent.learning.loss, name) for name in names]


def compare(agent, backend, batches, stock_loop):
    state = agent.init(KEY)
    start, update = state, ta.jit(agent.update, backend)
    for number, batch in enumerate(batches):
        state, _ = update(state, batch, ta.random.fold_in(KEY, number))
    agent.write_back(start)
    loss, step = stock_loop()
    for batch in batches:
        step(batch.clone())

    expected = stock_tensors(loss)
    for group in ("params", "targets"):
        for name, value in state.get(group, {}).items():
            torch.testing.assert_close(
                value, expected[name], rtol=1e-3, atol=2e-5, msg=f"{name}: {{}}".format
            )
            assert not torch.equal(value, start[group, name])


def stock_tensors(loss):
    return {
        ".".join((name.removesuffix("_params"), *([key] if isinstance(key, str) else key))): value
        for name, params in loss.named_children()
        if name.endswith("_params")
        for key, value in params.items(True, True)
    }


def on_backends(first, *others):
    """Every variant on every backend. Compiling the later ones is left to the long tests."""
    return [
        pytest.param(variant, backend, marks=[pytest.mark.long] * slow, id=f"{number}-{backend}")
        for number, variant in enumerate((first, *others))
        for backend in BACKENDS
        for slow in [number > 0 and backend == "compiled"]
    ]


@pytest.mark.slow(but=["1-eager"])
@pytest.mark.parametrize(
    ("variant", "backend"),
    on_backends({"double": True, "dueling": True}, {"double": False}, {"double": True, "tau": 0.1}),
)
def test_dqn(variant, backend):
    agent = small("dqn", gamma=0.9, **variant, **{} if "tau" in variant else {"target_every": 7})

    def stock_loop():
        (q,) = networks_of(agent, "value_network")
        loss = DQNLoss(q, double_dqn=variant["double"], action_space="categorical")
        loss.make_value_estimator(gamma=0.9)
        updater = (
            SoftUpdate(loss, tau=0.1)
            if "tau" in variant
            else HardUpdate(loss, value_network_update_interval=7)
        )
        optimizer = torch.optim.Adam(q.parameters(), 1e-3)
        return loss, lambda batch: (descend(optimizer, loss(batch)["loss"]), updater.step())

    batches = [transitions("CartPole-v1", 32, seed=n) for n in range(UPDATES)]
    compare(agent, backend, batches, stock_loop)


@pytest.mark.slow(but=["eager"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_ddpg(backend):
    agent = small("ddpg", actor_lr=1e-4, critic_lr=1e-3, tau=0.05)

    def stock_loop():
        actor, critic = networks_of(agent, "actor_network", "value_network")
        loss = DDPGLoss(actor, critic, delay_actor=True)
        updater = SoftUpdate(loss, tau=0.05)
        for_actor = torch.optim.Adam(actor.parameters(), 1e-4)
        for_critic = torch.optim.Adam(critic.parameters(), 1e-3)

        def step(batch):
            descend(for_critic, loss(batch)["loss_value"])
            descend(for_actor, loss(batch)["loss_actor"])
            updater.step()

        return loss, step

    batches = [transitions("Pendulum-v1", 32, seed=n) for n in range(UPDATES)]
    compare(agent, backend, batches, stock_loop)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "backend"),
    on_backends(
        {"env": "CartPole-v1", "shared": True, "gae_lambda": 0.9},
        {"env": "CartPole-v1", "gae_lambda": 1.0, "normalize_advantage": True},
        {"env": "Pendulum-v1", "gae_lambda": 0.95},
    ),
)
def test_a2c(variant, backend):
    agent = small("a2c", entropy_coeff=0.01, **variant)

    def stock_loop():
        actor, critic = networks_of(agent, "actor_network", "critic_network")
        loss = A2CLoss(actor, critic, loss_critic_type="l2", critic_coeff=0.5, entropy_coeff=0.01)
        gae = GAE(
            gamma=0.99,
            lmbda=variant["gae_lambda"],
            value_network=critic,
            average_gae=variant.get("normalize_advantage", False),
        )
        optimizer = torch.optim.Adam(loss.parameters(), 7e-4)

        def step(batch):
            outputs = loss(gae(batch))
            total = outputs["loss_objective"] + outputs["loss_critic"] + outputs["loss_entropy"]
            descend(optimizer, total, 0.5)

        return loss, step

    batches = [transitions(variant["env"], 4, 5, seed=n) for n in range(UPDATES)]
    compare(agent, backend, batches, stock_loop)


@pytest.mark.slow(but=["eager"])
@pytest.mark.parametrize("backend", ["eager", "traced"])
def test_td3_delays_its_actor_and_targets(backend):
    agent = small("td3", target_noise=0.0, tau=0.05, policy_delay=3)

    def stock_loop():
        actor, critic = networks_of(agent, "actor_network", "qvalue_network")
        loss = TD3Loss(actor, critic, bounds=(-2.0, 2.0), policy_noise=0.0, loss_function="l2")
        loss.qvalue_network_params.data.update_(agent.learning.loss.qvalue_network_params.data)
        updater, counts = SoftUpdate(loss, tau=0.05), iter(range(1, UPDATES + 1))
        for_actor = torch.optim.Adam(actor.parameters(), 1e-3)
        for_critics = torch.optim.Adam(loss.qvalue_network_params.parameters(), 1e-3)

        def step(batch):
            descend(for_critics, loss(batch)["loss_qvalue"])
            if next(counts) % 3 == 0:
                descend(for_actor, loss(batch)["loss_actor"])
                updater.step()

        return loss, step

    batches = [transitions("Pendulum-v1", 32, seed=n) for n in range(UPDATES)]
    compare(agent, backend, batches, stock_loop)
