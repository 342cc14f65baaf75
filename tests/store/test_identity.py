"""An edit that changes what the user's code computes is noticed, and no other."""

import importlib
import linecache
import os
import subprocess
import sys
from pathlib import Path

import pytest

import trl_agents as ta

QUICK = {"warmup": 2, "batch_size": 2, "backend": "eager", "eval_every": 0}
HEAD = """
import argparse, dataclasses, functools, gymnasium as gym, numpy as np, torch, trl_agents as ta
from gymnasium.envs.classic_control import CartPoleEnv
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

def composed(
    *layers, before=lambda x: x, stage=lambda *given: given[:2], every=1, explore=None, **options
):
    network = nn.Sequential(nn.Linear(4, 4), *layers, nn.Linear(4, 2))
    policy = TensorDictSequential(
        TensorDictModule(before, ["observation"], ["seen"]),
        QValueActor(network, in_keys=["seen"], action_space="categorical"),
    )
    loss = DQNLoss(policy, action_space="categorical", **options)
    phases = [ta.Stage(stage, every=every), ta.Phase(None, None, ta.optim.adam(1e-3))]
    parts = {"updater": SoftUpdate(loss, tau=0.1), "phases": phases, "explore": explore}
    return ta.compose(env="CartPole-v1", policy=policy, loss=loss, weights="fresh", **parts)

class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor
    def forward(self, x):
        return x * self.factor

class Configured(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.cfg = config
    def forward(self, x):
        return x * self.cfg.factor() if hasattr(self.cfg, "factor") else x

class Methods:
    def factor(self):
        return self.by
    def folder(self):
        return f"runs/{self.steps}"

@dataclasses.dataclass
class Record(Methods):
    by: int
    steps: int

class Plain(Methods):
    def __init__(self, by, steps):
        self.by, self.steps = by, steps

class Bonus(gym.RewardWrapper):
    made = 0
    def __init__(self, env, size=1.0, fading=1.0):
        super().__init__(env)
        self.size, self.fading = size, fading
        type(self).made += 1
    def reward(self, reward):
        self.fading *= 0.9
        return reward + self.size * self.fading

class Windy(CartPoleEnv):
    def __init__(self, gravity):
        super().__init__()
        self.gravity = gravity

class Still(ta.Env):
    observation_space = gym.spaces.Box(-9, 9, (4,))
    action_space = gym.spaces.Discrete(2)
    max_episode_steps = 5
    def __init__(self, pay):
        self.pay = pay
    def reset(self, key):
        return torch.zeros(4), torch.zeros(4)
    def step(self, state, action, key):
        return state, state, state[0] + self.pay, state[0] > 1

def times(x, by):
    return x * by

def cart():
    return gym.make("CartPole-v1")

env, agent = "CartPole-v1", None
"""
RECIPE = """
@dataclasses.dataclass(frozen=True)
class Settings:
    width: int = 4
    def activation(self):
        return "tanh"

@ta.recipe(learns_from="replay")
def mine(env, s: Settings):
    return ta.dqn(env, hidden=(s.width,), activation=s.activation())

agent = mine(env)
"""
LOOP = "def f(x):\n    for _ in range(2):\n        x = x * 2\n{}\n    return x\n"
USE_F = "agent = composed(before=f)"
MAIN = "def main(cfg):\n    return composed(before=lambda x: x * {})\nagent = main({})"

# Each has «the first version|the second».
EDITS = {
    "indentation": LOOP.format("«        |    »x = x + 1") + USE_F,
    "closure": MAIN.format("cfg", "«2|3»"),
    "configuration": MAIN.format("cfg.by", "argparse.Namespace(by=«2|3», steps=4)"),
    "dict": MAIN.format("cfg['by']", "{'by': «2|3», 'steps': 4}"),
    "object": "class C:\n    def __init__(self, by): self.by = by\nc = C(«2|3»)\n"
    "agent = composed(before=lambda x: x * c.by)",
    "module's argument": "agent = composed(Scale(«2|3»))",
    "layer's argument": "agent = composed(nn.LeakyReLU(«0.1|0.5»))",
    "layer": "agent = composed(«nn.Identity()|nn.LayerNorm(4, elementwise_affine=False)»)",
    "global layer": "ACT = nn.«Tanh|ELU»()\nagent = composed(before=lambda x: ACT(x))",
    "partial": "agent = composed(before=functools.partial(times, by=«2|3»))",
    "library's function": "agent = composed(before=torch.«tanh|sin»)",
    "network": "def net(by, *_): return nn.Sequential(nn.Linear(4, 4), Scale(by))\n"
    "agent = ta.dqn(env, network=functools.partial(net, «2|3»))",
    "loss": "agent = composed(loss_function='«l2|smooth_l1»')",
    "decorated": "@torch.no_grad()\ndef f(x):\n    return x * «2|3»\n" + USE_F,
    "method of settings": RECIPE.replace("tanh", "«tanh|relu»"),
    "wrapper's argument": "env = lambda: Bonus(cart(), «0.1|0.5»)",
    "wrapper's lambda": "env = lambda: gym.wrappers.TransformReward(cart(), lambda r: r * «2|3»)",
    "environment's argument": "env = lambda: Windy(«9.8|3.7»)",
    "pure environment's argument": "env = Still(«1.0|2.0»)",
    "dataclass with methods": "agent = composed(Configured(Record(«2|3», 4)))",
    "object with methods": "agent = composed(Configured(Plain(«2|3», 4)))",
    "schedule": "agent = composed(explore=ta.explore.epsilon_greedy(lambda n: «0.5|0.1» + 0 * n))",
    "period of a stage": "agent = composed(every=«2|3»)",
    "factory": "def env():\n    e = cart()\n    e.unwrapped.gravity = «9.8|3.7»\n    return e",
    "fixed player": "env = 'pure/simple_tag_v4'\nchasers = ta.iddpg(ta.groups(env)['adversary'])\n"
    "agent = ta.team(env, {'adversary': chasers, 'agent': lambda x: x[..., :5] * «0|1»})",
    "factory's global": "G = «9.8|3.7»\n"
    "def env():\n    e = cart()\n    setattr(e.unwrapped, 'gravity', G)\n    return e",
    "large map": "MAP = np.zeros((40, 40), int)\nMAP[«3|4», 0] = 1\n"
    "class Maze(gym.RewardWrapper):\n    def reward(self, r): return r + MAP[3, 0]\n"
    "env = lambda: Maze(cart())",
}
HARMLESS = {
    "comments": LOOP.format("«|    # more»") + USE_F,
    "layout": "agent = composed(before=lambda x: «x * 2|(\n    x  # doubled\n    * 2\n)»)",
    "beside a lambda": "agent, steps = composed(before=lambda x: x * 2), «4|400»",
    "annotations": "def f(x«|: torch.Tensor»):\n    «|'Doubles.'»\n    return x * 2\n" + USE_F,
    "steps in a closure": MAIN.format("cfg.by", "argparse.Namespace(by=2, steps=«4|400»)"),
    "steps in a dict": MAIN.format("cfg['by']", "{'by': 2, 'steps': «4|400»}"),
    "steps passed on": "ARGS = argparse.Namespace(by=2, steps=«4|400»)\ndef by(a): return a.by\n"
    "agent = composed(before=lambda x: x * by(ARGS))",
    "default": RECIPE.replace("= 4", "= «4|8»"),
    "steps in a dataclass": "agent = composed(Configured(Record(2, «4|400»)))",
    "steps in an object": "agent = composed(Configured(Plain(2, «4|400»)))",
    "unread arguments": "agent = composed(Configured(argparse.Namespace(steps=«4|400»)))",
    "steps as a key": MAIN.format("cfg.by * len(['steps'])", "Record(2, «4|400»)"),
    "counter": "env = lambda: Bonus(cart())\n«|env()»",
    "what a run changes": "env = Bonus(cart(), fading=0.5)\n«|env.reward(0)»",
}


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    yield
    sys.modules.pop("script", None)


def write(text, version):
    first, *rest = text.split("«")
    for piece in rest:
        versions, after = piece.split("»")
        first += versions.split("|")[version] + after
    Path("script.py").write_text(HEAD + first, "utf-8")
    linecache.clearcache()


def run_script(text, version):
    write(text, version)
    sys.modules.pop("script", None)
    importlib.invalidate_caches()
    script = importlib.import_module("script")
    return script.agent or ta.dqn(script.env, preset=False, hidden=(4,)), script.env


def train(agent, env):
    ta.train(agent, env, steps=3, out="run", **QUICK)


@pytest.mark.slow(but=["closure"])
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_noticed(name):
    train(*run_script(EDITS[name], 0))
    with pytest.raises(ta.InputError, match=r"code of the \w+ has changed"):
        ta.resume("run", *run_script(EDITS[name], 1), steps=4)
    assert ta.resume("run", *run_script(EDITS[name], 0), steps=4).steps == 4


@pytest.mark.slow(but=["comments", "what a run changes"])
@pytest.mark.filterwarnings("ignore:Playing their actions again")  # the bonus outlives `reset`
@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_edit_is_taken(name):
    train(*run_script(HARMLESS[name], 0))
    assert ta.resume("run", *run_script(HARMLESS[name], 1), steps=4).steps == 4


@pytest.mark.parametrize("matters", [True, False])
def test_a_run_notes_the_code_that_ran_though_its_file_was_edited_meanwhile(matters):
    text = f"«|\n\n# moved\n»def f(x):\n    return x «*|{'+' if matters else '*'}» 2\n{USE_F}"
    imported = run_script(text, 0)
    write(text, 1)
    train(*imported)
    if matters:
        with pytest.raises(ta.InputError, match="code of the agent has changed"):
            ta.resume("run", *run_script(text, 1))
    else:
        ta.resume("run", *run_script(text, 1))


@pytest.mark.slow
def test_a_new_process_finds_the_same_code():
    parts = ("closure", "partial", "wrapper's lambda")
    text = "\n".join(EDITS[name] for name in parts) + "\nSEEN = {'a', 'b', 'c'}\n"
    text += "def f(x): return ta.jit(times, 'eager')(x, len(SEEN))  # a name that loads lazily\n"
    text += "agent = composed(Scale(2), nn.ELU(2.0), before=f)"
    train(*run_script(text, 0))
    code = "import script, trl_agents as ta; ta.resume('run', script.agent, script.env)"
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "7"}, check=True
    )
