import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule as Module
from torch import nn
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss, HardUpdate, LossModule, SoftUpdate

import trl_agents as ta
from trl_agents._base.errors import Notice

from helpers import KEY, assert_close, assert_same, batch_for, small, transitions

ENV = "CartPole-v1"


def dqn_of(network, loss_class=DQNLoss, **changes):
    q = QValueActor(network, action_space="categorical")
    loss = loss_class(q, action_space="categorical")
    parts = {
        "updater": SoftUpdate(loss, tau=0.1),
        "optimizer": ta.optim.sgd(0.1),
        "weights": "fresh",
    }
    return ta.compose(**{"env": ENV, "policy": q, "loss": loss} | parts | changes)


class Regression(LossModule):
    """A loss with no environment, whose network is an ordinary child."""

    def __init__(self):
        super().__init__()
        self.model = Module(nn.Linear(1, 1, bias=False), ["x"], ["prediction"])
        nn.init.zeros_(self.model.module.weight)

    def forward(self, batch):
        error = (self.model(batch)["prediction"] - batch["y"]).square()
        batch["td_error"] = batch["y"]
        return TensorDict(
            loss=error.mean(), rows=torch.tensor(float(len(batch))), y=batch["y"].mean()
        )


def regression(**options):
    loss = Regression()
    phase = ta.Phase("loss", loss.model, ta.optim.sgd(0.25), **options)
    return ta.compose(policy=loss.model, loss=loss, phases=[phase], weights="keep")


def weight(state):
    return state["params", "model.module.weight"].item()


ONES = TensorDict(x=torch.ones(8, 1), y=torch.ones(8, 1), batch_size=[8])


@pytest.mark.parametrize("backend", ["eager", "traced"])
@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [1, 2]),
        ({"repeat": 3}, [3, 6]),
        ({"every": 2}, [0, 1]),
        ({"repeat": 2, "minibatches": 2, "every": 2}, [0, 4]),
    ],
)
def test_phases_take_their_number_of_steps(options, steps, backend):
    agent = regression(**options)
    state, update = agent.init(KEY), ta.jit(agent.update, backend)
    for count in steps:
        state, _ = update(state, ONES, KEY)
        assert weight(state) == 1 - 0.5**count  # each step halves the error
    assert agent.act(state, ONES.select("x"), KEY)[1]["prediction"][0].item() == weight(state)


@pytest.mark.slow
def test_epochs_cover_each_row_once_and_compile_as_a_loop():
    agent, batch = (
        regression(repeat=3, minibatches=4),
        ONES.clone().set("y", torch.arange(8.0)[:, None] ** 2),
    )
    state, metrics = agent.update(agent.init(KEY), batch, KEY)
    assert (metrics["rows"], metrics["y"]) == (2, batch["y"].mean())
    assert torch.equal(metrics["td_error"], batch["y"][:, 0])
    assert weight(agent.update(agent.init(KEY), batch, KEY + 1)[0]) != weight(state)
    assert_close(ta.jit(agent.update, "compiled")(agent.init(KEY), batch, KEY)[0], state)
    with pytest.raises(ta.InputError, match="batch of 7 can't be cut into 4"):
        agent.update(state, batch[:7], KEY)


def test_the_three_ways_to_initialise():
    network = nn.Linear(4, 2)
    kept, fresh = dqn_of(network, weights="keep"), dqn_of(network)
    custom = dqn_of(
        network, weights=lambda m: isinstance(m, nn.Linear) and nn.init.uniform_(m.weight, 5, 6)
    )
    original, name = network.weight.detach().clone(), "value_network.module.0.module.weight"
    nn.init.zeros_(network.weight)  # after composing, which took its own copy
    assert torch.equal(kept.init(KEY)["params", name], original)
    assert not torch.equal(fresh.init(KEY)["params", name], original)
    drawn = custom.init(KEY)
    assert drawn["params", name].min() >= 5
    assert torch.equal(drawn["params", name], drawn["targets", f"target_{name}"])
    assert_same(drawn, custom.init(KEY))
    assert not network.weight.any()


def test_a_weight_that_fresh_cannot_redraw_is_refused():
    class Bare(nn.Module):
        def __init__(self):
            super().__init__()
            self.matrix = nn.Parameter(torch.randn(4, 2))

        def forward(self, x):
            return x @ self.matrix

    with pytest.raises(ta.InputError, match=r"No reset_parameters redraws .*matrix"):
        dqn_of(Bare())


def test_an_ensembles_members_start_apart():
    weights = small("td3").init(KEY)["params", "qvalue_network.module.head.weight"]
    assert not torch.equal(weights[0], weights[1])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "traced"])
def test_batch_norm_keeps_its_statistics_in_the_state(backend):
    network = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 2))
    agent, batch = dqn_of(network), transitions(ENV, 16)
    start = agent.init(KEY)
    state, _ = ta.jit(agent.update, backend)(start, batch, KEY)
    mean = "value_network.module.0.module.0.running_mean"
    torch.testing.assert_close(state["buffers", mean], 0.1 * batch["observation"].mean(0))
    assert not start["buffers", mean].any()
    assert not network[0].running_mean.any()
    assert (agent.update(start, batch, KEY + 1)[0]["params"] != state["params"]).any()  # dropout
    assert_close(torch.vmap(agent.update, (None, None, 0))(start, batch, KEY[None])[0][0], state)

    values = ta.jit(agent.act, backend)(state, batch[0].select("observation"), KEY)[1][
        "action_value"
    ]
    agent.write_back(state)
    assert torch.equal(network[0].running_mean, state["buffers", mean])
    torch.testing.assert_close(values, network.eval()(batch["observation"][:1])[0])


def test_a_frozen_layer_stays_as_it_is():
    network = nn.Sequential(nn.Linear(4, 8).requires_grad_(False), nn.Linear(8, 2))
    agent = dqn_of(network, weights="keep")
    before = network[0].weight.clone()
    agent.write_back(agent.update(agent.init(KEY), transitions(ENV, 8), KEY)[0])
    assert torch.equal(network[0].weight, before)


class Branching(DQNLoss):
    def forward(self, batch):
        outputs = super().forward(batch)
        if outputs["loss"] > 1e6:
            outputs["loss"] = outputs["loss"].sqrt()
        return outputs


def test_an_untraceable_loss_runs_eagerly_and_says_where_once():
    agent, batch = dqn_of(nn.Linear(4, 2), Branching), transitions(ENV, 8)
    update, state = ta.jit(agent.update), agent.init(KEY)
    where = r'test_compose.py:\d+ \(if outputs\["loss"\] > 1e6:\) can.t be traced'
    with pytest.warns(Notice, match=where + ".*eager backend") as caught:
        results = [update(state, batch[:size], KEY)[0] for size in (8, 4)]
    assert len([warning for warning in caught if warning.category is Notice]) == 1
    assert_same(results[0], agent.update(state, batch, KEY)[0])
    with pytest.raises(ta.InputError, match=where):
        ta.jit(agent.update, "compiled")(state, batch, KEY)
    with pytest.warns(Notice, match=where) as caught:
        run = ta.train(agent, ENV, steps=12, warmup=8, seeds=2)
    assert (run.backend, len([w for w in caught if w.category is Notice])) == ("eager", 1)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda b: b.exclude(("next", "terminated")), r"\('next', 'terminated'\) is missing"),
        (lambda b: b.exclude("action"), "'action' is missing"),
        (lambda b: b.exclude(("next", "observation")), r"\('next', 'observation'\) is missing"),
        (
            lambda b: b.set(("next", "reward"), torch.ones(16)),
            r"'reward'\) has shape \[16\].*\[16, 1\]",
        ),
        (lambda b: b.set(("next", "done"), torch.ones(16, 16)), r"'done'\) has shape"),
        (lambda b: b.set("action", torch.ones(16, 2)), r"'action' has shape \[16, 2\]"),
        (lambda b: b.set("priority_weight", torch.ones(16, 16)), "'priority_weight' has shape"),
        (lambda b: b.set("observation", torch.ones(16, 1)), "'observation' has shape"),
        (lambda b: b.to_dict(), "must be a TensorDict"),
        (lambda b: b[0], "needs a batch_size"),
    ],
)
@pytest.mark.parametrize("backend", ["eager", "auto"])
def test_a_bad_batch_is_refused_by_key(spoil, message, backend):
    agent = small("dqn")
    with pytest.raises(ta.InputError, match=message):
        ta.jit(agent.update, backend)(agent.init(KEY), spoil(batch_for("dqn")), KEY)


def test_a_key_that_only_the_loss_knows_is_named():
    agent = regression()
    with pytest.raises(ta.InputError, match=r'missing.*"y"'):
        agent.update(agent.init(KEY), ONES.exclude("y"), KEY)


def test_number_types_are_converted():
    agent, batch = small("dqn"), batch_for("dqn")
    wide = batch.apply(lambda x: x.double() if x.is_floating_point() else x.int())
    assert_same(
        agent.update(agent.init(KEY), wide, KEY)[0], agent.update(agent.init(KEY), batch, KEY)[0]
    )


def test_a_wrong_state_is_refused():
    agent, batch = small("dqn"), batch_for("dqn")
    with pytest.raises(ta.InputError, match="another agent's"):
        agent.update(small("dqn", hidden=(8, 8)).init(KEY), batch, KEY)
    with pytest.raises(ta.InputError, match="is a population"):
        agent.update(torch.stack([agent.init(KEY)] * 2), batch, KEY)


def other_loss():
    return DQNLoss(
        QValueActor(nn.Linear(4, 2), action_space="categorical"), action_space="categorical"
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"weights": "new"}, "'fresh', 'keep' or a function"),
        (lambda: {"optimizer": None}, "either `optimizer` or `phases`"),
        (lambda: {"optimizer": "adam"}, "comes from ta.optim"),
        (lambda: {"updater": HardUpdate(other_loss())}, "made for another loss"),
        (lambda: {"loss": other_loss(), "updater": None}, "none of the policy's weights"),
        (lambda: {"explore": ta.explore.ou()}, "Noise needs Box actions"),
        (lambda: {"env": "Acrobot-v1"}, "fails on observations"),
        (lambda: {"policy": nn.Linear(4, 2)}, "must be a TensorDictModule"),
        (
            lambda: {
                "optimizer": None,
                "phases": [ta.Phase("loss", nn.Linear(1, 1), ta.optim.sgd())],
            },
            "no trainable weight",
        ),
    ],
)
def test_parts_that_do_not_fit_are_refused(changes, message):
    with pytest.raises(ta.InputError, match=message):
        dqn_of(nn.Linear(4, 2), **changes())


def test_a_head_of_the_wrong_width_and_a_misspelt_objective_are_refused():
    with pytest.raises(ta.InputError, match=r"3 entries, for Discrete\(2\)"):
        dqn_of(nn.Linear(4, 3))
    agent = dqn_of(nn.Linear(4, 2), optimizer=None, phases=[ta.Phase("los", None, ta.optim.sgd())])
    with pytest.raises(ta.InputError, match="Did you mean 'loss'"):
        agent.update(agent.init(KEY), batch_for("dqn"), KEY)
