"""Habits from stock TorchRL that would otherwise give a plausible, wrong curve."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import Categorical
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, KLPENPPOLoss, ReinforceLoss, SACLoss, SoftUpdate

import trl_agents as ta

from helpers import KEY, TASKS, assert_same, batch_for, small


def joined(env, policy, loss, **changes):
    has_targets = any(name.startswith("target") for name in loss.state_dict())
    parts = {"optimizer": ta.optim.adam(), "weights": "fresh"}
    parts |= {"updater": SoftUpdate(loss, tau=0.1)} if has_targets else {}
    return ta.compose(env=env, policy=policy, loss=loss, **parts | changes)


def networks(name, *attributes):
    return [getattr(small(name).learning.loss, attribute) for attribute in attributes]


def test_stock_exploration_is_refused():
    q = QValueActor(nn.Linear(4, 2), action_space="categorical")
    policy = TensorDictSequential(q, EGreedyModule(Categorical(2)))
    with pytest.raises(ta.InputError, match=r"EGreedyModule.*ta\.explore"):
        joined("CartPole-v1", policy, ta.losses.dqn_loss(q))


def test_fresh_weights_leave_frozen_ones_alone():
    frozen = nn.Linear(4, 8).requires_grad_(False)
    q = QValueActor(nn.Sequential(frozen, nn.Linear(8, 2)), action_space="categorical")
    agent = joined("CartPole-v1", q, ta.losses.dqn_loss(q))
    first = next(x for x in agent.policy(agent.init(KEY)).modules() if isinstance(x, nn.Linear))
    assert torch.equal(first.weight, frozen.weight)


def test_a_loss_that_estimates_for_itself_gets_no_shuffled_rows():
    actor, critic = networks("a2c", "actor_network", "critic_network")
    phase = ta.Phase(None, None, ta.optim.adam(), minibatches=2)
    loss = ReinforceLoss(actor, critic, delay_value=True)
    agent = joined("CartPole-v1", actor, loss, optimizer=None, phases=[phase])
    with pytest.raises(ta.InputError, match="taken for time"):
        agent.update(agent.init(KEY), batch_for("a2c"), KEY)


def test_a_rollout_keeps_the_old_distribution():
    actor, critic = networks("ppo", "actor_network", "critic_network")
    agent = joined("CartPole-v1", actor, KLPENPPOLoss(actor, critic), optimizer=ta.optim.sgd(0.0))
    run = ta.train(agent, "CartPole-v1", steps=8, envs=2, rollout=4, backend="eager")
    assert run.metrics[-1]["updates"] == 1
    assert run.checkpoint.tensors["memory"]["logits"].shape == (1, 2, 4, 2)


def test_normalising_leaves_the_first_probability_ratio_at_one():
    agent = small("ppo", "Pendulum-v1", lr=0, normalize=True)
    run = ta.train(agent, "Pendulum-v1", steps=16, envs=2, rollout=8, backend="eager")
    assert run.state["normalizer", "observation", "count"] == 16
    assert run.metrics[-1]["kl_approx"] == pytest.approx(0, abs=1e-6)


def test_replay_options_that_a_loss_ignores_are_refused():
    class OneStep(DQNLoss):
        def forward(self, batch):
            batch.exclude("steps_to_next_obs", "priority_weight", inplace=True)
            return super().forward(batch)

    q = QValueActor(nn.Linear(4, 2), action_space="categorical")
    agent = joined("CartPole-v1", q, OneStep(q, action_space="categorical"))
    with pytest.raises(ta.InputError, match="steps_to_next_obs"):
        ta.train(agent, "CartPole-v1", n_step=3)
    with pytest.raises(ta.InputError, match="ignores 'priority_weight'"):
        ta.train(agent, "CartPole-v1", steps=1, prioritized=True, backend="eager")


@pytest.mark.parametrize("name", ["dqn", "ddpg", "td3", "sac"])
def test_td_error_is_squared_for_every_loss(name):
    agent, batch = small(name), batch_for(name)
    batch["next", "reward"] = torch.full((16, 1), 100.0)
    error = agent.update(agent.init(KEY), batch, KEY)[1]["td_error"]
    torch.testing.assert_close(error, torch.full((16,), 1e4), rtol=0.1, atol=0)


@pytest.mark.slow(but=["eager"])
@pytest.mark.parametrize("backend", ["eager", "traced"])
def test_a_loss_that_clamps_its_own_weight_changes_no_input(backend):
    actor = small("sac").policy_module
    critic = TensorDictModule(
        MLP(4, 1, num_cells=[8]), ["observation", "action"], ["state_action_value"]
    )
    loss = SACLoss(actor, critic, min_alpha=0.5, target_entropy=-1.0)
    agent = joined(TASKS["sac"], actor, loss)
    state = agent.init(KEY).set(("params", "log_alpha"), torch.tensor(-3.0))
    before = state.clone()
    after, metrics = ta.jit(agent.update, backend)(state, batch_for("sac"), KEY)
    assert_same(state, before)
    assert metrics["alpha"] == pytest.approx(0.5)
    assert after["params", "log_alpha"].exp() == pytest.approx(0.5, abs=1e-3)


@pytest.mark.slow
def test_check_passes_a_bias_before_batch_norm():
    body = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1), nn.Tanh())
    actor = TensorDictModule(body, ["observation"], ["action"])
    loss = ta.losses.ddpg_loss(actor, *networks("ddpg", "value_network"))
    assert len(ta.check(joined("Pendulum-v1", actor, loss), "Pendulum-v1")) == 6


def test_a_key_follows_the_state_to_its_device():
    agent, seen = small("ddpg"), TensorDict(observation=torch.zeros(3, device="meta"))
    state = agent.init(KEY).apply(lambda leaf: leaf.to("meta"))
    assert agent.act(state, seen, KEY)[1]["action"].is_meta


def test_a_loss_must_return_a_tensordict():
    class Bare(DQNLoss):
        def forward(self, batch):
            return super().forward(batch)["loss"]

    q = QValueActor(nn.Linear(4, 2), action_space="categorical")
    agent = joined("CartPole-v1", q, Bare(q, action_space="categorical"))
    with pytest.raises(ta.InputError, match="must return a TensorDict"):
        agent.update(agent.init(KEY), batch_for("dqn"), KEY)
