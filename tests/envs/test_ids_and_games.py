"""Ids as people write them, and the games behind some of them."""

import sys
import tomllib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image

import trl_agents as ta

BRIEF = "--steps 4 --hidden 4 --buffer-size 16 --eval-every 0 --backend eager --out run"


def stored_settings():
    return tomllib.loads(Path("run/config.toml").read_text())


@pytest.mark.parametrize("env", ["CartPole", "gymnasium.envs:CartPole"])
def test_an_id_without_a_version_gets_the_preset_of_the_latest(cli, env):
    assert cli(f"train dqn {env} {BRIEF}")[0] == 0
    assert stored_settings()["n_step"] == 10


@pytest.mark.slow
def test_an_older_atari_id_gets_the_preprocessing_and_the_preset(cli):
    pytest.importorskip("ale_py")
    assert cli(f"train dqn Pong-v4 {BRIEF}")[0] == 0
    assert stored_settings()["clip_rewards"]
    assert ta.resume("run").replay[:1]["observation"].shape == (1, 4, 84, 84)


@pytest.mark.parametrize(
    ("module", "env", "extra"),
    [
        ("ale_py", "Pong-v4", "atari"),
        ("minatar", "MinAtar/Breakout-v1", "minatar"),
        ("jax", "gymnax/Breakout-MinAtar", "gymnax"),
        ("gymnax", "gymnax/Breakout-MinAtar", "gymnax"),
    ],
)
def test_a_game_names_its_missing_extra(cli, monkeypatch, module, env, extra):
    monkeypatch.setitem(sys.modules, module, None)
    for name in [name for name in gym.registry if name.startswith(("Pong-", "MinAtar/"))]:
        monkeypatch.delitem(gym.registry, name)
    status, _, errors = cli(f"train dqn {env} {BRIEF}")
    assert status == 2
    assert f'pip install ".[{extra}]"' in errors


def test_minatar_trains_and_resumes_exactly(tmp_path):
    pytest.importorskip("minatar")
    env = "MinAtar/Breakout-v1"
    agent = ta.dqn(env, hidden=(4,))
    settings = {"envs": 8, "warmup": 220, "batch_size": 4, "buffer_size": 256, "eval_every": 0}
    # Actions mostly stick, so a game shows it if the last one's action outlives the reset.
    settings |= {"env_kwargs": {"sticky_action_prob": 0.8}, "backend": "eager"}
    whole = ta.train(agent, env, steps=240, **settings)
    ta.train(agent, env, steps=160, out=tmp_path, **settings)
    rows, expected = ta.resume(tmp_path, steps=240).replay[:240], whole.replay[:240]
    assert whole.metrics[-1]["updates"] > 0
    assert (rows == expected).exclude("index").all()
    assert rows["observation"].dtype == torch.uint8


class Painted(gym.Wrapper):
    """Draws with numbers from 0 to 1, as MinAtar does."""

    render_mode = "rgb_array"

    def render(self):
        return np.full((8, 8, 3), (1.0, 0.0, 0.0))


def test_a_video_of_frames_from_0_to_1_has_their_colours(tmp_path):
    env = Painted(gym.make("CartPole-v1"))
    agent = ta.dqn(env, hidden=(4,))
    ta.evaluate(agent, agent.init(ta.random.key(0)), env, 1, max_steps=2, video=tmp_path / "a.gif")
    with Image.open(tmp_path / "a.gif") as video:
        assert video.convert("RGB").getpixel((0, 0)) == (255, 0, 0)


class Diary(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.calls = []

    def reset(self, *, seed=None, options=None):
        self.calls.append(("reset", seed, self.env.reset(seed=seed)[0]))
        return self.calls[-1][2], {}

    def step(self, action):
        result = self.env.step(action)
        self.calls.append(("step", action, result[0]))
        return result


@pytest.mark.slow(but=["Breakout"])
@pytest.mark.parametrize("game", ["Breakout", "Seaquest"])
def test_an_atari_episode_is_that_of_its_seed(game):
    pytest.importorskip("ale_py")

    def make():
        return gym.make(f"ALE/{game}-v5", obs_type="ram", max_episode_steps=25)

    env = Diary(make())
    ta.train(ta.dqn(env, preset=False, hidden=(4,)), env, steps=100, warmup=200, backend="eager")

    stock = make()
    assert [call[0] for call in env.calls].count("reset") == 5
    for method, given, observation in env.calls:
        expected = stock.reset(seed=given) if method == "reset" else stock.step(given)
        np.testing.assert_array_equal(observation, expected[0])
