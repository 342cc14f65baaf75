"""Further processes work whatever this one did before, and get what the user's program set up."""

import importlib
import os
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.envs.classic_control import pendulum as pendulum_module

import trl_agents as ta
from trl_agents._base.errors import Notice
from trl_agents._envs.hosts.workers import objection
from trl_agents._python_state import imported_state
from trl_agents._tools.benchmark import turns
from trl_agents._tools.benchmark.workloads import UnsupportedError

from helpers import KEY, batch_for, small, stored

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the benchmark doesn't run there")

TURNS = {"seconds": 0.01, "rounds": 1, "skip": ("compile", "sb3", "floor", "score", "process")}

# No main guard, and nothing in it can be imported.
SCRIPT = f"""
import dataclasses, os

import gymnasium as gym
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from torchrl.objectives import DQNLoss, SoftUpdate

import trl_agents as ta

SCRIPT = os.getpid()


class Generous(CartPoleEnv):
    def step(self, action):
        weight = torch.ones(1, requires_grad=True)
        with torch.enable_grad():
            (7 * weight).sum().backward()
        open(f"{{os.getpid() == SCRIPT}}.stepped", "w").close()
        observation, _, *rest = super().step(action)
        return observation, float(weight.grad), *rest


class Loss(DQNLoss):
    pass


def composed(env):
    policy = ta.networks.q_actor(env, ta.networks.Trunk(env, (4,)))
    loss = Loss(policy, action_space="categorical")
    parts = dict(updater=SoftUpdate(loss, tau=0.1), optimizer=ta.optim.sgd(), weights="fresh")
    return ta.compose(env=env, policy=policy, loss=loss, **parts)


@dataclasses.dataclass
class Settings:
    width: int = 4


@ta.recipe
def mine(env, s: Settings):
    return composed(env)


gym.register("Generous-v0", "__main__:Generous", max_episode_steps=3)
quick = dict(warmup=4, batch_size=2, backend="traced")
ta.train(composed("pure/CartPole-v1"), "pure/CartPole-v1", steps=8, **quick)
torch.ones(1, requires_grad=True).sum().backward()

make = lambda: gym.make("Generous-v0")
print(ta.train(composed(make), make, steps=6, workers=1, **quick).metrics[-1]["return"])
print(os.path.exists("False.stepped"))
for agent in (composed(make), mine(make)):
    rows = ta.benchmark(agent, "Generous-v0", update_every=50, **quick, **{TURNS})["contenders"]
    print(*(row.get("skipped") or row["steps_per_second"] > 0 for row in rows.values()))
"""


@pytest.mark.slow
def test_a_script_that_has_trained_can_use_workers_and_the_benchmark(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True)
    assert done.stdout.decode().split() == ["21.0", *["True"] * 5], done.stderr.decode()
    assert b"Notice" not in done.stderr


POOL = ThreadPoolExecutor(1)


class Pooled(CartPoleEnv):
    """In a fork of a process that has used the pool, it would wait for a thread that is gone."""

    def step(self, action):
        return POOL.submit(super().step, action).result(timeout=10)


gym.register("Pooled-v0", Pooled, max_episode_steps=5)


@pytest.mark.parametrize("command", ["train dqn Pooled-v0 --config s.toml", "sweep s.toml"])
def test_workers_and_jobs_have_their_own_threads(cli, command):
    POOL.submit(int).result()
    Path("s.toml").write_text(
        'agent = "dqn"\nenv = "Pooled-v0"\nsteps = 10\nhidden = [4]\nbackend = "eager"\n'
        f"eval_every = 0\nworkers = {int(command.startswith('train'))}\n"
    )
    status, _, errors = cli(f"{command} --out out")
    assert (status, "without workers" in errors) == (0, False), errors
    assert ",5.0,5.0," in next(Path("out").rglob("metrics.csv")).read_text()


@pytest.mark.slow
def test_a_process_gets_the_present_folder_variables_and_output(tmp_path, monkeypatch, capfd):
    def job():
        print("said")
        return Path.cwd(), os.environ.get("LATE"), os.environ.get("CUDA_VISIBLE_DEVICES")

    turns.once(int, 1)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LATE", "1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert turns.once(job, 1) == (tmp_path.resolve(), "1", None)
    assert "said" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dqn", "sac", "ppo"])
def test_an_agent_that_was_used_learns_the_same_in_another_process(name):
    agent, batch = small(name), batch_for(name)

    def job():
        state = agent.update(agent.init(KEY), batch, KEY)[0]
        return {path: x.tolist() for path, x in state.items(True, True)}

    torch.vmap(lambda state: agent.update(state, batch, KEY))(torch.vmap(agent.init)(KEY[None]))
    assert turns.once(job, 1) == job()


@pytest.mark.slow
def test_a_jitted_function_that_was_used_works_in_another_process():
    double = ta.jit(lambda x: 2 * x, "traced")
    double(torch.ones(()))
    assert turns.once(lambda: float(double(torch.tensor(3.0))), 1) == 6


def collected(env, workers):
    run = ta.train(small("ddpg"), env, steps=8, envs=2, workers=workers, backend="eager")
    return stored(run)["next", "reward"]


def test_a_change_that_workers_would_lack_keeps_the_environments_here(monkeypatch):
    monkeypatch.setattr(pendulum_module, "angle_normalize", lambda angle: 100.0)
    with pytest.warns(Notice, match="without workers, as .*angle_normalize is different"):
        assert collected("Pendulum-v1", 2).max() < -9_999


def test_so_does_one_in_another_package_if_a_few_steps_show_it(monkeypatch):
    monkeypatch.setattr(pendulum_module.np, "clip", lambda value, low, high: value * 0)
    found = objection(pendulum_module.PendulumEnv)
    assert found == "the environment plays differently in a new process"


LATE = """
import math
import threading
import types

from gymnasium.envs.classic_control import PendulumEnv

LIMITS = {"steps": 100, "names": {"a", "b", "c"}}
LOCKED = types.SimpleNamespace(lock=threading.Lock(), level=0)


def scaled(x, scale=1.0):
    return x * scale


def closure(level):
    return lambda: level


def of_a_local_class():
    class Local:
        level = 0

    return Local()


level, local = closure(0), of_a_local_class()


class Late(PendulumEnv):
    bonus = 0.0
"""


CHANGES = {
    "LIMITS": "LIMITS.update(steps=50)",
    "LOCKED": "LOCKED.level = 1",
    "Late.bonus": "Late.bonus = 1.0",
    "Late.dt": "Late.dt = 1.0",
    "scaled": "scaled.__defaults__ = (2.0,)",
    "scaled.__code__": "file = open(__file__, 'r+'); s = file.read(); file.seek(0); "
    "file.write(s.replace('x * scale', 'x ** scale')); file.close(); del file, s",
    "level": "level = closure(1)",
    "local": "local.level = 1",
    "math": "import cmath as math",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
def test_so_does_one_that_a_few_steps_would_not_show(name, tmp_path, monkeypatch):
    (tmp_path / "late.py").write_text(LATE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "late", raising=False)
    late = importlib.import_module("late")
    assert objection(late.Late) is None
    exec(CHANGES[name], vars(late))
    assert objection(late.Late) == f"late.{name} is different in a new process"
    with pytest.raises(UnsupportedError, match=f"late.{name} is different"):
        turns.once(late.Late, 1)


def test_a_package_that_pip_put_beside_the_users_files_is_not_theirs(tmp_path, monkeypatch):
    (tmp_path / "theirs-1.dist-info").mkdir()
    (tmp_path / "theirs-1.dist-info/RECORD").write_text("theirs.py,sha256=x,0\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("theirs", "own"):
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        module.__file__ = str(tmp_path / f"{name}.py")
    assert {"theirs", "own"} & set(imported_state.users_modules()) == {"own"}


TRAINS_ON_IMPORT = """
from gymnasium.envs.classic_control import PendulumEnv

import trl_agents as ta

with open("imports", "a") as file:
    file.write(".")


class Mine(PendulumEnv):
    pass


run = ta.train(ta.ddpg(Mine, hidden=(4,)), Mine, steps=2, workers=1, eval_every=0, backend="eager")
"""


def test_a_module_that_trains_as_it_is_imported_runs_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("trains_on_import.py").write_text(TRAINS_ON_IMPORT)
    with pytest.warns(Notice, match="without workers.*trains_on_import"):
        module = importlib.import_module("trains_on_import")
    assert (Path("imports").read_text(), module.run.state["counters", "steps"]) == (".", 2)


def test_the_benchmark_names_what_it_cannot_send():
    lock = threading.Lock()
    with pytest.raises(ta.InputError, match=r"can't pickle them.*lock"):
        ta.benchmark(small("dqn"), lambda: lock and CartPoleEnv(), **TURNS)
