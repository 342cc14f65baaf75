"""Workers start without help from the user's script, and never outlive their run."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

import trl_agents as ta
from trl_agents._base import processes
from trl_agents._cli import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these fork")

TRAIN = "train dqn Hanging-v0 --hidden 4 --backend eager --eval-every 0 --out run"
PATIENCE = 60  # seconds, after which what should have happened at once is taken not to happen


class Hanging(CartPoleEnv):
    """Never returns from its 25th step. It leaves a file that is named for its process."""

    def __init__(self, native=False):
        super().__init__()
        self.native, self.steps = native, 0

    def step(self, action):
        self.steps += 1
        if self.steps < 25:  # later than the trial that comes before workers
            return super().step(action)
        Path(f"{os.getpid()}.hung").touch()
        while True:
            (ctypes.PyDLL(None) if self.native else time).sleep(1000)  # PyDLL keeps the lock


gym.register("Hanging-v0", Hanging)


def comes_true(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@contextlib.contextmanager
def hanging(work, count):
    """Runs `work` in a process. Gives it, and all that it started, once `count` of them hang."""
    # Not a fork of this process, which can't use autograd once an earlier test has.
    run, pipe = processes.start(work)
    family = [psutil.Process(run.pid)]
    try:
        assert comes_true(lambda: len(list(Path().glob("*.hung"))) == count)
        family += family[0].children(recursive=True)
        yield run, family
    finally:
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        run.join()
        pipe.close()


def command(line, pipe):
    os._exit(main.run(line.split()))


def train_on_a_vector(pipe):
    def make():
        return gym.vector.AsyncVectorEnv([Hanging] * 2, context="fork")

    with contextlib.suppress(KeyboardInterrupt):
        ta.train(ta.dqn("CartPole-v1", hidden=(4,)), make, backend="eager")
    os._exit(0)


def signal_twice(run, number):
    os.kill(run.pid, number)
    time.sleep(0.5)
    assert run.is_alive()
    os.kill(run.pid, number)


@pytest.mark.slow(but=["0"])
@pytest.mark.parametrize("workers", [0, 2])
def test_the_second_sigterm_ends_a_hung_run(cli, workers):
    line = f"{TRAIN} --envs 2 --workers {workers}"
    with hanging(partial(command, line), workers or 1) as (run, family):
        signal_twice(run, signal.SIGTERM)
        assert comes_true(lambda: not run.is_alive())
        assert run.exitcode == 128 + signal.SIGTERM
        assert comes_true(lambda: all(map(has_ended, family)))


def test_the_second_sigterm_ends_a_hung_vector_environment(cli):
    with hanging(train_on_a_vector, 2) as (run, family):
        signal_twice(run, signal.SIGTERM)
        assert comes_true(lambda: all(map(has_ended, family)))


@pytest.mark.slow
def test_the_second_sigterm_ends_a_hung_sweep(cli):
    Path("sweep.toml").write_text(
        'agent = "dqn"\nenv = "Hanging-v0"\n'
        'hidden = [4]\nbackend = "eager"\neval_every = 0\nworkers = 1\n'
    )
    with hanging(partial(command, "sweep sweep.toml --out swept"), 1) as (run, family):
        signal_twice(run, signal.SIGTERM)
        assert comes_true(lambda: all(map(has_ended, family)))


def test_a_worker_that_hangs_in_native_code_ends_with_a_killed_run(cli):
    line = f"{TRAIN} --workers 1 --env-kwargs native=True"
    with hanging(partial(command, line), 1) as (_, family):
        family[0].kill()
        assert len(family) == 3  # with the one that workers are forked from
        assert comes_true(lambda: all(map(has_ended, family)))


UNGUARDED = """
from trl_agents._base import processes

processes._FORKS = False  # as on macOS and Windows

import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

import trl_agents as ta


class Generous(CartPoleEnv):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 7.0, *rest


gym.register("Generous-v0", "__main__:Generous", max_episode_steps=3)
make = lambda: gym.make("Generous-v0")
run = ta.train(ta.dqn(make, hidden=(4,)), make, steps=6, workers=1, backend="eager")
print(run.metrics[-1]["return"])
"""


@pytest.mark.slow
def test_workers_are_spawned_from_a_script_without_a_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True)
    assert done.stdout.split() == [b"21.0"], done.stderr.decode()
    assert b"without workers" not in done.stderr
