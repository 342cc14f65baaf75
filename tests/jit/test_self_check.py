"""New machine code is compared with its traced graph."""

import pytest
import torch
from torch.testing import assert_close

import trl_agents as ta
from trl_agents._base.errors import Notice
from trl_agents._jit.compile import cache, compiling
from trl_agents._jit.plan import self_check
from trl_agents._jit.program import Program
from trl_agents._jit.trace import aliasing

from helpers import rolling_agent

SETTINGS = {"steps": 100, "warmup": 50, "batch_size": 4}


@pytest.fixture(autouse=True)
def _own_verdicts(tmp_path, monkeypatch):
    """The code comes from the usual cache, but has yet to be checked."""

    def entry(module):
        return cache.Entry(tmp_path / cache.hashed(compiling.identity(module)))

    monkeypatch.setattr(self_check, "_entry_of", entry)


@pytest.fixture
def comparisons(monkeypatch):
    """The tensors of each call that is compared, after it."""
    seen, compare = [], self_check._first_difference

    def noted(module, run, tensors):
        found = compare(module, run, tensors)
        seen.append([x.clone() for x in tensors if x.numel() < 100])
        return found

    monkeypatch.setattr(self_check, "_first_difference", noted)
    return seen


@pytest.fixture
def recklessly(monkeypatch):
    monkeypatch.setattr(
        aliasing, "in_place", lambda _, old, new, fused: [n for n in new if n in old]
    )


@pytest.mark.slow
def test_a_run_catches_a_carry_that_is_rolled_in_place_and_remembers_it(recklessly, comparisons):
    for _ in range(2):
        comparisons.clear()
        with pytest.warns(Notice, match="for 'agent.stages.rolled'. Using the traced backend"):
            run = ta.train(rolling_agent(), "pure/CartPole-v1", seeds=2, **SETTINGS)
        expected = torch.arange(6.0).view(2, 3).roll(int(run.state["counters", "updates"][0]))
        assert_close(run.state["stages", "rolled"], torch.stack([expected] * 2))
    assert not comparisons


def test_jit_catches_it_in_its_first_call(recklessly):
    def function(x):
        return {"history": ta.scan(lambda c, _: (c.roll(1), None), x, length=2)[0], "sum": x.sum()}

    x = torch.arange(6.0).view(2, 3)
    with pytest.warns(Notice, match="for 'history'"):
        assert_close(ta.jit(function)(x)["history"], x.roll(2))


@pytest.mark.slow
@pytest.mark.parametrize("env", ["pure/CartPole-v1", "CartPole-v1"])
def test_the_check_is_made_once_and_changes_no_result(env, comparisons):
    first = ta.train(rolling_agent(), env, **SETTINGS)
    assert comparisons
    comparisons.clear()
    second = ta.train(rolling_agent(), env, **SETTINGS)
    assert not comparisons
    assert (first.state == second.state).all()


def test_it_waits_for_an_event_and_copies_no_table(comparisons):
    def step(state):
        count = state["count"] + 1
        table = state["table"].index_put((count[None],), count[None])
        return {"count": count, "done": count == 30, "table": table}

    buffers = {
        "count": torch.zeros(1, dtype=torch.int64),
        "done": torch.zeros(1, dtype=torch.bool),
        "table": torch.zeros(1, 10**6, dtype=torch.int64),
    }
    program = Program(step, buffers, "compiled", events=[("done",)])
    with torch.profiler.profile(profile_memory=True) as profile:
        for _ in range(50):
            program.once()
    assert max(event.cpu_memory_usage for event in profile.events()) < 10**4
    assert [max(map(int, call)) for call in comparisons] == [1, 2, 3, 4, 30]
    assert buffers["table"][0, :52].tolist() == [*range(51), 0]


def test_ties_and_roundings_raise_no_alarm():
    def function(x, table, tenths):
        ours = x.tanh()  # which machine code rounds in its own way
        nearly_zero = ours - (1 - 2 / ((2 * x).exp() + 1))
        choice = (nearly_zero[:4] > 0).long()
        adam = nearly_zero / (nearly_zero.abs() + 1e-12)
        sums = (x - x.mean()).sum(), tenths.mean(0), tenths.sum()
        return adam, choice, table.index_put((choice[:1],), x[:1]), sums

    given = torch.randn(1_000), torch.zeros(2), torch.full((70_000, 3), 0.1)
    assert not torch.equal(ta.jit(torch.tanh, "compiled")(given[0]), given[0].tanh())
    found = ta.jit(function, "compiled")(*given)
    assert (found[0] - function(*given)[0]).abs().max() > 0.9
