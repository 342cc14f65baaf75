"""Exported policies, run by onnxruntime and by torch alone."""

import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from tensordict import TensorDict

import trl_agents as ta

from helpers import KEY, quick, small, stored
from toy_envs import Masked, Matching

onnxruntime = pytest.importorskip("onnxruntime")


def far_from_zero():
    env = gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(-10), np.float32(30))
    return gym.wrappers.TransformObservation(env, lambda x: 1000 + 50 * x, Box(-1e4, 1e4, (3,)))


CASES = {
    "discrete": ("a2c", lambda: Matching(Discrete(9, start=2), abs, Discrete(3, start=-1)), {}),
    "masked": ("dqn", Masked, {"dueling": True}),
    "normalised": ("ddpg", far_from_zero, {"normalize": True, "exploit": "target"}),
    "stochastic": ("sac", far_from_zero, {"normalize": True}),
    "pixels": (
        "ddpg",
        lambda: Matching(Box(0, 255, (40, 40, 3), np.uint8), np.sum, Box(-1, 3)),
        {},
    ),
}


def run_onnx(path, batch):
    session = onnxruntime.InferenceSession(path)
    inputs = {x.name: batch[tuple(x.name.split("."))].numpy() for x in session.get_inputs()}
    return dict(
        zip((x.name for x in session.get_outputs()), session.run(None, inputs), strict=True)
    )


@pytest.mark.slow(but=["masked"])
@pytest.mark.parametrize("case", CASES)
def test_onnxruntime_gives_the_librarys_actions(case, tmp_path):
    name, env, settings = CASES[case]
    agent = small(name, env, **settings)
    run = ta.train(agent, env, steps=24, backend="eager", **quick(name))
    seen = stored(run) if run.replay else TensorDict(observation=torch.arange(2, 11), batch_size=9)
    ta.export(agent, run.state, tmp_path / "policy.onnx")
    expected = agent.act(run.state, seen.exclude("action"), KEY, explore=False)[1]["action"]
    assert len(expected.unique()) > 1
    for rows in (1, len(seen)):
        found = run_onnx(tmp_path / "policy.onnx", seen[:rows])["action"]
        torch.testing.assert_close(torch.tensor(found), expected[:rows])


@pytest.mark.slow
def test_a_team_gives_an_action_for_each_group_that_learns(tmp_path):
    pytest.importorskip("mpe2")
    agent = ta.bicnet("mpe2:simple_tag_v4", hidden=(8,), random_groups=["agent"])
    state, done = agent.init(KEY), (torch.rand(5, 3, 1) < 0.3).float()
    predators = {"observation": torch.randn(5, 3, 16), "done": done}
    seen = TensorDict(
        adversary=predators, agent={"observation": torch.zeros(5, 1, 14)}, batch_size=5
    )
    ta.export(agent, state, tmp_path / "team.onnx")
    ((name, found),) = run_onnx(tmp_path / "team.onnx", seen).items()
    assert name == "adversary.action"
    expected = agent.policy(state)(seen)["adversary", "action"]
    torch.testing.assert_close(torch.tensor(found), expected)


@pytest.mark.slow
def test_a_member_runs_as_pt2_without_this_package(cli):
    short = "--steps 30 --warmup 10 --backend eager --eval-every 0 --normalize"
    cli(f"train ddpg Pendulum-v1 {short} --seeds 2 --out run")
    for mistake, words in (("", "--member"), ("--member 2", "no member 2")):
        status, _, errors = cli(f"export run {mistake} --out p.pt2")
        assert (status, words in errors) == (2, True)
    assert ".onnx or .pt2" in cli("export run --member 1 --out p.pt")[2]
    assert cli("export run --member 1 --out p.pt2")[0] == 0
    script = (
        "import sys, torch\n"
        "sys.modules.update(trl_agents=None, tensordict=None, torchrl=None)\n"
        "policy = torch.export.load('p.pt2').module()\n"
        "print(*torch.cat([policy(rows) for rows in torch.eye(4, 3).split(3)]).flatten().tolist())"
    )
    found = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    expected = ta.load_agent("run").policy(ta.load("run")[1])(torch.eye(4, 3))
    assert list(map(float, found)) == pytest.approx(expected.flatten().tolist(), abs=1e-5)


@pytest.mark.slow
def test_whole_actions_are_rounded_and_a_diverged_policy_is_refused(tmp_path):
    agent = small("ddpg", Matching(Box(0, 1, (2,)), np.sum, Box(0, 5, (1,), np.int64)))
    state, seen = agent.init(KEY), torch.rand(4, 2)
    ta.export(agent, state, tmp_path / "p.pt2")
    found = torch.export.load(tmp_path / "p.pt2").module()(seen)
    torch.testing.assert_close(found, agent.policy(state)(seen).round().long())
    state["params"] *= torch.nan
    with pytest.raises(ta.InputError, match="diverged"):
        ta.export(agent, state, tmp_path / "p.pt2")
