"""A command keeps its traced graphs only while nothing that they depend on changes."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import trl_agents as ta
from trl_agents._base import processes
from trl_agents._jit import trace_cache
from trl_agents._jit.trace import tracing

from helpers import metrics_of, small

ENV = "pure/CartPole-v1"
SETTINGS = {"steps": 300, "warmup": 50, "batch_size": 8, "envs": 2, "backend": "compiled"}


def dqn(**settings):
    return ta.train(small("dqn", ENV), ENV, **SETTINGS | settings)


COMMAND = """
import runpy, sys
from trl_agents._jit.program import Program
trace = Program._trace
Program._trace = lambda self: (print("tracing"), trace(self))[1]
runpy.run_module("trl_agents", run_name="__main__", alter_sys=True)
"""


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_program_of_the_users_is_traced_every_time(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    dqn(backend="traced", steps=4)
    assert not list(tmp_path.rglob("*.pickle"))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_fork_keeps_no_trace_of_a_module_that_was_edited_before_it(tmp_path, monkeypatch):
    """As a sweep's job is forked, from a process that imported the module long before."""
    module = tmp_path / "module.py"
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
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
