"""An update that is only stages, and has no loss."""

import copy

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.modules import QValueActor

import trl_agents as ta

from helpers import KEY, assert_same, batch_for, descend, trains_as_a_population

ENV = "pure/CartPole-v1"


def squared_error(network, batch):
    after = batch["next"]
    best = network(after["observation"]).amax(-1, True).detach()
    chosen = network(batch["observation"]).gather(-1, batch["action"][..., None])
    return (after["reward"] + 0.9 * ~after["terminated"] * best - chosen).square().mean()


def q_learner(network, reports=False, stage=None, **options):
    def learn(state, batch, key):
        weights = [weight.requires_grad_() for weight in network.parameters()]
        with torch.enable_grad():
            error = squared_error(network, batch)
        for weight, slope in zip(weights, torch.autograd.grad(error, weights), strict=True):
            weight.requires_grad_(False).sub_(0.05 * slope)
        return state, batch, {"error": error} if reports else {}

    return ta.compose(
        env=ENV,
        policy=QValueActor(network, action_space="categorical"),
        phases=[ta.Stage(learn, **stage or {})],
        explore=ta.explore.epsilon_greedy(),
        **{"weights": "keep"} | options,
    )


@pytest.mark.parametrize("backend", ["eager", "traced"])
def test_it_equals_a_plain_torch_loop(backend):
    network = nn.Linear(4, 2)
    agent, stock = q_learner(network), copy.deepcopy(network)
    state, update = agent.init(KEY), ta.jit(agent.update, backend)
    optimizer = torch.optim.SGD(stock.parameters(), 0.05)
    for seed in range(3):
        state, metrics = update(state, batch_for("dqn", seed), KEY)
        descend(optimizer, squared_error(stock, batch_for("dqn", seed)))
    agent.write_back(state)
    torch.testing.assert_close(network.state_dict(), stock.state_dict())
    assert (state["counters", "updates"], list(metrics.keys())) == (3, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reports", "backend"),
    [(True, "traced"), (False, "traced"), pytest.param(False, "compiled", marks=pytest.mark.long)],
)
def test_it_passes_check_and_trains_as_a_population(reports, backend):
    agent = q_learner(nn.Linear(4, 2), reports, weights="fresh", on_policy=True)
    trains_as_a_population(agent, ENV, backend, 1e-5, envs=1, rollout=1)


@pytest.mark.slow
@pytest.mark.parametrize("reports", [False, True])
def test_it_resumes_and_exports(reports, tmp_path):
    stage = {"every": 2, "prepared": True}
    agent = q_learner(nn.Linear(4, 2), reports, stage, normalize=True)
    settings = {"warmup": 4, "batch_size": 4, "buffer_size": 20, "backend": "eager"}
    whole = ta.train(agent, ENV, steps=16, **settings)
    ta.train(agent, ENV, steps=8, out=tmp_path / "run", **settings)
    resumed = ta.resume(tmp_path / "run", agent=agent, steps=16)
    assert_same(resumed.state, whole.state)
    assert ("error" in resumed.metrics[-1]) == reports
    assert whole.state["normalizer", "observation", "count"] > 0
    ta.export(agent, whole.state, tmp_path / "policy.pt2")
    seen = TensorDict(observation=torch.randn(8, 4), batch_size=[8])
    exported = torch.export.load(tmp_path / "policy.pt2").module()(seen["observation"])
    assert exported.equal(agent.act(whole.state, seen, KEY, explore=False)[1]["action"])


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("values", torch.zeros(2))

    def forward(self, observation):
        return self.values.expand(*observation.shape[:-1], 2)


def test_the_policy_may_have_no_weights_and_another_module_may_hold_more():
    table, others = Table(), nn.ModuleDict({"counts": Table()})

    def count(state, batch, key):
        table.values += 1
        others.counts.values -= 1
        return state, batch

    policy = QValueActor(table, action_space="categorical")
    agent = ta.compose(
        env=ENV, policy=policy, loss=others, phases=[ta.Stage(count)], weights="fresh"
    )
    run = ta.train(agent, ENV, steps=6, warmup=2, batch_size=2, backend="eager")
    updates = int(run.state["counters", "updates"])
    assert updates > 0
    assert sorted(int(x[0]) for x in run.state["buffers"].values()) == [-updates, updates]


def test_what_cannot_work_is_named():
    with pytest.raises(ta.InputError, match="prepared=True"):
        q_learner(nn.Linear(4, 2), normalize=True)
    policy = QValueActor(nn.Linear(4, 2), action_space="categorical")
    with pytest.raises(ta.InputError, match="needs `loss`"):
        ta.compose(env=ENV, policy=policy, optimizer=ta.optim.adam(), weights="keep")
    with pytest.raises(ta.InputError, match="needs a loss that writes 'td_error'"):
        ta.train(q_learner(nn.Linear(4, 2)), ENV, steps=8, prioritized=True, backend="eager")
