"""Pendulum-v1: swing a rod upright with a weak motor, and hold it there."""

import math

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from trl_agents import random
from trl_agents._envs.pure.env import Env, Frame
from trl_agents._envs.shipped.drawing import BLUE, GREEN, PAPER, SHADE, Canvas, moved
from trl_agents._settings.fields import checked
from trl_agents.random import Key

_SECONDS_PER_STEP, _MAX_SPIN, _MAX_TORQUE = 0.05, 8.0, 2.0


class Pendulum(Env[Tensor]):
    """The state is the rod's angle from upright, and its spin.

    Args:
        g: The acceleration of gravity.
    """

    max_episode_steps = 200
    render_fps = 30
    hyper = {"g": 10.0, "m": 1.0, "l": 1.0}  # gravity, and the rod's mass and length

    def __init__(self, *, g: float | None = None) -> None:
        if g is not None:
            self.hyper["g"] = checked("g", g)
        high = np.array([1, 1, _MAX_SPIN], np.float32)
        self.observation_space = Box(-high, high)
        self.action_space = Box(-_MAX_TORQUE, _MAX_TORQUE, (1,))

    def reset(self, key: Key) -> tuple[Tensor, Tensor]:
        half_turns, spin = random.uniform(key, (2,), -1.0, 1.0).unbind()
        return _state_and_observation(math.pi * half_turns, spin)

    def step(
        self, state: Tensor, action: Tensor, key: Key
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        angle, spin, torque = wrapped(state[0]), state[1], action[0]
        reward = -0.001 * torque * torque - 0.1 * spin * spin - angle * angle
        gravity, mass, length = (self.hyper[name] for name in "gml")
        torque = torque + gravity * mass * length / 2 * angle.sin()
        spin = spin + torque * (3 * _SECONDS_PER_STEP / (mass * length * length))
        spin = spin.clamp(-_MAX_SPIN, _MAX_SPIN)
        state, observation = _state_and_observation(angle + _SECONDS_PER_STEP * spin, spin)
        return state, observation, reward, torch.zeros_like(reward, dtype=torch.bool)

    def render(self, state: Tensor) -> Frame:
        canvas = Canvas((480, 480), width=2.7)
        canvas.disc((0, 0), 1.01, SHADE)
        canvas.disc((0, 0), 0.99, PAPER)
        canvas.polygon([(0, 1.1), (-0.07, 1.23), (0.07, 1.23)], GREEN)
        canvas.line((0, 0), moved((0, 0), float(state[0]), 1), 0.13, BLUE)
        canvas.hinge((0, 0), 0.09)
        return canvas.frame()


def _state_and_observation(angle: Tensor, spin: Tensor) -> tuple[Tensor, Tensor]:
    return torch.stack([angle, spin]), torch.stack([angle.cos(), angle.sin(), spin])


def wrapped(angle: Tensor) -> Tensor:
    """The same direction, from -pi to pi, where float32 is precise however often a joint turns.

    Unlike `%`, this doesn't round an angle in that range.
    """
    return angle - math.tau * (angle / math.tau).round()
