"""MountainCar-v0 and MountainCarContinuous-v0: rock a weak car out of a valley."""

import itertools
import math

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from trl_agents import random
from trl_agents._envs.pure.env import Env, Frame
from trl_agents._envs.shipped.drawing import BLUE, GREEN, GREY, INK, SHADE, Canvas, Point, moved
from trl_agents._settings.fields import checked
from trl_agents.random import Key

_LEFT_WALL, _RIGHT_END, _MAX_SPEED = -1.2, 0.6, 0.07
_DRAWN_HILL_HEIGHT = 0.35


class _Valley(Env[Tensor]):
    """The state is the observation: the car's position and velocity."""

    render_fps = 30
    hyper = {"gravity": 0.0025}

    def __init__(self, goal_position: float, goal_velocity: float) -> None:
        self._goal_position = goal_position
        self._goal_velocity: float = checked("goal_velocity", goal_velocity)
        self.observation_space = Box(
            np.array([_LEFT_WALL, -_MAX_SPEED], np.float32),
            np.array([_RIGHT_END, _MAX_SPEED], np.float32),
        )

    def reset(self, key: Key) -> tuple[Tensor, Tensor]:
        position = random.uniform(key, (), -0.6, -0.4)
        state = torch.stack([position, torch.zeros_like(position)])
        return state, state

    def render(self, state: Tensor) -> Frame:
        canvas = Canvas((600, 400), width=2.1, centre=(-0.3, 0.08))
        road = [_on_road(x) for x in np.linspace(-1.4, 0.8, 111).tolist()]
        canvas.polygon([*road, (0.8, -1), (-1.4, -1)], SHADE)
        for start, end in itertools.pairwise(road):
            canvas.line(start, end, 0.008, GREY)
        x, y = _on_road(self._goal_position)
        canvas.polygon([(x, y + 0.2), (x + 0.11, y + 0.16), (x, y + 0.12)], GREEN)
        canvas.line((x, y), (x, y + 0.2), 0.008, INK)
        _draw_car(canvas, float(state[0]))
        return canvas.frame()

    def _drive(self, state: Tensor, thrust: Tensor) -> tuple[Tensor, Tensor]:
        """The next state, and whether the car has arrived."""
        position, velocity = state.unbind()
        velocity = velocity + (thrust - self.hyper["gravity"] * (3 * position).cos())
        velocity = velocity.clamp(-_MAX_SPEED, _MAX_SPEED)
        position = (position + velocity).clamp(_LEFT_WALL, _RIGHT_END)
        velocity = torch.where(position <= _LEFT_WALL, velocity.clamp(min=0), velocity)
        arrived = (position >= self._goal_position) & (velocity >= self._goal_velocity)
        return torch.stack([position, velocity]), arrived


class MountainCar(_Valley):
    """Push left, coast or push right. Every step costs 1.

    Args:
        goal_velocity: The least velocity at which reaching the flag counts.
    """

    max_episode_steps = 200
    hyper = {"force": 0.001}

    def __init__(self, *, goal_velocity: float = 0) -> None:
        super().__init__(0.5, goal_velocity)
        self.action_space = Discrete(3)

    def step(
        self, state: Tensor, action: Tensor, key: Key
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        state, arrived = self._drive(state, self.hyper["force"] * (action.to(state.dtype) - 1))
        return state, state, state.new_full((), -1), arrived


class MountainCarContinuous(_Valley):
    """Push with any strength, at a cost. Arriving pays 100.

    Args:
        goal_velocity: The least velocity at which reaching the flag counts.
    """

    max_episode_steps = 999
    hyper = {"power": 0.0015}

    def __init__(self, *, goal_velocity: float = 0) -> None:
        super().__init__(0.45, goal_velocity)
        self.action_space = Box(-1, 1, (1,))

    def step(
        self, state: Tensor, action: Tensor, key: Key
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        throttle = action[0]
        state, arrived = self._drive(state, self.hyper["power"] * throttle)
        return state, state, 100 * arrived.to(state.dtype) - 0.1 * throttle * throttle, arrived


def _on_road(position: float) -> Point:
    return position, _DRAWN_HILL_HEIGHT * math.sin(3 * position)


def _draw_car(canvas: Canvas, position: float) -> None:
    pitch = math.atan(3 * _DRAWN_HILL_HEIGHT * math.cos(3 * position))

    def at(ahead: float, above: float) -> Point:
        return moved(moved(_on_road(position), pitch, above), pitch - math.pi / 2, ahead)

    canvas.line(at(-0.055, 0.055), at(0.055, 0.055), 0.05, BLUE)
    canvas.line(at(-0.03, 0.085), at(0.01, 0.085), 0.05, BLUE)
    for axle in (-0.045, 0.045):
        canvas.hinge(at(axle, 0.026), 0.022)
