import os
import sys
import threading

import psutil
import pytest

from trl_agents._jit.compile import forks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks only there")


@pytest.fixture(autouse=True)
def _two_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})


def test_a_job_that_fails_dies_or_stalls_in_its_fork_comes_back_undone(monkeypatch):
    monkeypatch.setattr(forks, "_STALLED", 0.3)
    parent, before = os.getpid(), set(psutil.Process().children())
    good = [lambda k=k: f"{k} {os.getpid() != parent} " + "é" * 100_000 for k in range(4)]
    bad = [lambda: 1 / 0, lambda: os._exit(3), threading.Event().wait]
    found = dict(forks.side_by_side([*bad, *good], [str]))
    assert [found[job][:6] for job in good] == [f"{k} True" for k in range(4)]
    assert [found[job] for job in (*bad, str)] == [None] * 4
    assert set(psutil.Process().children()) <= before


def test_no_fork_outlives_a_caller_that_gives_up():
    before = set(psutil.Process().children())
    done = forks.side_by_side([threading.Event().wait], [str])
    assert next(done) == (str, None)
    assert set(psutil.Process().children()) - before
    done.close()
    assert set(psutil.Process().children()) <= before
