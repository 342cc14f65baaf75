"""Stages, the options of a phase's epochs, and gradients through an update."""

import copy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule as Module
from torch import nn
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss, LossModule, SoftUpdate
from torchrl.objectives.value import GAE

import trl_agents as ta

from helpers import KEY, assert_close, assert_same, batch_for, descend, small

ENV = "CartPole-v1"
BOTH = pytest.mark.parametrize("backend", ["eager", "traced"])


def flat_bonus(state, batch, key):
    batch["next", "reward"] = batch["next", "reward"] + batch["observation"].sum(-1)
    return state, batch


def dqn_with(network, *steps, optimizer=None):
    """A phase stands wherever `steps` has None."""
    q = QValueActor(network, action_space="categorical")
    loss = DQNLoss(q, action_space="categorical")
    phases = [step or ta.Phase("loss", q, optimizer or ta.optim.sgd(0.1)) for step in steps]
    updater = SoftUpdate(loss, tau=0.1)
    return ta.compose(env=ENV, policy=q, loss=loss, updater=updater, phases=phases, weights="keep")


def ppo_with(*stages, **options):
    shipped = small("ppo", normalize_advantage=False)
    loss, phase = shipped.learning.loss, ta.Phase(None, None, ta.optim.sgd(0.05), **options)
    shipped.write_back(shipped.init(KEY))
    policy, phases = shipped.policy_module, [step or phase for step in stages or [None]]
    return ta.compose(env=ENV, policy=policy, loss=loss, phases=phases, weights="keep"), loss


@BOTH
def test_a_bonus_and_a_projection_equal_a_plain_torch_loop(backend):
    network = nn.Linear(4, 2)
    online, target, count = copy.deepcopy(network), copy.deepcopy(network), 0

    def bonus(state, batch, key):
        state["stages", "bonus", "count"] += 1
        extra = (
            network(batch["observation"]).abs().mean(-1, True) / state["stages", "bonus", "count"]
        )
        batch["next", "reward"] += state["hyper", "bonus.scale"] * extra
        return state, batch, {"extra": extra.mean()}

    def project(state, batch, key):
        network.weight.data = network.weight.clamp(-0.2, 0.2)
        return state, batch

    first = ta.Stage(bonus, init=lambda key: {"count": 0}, hyper={"scale": 3})
    agent = dqn_with(network, first, None, ta.Stage(project, every=2))
    state, update = agent.init(KEY), ta.jit(agent.update, backend)
    optimizer = torch.optim.SGD(online.parameters(), 0.1)
    for count in range(1, 5):
        batch = batch_for("dqn", count)
        inputs = state.clone(), batch.clone()
        after, metrics = update(state, batch, KEY)
        assert_same(state, inputs[0])
        assert_same(batch, inputs[1])
        state, outcome = after, batch["next"]

        with torch.no_grad():
            extra = online(batch["observation"]).abs().mean(-1, True) / count
            best = target(outcome["observation"]).amax(-1, True)
            wanted = outcome["reward"] + 3 * extra + 0.99 * ~outcome["terminated"] * best
        chosen = online(batch["observation"]).gather(-1, batch["action"][:, None])
        descend(optimizer, (chosen - wanted).square().mean())
        with torch.no_grad():
            if count % 2 == 0:
                online.weight.clamp_(-0.2, 0.2)
            for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
                slow.lerp_(fast, 0.1)
        torch.testing.assert_close(metrics["extra"], extra.mean())
        assert_close(
            TensorDict.from_module(agent.policy(state).module[0].module),
            TensorDict.from_module(online),
        )
    assert network.weight.abs().max() > 0.2  # the user's module is as it was


@pytest.mark.slow
def test_resets_draw_from_the_key_and_a_population_trains_and_passes_check():
    network = ta.networks.mlp(4, 2, (8,))

    def reset(state, batch, key):
        network[-1].reset_parameters()
        return state, batch, {"scale": state["hyper", "reset.scale"]}

    agent = dqn_with(
        network, None, ta.Stage(reset, every=3, hyper={"scale": 1}), optimizer=ta.optim.sgd(0)
    )
    state, changes = agent.init(KEY), []
    for key in ta.random.split(KEY, 6):
        before, state = state, agent.update(state, batch_for("dqn"), key)[0]
        changes.append(
            sum(bool((x != before["params", n]).any()) for n, x in state["params"].items())
        )
    assert changes == [0, 0, 2, 0, 0, 2]
    assert "vmap" in ta.check(agent, ENV)
    run = ta.train(agent, ENV, steps=8, warmup=4, vary={"scale": [2, 5]}, backend="traced")
    assert [row["scale_mean"] for row in run.metrics] == [2, 5]


@pytest.mark.slow(but=["eager"])
@BOTH
def test_modules_hold_the_states_weights_ensembles_and_statistics_included(backend):
    shipped = small("sac")
    loss, critic = shipped.learning.loss, shipped.learning.loss.qvalue_network
    loss.norm = nn.BatchNorm1d(3, affine=False)

    def look(state, batch, key):
        loss.norm(batch["observation"])
        return state, batch, {"q": critic(batch.copy())["state_action_value"].mean()}

    phases = [ta.Stage(look), ta.Phase("loss_qvalue", critic, ta.optim.sgd(0.1))]
    agent = ta.compose(
        env="Pendulum-v1", policy=shipped.policy_module, loss=loss, phases=phases, weights="fresh"
    )
    state, batch = agent.init(KEY), batch_for("sac")
    after, metrics = ta.jit(agent.update, backend)(state, batch, KEY)
    torch.testing.assert_close(
        after["buffers", "norm.running_mean"], 0.1 * batch["observation"].mean(0)
    )
    agent.write_back(state)
    torch.testing.assert_close(metrics["q"], critic(batch)["state_action_value"].mean())


def test_a_rollout_has_advantages_only_after_the_first_phase_and_always_its_time():
    seen = []

    def look(state, batch, key):
        seen.append((tuple(batch.shape), "advantage" in batch, int(key)))
        return state, batch

    agent, _ = ppo_with(ta.Stage(look), None, ta.Stage(look), minibatches=2)
    agent.update(agent.init(KEY), batch_for("ppo"), KEY)
    assert [entry[:2] for entry in seen] == [((4, 4), False), ((4, 4), True)]
    assert seen[0][2] != seen[1][2]


@pytest.mark.slow(but=["True-eager"])
@BOTH
@pytest.mark.parametrize("fresh", [False, True])
def test_advantages_for_each_epoch_equal_a_stock_loop(fresh, backend):
    agent, loss = ppo_with(repeat=3, fresh_advantages=fresh)
    state, batch = agent.init(KEY), batch_for("ppo")
    after = ta.jit(agent.update, backend)(state, batch, KEY)[0]
    gae = GAE(gamma=0.99, lmbda=0.95, value_network=loss.critic_network)
    optimizer = torch.optim.SGD(loss.parameters(), 0.05)
    for epoch in range(3):
        if fresh or not epoch:
            with torch.no_grad():
                rows = gae(batch.clone()).reshape(-1)
        descend(
            optimizer, sum(x for name, x in loss(rows.clone()).items() if name.startswith("loss"))
        )
    originals = agent.learning.inventory.originals
    assert_close(
        after["params"], {name: originals[name].detach() for name, _ in after["params"].items()}
    )


class Mean(LossModule):
    """Moves one number towards the mean of "x", and reports the steps between neighbours."""

    def __init__(self):
        super().__init__()
        self.model = Module(nn.Linear(1, 1, bias=False), ["one"], ["guess"])
        nn.init.zeros_(self.model.module.weight)

    def forward(self, batch):
        error = (self.model(batch)["guess"] - batch["x"]).square().mean()
        in_order = (batch["time"].diff() == 1).all().float()
        return TensorDict(loss=error, in_order=in_order, rows=torch.tensor(batch.numel() * 1.0))


def mean_of(**options):
    loss = Mean()
    phase = ta.Phase("loss", loss.model, ta.optim.sgd(0.25), **options)
    return ta.compose(policy=loss.model, loss=loss, phases=[phase], weights="keep")


def rollout(x=1.0):
    ones, time = torch.ones(4, 6, 1), torch.arange(6).expand(4, 6)
    return TensorDict(one=ones, x=ones * x, time=time, batch_size=[4, 6])


@BOTH
def test_sequences_stay_whole(backend):
    agent = mean_of(minibatches=2, repeat=2, sequences=True)
    metrics = ta.jit(agent.update, backend)(agent.init(KEY), rollout(), KEY)[1]
    assert (metrics["in_order"], metrics["rows"]) == (1, 12)
    with pytest.raises(ta.InputError, match="4 sequences can't be cut into 3"):
        mean_of(minibatches=3, sequences=True).update(agent.init(KEY), rollout(), KEY)


@BOTH
def test_each_member_stops_its_epochs_when_its_condition_holds(backend):
    agent = mean_of(repeat=6, until=lambda state, metrics: metrics["loss"] < 0.1)
    update, state = ta.jit(agent.update, backend), agent.init(KEY)
    # Each step halves the error, so the losses are 1, 1/4, 1/16 and so on, times x squared.
    after, metrics = update(state, rollout(), KEY)
    assert metrics["epochs"] == 3
    assert after["params", "model.module.weight"].item() == pytest.approx(0.875)
    assert metrics["loss"].item() == pytest.approx((1 + 1 / 4 + 1 / 16) / 3)
    batches = torch.stack([rollout(0.1), rollout(2.0), rollout(100.0)])
    after, metrics = torch.vmap(update, (None, 0, None))(state, batches, KEY)
    assert metrics["epochs"].tolist() == after["optimizers", "loss", "count"].tolist() == [1, 4, 6]


def without(name):
    return lambda state, batch, key: (state.exclude(name), batch)


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (
            ta.Stage(without("targets"), name="drop"),
            r"stage 'drop' returns must keep its structure at 'targets\.",
        ),
        (ta.Stage(lambda s, b, k: (s.set("new", k), b)), "keep its structure at 'new'"),
        (
            ta.Stage(lambda s, b, k: (s.set(("hyper", "tau"), k), b)),
            r"keep its type at 'hyper\.tau'",
        ),
        (ta.Stage(lambda s, b, k: b), r"must return \(state, batch\)"),
        (ta.Stage(lambda s, b, k: (s, b, {"rows": "text"})), "dict of tensors or numbers"),
        (ta.Stage(lambda s, b, k: (s, b, {"loss": 1.0})), "Two metrics are named 'loss'"),
        (
            ta.Stage(lambda s, b, k: (s, b.set("x", b["action"]), {}), every=2),
            "With `every`, the batch",
        ),
        (ta.Stage(lambda s, b, k: (s, b, {"x": b["advantage"]})), "'<lambda>'.*advantage"),
        (ta.Stage(flat_bonus), r"'flat_bonus' returns have the shape \[(\d+), \1\]"),
        (ta.Stage(without("x"), hyper={"lr": 1}, name="loss"), "name 'loss' is taken"),
        (ta.Stage(without("x"), init=lambda key: "text"), "must give a tensor"),
        (without("x"), "not a function"),
    ],
)
def test_mistakes_in_a_stage_are_named(stage, message):
    def attempt():
        agent = dqn_with(nn.Linear(4, 2), stage, None)
        agent.update(agent.init(KEY), batch_for("dqn"), KEY)

    with pytest.raises(ta.InputError, match=message):
        attempt()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fresh_advantages": True}, "needs a loss with a plain GAE"),
        ({"until": lambda state, metrics: metrics["kl"] > 1}, "reads what isn't there"),
        ({"until": lambda state, metrics: metrics["loss"]}, "one boolean tensor"),
    ],
)
def test_options_that_cannot_apply_are_named(options, message):
    agent = mean_of(**options)
    with pytest.raises(ta.InputError, match=message):
        agent.update(agent.init(KEY), rollout(), KEY)


@pytest.mark.slow(but=["ppo-entry1-loss_critic-0.0002"])
@pytest.mark.parametrize(
    ("name", "entry", "output", "step"),
    [
        ("dqn", ("hyper", "loss.lr"), "loss", 2e-4),
        ("ppo", ("hyper", "loss.lr"), "loss_critic", 2e-4),
        ("sac", ("hyper", "gamma"), "loss_qvalue", 5e-3),
        ("ddpg", ("params", "value_network.module.head.weight"), "loss_value", 1e-2),
    ],
)
def test_a_gradient_through_updates_equals_a_finite_difference(name, entry, output, step):
    agent, batch = small(name, activation="tanh"), batch_for(name)
    batch["observation"][..., 0] = 0  # some weights then have no gradient, and Adam's root is at 0
    first = agent.init(KEY)

    def outcome(shift):
        state = first.clone().set(entry, first[entry] + shift)
        for key in ta.random.split(KEY, 3):
            state, metrics = agent.update(state, batch, key)
        return metrics[output]

    expected = (outcome(torch.tensor(step)) - outcome(torch.tensor(-step))) / (2 * step)
    slope = torch.func.grad(outcome)
    assert expected.abs() > 0.01
    torch.testing.assert_close(slope(torch.tensor(0.0)), expected, rtol=0.02, atol=0)
    if name == "dqn":
        torch.testing.assert_close(
            torch.func.grad(ta.jit(outcome, "traced"))(torch.tensor(0.0)),
            expected,
            rtol=0.02,
            atol=0,
        )
        together = ta.jit(torch.vmap(slope), "traced")(torch.zeros(2))
        torch.testing.assert_close(together, expected.expand(2), rtol=0.02, atol=0)


def test_a_gradient_through_act():
    network, seen = nn.Linear(4, 2), batch_for("dqn").select("observation")
    agent = dqn_with(network, None)
    state = agent.init(KEY)

    def total(params):
        return agent.act(state.clone().update({"params": params}), seen, KEY)[1][
            "action_value"
        ].sum()

    slopes = torch.func.grad(total)(state["params"].to_dict())
    expected = torch.autograd.grad(
        network(seen["observation"]).sum(), [network.bias, network.weight]
    )
    torch.testing.assert_close(tuple(slopes[name] for name in sorted(slopes)), expected)
