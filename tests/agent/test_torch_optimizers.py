"""An optimizer from `torch.optim`, against its own steps."""

import copy

import pytest
import torch
from torch import nn, optim
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss

import trl_agents as ta

from helpers import KEY, assert_same, batch_for, descend, small, trains_as_a_population

ENV = "pure/CartPole-v1"


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def parts(body):
    policy = QValueActor(body, action_space="categorical")
    return {
        "policy": policy,
        "loss": DQNLoss(policy, action_space="categorical", delay_value=False),
    }


def composed(body, optimizer, weights=None):
    phases = [ta.Phase("loss", weights, optimizer)]
    return ta.compose(env=ENV, **parts(body), phases=phases, weights="keep")


def whole(kind, **options):
    return lambda body: kind(body.parameters(), **{"lr": 0.02} | options)


def in_groups(body):
    first = {"params": body[0].parameters(), "lr": 0.05, "amsgrad": True, "name": "first"}
    return optim.AdamW([first, {"params": [body[2].weight], "weight_decay": 0}], 0.01)


def partly_frozen(body):
    body[0].requires_grad_(False)
    groups = [{"params": body[0].parameters(), "lr": 1}, {"params": body[2].parameters()}]
    return optim.SGD(groups, 0.1, momentum=0.5)


CASES = {
    "adam": whole(optim.Adam, betas=(0.5, 0.9), eps=1e-3, weight_decay=0.1, fused=True),
    "amsgrad": whole(optim.Adam, betas=(0.5, 0.5), amsgrad=True, maximize=True, weight_decay=0.3),
    "decoupled": whole(optim.Adam, weight_decay=0.5, decoupled_weight_decay=True),
    "tensors": whole(optim.Adam, lr=torch.tensor(0.03), betas=torch.tensor([0.5, 0.9]).unbind()),
    "adamw": whole(optim.AdamW, foreach=True, maximize=True),
    "rmsprop": whole(optim.RMSprop, alpha=0.8, momentum=0.5, weight_decay=0.1),
    "centered": whole(optim.RMSprop, alpha=0.5, centered=True, maximize=True, eps=1e-3),
    "nesterov": whole(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "dampening": whole(optim.SGD, momentum=0.9, dampening=0.5, maximize=True, weight_decay=0.1),
    "one-layer": lambda body: optim.SGD(body[2].named_parameters(), 0.1),
    "groups": in_groups,
    "frozen": partly_frozen,
}


@pytest.mark.parametrize(
    ("case", "backend"), [*((x, "eager") for x in CASES), ("groups", "traced")]
)
def test_it_takes_the_steps_that_it_would_take_itself(case, backend):
    body = network()
    stock, optimizer = parts(body), CASES[case](body)
    agent = ta.compose(env=ENV, **stock, optimizer=optimizer, weights="keep")
    state, update = agent.init(KEY), ta.jit(agent.update, backend)
    for seed in range(6):
        state = update(state, batch_for("dqn", seed), KEY)[0]
    assert not optimizer.state
    for seed in range(6):
        descend(optimizer, stock["loss"](batch_for("dqn", seed))["loss"])
    expected = copy.deepcopy(body.state_dict())
    agent.write_back(state)
    torch.testing.assert_close(body.state_dict(), expected)


def test_phases_train_the_parameters_of_their_optimizers_ensembles_included():
    shipped = small("sac")
    loss, actor = shipped.learning.loss, shipped.policy_module
    stacked = loss.qvalue_network_params.values(True, True)
    trained = {"loss_qvalue": list(stacked), "loss_actor": [*actor.parameters()]}
    trained["loss_alpha"] = [loss.log_alpha]

    def after_an_update(phase):
        phases = [phase(name, weights) for name, weights in trained.items()]
        agent = ta.compose(
            env="Pendulum-v1", policy=actor, loss=loss, phases=phases, weights="keep"
        )
        return agent.update(agent.init(KEY), batch_for("sac"), KEY)[0]

    ours = after_an_update(lambda name, weights: ta.Phase(name, weights, ta.optim.adam()))
    assert_same(after_an_update(lambda name, x: ta.Phase(name, None, optim.Adam(x))), ours)
    trained["loss_qvalue"] = list(loss.qvalue_network.parameters())
    assert_same(after_an_update(lambda name, x: ta.Phase(name, x, optim.Adam(x))), ours)


@pytest.mark.slow
def test_groups_train_as_a_population_and_resume(tmp_path):
    body = network()
    groups = [{"params": body[0].parameters(), "lr": 0.01}, {"params": body[2].parameters()}]
    agent = composed(body, optim.Adam(groups))
    settings = {"warmup": 4, "batch_size": 4, "buffer_size": 64}
    trains_as_a_population(agent, ENV, "traced", 1e-4, **settings)
    settings |= {"vary": {"group0.lr": [0.0, 0.1]}, "backend": "eager"}
    ta.train(agent, ENV, steps=6, out=tmp_path, **settings)
    state = ta.resume(tmp_path, agent, steps=8).state
    assert_same(state, ta.train(agent, ENV, steps=8, **settings).state)
    first = state["params", "value_network.module.0.module.0.weight"]
    assert [x.equal(body[0].weight) for x in first] == [True, False]


class Mine(optim.Adam):
    pass


def changed(change):
    def make(body):
        change(optimizer := optim.Adam(body.parameters()), body)
        return optimizer

    return make


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (whole(optim.Adagrad), "not Adagrad"),
        (whole(Mine), "not Mine"),
        (whole(optim.Adam, differentiable=True), "differentiable=True"),
        (whole(optim.SGD, lr=torch.tensor(0.1, requires_grad=True)), "lr that requires a gradient"),
        (changed(lambda x, _: optim.lr_scheduler.StepLR(x, 1)), "scheduler"),
        (changed(lambda x, _: x.register_step_post_hook(print)), "step hooks"),
        (changed(lambda x, body: descend(x, body(torch.ones(4)).sum())), "earlier steps"),
        (lambda _: optim.Adam(nn.Linear(3, 5).parameters()), r"shape \[5, 3\] that neither"),
        (lambda body: optim.Adam(body[0].parameters()), r"disagree on whether to train '.*2\.bias"),
    ],
)
def test_what_cannot_be_honoured_is_named(make, message):
    body = network()
    with pytest.raises(ta.InputError, match=message):
        composed(body, make(body), body)


def test_a_later_change_of_its_options_is_refused():
    body = network()
    agent = composed(body, optimizer := optim.Adam(body.parameters()))
    plateau = optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)  # it leaves no mark
    with pytest.raises(ta.InputError, match="other options than when it was composed"):
        ta.train(
            agent, ENV, steps=4, log_every=1, backend="eager", callback=lambda _: plateau.step(1)
        )
