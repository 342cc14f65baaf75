"""Stacks of frames in replay, and real Atari games."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import FrameStackObservation, TransformObservation

import trl_agents as ta
from trl_agents._base.errors import Notice
from trl_agents._envs.batch import Seeds
from trl_agents._envs.source import source_of

from helpers import assert_same, last_checkpoint, small, stored
from toy_envs import Counter


class Film(gym.Env):
    """Each frame is filled with its step number, plus something for its episode."""

    observation_space, action_space = Box(0, 255, (3, 3), np.uint8), Discrete(2)

    def __init__(self, length=6, rewards=None):
        self.length, self.rewards = length, rewards or {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.first = self.number = int(self.np_random.integers(200))
        return np.full((3, 3), self.number, np.uint8), {}

    def step(self, action):
        self.number += 1
        steps = self.number - self.first
        frame = np.full((3, 3), self.number, np.uint8)
        return frame, self.rewards.get(steps, 0), False, steps == self.length, {}


def stacked(length=6):
    return FrameStackObservation(Film(length), 4)


def naive(length=6):
    """The same stacks, behind a wrapper that might change them, so they are stored whole."""
    return TransformObservation(stacked(length), lambda stack: stack, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("length", "settings"),
    [
        (6, {}),
        (1, {"envs": 3}),
        (6, {"envs": 3, "seeds": 2, "n_step": 3}),
        (50, {"envs": 20, "prioritized": True}),
    ],
)
def test_every_sample_equals_a_naive_buffers(length, settings):
    assert source_of(stacked).spaces.stacked
    assert not source_of(naive).spaces.stacked
    settings = {"steps": 140, "buffer_size": 20, "warmup": 0, "backend": "traced"} | settings
    once, whole = (
        ta.train(small("dqn", make), make, env_kwargs={"length": length}, **settings)
        for make in (stacked, naive)
    )
    assert_same(once.state, whole.state)  # so every batch along the way was the same
    assert_same(once.replay.sample(200), whole.replay.sample(200))
    assert_same(once.replay[:], whole.replay[:])


@pytest.mark.slow
def test_frames_are_stored_once_and_come_back_in_a_resume(tmp_path):
    agent, settings = small("dqn", stacked), {"buffer_size": 20, "warmup": 0, "eval_every": 0}
    for name, steps in (("whole", 90), ("parts", 45)):
        ta.train(agent, stacked, steps=steps, out=tmp_path / name, backend="traced", **settings)
    run = ta.resume(tmp_path / "parts", agent, stacked, steps=90)
    whole, parts = (last_checkpoint(tmp_path / name) for name in ("whole", "parts"))
    assert whole.read_bytes() == parts.read_bytes()
    assert len(run.checkpoint.tensors["memory"]["frames"]["0"]) <= 20 + 20 // 6 + 6
    with pytest.raises(ta.InputError, match="must stack frames as it did"):
        ta.resume(tmp_path / "parts", agent, naive, steps=100, changed_code=True)


def test_a_whole_game_is_reported_unclipped():
    def three_lives():
        return Film(length=6, rewards={2: 7, 4: 7, 6: 7})

    agent = small("dqn", three_lives)
    run = ta.train(agent, three_lives, steps=12, clip_rewards=True, backend="eager")
    assert stored(run)["next", "reward"].flatten().tolist() == [0, 1] * 6
    assert run.metrics[-1]["return"] == ta.evaluate(agent, run.state, three_lives).mean() == 21


def test_losing_a_life_ends_no_episode_and_four_frames_make_a_step():
    pytest.importorskip("ale_py")
    env = source_of("ALE/Breakout-v5").make()
    env.reset(seed=0)
    ale, lives = env.unwrapped.ale, set()
    while True:
        before = ale.getEpisodeFrameNumber()
        if env.step(1)[2]:  # serves, and stands still
            break
        assert ale.getEpisodeFrameNumber() - before == 4
        lives.add(ale.lives())
    assert lives == {5, 4, 3, 2, 1}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "more"), [("dqn", "--warmup 8 --batch-size 2"), ("a2c", "")])
def test_pong_trains_and_resumes_with_its_preset(cli, name, more):
    pytest.importorskip("ale_py")
    short = f"--steps 20 --envs 2 --backend eager --eval-every 0 {more}"
    assert cli(f"train {name} ALE/Pong-v5 {short} --out run")[0] == 0
    run = ta.resume("run", steps=30)
    shapes = {tuple(weight.shape) for weight in run.state["params"].values()}
    assert shapes >= {(32, 4, 8, 8), (64, 32, 4, 4), (64, 64, 3, 3), (512, 3136)}
    assert run.state["counters", "updates"] >= 2
    if name == "dqn":
        rows = stored(run)
        assert (rows["observation"].shape[1:], rows["observation"].dtype) == (
            (4, 84, 84),
            torch.uint8,
        )
        assert torch.equal(rows["observation"][:, 1:], rows["next", "observation"][:, :-1])
        assert len(run.checkpoint.tensors["memory"]["frames"]["0"]) == 30 + 2


def ale_vector(**changes):
    gym.register_envs(pytest.importorskip("ale_py"))
    options = {"reward_clipping": False, "max_num_frames_per_episode": 60, "num_threads": 2}
    return gym.make_vec("ALE/Pong-v5", 2, **options | changes)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ales_vector_environment_trains_on_what_it_plays(mode, tmp_path):
    def make():
        return ale_vector(autoreset_mode=mode)

    agent, settings = small("dqn", make), {"warmup": 36, "batch_size": 2, "buffer_size": 50}
    settings |= {"eval_every": 40, "eval_episodes": 2, "backend": "eager", "out": tmp_path}
    run = ta.train(agent, make, steps=40, **settings)
    assert run.metrics[-1]["updates"] >= 4
    assert run.metrics[-1]["eval_return"] == 0

    # Each one's first episode, played again by hand
    rows, env = stored(run)[:32].reshape(-1, 2), make()
    observation, _ = env.reset(seed=Seeds((0,), 2)(0, 0))
    playing = np.ones(2, bool)
    for row in rows:
        assert np.array_equal(row["observation"][playing], observation[playing])
        observation, _, _, truncated, info = env.step(row["action"].numpy())
        last = np.where(
            truncated[:, None, None, None], info.get("final_obs", observation), observation
        )
        assert np.array_equal(row["next", "observation"][playing], last[playing])
        assert np.array_equal(row["next", "truncated"][playing, 0], truncated[playing])
        playing &= ~truncated
    assert not playing.any()
    with pytest.warns(Notice, match="start a new episode"):
        assert ta.resume(tmp_path, agent, make, steps=44).steps >= 44


def test_ales_clipped_rewards_and_its_partial_steps_are_refused():
    agent = small("dqn", ale_vector)
    with pytest.raises(ta.InputError, match="wouldn't be the game's scores"):
        ta.train(
            agent,
            lambda: ale_vector(reward_clipping=True),
            steps=2,
            buffer_size=4,
            batch_size=2,
            backend="eager",
        )
    with pytest.raises(ta.InputError, match="Leave batch_size out"):
        ta.train(agent, lambda: ale_vector(batch_size=1))


def test_frames_that_change_after_they_were_stacked_are_refused():
    def env():
        return FrameStackObservation(Counter(9), 4)

    with pytest.raises(ta.RunError, match="reuses one array"):
        ta.train(small("dqn", env), env, steps=5, backend="eager")
