"""Large parts of a graph are compiled apart."""

import pytest
import torch

import trl_agents as ta
from trl_agents._jit import part, reporting_compiles
from trl_agents._jit.plan import cutting


def in_two_parts(first, second):
    def function(weight, table, x):
        with part("the first"):
            low, high = (x @ weight.T * first).aminmax(dim=0)
            table = table.index_put((low.argmax()[None],), x[:1])
        with part("the second"):  # it shares a view, a tuple and a table with the first
            high = (x @ weight.T * first).aminmax(dim=0)[1]
            return (x @ weight.T + high) * second, table, weight - low[:, None]

    return function


def test_an_edit_compiles_only_its_own_part(monkeypatch):
    monkeypatch.setattr(cutting, "_WORTH_A_CUT", 2)
    given, reports = (torch.randn(3, 4), torch.randn(3, 4), torch.randn(5, 4)), []
    first = 1 + torch.Generator().seed() % 2**20 / 2**20  # so that the cache lacks it
    with reporting_compiles(reports.append):
        for second in (first, -first, first):
            function = in_two_parts(first, second)
            torch.testing.assert_close(ta.jit(function, "compiled")(*given), function(*given))
    assert reports == [["the first", "the second"], ["the second"]]


@pytest.mark.slow
def test_one_large_part_is_cut_anywhere_but_in_a_tuple(monkeypatch):
    def function(x):
        for _ in range(3):
            low, high = x.aminmax(dim=0)
            x = (x - low) / (high + 9)
        return x

    monkeypatch.setattr(cutting, "_WORTH_A_CUT", 2)
    monkeypatch.setattr(cutting, "_LARGEST", 7)
    given, found, stock = torch.randn(5, 4), [], cutting._joined
    monkeypatch.setattr(cutting, "_joined", lambda *x: found.append(y := stock(*x)) or y)
    torch.testing.assert_close(ta.jit(function, "compiled")(given), function(given))
    assert len(found[0]) >= 2


@pytest.mark.slow
def test_an_edit_to_one_loss_leaves_the_other_phases_in_the_cache():
    def train(factor):
        agent, reports = ta.sac("pure/Pendulum-v1", hidden=(16, 16)), []
        stock = agent.learning.loss.forward

        def forward(batch):
            outputs = stock(batch)
            return outputs.set("loss_actor", outputs["loss_actor"] * factor)

        agent.learning.loss.forward = forward
        with reporting_compiles(reports.extend):
            ta.train(agent, "pure/Pendulum-v1", steps=9, warmup=8, batch_size=8, progress=False)
        return reports

    train(1.0)
    compiled = train(1 + torch.Generator().seed() % 2**20 / 2**20)
    assert "the phase 'loss_actor'" in compiled
    assert "the phase 'loss_qvalue'" not in compiled
