"""A run doesn't depend on where its stretches are cut, or on the threads that take them."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from torchrl.objectives import SoftUpdate

import trl_agents as ta
from trl_agents._agent.update import skipping
from trl_agents._base import processes
from trl_agents._jit import program, trace_cache
from trl_agents._jit.compile.native import routines
from trl_agents._jit.trace import tracing
from trl_agents._run import machine

from helpers import assert_close, assert_same, metrics_of, small

ENV = "pure/CartPole-v1"
SETTINGS = {"steps": 300, "warmup": 50, "batch_size": 8, "envs": 2, "backend": "compiled"}


def dqn(**settings):
    return ta.train(small("dqn", ENV), ENV, **SETTINGS | settings)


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


def test_a_nan_in_mid_stretch_is_reported_with_its_step():
    def error_of(**settings):
        with pytest.raises(ta.RunError, match="turned NaN or infinite at step") as error:
            ta.train(small("dqn", ENV, lr=1e12), ENV, **SETTINGS | settings)
        return str(error.value)

    assert error_of() == error_of(log_every=1, backend="eager")


def test_checkpoints_by_episodes_fall_where_they_do_step_by_step(tmp_path):
    def saved(name, **settings):
        dqn(out=tmp_path / name, checkpoint_episodes=3, keep=0, eval_every=0, **settings)
        return sorted(path.name for path in (tmp_path / name / "checkpoints").iterdir())

    assert len(found := saved("long")) > 2
    assert found == saved("short", log_every=1)


def test_compiled_evaluation_gives_the_traced_scores():
    scores = [
        [row["eval_return"] for row in dqn(eval_every=100, eval_episodes=3, backend=x).metrics]
        for x in ("compiled", "traced")
    ]
    assert scores[0] == scores[1]
    assert len(scores[0]) == 3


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


def test_a_delayed_phase_learns_in_a_run_what_it_does_by_update(monkeypatch):
    def trained():
        agent = small("td3", "pure/Pendulum-v1")
        return ta.train(agent, "pure/Pendulum-v1", steps=15, warmup=4, backend="traced").state

    skipped = trained()
    monkeypatch.setattr(
        skipping.Skipping, "has_seen", property(lambda _: False, lambda *_: None), False
    )
    assert_close(skipped, trained())


COMMAND = """
import runpy, sys
from trl_agents._jit.program import Program
trace = Program._trace
Program._trace = lambda self: (print("tracing"), trace(self))[1]
runpy.run_module("trl_agents", run_name="__main__", alter_sys=True)
"""


def test_a_command_keeps_its_trace_until_anything_that_it_depends_on_changes(tmp_path):
    root, code = Path(ta.__file__).parents[1], tmp_path / "code"
    shutil.copytree(root / "trl_agents", code / "trl_agents")
    time.sleep(4)  # a file that is newer than that may have changed since it was imported
    runs = iter(range(99))

    def train(*flags, **variables):
        out = tmp_path / str(next(runs))
        words = f"train dqn {ENV} --steps 40 --warmup 9 --eval-every 0 --backend traced --n-step 2"
        printed = subprocess.check_output(
            [sys.executable, "-c", COMMAND, *words.split(), "--out", out, *flags],
            cwd=code,
            env=os.environ
            | {"XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": str(code), **variables},
            text=True,
        )
        return "tracing" in printed, metrics_of(out)

    assert train("--seed", "1")[0]
    traced, kept = train()
    assert not traced
    assert train(LIST_TO_STACK="1") == (True, kept)
    assert train("--no-double", LIST_TO_STACK="1")[0]
    task = code / "trl_agents" / "_envs" / "shipped" / "cartpole.py"
    task.write_text(task.read_text().replace("9.8", "980"))
    traced, changed = train(LIST_TO_STACK="1")
    assert traced
    assert changed != kept


def test_a_program_of_the_users_is_traced_every_time(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    dqn(backend="traced", steps=4)
    assert not list(tmp_path.rglob("*.pickle"))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_fork_keeps_no_trace_of_a_module_that_was_edited_before_it(tmp_path, monkeypatch):
    """As a sweep's job is forked, from a process that imported the module long before."""
    module = tmp_path / "module.py"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(trace_cache, "_files", lambda: {str(module)})
    monkeypatch.setattr(trace_cache, "_CLOCKS_AGREE", -1)

    def kept_by_a_fork():
        def job():
            with trace_cache.determined_by("facts"):
                trace_cache.traced("f", lambda: (tracing.trace(lambda x: [-x], [torch.ones(1)]), 0))

        (process := multiprocessing.get_context("fork").Process(target=job)).start()
        process.join()
        assert process.exitcode == 0
        return len(list(tmp_path.rglob("trace.pickle")))

    module.write_text("edited")
    assert kept_by_a_fork() == 0
    monkeypatch.setattr(processes, "STARTED", time.time())
    assert kept_by_a_fork() == 1
