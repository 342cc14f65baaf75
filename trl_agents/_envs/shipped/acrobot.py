"""Acrobot-v1: swing the tip of a two-link arm above a line, with a motor only at the elbow."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from trl_agents import random
from trl_agents._envs.pure.env import Env, Frame
from trl_agents._envs.shipped.drawing import BLUE, GREEN, ORANGE, Canvas, moved
from trl_agents._envs.shipped.pendulum import wrapped
from trl_agents.random import Key

Rates = Callable[[Sequence[Tensor]], list[Tensor]]

_SECONDS_PER_STEP, _GOAL_HEIGHT = 0.2, 1.0
_MAX_SHOULDER_SPIN, _MAX_ELBOW_SPIN = 4 * math.pi, 9 * math.pi


class Acrobot(Env[Tensor]):
    """The state is the shoulder's angle from hanging, the elbow's from straight, and both spins."""

    max_episode_steps = 500
    render_fps = 15
    # Each link has unit length, and the inertia `link_moi` about its middle.
    hyper = {"gravity": 9.8, "link_mass_1": 1.0, "link_mass_2": 1.0, "link_moi": 1.0}

    def __init__(self) -> None:
        high = np.array([1, 1, 1, 1, _MAX_SHOULDER_SPIN, _MAX_ELBOW_SPIN], np.float32)
        self.observation_space, self.action_space = Box(-high, high), Discrete(3)

    def reset(self, key: Key) -> tuple[Tensor, Tensor]:
        state = random.uniform(key, (4,), -0.1, 0.1)
        return state, _observation(*state.unbind())

    def step(
        self, state: Tensor, action: Tensor, key: Key
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        torque = action.to(state.dtype) - 1
        shoulder, elbow, shoulder_spin, elbow_spin = _runge_kutta(
            state.unbind(), _rates(self.hyper, torque)
        )
        shoulder, elbow = wrapped(shoulder), wrapped(elbow)
        joints = (
            shoulder,
            elbow,
            shoulder_spin.clamp(-_MAX_SHOULDER_SPIN, _MAX_SHOULDER_SPIN),
            elbow_spin.clamp(-_MAX_ELBOW_SPIN, _MAX_ELBOW_SPIN),
        )
        reached = shoulder.cos() + (shoulder + elbow).cos() < -_GOAL_HEIGHT
        return torch.stack(joints), _observation(*joints), reached.float() - 1, reached

    def render(self, state: Tensor) -> Frame:
        shoulder, elbow, _, _ = state.tolist()
        canvas = Canvas((480, 480), width=4.6)
        for dash in range(-8, 9):
            left, right = dash / 4 - 0.06, dash / 4 + 0.06
            canvas.line((left, _GOAL_HEIGHT), (right, _GOAL_HEIGHT), 0.03, GREEN)
        middle = moved((0, 0), math.pi + shoulder, 1)
        canvas.line((0, 0), middle, 0.16, BLUE)
        canvas.line(middle, moved(middle, math.pi + shoulder + elbow, 1), 0.16, ORANGE)
        canvas.hinge((0, 0), 0.12)
        canvas.hinge(middle, 0.12)
        return canvas.frame()


def _observation(shoulder: Tensor, elbow: Tensor, *spins: Tensor) -> Tensor:
    return torch.stack([shoulder.cos(), shoulder.sin(), elbow.cos(), elbow.sin(), *spins])


def _runge_kutta(start: Sequence[Tensor], rates_at: Rates) -> list[Tensor]:
    """The state a step later, by the classic method of fourth order."""

    def after(seconds: float, rates: Sequence[Tensor]) -> list[Tensor]:
        return [value + seconds * rate for value, rate in zip(start, rates, strict=True)]

    stages = [rates_at(start)]
    for fraction in (0.5, 0.5, 1):
        stages.append(rates_at(after(fraction * _SECONDS_PER_STEP, stages[-1])))
    weighted = [
        first + 2 * (second + third) + last
        for first, second, third, last in zip(*stages, strict=True)
    ]
    return after(_SECONDS_PER_STEP / 6, weighted)


def _rates(hyper: Mapping[str, Tensor], torque: Tensor) -> Rates:
    """How fast a state changes: inertia @ accelerations = torques, solved by Cramer's rule."""
    arm, forearm, gravity = hyper["link_mass_1"], hyper["link_mass_2"], hyper["gravity"]
    forearm_inertia = hyper["link_moi"] + forearm / 4  # about its joint
    fixed_inertia = hyper["link_moi"] + arm / 4 + forearm + forearm_inertia

    def rates(state: Sequence[Tensor]) -> list[Tensor]:
        shoulder, elbow, shoulder_spin, elbow_spin = state
        straightness, lever = forearm * elbow.cos(), 0.5 * forearm * elbow.sin()
        arm_inertia = fixed_inertia + straightness
        shared_inertia = forearm_inertia + 0.5 * straightness

        forearm_weight = 0.5 * forearm * gravity * (shoulder + elbow).sin()
        arm_weight = (0.5 * arm + forearm) * gravity * shoulder.sin() + forearm_weight
        on_shoulder = lever * elbow_spin * (elbow_spin + 2 * shoulder_spin) - arm_weight
        on_elbow = torque - lever * shoulder_spin * shoulder_spin - forearm_weight

        determinant = forearm_inertia * arm_inertia - shared_inertia * shared_inertia
        return [
            shoulder_spin,
            elbow_spin,
            (forearm_inertia * on_shoulder - shared_inertia * on_elbow) / determinant,
            (arm_inertia * on_elbow - shared_inertia * on_shoulder) / determinant,
        ]

    return rates
