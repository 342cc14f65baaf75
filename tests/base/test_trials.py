"""Each call of the user's code is a real one, or is marked and announced as a trial."""

import bdb
import sys

import gymnasium as gym
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn
from torchrl.modules import QValueActor
from torchrl.objectives import SoftUpdate

import trl_agents as ta

RUN = {"steps": 6, "warmup": 4, "batch_size": 3, "eval_every": 0, "progress": False}
ENDED = "trl-agents: That trial has ended."


def note(name):
    print("trial" if ta.is_trial() else name)


class Network(nn.Linear):
    def forward(self, x):
        note("network")
        return super().forward(x)


class Pure(ta.Env):
    observation_space, action_space = Box(-1, 1, (4,)), Discrete(2)

    def reset(self, key):
        note("reset")
        return torch.zeros(4), torch.zeros(4)

    def step(self, state, action, key):
        note("step")
        return state, state, 0.0, False


class Host(gym.Wrapper):
    def step(self, action):
        note("step")
        return super().step(action)


def stage(state, batch, key):
    note("stage")
    return state, batch


def agent_for(env, network=Network):
    policy = QValueActor(network(4, 2), in_keys=["observation"], action_space="categorical")
    loss = ta.losses.dqn_loss(policy)
    phases = [ta.Stage(stage), ta.Phase("loss", None, ta.optim.sgd())]
    parts = {"updater": SoftUpdate(loss, tau=0.1), "weights": "fresh", "phases": phases}
    return ta.compose(env=env, policy=policy, loss=loss, **parts)


def real_calls(lines):
    """Those outside the announcements. All others must know that they are trials."""
    real, inside = [], False
    for line in lines:
        if line.startswith("trl-agents: "):
            assert inside == (line == ENDED)
            inside = not inside
        else:
            assert inside == (line == "trial")
            real += [] if inside else [line]
    assert not inside
    return real


def lines_of(capsys, monkeypatch, work):
    capsys.readouterr()
    monkeypatch.setattr(sys, "stderr", output := sys.stdout)
    work()
    assert sys.stdout is output
    return capsys.readouterr().out.splitlines()


@pytest.mark.parametrize(
    "make", [Pure, lambda: Host(gym.make("CartPole-v1"))], ids=["pure", "host"]
)
def test_an_eager_run_makes_only_its_own_calls_unannounced(make, capsys, monkeypatch):
    agent = agent_for(env := make())
    lines = lines_of(
        capsys, monkeypatch, lambda: ta.train(agent, env, backend="eager", n_step=2, **RUN)
    )
    real = real_calls(lines)
    assert "trial" in lines
    assert (real.count("step"), real.count("stage")) == (6, 2)
    assert real.count("network") == 6 + 2 * 3  # online now, online next and target next
    assert real.count("reset") == (7 if make is Pure else 0)


@pytest.mark.slow
def test_a_traced_run_calls_the_user_only_in_trials(capsys, monkeypatch):
    agent = agent_for(env := Pure())
    settings = RUN | {"backend": "traced", "eval_every": 6, "eval_episodes": 1}
    env.max_episode_steps = 3
    lines = lines_of(capsys, monkeypatch, lambda: ta.train(agent, env, **settings))
    assert any("Tracing the step" in line for line in lines)
    assert real_calls(lines) == []


def test_composing_makes_only_trial_calls(capsys, monkeypatch):
    lines = lines_of(capsys, monkeypatch, lambda: agent_for(Pure()))
    assert ("trial" in lines, real_calls(lines)) == (True, [])


def test_trials_are_silent_unless_a_debugger_is_attached(capsys, monkeypatch):
    def train():
        ta.train(ta.dqn("CartPole-v1"), "CartPole-v1", backend="eager", **RUN)

    assert lines_of(capsys, monkeypatch, train) == []
    monkeypatch.setattr(sys, "gettrace", lambda: bdb.Bdb().trace_dispatch)
    lines = lines_of(capsys, monkeypatch, train)
    assert any("Trying the agent on blank data" in line for line in lines)
    assert lines[-1] == ENDED
