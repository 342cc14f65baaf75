"""Advantages are those of stock TorchRL, whatever the loss does and the estimator's options are."""

import pytest
import torch
from torch.nn.utils.parametrizations import spectral_norm
from torchrl import objectives as o
from torchrl.modules import RunningValueNorm
from torchrl.objectives.value import GAE

import trl_agents as ta

from helpers import KEY
from stock_parts import DISCRETE, Bonus, joined, rollout, softmax, still, value

WAYS = pytest.mark.parametrize(("backend", "minibatches"), [("eager", 1), ("traced", 2)])


def assert_as_stock(loss, batch, backend="eager", **options):
    """Gives the state after an update. The loss is left as one stock call leaves it."""
    agent = joined(DISCRETE, loss.actor_network, loss, still(**options))
    state, metrics = ta.jit(agent.update, backend)(agent.init(KEY), batch, KEY)
    stock = loss(batch.clone())
    for name in ("loss_objective", "loss_critic"):
        torch.testing.assert_close(metrics[name], stock[name].detach(), atol=1e-5, rtol=1e-4)
    return state


@pytest.mark.slow(but=["eager-1"])
@WAYS
def test_work_before_the_advantages_counts(backend, minibatches):
    assert_as_stock(Bonus(softmax(), value()), rollout(), backend, minibatches=minibatches)


def test_work_in_a_hook_counts_too():
    def bonus(loss, args):
        args[0]["next", "reward"] = args[0]["next", "reward"] + 100

    loss = o.A2CLoss(softmax(), value())
    loss.register_forward_pre_hook(bonus)
    assert_as_stock(loss, rollout(), minibatches=2)


class Doubling(o.A2CLoss):
    def forward(self, batch):
        if "advantage" not in batch:
            self.value_estimator(batch)
            batch["advantage"] = 2 * batch["advantage"]
        return super().forward(batch)


class Insisting(o.A2CLoss):
    def forward(self, batch):
        return super().forward(batch.exclude("advantage", "value_target"))


class Summing(o.A2CLoss):
    def forward(self, batch):
        ahead = batch["next", "reward"].flip(-2).cumsum(-2).flip(-2)
        return super().forward(batch.update({"advantage": ahead, "value_target": ahead}))


@pytest.mark.slow(but=["Summing"])
@pytest.mark.parametrize("kind", [Doubling, Insisting, Summing])
def test_a_loss_that_makes_its_own_advantages_keeps_its_time_axis(kind):
    assert_as_stock(kind(softmax(), value()), rollout())
    assert_as_stock(kind(softmax(), value()), rollout(), "traced", minibatches=2, sequences=True)
    with pytest.raises(ta.InputError, match=r"taken for time.*ta\.Stage"):
        assert_as_stock(kind(softmax(), value()), rollout(), minibatches=2)


def test_a_loss_that_expects_advantages_is_given_them_by_its_estimator():
    class Expecting(o.A2CLoss):
        def forward(self, batch):
            return super().forward(batch.set("advantage", batch["advantage"].clamp(min=0)))

    loss = Expecting(softmax(), value())
    loss.make_value_estimator(time_dim=0)
    agent = joined(DISCRETE, loss.actor_network, loss, still(minibatches=2))
    metrics = agent.update(agent.init(KEY), rollout(), KEY)[1]
    stock = loss(loss.value_estimator(rollout()).detach())
    torch.testing.assert_close(metrics["loss_objective"], stock["loss_objective"].detach())


@pytest.mark.slow(but=["valid-eager-1"])
@WAYS
@pytest.mark.parametrize("option", ["time_dim", "valid", "steps_to_next_obs"])
def test_the_options_of_an_estimator_count(option, backend, minibatches):
    loss, batch = o.ClipPPOLoss(softmax(), value()), rollout()
    loss.make_value_estimator(time_dim=0 if option == "time_dim" else None)
    if option == "valid":
        loss.value_estimator.set_keys(valid="real")
        batch["real"] = torch.rand(4, 6, 1) > 0.3
    if option == "steps_to_next_obs":
        batch[option] = torch.randint(1, 9, (4, 6, 1))
    assert_as_stock(loss, batch, backend, minibatches=minibatches)


@pytest.mark.slow
def test_an_estimator_that_only_a_loop_can_call_is_called_first():
    loss = o.ClipPPOLoss(softmax(), value())
    loss.make_value_estimator(shifted=True)
    agent = joined(DISCRETE, loss.actor_network, loss)
    metrics = ta.jit(agent.update, "traced")(agent.init(KEY), rollout(), KEY)[1]
    stock = loss(loss.value_estimator(rollout()).detach())
    torch.testing.assert_close(metrics["loss_critic"], stock["loss_critic"].detach())


def test_an_option_that_torchrl_adds_later_counts(monkeypatch):
    stock = GAE.forward

    def forward(self, batch, **options):
        batch = stock(self, batch, **options)
        return batch.set("advantage", batch["advantage"] * self.sharpness)

    monkeypatch.setattr(GAE, "forward", forward)
    loss = o.ClipPPOLoss(softmax(), value())
    loss.value_estimator.sharpness = 3.0
    assert_as_stock(loss, rollout(), minibatches=2)


def test_a_run_refuses_a_time_axis_that_its_rollouts_lack():
    loss = o.A2CLoss(softmax(), value())
    loss.make_value_estimator(time_dim=0)
    agent = joined(DISCRETE, loss.actor_network, loss)
    for call in (lambda: ta.train(agent, DISCRETE, steps=8), lambda: ta.check(agent, DISCRETE)):
        with pytest.raises(ta.InputError, match="time_dim=0"):
            call()


@pytest.mark.slow(but=["A2CLoss-eager-1"])
@WAYS
@pytest.mark.parametrize("kind", [o.ClipPPOLoss, o.A2CLoss])
def test_the_statistics_of_advantage_norm_move_once(kind, backend, minibatches):
    loss = kind(softmax(), value(), advantage_norm=RunningValueNorm())
    state = assert_as_stock(loss, rollout(), backend, minibatches=minibatches)
    assert loss.advantage_norm.count == 24
    for name, expected in loss.advantage_norm.named_buffers():
        torch.testing.assert_close(state["buffers", f"advantage_norm.{name}"], expected)


@WAYS
def test_v_trace_is_as_stock(backend, minibatches):
    loss = o.A2CLoss(softmax(), value())
    loss.make_value_estimator(o.ValueEstimators.VTrace)
    assert_as_stock(loss, rollout(), backend, minibatches=minibatches)


@pytest.mark.slow
def test_v_trace_trains_a_population():
    loss = o.A2CLoss(softmax(), value())
    loss.make_value_estimator(o.ValueEstimators.VTrace)
    agent = joined(DISCRETE, loss.actor_network, loss)
    run = ta.train(agent, DISCRETE, steps=16, envs=2, rollout=4, seeds=2, backend="traced")
    assert all((x != agent.init(KEY)["params", n]).any() for n, x in run.state["params"].items())


@pytest.mark.parametrize("agent", ["a2c --normalize-advantage", "ppo --minibatches 1 --epochs 2"])
def test_a_single_advantage_is_left_unnormalised(cli, agent):
    flags = "--envs 1 --rollout 1 --steps 4 --hidden 8 --backend eager --eval-episodes 1 --out run"
    name, options = agent.split(" ", 1)
    status, _, errors = cli(f"train {name} CartPole-v1 {flags} {options}")
    assert status == 0, errors
    state = ta.load("run")
    assert state["counters", "updates"] == 4
    assert all(weight.isfinite().all() for weight in state["params"].values())


@pytest.mark.slow
def test_work_that_takes_a_gradient_counts_too():
    class Slope(Bonus):
        def forward(self, batch):
            seen = batch["observation"].clone().requires_grad_()
            torch.autograd.grad(self.critic_network.module(seen).sum(), seen)
            return super().forward(batch)

    assert_as_stock(Slope(softmax(), value()), rollout(), "traced", minibatches=2)


@pytest.mark.slow
def test_check_passes_a_critic_whose_buffers_move_in_each_pass():
    critic = value()
    critic.module = torch.nn.Sequential(
        spectral_norm(torch.nn.Linear(4, 16)), torch.nn.Linear(16, 1)
    )
    torch.nn.init.normal_(critic.module[0].parametrizations.weight.original)  # now out of step
    loss = o.A2CLoss(softmax(), critic)
    assert "gradients" in ta.check(joined(DISCRETE, loss.actor_network, loss), DISCRETE)
