"""With a mend taken out, `check` finds the wrong number that it prevented."""

import contextlib

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import objectives as o
from torchrl.modules import RunningValueNorm

import trl_agents as ta

from helpers import transitions
from stock_parts import (
    CONTINUOUS,
    DISCRETE,
    Bonus,
    Returns,
    crossq,
    dqn,
    joined,
    lambda_dqn,
    noisy_dqn,
    softmax,
    still,
    value,
)


def always(result):
    return lambda *args, **kwargs: result


def of(loss, *phases):
    return joined(DISCRETE, loss.actor_network, loss, *phases), DISCRETE


def shuffling():
    loss = Returns()
    return joined(DISCRETE, loss.q, loss, still(minibatches=4), on_policy=True), DISCRETE


def averaging():
    loss = o.A2CLoss(softmax(), value())
    loss.make_value_estimator(o.ValueEstimators.TD0, average_rewards=True)
    return of(loss, still(minibatches=2))


def renormalising():
    actor, loss, phases = crossq()
    return joined(CONTINUOUS, actor, loss, *phases), CONTINUOUS


def other_form():
    class Myopic(o.DQNLoss):
        def forward(self, batch):
            values = self.value_network(batch.copy())["action_value"]
            chosen = (values * batch["action"].reshape(len(batch), -1)).sum(-1, True)
            return batch.empty().update({"loss": (chosen - batch["next", "reward"]).square()})

    policy = dqn()[0]
    return joined(
        DISCRETE, policy, Myopic(policy, action_space="one_hot", delay_value=False)
    ), DISCRETE


# Each row: the agent and where it is checked; the mend and what stood there; what is then found.
MENDS = {
    "work before the advantages": (
        lambda: of(Bonus(softmax(), value())),
        ("_agent.update.advantages.only_calls_its_estimator", always(True)),
        r"'loss_critic' is [\d.]+ here, and \d{3}\.\d+ in stock",
    ),
    "shuffled time": (
        shuffling,
        ("_agent.update.time_order.is_unknown", always(False)),
        "'loss' depends on the order",
    ),
    "an option of the estimator": (
        averaging,
        ("_agent.update.advantages.can_estimate", always(True)),
        "in stock TorchRL",
    ),
    "an option of the loss": (
        lambda: of(o.ClipPPOLoss(softmax(), value(), advantage_norm=RunningValueNorm())),
        ("_agent.update.advantages.only_calls_its_estimator", always(True)),
        "in stock TorchRL",
    ),
    "kept noise": (
        lambda: (joined(DISCRETE, *noisy_dqn()), DISCRETE),
        ("_bind.noise.KeptNoise.redrawn", lambda self, values, key: dict(values)),
        "is the same for every key",
    ),
    "hidden noise": (
        lambda: (joined(DISCRETE, *noisy_dqn()), DISCRETE),
        ("_bind.noise.KeptNoise.switched_on", lambda self: contextlib.nullcontext()),
        "no gradient reaches .*sigma",
    ),
    "statistics": (
        renormalising,
        ("_agent.update.learning._statistics", always({})),
        "the buffer .* differs from what one call",
    ),
}
# These are refused while their mend is in.
REFUSALS = {
    "time that isn't there": (
        lambda: (joined(DISCRETE, *lambda_dqn()), DISCRETE),
        ("_agent.update.time_order.check_has_time", lambda *args, **kwargs: None),
        "'loss' depends on the order",
    ),
    "the form of an action": (
        other_form,
        ("_agent.compose._check_action_form", always(None)),
        "in stock TorchRL",
    ),
    "a missing flag": (
        lambda: (joined(None, *dqn()), transitions(DISCRETE, 8).exclude(("next", "terminated"))),
        ("_agent.batches.BatchFormat._check_without_spaces", always(None)),
        "takes time limits for final",
    ),
}


@pytest.fixture
def without_tracing(monkeypatch):
    """Most of a check's time goes into the trace for vmap, which no row needs."""
    monkeypatch.setattr("trl_agents._tools.check.checks._Trial.vmap", always(()))


@pytest.mark.slow(but=["kept noise"])
@pytest.mark.filterwarnings("ignore:Skipped the check of")
@pytest.mark.parametrize("row", MENDS | REFUSALS)
def test_check_catches_it(monkeypatch, without_tracing, row):
    make, (place, stand_in), problem = (MENDS | REFUSALS)[row]
    monkeypatch.setattr(f"trl_agents.{place}", stand_in)
    with pytest.raises(ta.InputError, match=f"(?s)failed its checks.*{problem}"):
        ta.check(*make(), backend="eager")


@pytest.mark.slow(but=["an option of the loss"])
@pytest.mark.parametrize("row", [row for row in MENDS if row != "hidden noise"])
def test_check_passes_with_the_mend_in(without_tracing, row):
    assert "gradients" in ta.check(*MENDS[row][0](), backend="eager")


@pytest.mark.slow
def test_check_takes_data_for_an_agent_without_an_environment():
    passed = ta.check(joined(None, *dqn()), transitions(DISCRETE, 8))
    assert passed == ["purity", "backends", "vmap", "gradients", "targets"]
    with pytest.raises(ta.InputError, match="learns from data"):
        ta.check(joined(None, *dqn()), DISCRETE)


def test_check_matches_noise_and_gives_the_users_weights_back():
    network = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1))
    loss = o.A2CLoss(softmax(), TensorDictModule(network, ["observation"], ["state_value"]))
    before = [weight.clone() for weight in loss.parameters()]
    agent = joined(DISCRETE, loss.actor_network, loss, weights="fresh")
    assert "gradients" in ta.check(agent, DISCRETE, backend="eager")
    torch.testing.assert_close(list(loss.parameters()), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in loss.parameters())
