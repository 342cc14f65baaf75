"""Sums and means over a whole run are as exact after millions of updates as after a few."""

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.objectives import LossModule

import trl_agents as ta

from helpers import BACKENDS, KEY, batch_for, small


class Constant(LossModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, batch):
        error = self.network(batch)["guess"].square().mean()
        return batch.new_empty(()).select().update({"loss": error, "tenth": torch.tensor(0.1)})


@pytest.mark.slow
def test_a_constant_metric_reads_the_same_over_many_updates():
    network = TensorDictModule(nn.Linear(1, 1), ["sample"], ["guess"])
    agent = ta.compose(
        policy=network, loss=Constant(network), optimizer=ta.optim.sgd(), weights="fresh"
    )
    steps = 1_000_000
    run = ta.train(
        agent, torch.ones(2, 1), steps=steps, log_every=steps, batch_size=1, backend="compiled"
    )
    assert [(row["step"], row["tenth"]) for row in run.metrics] == [(steps, 0.1)]


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS[::2])
def test_statistics_still_move_after_a_hundred_million_batches(backend):
    agent, batch = small("dqn", hidden=(2,), normalize=True), batch_for("dqn")
    batch["observation"] += 101
    seen, more = 10**8 * len(batch), 2_000 if backend == "compiled" else 200
    state = agent.init(KEY)
    statistics = state["normalizer", "observation"]
    statistics["count"].fill_(seen)
    statistics["mean"].fill_(100)
    update = ta.jit(lambda state: agent.update(state, batch, KEY)[0].select("normalizer"), backend)
    for _ in range(more):
        state.update(update(state))

    rows, share = batch["observation"].double().numpy() - 100, more / (10**8 + more)
    mean = share * rows.mean(0)
    variance = (1 - share) + share * (rows**2).mean(0) - mean**2
    found = state["normalizer", "observation"]
    for name, exact in (("mean", 100 + mean), ("variance", variance)):
        np.testing.assert_array_max_ulp(found[name].numpy(), exact.astype(np.float32), 1)


def test_the_first_variance_may_be_tiny():
    agent, batch = small("dqn", normalize=True), batch_for("dqn")
    batch["observation"] *= 1e-5
    found = agent.update(agent.init(KEY), batch, KEY)[0]["normalizer", "observation", "variance"]
    torch.testing.assert_close(found, batch["observation"].var(0, correction=0), rtol=1e-5, atol=0)
