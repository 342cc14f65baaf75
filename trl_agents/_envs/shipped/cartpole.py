"""CartPole-v1: keep a pole upright by pushing its cart left or right."""

import math

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from trl_agents import random
from trl_agents._envs.pure.env import Env, Frame
from trl_agents._envs.shipped.drawing import BLUE, GREY, INK, ORANGE, RED, SHADE, Canvas, moved
from trl_agents._settings.fields import checked
from trl_agents.random import Key

_SECONDS_PER_STEP = 0.02
_TRACK_END, _MAX_TILT = 2.4, math.radians(12)


class CartPole(Env[Tensor]):
    """The state is the observation: the cart's position and velocity, the pole's tilt and spin.

    Args:
        sutton_barto_reward: Pay -1 for failing and 0 otherwise, instead of 1 for every step.
    """

    max_episode_steps = 500
    render_fps = 50
    # By Gymnasium's names. The length is half the pole's.
    hyper = {"gravity": 9.8, "masscart": 1.0, "masspole": 0.1, "length": 0.5, "force_mag": 10.0}

    def __init__(self, *, sutton_barto_reward: bool = False) -> None:
        self._penalises_failure: bool = checked("sutton_barto_reward", sutton_barto_reward, bool)
        high = np.array([2 * _TRACK_END, np.inf, 2 * _MAX_TILT, np.inf], np.float32)
        self.observation_space, self.action_space = Box(-high, high), Discrete(2)

    def reset(self, key: Key) -> tuple[Tensor, Tensor]:
        state = random.uniform(key, (4,), -0.05, 0.05)
        return state, state

    def step(
        self, state: Tensor, action: Tensor, key: Key
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        position, velocity, tilt, spin = state.unbind()
        sin, cos = tilt.sin(), tilt.cos()
        hyper = self.hyper
        mass = hyper["masscart"] + hyper["masspole"]
        # How far the cart gives way as the pole turns a radian.
        recoil = hyper["masspole"] * hyper["length"] / mass
        push = torch.where(action == 1, 1.0, -1.0) * (hyper["force_mag"] / mass)
        drive = push + recoil * spin * spin * sin
        effective_length = 4 / 3 * hyper["length"] - recoil * cos * cos
        spin_up = (hyper["gravity"] * sin - drive * cos) / effective_length
        acceleration = drive - recoil * spin_up * cos

        position, tilt = position + _SECONDS_PER_STEP * velocity, tilt + _SECONDS_PER_STEP * spin
        velocity = velocity + _SECONDS_PER_STEP * acceleration
        spin = spin + _SECONDS_PER_STEP * spin_up
        failed = (position.abs() > _TRACK_END) | (tilt.abs() > _MAX_TILT)
        reward = torch.where(failed, -1.0, 0.0) if self._penalises_failure else tilt.new_ones(())
        state = torch.stack([position, velocity, tilt, spin])
        return state, state, reward, failed

    def render(self, state: Tensor) -> Frame:
        position, _, tilt, _ = state.tolist()
        canvas = Canvas((600, 400), width=5.6, centre=(0, 0.8))
        canvas.box((-3, -2), (3, 0), SHADE)
        canvas.line((-3, 0), (3, 0), 0.02, GREY)
        for end in (-_TRACK_END, _TRACK_END):
            canvas.polygon([(end, -0.04), (end - 0.08, -0.2), (end + 0.08, -0.2)], RED)
        canvas.box((position - 0.32, 0.1), (position + 0.32, 0.38), BLUE, rounding=0.06)
        for axle in (position - 0.19, position + 0.19):
            canvas.hinge((axle, 0.09), 0.08)
        pivot = position, 0.38
        canvas.line(pivot, moved(pivot, -tilt, 2 * float(self.hyper["length"])), 0.08, ORANGE)
        canvas.disc(pivot, 0.055, INK)
        return canvas.frame()
