"""Recording an episode."""

import gymnasium as gym
import numpy as np
import pytest

import trl_agents as ta
from trl_agents._envs.batch import Seeds

from helpers import KEY, observe, small

SHORT = "--steps 40 --warmup 100 --backend eager --eval-every 0 --log-every 10"


@pytest.mark.slow(but=["film.mp4"])
@pytest.mark.parametrize("name", ["film.gif", "film.mp4"])
def test_a_video_shows_the_first_episode(cli, monkeypatch, name):
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    monkeypatch.delenv("DISPLAY", raising=False)
    cli(f"train dqn CartPole-v1 {SHORT} --seeds 2 --out run")
    assert cli(f"eval run --member 1 --episodes 2 --video {name}")[0] == 0

    env = gym.make("CartPole-v1", render_mode="rgb_array")
    policy = ta.load_agent("run").policy(ta.load("run")[1])
    seen, _ = env.reset(seed=Seeds((0,), 1, "evaluate")(0, 0))
    expected, over = [env.render()], False
    while not over:
        seen, _, over, *_ = env.step(policy(observe(seen.tolist()))["action"].item())
        expected.append(env.render())
    facts, *frames = ffmpeg.read_frames(name)
    assert (facts["size"], facts["fps"], len(frames)) == ((600, 400), 50, len(expected))
    last = np.frombuffer(frames[-1], np.uint8).reshape(400, 600, 3).astype(float)
    assert np.abs(last - expected[-1]).mean() < np.abs(last - expected[0]).mean()


def test_what_cannot_be_filmed_is_refused(tmp_path):
    agent = small("dqn")
    for env, name, words in (
        ("CartPole-v1", "film.avi", ".gif or .mp4"),
        (gym.make("CartPole-v1"), "film.gif", "render_mode"),
    ):
        with pytest.raises(ta.InputError, match=words):
            ta.evaluate(agent, agent.init(KEY), env, video=tmp_path / name)
    assert not list(tmp_path.iterdir())
