"""PQN against its formula, and CrossQ against an ordinary TorchRL loop."""

import pytest
import torch
from torch import nn

import trl_agents as ta
from trl_agents._bind.torchrl_patches import branch_free
from trl_agents._torch.randomness import KeyedRandomness
from trl_agents.recipes.crossq import Renorm

from helpers import (
    KEY,
    TRACED_OR_LONG,
    assert_close,
    descend,
    long_but,
    small,
    trains_as_a_population,
    transitions,
)

TASKS = {"pqn": "pure/CartPole-v1", "crossq": "pure/Pendulum-v1"}


@pytest.mark.parametrize("backend", ["eager", "traced"])
def test_pqn_regresses_on_q_lambda_returns_of_the_first_weights(backend):
    settings = {"gamma": 0.9, "q_lambda": 0.6, "epochs": 3, "minibatches": 1, "max_grad_norm": 0}
    agent = small("pqn", "CartPole-v1", optimizer="sgd", lr=0.05, **settings)
    state, batch = agent.init(KEY), transitions("CartPole-v1", 3, 6)
    after = ta.jit(agent.update, backend)(state, batch, KEY)[0]

    agent.write_back(state)
    q = agent.policy_module.module[0].module
    assert sum(isinstance(layer, nn.LayerNorm) for layer in q.modules()) == 2
    outcome = batch["next"]
    best = q(outcome["observation"]).max(-1, keepdim=True).values.detach()
    targets, later = torch.zeros(3, 6, 1), best[:, -1]
    for t in reversed(range(6)):
        mixed = torch.where(outcome["done"][:, t], best[:, t], 0.4 * best[:, t] + 0.6 * later)
        later = outcome["reward"][:, t] + 0.9 * ~outcome["terminated"][:, t] * mixed
        targets[:, t] = later
    optimizer = torch.optim.SGD(q.parameters(), 0.05)
    for _ in range(3):
        chosen = q(batch["observation"]).gather(-1, batch["action"][..., None])
        descend(optimizer, (chosen - targets).square().mean())
    expected = {f"value_network.module.0.module.{n}": x for n, x in q.named_parameters()}
    assert_close(after["params"], expected)
    assert "targets" not in after


def test_pqn_computes_its_targets_on_normalised_observations():
    plain, normalising = (small("pqn", "CartPole-v1", normalize=x) for x in (False, True))
    batch = transitions("CartPole-v1", 4, 4)
    state = normalising.update(
        normalising.init(KEY), batch.apply(lambda x: x * x + x if x.is_floating_point() else x), KEY
    )[0]
    scaled, normalizer = batch.clone(), normalising.learning.normalizer
    scaled = normalizer.apply(state["normalizer"], scaled)
    scaled["next"] = normalizer.apply(state["normalizer"], scaled["next"])
    assert (scaled["observation"] - batch["observation"]).abs().mean() > 0.3
    expected = plain.update(state.exclude("normalizer"), scaled, KEY)[0]
    assert_close(normalising.update(state, batch, KEY)[0]["params"], expected["params"])


@pytest.mark.slow(but=["eager"])
@pytest.mark.parametrize("backend", ["eager", "traced"])
def test_crossq_learns_as_stock_torchrl_does(backend):
    """The first updates train only the critics, so one call of the stock loss is all of each."""
    agent = small("crossq", "Pendulum-v1", policy_delay=5, renorm_after=2, optimizer="sgd", lr=0.02)
    state, update = agent.init(KEY), ta.jit(agent.update, backend)
    agent.write_back(state)
    loss, batches = agent.learning.loss, [transitions("Pendulum-v1", 16, seed=k) for k in range(4)]
    for batch in batches:
        state, metrics = update(state, batch, KEY)
    optimizer = torch.optim.SGD(loss.qvalue_network_params.parameters(), 0.02)
    for batch in batches:
        with KeyedRandomness(KEY), branch_free():
            outputs = loss(batch.clone())
        descend(optimizer, outputs["loss_qvalue"])

    torch.testing.assert_close(metrics["loss_qvalue"], outputs["loss_qvalue"], rtol=1e-4, atol=0)
    found = state["params"].to_dict() | state["buffers"].to_dict()
    for network in ("actor_network", "qvalue_network"):
        stock = getattr(loss, f"{network}_params").flatten_keys().to_dict()
        assert sum("running_mean" in name for name in stock) == 3
        assert_close({name: found[f"{network}.{name}"] for name in stock}, stock, atol=1e-4)
    assert "targets" not in state


def test_renormalisation_is_batch_norm_and_then_the_running_statistics():
    layer, rows = Renorm(3, warmup_steps=2), torch.randn(2, 8, 3) + 0.5
    for _ in range(2):
        expected = nn.functional.batch_norm(rows.reshape(-1, 3), None, None, training=True)
        torch.testing.assert_close(layer(rows), expected.reshape(2, 8, 3))
    for _ in range(6):  # TorchRL's own doubles its correction after four
        expected = (rows - layer.running_mean) / (layer.running_var + 1e-5).sqrt()
        torch.testing.assert_close(layer(rows), expected)


@pytest.mark.slow
@pytest.mark.parametrize("backend", TRACED_OR_LONG)
@pytest.mark.parametrize("name", long_but(TASKS, "pqn"))
def test_it_passes_check_and_runs_as_a_population(name, backend):
    settings = {"rollout": 4} if name == "pqn" else {"warmup": 58, "batch_size": 8}
    agent = small(name, TASKS[name], hidden=(8,))
    trains_as_a_population(agent, TASKS[name], backend, 5e-3, **settings)
