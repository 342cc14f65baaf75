"""The way in which a device takes steps, with the CPU standing in for it."""

import pytest
import torch

import trl_agents as ta
from trl_agents._base.errors import Notice
from trl_agents._jit.compile import calls
from trl_agents._jit.loops import scanning
from trl_agents._jit.plan import device_steps
from trl_agents._jit.program import Program

from helpers import assert_same, long_but, quick, small

TASKS = {"dqn": "pure/CartPole-v1", "td3": "pure/Pendulum-v1", "ppo": "pure/CartPole-v1"}


def stand_in(monkeypatch, capture=None):
    monkeypatch.setattr(device_steps, "is_accelerator", lambda device: True)
    monkeypatch.setattr(device_steps, "capture_for", lambda device, compiled: capture)


@pytest.mark.slow
@pytest.mark.parametrize("name", long_but(TASKS, "dqn"))
def test_a_run_never_asks_how_often_a_loop_runs(name, monkeypatch):
    def trained():
        settings = quick(name) | ({"envs": 3, "update_every": 2} if name != "ppo" else {})
        agent = small(name, TASKS[name])
        return ta.train(agent, TASKS[name], steps=40, seeds=2, backend="traced", **settings).state

    usual = trained()
    stand_in(monkeypatch)
    counted, readers = calls.counted, []
    monkeypatch.setattr(calls, "counted", lambda *x: (readers.append(x[-1]), counted(*x))[1])
    assert_same(trained(), usual)
    assert readers
    assert calls.read_count not in readers


def step(state):
    def update(carry):
        x, updates = carry
        return scanning.repeat(torch.cos, x + 1, (updates % 2 == 0).long()), updates + 1

    x, updates = scanning.repeat(update, (state["x"], state["updates"]), state["steps"] % 3)
    return {"x": x, "updates": updates, "steps": state["steps"] + 1}


def after_steps(backend, function=step):
    state = {"x": torch.ones(2, 3), "updates": torch.tensor([0, 1]), "steps": torch.tensor([0, 4])}
    program = Program(function, state, backend, width=2)
    for _ in range(2):
        left = 15
        while left:  # it takes only as many as fit in a moment
            left -= program.run(left)
        state["steps"] += 1  # as the shell may change the state between chunks of steps
    return state


def test_graphs_are_replayed_for_each_way_that_the_loops_go(monkeypatch):
    replays = []
    stand_in(monkeypatch, lambda call, device: lambda: replays.append(call()))
    assert_same(after_steps("traced"), after_steps("eager"))
    assert len(replays) > 8  # so some graph was used after its check


def failing(call, device):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("capture", "words"),
    [
        (failing, "not permitted"),
        (lambda call, device: lambda: None, "other results"),
        (lambda call, device: (call(), lambda: None)[1], "other results"),
        (lambda call, device: lambda: (call(), call()), "other results"),
    ],
)
def test_a_graph_that_fails_its_check_leaves_no_trace(capture, words, monkeypatch):
    stand_in(monkeypatch, capture)
    with pytest.warns(Notice, match=words) as caught:
        found = after_steps("traced")
    assert [warning.category for warning in caught].count(Notice) == 1
    assert_same(found, after_steps("eager"))


def test_a_state_that_the_host_has_no_room_for_goes_without_graphs(monkeypatch):
    stand_in(monkeypatch, failing)
    monkeypatch.setattr(device_steps, "free_bytes", lambda: 10)
    with pytest.warns(Notice, match="lacks the memory"):
        found = after_steps("traced")
    assert_same(found, after_steps("eager"))


def test_counts_that_depend_on_what_was_learned_are_read(monkeypatch):
    def function(state):
        return {"x": scanning.repeat(torch.cos, state["x"] * 2, state["x"].sum().long())}

    stand_in(monkeypatch)
    with pytest.warns(Notice, match="waits for the device"):
        found = after_steps("traced", function)
    assert_same(found, after_steps("eager", function))
