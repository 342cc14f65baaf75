"""A run's results don't depend on how many steps each call takes, or on its threads."""

import threading

import pytest
import torch
from torchrl.objectives import SoftUpdate

import trl_agents as ta
from trl_agents._agent.update import skipping
from trl_agents._jit import program
from trl_agents._jit.compile.native import routines
from trl_agents._run import machine

from helpers import assert_close, assert_same, small

ENV = "pure/CartPole-v1"
SETTINGS = {"steps": 300, "warmup": 50, "batch_size": 8, "envs": 2, "backend": "compiled"}


def dqn(**settings):
    return ta.train(small("dqn", ENV), ENV, **SETTINGS | settings)


@pytest.mark.slow
def test_the_cuts_and_the_threads_change_nothing(monkeypatch):
    whole = dqn(seeds=7, threads=1)
    assert whole.steps == 300
    assert_same(dqn(seeds=7, threads=3, log_every=7).state, whole.state)
    assert_same(dqn(seed=5).state, whole.state[5])
    monkeypatch.setattr(program, "MOMENT", 1e-4)  # each thread gets to another step in that time
    assert_same(dqn(seeds=7, threads=2).state, whole.state)
    assert_close(dqn(seed=5, backend="eager").state, whole.state[5], atol=1e-4)


def test_each_member_takes_one_call_for_a_row_on_one_of_the_threads(monkeypatch):
    calls, call = [], routines.Routine.__call__

    def noted(self, times=1, *rest):
        calls.extend([(times, threading.get_ident())] if times > 1 else [])
        return call(self, times, *rest)

    monkeypatch.setattr(routines.Routine, "__call__", noted)
    monkeypatch.setattr(program, "MOMENT", 1e6)
    dqn(seeds=4, threads=2, log_every=100)
    assert [times for times, _ in calls] == [50] * 3 * 4
    assert len({thread for _, thread in calls}) == 2


@pytest.mark.parametrize(
    ("weights", "asked", "members", "pool", "each", "stored"),
    [
        (5_000, 0, 1, 1, 1, 1),
        (5_000, 0, 32, 16, 1, 0),
        (5_000, 8, 2, 2, 1, 8),
        (2_000_000, 0, 1, 1, 8, 8),
        (2_000_000, 0, 2, 2, 4, 8),
        (2_000_000, 3, 32, 3, 1, 3),
    ],
)
def test_threads_on_16_cores(monkeypatch, weights, asked, members, pool, each, stored):
    monkeypatch.setattr(machine, "cores", lambda: 16)
    threads = machine.threads_for(weights, asked, members)
    assert (threads.pool, threads.each, threads.stored) == (pool, each, stored)


@pytest.mark.slow
def test_torch_gets_the_threads_of_a_population_that_falls_back():
    def branching(state, batch, key):
        return (state, batch) if batch["next", "reward"].sum() >= 0 else None

    seen, policy = set(), ta.networks.q_actor(ENV, ta.networks.Trunk(ENV, (8,)))
    loss, phases = ta.losses.dqn_loss(policy), [ta.Phase(None, None, ta.optim.sgd())]
    parts = {"updater": SoftUpdate(loss, tau=0.1), "phases": [*phases, ta.Stage(branching)]}
    agent = ta.compose(env=ENV, policy=policy, loss=loss, weights="fresh", **parts)
    settings = {"steps": 2, "log_every": 1, "eval_every": 0, "seeds": 2, "threads": 2}
    with pytest.warns(UserWarning, match="eager"):
        ta.train(agent, ENV, callback=lambda _: seen.add(torch.get_num_threads()), **settings)
    assert seen == {2}


@pytest.mark.slow
def test_a_nan_in_mid_stretch_is_reported_with_its_step():
    def error_of(**settings):
        with pytest.raises(ta.RunError, match="turned NaN or infinite at step") as error:
            ta.train(small("dqn", ENV, lr=1e12), ENV, **SETTINGS | settings)
        return str(error.value)

    assert error_of() == error_of(log_every=1, backend="eager")


@pytest.mark.slow
def test_checkpoints_by_episodes_fall_where_they_do_step_by_step(tmp_path):
    def saved(name, **settings):
        dqn(out=tmp_path / name, checkpoint_episodes=3, keep=0, eval_every=0, **settings)
        return sorted(path.name for path in (tmp_path / name / "checkpoints").iterdir())

    assert len(found := saved("long")) > 2
    assert found == saved("short", log_every=1)


@pytest.mark.slow
def test_compiled_evaluation_gives_the_traced_scores():
    scores = [
        [row["eval_return"] for row in dqn(eval_every=100, eval_episodes=3, backend=x).metrics]
        for x in ("compiled", "traced")
    ]
    assert scores[0] == scores[1]
    assert len(scores[0]) == 3


@pytest.mark.slow(but=["eager"])
@pytest.mark.parametrize("backend", ["eager", "traced"])
def test_a_stage_that_isnt_due_is_not_computed(backend):
    """It would raise on any other update. Its metric is the mean over those that it ran in."""

    def fussy(state, batch, key):
        updates = state["counters", "updates"] + 1
        index = torch.where((updates % 4 == 0) | (updates == 1), 0, 9)  # a trial shows the metrics
        return state, batch, {"seen": updates + torch.zeros(1)[index[None]][0]}

    parts = ta.networks.q_actor(ENV, ta.networks.Trunk(ENV, (8,)))
    agent = ta.compose(
        env=ENV,
        policy=parts,
        loss=(loss := ta.losses.dqn_loss(parts)),
        updater=SoftUpdate(loss, tau=0.1),
        weights="fresh",
        phases=[ta.Phase(None, None, ta.optim.sgd()), ta.Stage(fussy, every=4)],
    )
    run = ta.train(agent, ENV, steps=16, warmup=0, batch_size=4, log_every=3, backend=backend)
    assert [row["seen"] for row in run.metrics] == [None, 4, 8, 12, None, 16]


@pytest.mark.slow
def test_a_delayed_phase_learns_in_a_run_what_it_does_by_update(monkeypatch):
    def trained():
        agent = small("td3", "pure/Pendulum-v1")
        return ta.train(agent, "pure/Pendulum-v1", steps=15, warmup=4, backend="traced").state

    skipped = trained()
    monkeypatch.setattr(
        skipping.Skipping, "has_seen", property(lambda _: False, lambda *_: None), False
    )
    assert_close(skipped, trained())
