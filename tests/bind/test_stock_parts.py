"""A composed agent learns what stock TorchRL would, or says why not."""

import functools

import gymnasium as gym
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl import objectives as o
from torchrl.envs.utils import ExplorationType, set_exploration_type
from torchrl.modules import ConsistentDropoutModule, NoisyLinear, QValueActor
from torchrl.modules.models.exploration import gSDEModule
from torchrl.objectives.value import functional

import trl_agents as ta

from helpers import KEY, assert_close, assert_same, transitions
from stock_parts import (
    CONTINUOUS,
    DISCRETE,
    Returns,
    critic,
    crossq,
    dqn,
    gaussian,
    joined,
    lambda_dqn,
    noisy_dqn,
    rollout,
    sac_with_spec,
    softmax,
    still,
    value,
)

BOTH = pytest.mark.parametrize("backend", ["eager", "traced"])


class LegalOnly(gym.Wrapper):
    """Taxi, which raises where it would give a penalty."""

    def reset(self, **options):
        observation, self.info = super().reset(**options)
        return observation, self.info

    def step(self, action):
        assert self.info["action_mask"][action]
        *outcome, self.info = super().step(action)
        return *outcome, self.info


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("ppo", "--envs 2 --rollout 8 --epochs 2 --seeds 2"),
        ("a2c", "--envs 2 --rollout 8"),
        ("pqn", "--envs 2 --rollout 8 --epochs 1"),
        ("dqn", "--warmup 24 --batch-size 4"),
    ],
)
def test_every_discrete_agent_trains_on_legal_actions_only(cli, monkeypatch, name, flags):
    spec = gym.envs.registration.EnvSpec("Legal-v0", lambda: LegalOnly(gym.make("Taxi-v4")))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    common = "--mask-from-info --steps 32 --hidden 8 --backend traced --eval-episodes 1 --out run"
    status, _, errors = cli(f"train {name} Legal-v0 {common} {flags}")
    assert status == 0, errors
    state = ta.load("run")
    assert state["counters", "updates"].min() >= 2
    assert all(weight.isfinite().all() for weight in state["params"].values())


@pytest.mark.slow
def test_tracing_leaves_a_spec_alone_so_that_it_trains_twice():
    spec, actor, loss = sac_with_spec()
    agent, low = joined(CONTINUOUS, actor, loss), spec.space.low
    settings = {"steps": 6, "warmup": 4, "batch_size": 4, "backend": "traced"}
    first = ta.train(agent, CONTINUOUS, **settings)
    assert type(spec.space.low) is torch.Tensor
    assert torch.equal(spec.space.low, low)
    assert_same(ta.train(agent, CONTINUOUS, **settings).state, first.state)


def test_tracing_leaves_nothing_in_the_caches_of_a_module():
    class Caching(nn.Linear):
        def __init__(self):
            super().__init__(4, 2)
            self.tables, self.kept = {}, []

        @functools.cached_property
        def bounds(self):
            return -torch.ones(2), torch.ones(2)

        def forward(self, x):
            self.kept[:] = self.kept or [torch.zeros(2)]
            scale = self.tables.setdefault("scale", torch.ones(2))
            return (super().forward(x) * scale + self.kept[0]).clamp(*self.bounds)

    network, batch = Caching(), transitions(DISCRETE, 8)
    agent = joined(DISCRETE, *dqn(network))
    traced = ta.jit(agent.update, "traced")(agent.init(KEY), batch, KEY)[0]
    assert (network.tables, network.kept, "bounds" in vars(network)) == ({}, [], False)
    assert_close(traced, agent.update(agent.init(KEY), batch, KEY)[0])


def test_a_loss_that_switches_modes_leaves_the_users_as_they_were():
    actor, loss, phases = crossq()
    agent = joined(CONTINUOUS, actor, loss, *phases)
    loss.qvalue_network.eval()
    agent.update(agent.init(KEY), transitions(CONTINUOUS, 8), KEY)
    assert not loss.qvalue_network.training


class Clocked(Returns):
    def forward(self, batch):
        in_order = (batch["time"].diff() == 1).all().float()
        return super().forward(batch).update({"in_order": in_order, "rows": batch.numel() * 1.0})


def clocked(envs, **options):
    loss = Clocked()
    agent = joined(DISCRETE, loss.q, loss, still(minibatches=2, **options), on_policy=True)
    batch = rollout(envs, 6).set("time", torch.arange(6).expand(envs, 6))
    metrics = agent.update(agent.init(KEY), batch, KEY)[1]
    return metrics, loss(batch)


def test_a_rollout_is_shuffled_only_when_that_is_asked_for():
    metrics, stock = clocked(4)
    assert (metrics["in_order"], metrics["rows"]) == (1, 12)
    torch.testing.assert_close(metrics["loss"], stock["loss"].detach())
    with pytest.raises(ta.InputError, match="3 sequences don't make 2 minibatches"):
        clocked(3)
    assert clocked(4, sequences=False)[0]["in_order"] == 0


@pytest.mark.parametrize("kind", ["TDLambda", "TD1"])
def test_an_estimator_over_time_is_refused_on_replay(kind):
    policy, loss = dqn()
    loss.make_value_estimator(o.ValueEstimators[kind])
    agent = joined(DISCRETE, policy, loss)
    for call in (
        lambda: ta.train(agent, DISCRETE, steps=6, warmup=4, backend="eager"),
        lambda: ta.check(agent, DISCRETE),
    ):
        with pytest.raises(ta.InputError, match=r"sums over time.*on_policy=True"):
            call()
    state, trajectory = agent.init(KEY), transitions(DISCRETE, 8)
    with pytest.raises(ta.InputError, match=r"give them as batch\[None\]"):
        agent.update(state, trajectory, KEY)
    found = agent.update(state, trajectory[None], KEY)[1]["loss"]
    torch.testing.assert_close(found, loss(trajectory[None])["loss"].detach())


@pytest.mark.parametrize("on_policy", [False, True])
def test_an_estimator_over_time_gets_whole_sequences(on_policy):
    policy, loss = lambda_dqn()
    agent = joined(DISCRETE, policy, loss, still(minibatches=2), on_policy=on_policy)
    metrics = ta.jit(agent.update, "traced")(agent.init(KEY), rollout(), KEY)[1]
    torch.testing.assert_close(metrics["loss"], loss(rollout())["loss"].detach())


@pytest.mark.slow(but=["eager-True"])
@pytest.mark.parametrize("by_mode", [True, False])
@BOTH
def test_noisy_layers_are_redrawn_from_the_key_and_their_sigma_trains(by_mode, backend):
    agent = joined(DISCRETE, *noisy_dqn(use_exploration_type=by_mode))
    state, batch, act = agent.init(KEY), transitions(DISCRETE, 8), ta.jit(agent.act, backend)

    def values(key, explore=True):
        return act(state, batch.select("observation"), key, explore)[1]["action_value"]

    assert torch.equal(values(KEY), values(KEY))
    assert not torch.equal(values(KEY), values(KEY + 1))
    assert torch.equal(values(KEY, False), values(KEY + 1, False))

    # An ordinary loop, given the noise that the update drew, takes the same step.
    after, metrics = ta.jit(agent.update, backend)(state, batch, KEY)
    name = "value_network.module.0.module.0.weight_"
    noises = (after["buffers", f"{x}{name}epsilon"] for x in ("", "target_"))
    assert not torch.equal(*noises)
    policy, loss = noisy_dqn(use_exploration_type=False)
    joined(DISCRETE, policy, loss).write_back(state.clone().set("buffers", after["buffers"]))
    stock = loss(batch.clone())["loss"]
    (slope,) = torch.autograd.grad(stock, policy.module[0].module[0].weight_sigma)
    torch.testing.assert_close(metrics["loss"], stock.detach())
    step = state["params", f"{name}sigma"] - after["params", f"{name}sigma"]
    assert step.any()
    torch.testing.assert_close(step, 0.01 * slope, atol=1e-7, rtol=1e-3)


def test_each_member_of_an_ensemble_and_each_step_of_a_collector_has_its_own_noise():
    actor = gaussian()
    loss = o.SACLoss(actor, critic(NoisyLinear(8, 8)), target_entropy=-1.0)
    agent = joined(CONTINUOUS, actor, loss)
    buffers = agent.update(agent.init(KEY), transitions(CONTINUOUS, 8), KEY)[0]["buffers"]
    noises = torch.cat([x for name, x in buffers.items() if name.endswith("bias_epsilon")])
    assert len(noises.unique(dim=0)) == 4  # two critics, and their targets

    agent = joined(DISCRETE, *noisy_dqn())
    policy, seen = agent.policy(agent.init(KEY)), TensorDict(observation=torch.ones(4))
    with set_exploration_type(ExplorationType.RANDOM):
        assert not torch.equal(*(policy(seen.clone())["action_value"] for _ in range(2)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: ConsistentDropoutModule(0.5, "mean", "action"),
        lambda: Module(
            gSDEModule(1, 3),
            ["mean", "observation", "_eps_gSDE"],
            ["_", "_", "action", "_eps_gSDE"],
        ),
    ],
)
def test_noise_that_an_environment_would_keep_is_refused_by_name(make):
    actor = TensorDictSequential(Module(nn.Linear(3, 1), ["observation"], ["mean"]), make())
    with pytest.raises(ta.InputError, match=r"(gSDE|ConsistentDropout)Module.*NoisyLinear"):
        joined(CONTINUOUS, actor, o.DDPGLoss(actor, critic()))


class Unspread(torch.distributions.Independent):
    """Its samples are its mean, so that a stock loop needs no noise of ours."""

    def __init__(self, loc, scale, **bounds):
        super().__init__(torch.distributions.Normal(loc, scale), 1)

    def rsample(self, sample_shape=()):
        return self.mean

    sample = rsample
    deterministic_sample = property(rsample)


@pytest.mark.slow(but=["eager"])
@BOTH
def test_statistics_move_once_in_three_phases(backend):
    actor, loss, phases = crossq(lr=0.0)
    actor.module[-1].distribution_class = Unspread
    agent, batch = joined(CONTINUOUS, actor, loss, *phases), transitions(CONTINUOUS, 16)
    after, metrics = ta.jit(agent.update, backend)(agent.init(KEY), batch, KEY)
    outputs, stock = loss(batch.clone()), loss.qvalue_network_params["module", "1"]
    assert stock["num_batches_tracked"].tolist() == [1, 1]
    for name in ("num_batches_tracked", "running_mean", "running_var"):
        torch.testing.assert_close(after["buffers", f"qvalue_network.module.1.{name}"], stock[name])
    # The actor's loss reads them, and must find them moved once too.
    torch.testing.assert_close(metrics["loss_actor"], outputs["loss_actor"].detach())


def test_a_coefficient_that_a_loss_adapts_moves_once_too():
    actor, network = softmax(), value()
    loss = o.KLPENPPOLoss(actor, network, dtarg=1e-6)
    phases = [ta.Phase(n, None, ta.optim.sgd(0.01)) for n in ("loss_objective", "loss_critic")]
    agent, batch = joined(DISCRETE, actor, loss, *phases), rollout()
    batch["logits"] = torch.zeros(4, 6, 2)
    after = agent.update(agent.init(KEY), batch, KEY)[0]
    loss(batch)
    assert after["hyper", "beta"] == loss.beta == 2


@pytest.mark.parametrize("env", [DISCRETE, None])
@pytest.mark.parametrize(
    ("form", "expects"), [("categorical", "one_hot"), ("one_hot", "categorical")]
)
def test_a_loss_that_expects_the_other_form_of_action_is_refused(env, form, expects):
    with pytest.raises(ta.InputError, match=f"Make the loss with action_space='{form}'"):
        joined(env, *dqn(form=form, expects=expects))


def test_indices_are_refused_by_other_one_hot_losses_and_in_data():
    actor, q = softmax(), Module(nn.Linear(4, 2), ["observation"], ["action_value"])
    with pytest.raises(ta.InputError, match="expects one_hot actions, and the policy"):
        joined(DISCRETE, actor, o.DiscreteSACLoss(actor, q, action_space="one_hot", num_actions=2))
    agent = joined(None, *dqn(form="one_hot"))
    with pytest.raises(ta.InputError, match="the batch has indices"):
        agent.update(agent.init(KEY), transitions(DISCRETE, 2), KEY)


@pytest.mark.slow
def test_a_key_that_a_loss_only_declares_is_not_asked_for():
    actor = gaussian()
    loss = o.REDQLoss(actor, critic(), num_qvalue_nets=3, target_entropy=-1.0)
    assert "action_log_prob" in loss.in_keys
    agent = joined(CONTINUOUS, actor, loss)
    run = ta.train(agent, CONTINUOUS, steps=7, warmup=4, batch_size=4, backend="traced")
    assert run.state["counters", "updates"] == 3
    assert all((x != agent.init(KEY)["params", n]).any() for n, x in run.state["params"].items())


@pytest.mark.parametrize("name", ["td1", "td_lambda", "gae"])
def test_torchrls_vectorized_returns_are_discounted_in_a_loss(name):
    def estimate(batch, vectorized):
        vec, after = "vec_" * vectorized, batch["next"]
        outcome = after["observation"][..., :1], after["reward"], after["done"], after["terminated"]
        if name == "gae":
            function = getattr(functional, f"{vec}generalized_advantage_estimate")
            return function(torch.tensor(0.5), 0.8, after["reward"], *outcome)[0]
        numbers = [torch.tensor(0.5), 0.8][: 1 + (name == "td_lambda")]
        return getattr(functional, f"{vec}{name}_return_estimate")(*numbers, *outcome)

    class Estimating(Returns):
        def forward(self, batch):
            return super().forward(batch).set("estimate", estimate(batch, True).mean())

    loss, batch = Estimating(), rollout()
    agent = joined(DISCRETE, loss.q, loss, on_policy=True)
    found = agent.update(agent.init(KEY), batch, KEY)[1]["estimate"]
    torch.testing.assert_close(found, estimate(batch, False).mean())


def test_a_missing_terminated_is_refused_without_an_environment():
    agent, batch = joined(None, *dqn()), transitions(DISCRETE, 8)
    with pytest.raises(ta.InputError, match=r"'terminated'.*time limits"):
        agent.update(agent.init(KEY), batch.exclude(("next", "terminated")), KEY)
    derived = agent.update(agent.init(KEY), batch.exclude(("next", "done")), KEY)[0]
    assert_same(derived, agent.update(agent.init(KEY), batch, KEY)[0])


def test_a_frozen_random_network_is_drawn_for_each_seed_on_request():
    encoder, target = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2)
    predictor = nn.Sequential(encoder, nn.Linear(4, 2))
    policy, loss = QValueActor(predictor, action_space="categorical"), o.RNDLoss(predictor, target)
    for redraw in ([], [encoder]):  # RNDLoss's target is random by its nature
        agent = joined(DISCRETE, policy, loss, weights="fresh", redraw=redraw)
        buffers = torch.vmap(agent.init)(ta.random.split(KEY))["buffers"]
        assert not torch.equal(*buffers["target_network.weight"])
        kept = [x.equal(encoder.weight) for x in buffers["predictor_network.0.weight"]]
        assert kept == [not redraw] * 2
    assert_same(agent.init(KEY), agent.init(KEY))
    assert not target.weight.requires_grad
    for wrong, message in (([nn.Linear(1, 1)], "neither loss nor policy"), (target, "a list")):
        with pytest.raises(ta.InputError, match=message):
            joined(DISCRETE, policy, loss, redraw=wrong)


def test_a_loss_may_call_its_network_policy():
    class Cloning(o.LossModule):
        def __init__(self, policy):
            super().__init__()
            self.policy = policy

        def forward(self, batch):
            return TensorDict(loss=self.policy(batch)["action_value"].square().mean())

    policy, batch = dqn()[0], transitions(DISCRETE, 8)
    agent = joined(DISCRETE, policy, Cloning(policy))
    metrics = agent.update(agent.init(KEY), batch, KEY)[1]
    torch.testing.assert_close(metrics["loss"], Cloning(policy)(batch)["loss"].detach())


@pytest.mark.slow
@BOTH
def test_an_own_loss_that_needs_flat_rows_has_to_ask_for_them(backend):
    class Rows(Returns):
        def forward(self, batch):
            values = self.q(batch.copy())["action_value"]
            return TensorDict(
                loss=values[torch.arange(len(batch)), batch["action"]].square().mean()
            )

    loss, batch = Rows(), rollout()
    agent = joined(DISCRETE, loss.q, loss, still(minibatches=2), on_policy=True)
    with pytest.raises((IndexError, ta.InputError), match="give its Phase sequences=False"):
        ta.jit(agent.update, backend)(agent.init(KEY), batch, KEY)
    agent = joined(DISCRETE, loss.q, loss, still(minibatches=2, sequences=False), on_policy=True)
    metrics = ta.jit(agent.update, backend)(agent.init(KEY), batch, KEY)[1]
    torch.testing.assert_close(metrics["loss"], loss(batch.reshape(-1))["loss"])
    assert "gradients" in ta.check(agent, DISCRETE)
