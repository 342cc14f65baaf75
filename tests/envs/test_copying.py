"""A copy of an environment keeps what the user changed in it."""

import gymnasium as gym
import pytest
import torch
from gymnasium import wrappers
from gymnasium.spaces import Box
from torchrl import envs as torchrl_envs

import trl_agents as ta

from helpers import collected
from toy_envs import Ramp

# Copies


def on_the_moon():
    env = gym.make("InvertedPendulum-v5")
    env.unwrapped.model.opt.gravity[2] = -1.62
    return env


def in_the_wind():
    env = gym.make("LunarLander-v3", continuous=True)
    env.unwrapped.gravity, env.unwrapped.enable_wind = -1.62, True
    return env


class Holder(gym.Env):
    """Has another environment inside it, without being a wrapper."""

    def __init__(self):
        self.parts = {"inner": on_the_moon()}
        self.observation_space = self.parts["inner"].observation_space
        self.action_space = self.parts["inner"].action_space

    def reset(self, *, seed=None, options=None):
        return self.parts["inner"].reset(seed=seed)

    def step(self, action):
        return self.parts["inner"].step(action)


@pytest.mark.slow(but=["in_the_wind-2"])
@pytest.mark.parametrize(
    ("make", "workers"),
    [
        (on_the_moon, 0),
        (on_the_moon, 2),
        (in_the_wind, 0),
        (in_the_wind, 2),
        (Holder, 0),
        (lambda: torchrl_envs.GymWrapper(on_the_moon()), 0),
    ],
)
def test_copies_of_an_instance_keep_its_changes(make, workers):
    pytest.importorskip("Box2D" if make is in_the_wind else "mujoco")
    used = make()
    used.reset()
    _, from_copies = collected(used, 12, "ddpg", envs=3, workers=workers)
    _, from_factory = collected(make, 12, "ddpg", envs=3)
    assert torch.equal(from_copies["next", "observation"], from_factory["next", "observation"])


def test_copies_of_a_team_keep_its_changes():
    spread = pytest.importorskip("mpe2.simple_spread_v4")

    def make():
        env = spread.parallel_env(continuous_actions=True)
        env.unwrapped.world.damping = 0.9
        return env

    rows = [collected(env, 8, "iddpg", envs=2)[1] for env in (make(), make)]
    assert torch.equal(*(x["next", "agent", "observation"] for x in rows))


def tied_to_the_original():
    inner = wrappers.TransformAction(Ramp(), lambda action: 0, Box(-1, 1, (1,)))
    return wrappers.TransformObservation(inner, lambda x: x + inner.unwrapped.count, None)


def test_a_copy_that_plays_differently_is_refused():
    with pytest.raises(ta.InputError, match=r"copy of this one plays differently.*function"):
        collected(tied_to_the_original(), 4, "ddpg", envs=2)


def test_a_change_inside_native_code_is_refused_and_its_absence_is_not():
    pytest.importorskip("Box2D")
    plain, heavy = gym.make("BipedalWalker-v3"), gym.make("BipedalWalker-v3")
    heavy.unwrapped.world.gravity = (0, -30)
    assert collected(plain, 4, "ddpg", envs=2)[0].steps == 4
    with pytest.raises(ta.InputError, match=r"copy of this one plays differently.*function"):
        collected(heavy, 4, "ddpg", envs=2)
