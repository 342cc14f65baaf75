"""What the particle tasks share: their spaces, their joint action, and each agent's accounts."""

import abc
from typing import NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from trl_agents import random
from trl_agents._envs.pure.env import Env
from trl_agents._envs.shipped.drawing import SHADE, Canvas
from trl_agents._envs.shipped.particle_physics import Bodies, Physics, of_others, offsets
from trl_agents._envs.teams import EPISODE_REWARD, Group, TeamSpaces
from trl_agents._settings.fields import checked
from trl_agents.random import Key

Observation = dict[str, dict[str, Tensor]]

_MOVES = 5  # stay, left, right, down, up


class ParticleState(NamedTuple):
    bodies: Bodies
    returns: Tensor  # each agent's, so far
    steps: Tensor


class Members(NamedTuple):
    """A group's number of agents, and how many numbers each of them observes."""

    size: int
    observed: int


class ParticleEnv(Env[ParticleState]):
    """All of a task's agents, as one environment that looks like a PettingZoo one in `TeamEnv`.

    The agents' rows in the state follow the order of the groups.
    """

    render_fps = 10

    def __init__(
        self,
        groups: dict[str, Members],
        physics: Physics,
        *,
        landmarks: int,
        landmark_range: float,
        max_cycles: int,
        continuous_actions: bool,
        terminate_on_success: bool,
    ) -> None:
        self._physics, self._landmarks, self._landmark_range = physics, landmarks, landmark_range
        self._sizes = [members.size for members in groups.values()]
        self._max_cycles: int = checked("max_cycles", max_cycles, int, low=1)
        self._continuous: bool = checked("continuous_actions", continuous_actions, bool)
        self._ends_on_success: bool = checked("terminate_on_success", terminate_on_success, bool)
        actions: Box | Discrete = Box(0, 1, (_MOVES,)) if self._continuous else Discrete(_MOVES)
        self.spaces = TeamSpaces.of(
            {
                name: Group.of(size, Box(-np.inf, np.inf, (observed,)), actions, masked=False)
                for name, (size, observed) in groups.items()
            }
        )
        self.observation_space, self.action_space = self.spaces.observation, self.spaces.action
        self.max_episode_steps = self._max_cycles

    def reset(self, key: Key) -> tuple[ParticleState, Observation]:
        agents = sum(self._sizes)
        places = random.uniform(key, (agents + self._landmarks, 2), -1.0, 1.0)
        positions, landmarks = places[:agents], self._landmark_range * places[agents:]
        bodies = Bodies(positions, torch.zeros_like(positions), landmarks)
        state = ParticleState(bodies, places.new_zeros(agents), torch.zeros_like(key))
        terminated = torch.zeros_like(key, dtype=torch.bool)
        return state, self._observation(state, state.returns, terminated)

    def step(
        self, state: ParticleState, action: Tensor, key: Key
    ) -> tuple[ParticleState, Observation, Tensor, Tensor]:
        bodies = self._physics.step(state.bodies, self._steering(action))
        rewards, succeeded = self._outcome(bodies)
        terminated = succeeded if self._ends_on_success else torch.zeros_like(succeeded)
        state = ParticleState(bodies, state.returns + rewards, state.steps + 1)
        return state, self._observation(state, rewards, terminated), rewards.mean(), terminated

    @abc.abstractmethod
    def _outcome(self, bodies: Bodies) -> tuple[Tensor, Tensor]:
        """Each agent's reward, and whether the task is solved."""

    @abc.abstractmethod
    def _extras(self, bodies: Bodies) -> list[Tensor]:
        """For each group, what its agents observe after their own velocity and all positions."""

    def _steering(self, action: Tensor) -> Tensor:
        moves = action.reshape(-1, _MOVES)
        if not self._continuous:
            chosen = moves.argmax(1, keepdim=True)
            moves = (chosen == torch.arange(_MOVES, device=action.device)).to(action.dtype)
        return moves[:, 2::2] - moves[:, 1::2]  # right less left, and up less down

    def _observation(
        self, state: ParticleState, rewards: Tensor, terminated: Tensor
    ) -> Observation:
        positions, velocities, landmarks = state.bodies
        to_landmarks = offsets(positions, landmarks).flatten(1)
        to_others = (of_others(positions) - positions[:, None]).flatten(1)
        done = terminated | (state.steps >= self._max_cycles)
        observation, start = {}, 0
        for name, extras in zip(self.spaces.groups, self._extras(state.bodies), strict=True):
            rows = slice(start, start := start + len(extras))
            seen = [part[rows] for part in (velocities, positions, to_landmarks, to_others)]
            observation[name] = {
                "observation": torch.cat([*seen, extras], 1),
                "reward": rewards[rows, None],
                EPISODE_REWARD: state.returns[rows, None],
                # Flags are floats, like every MultiBinary that is observed.
                "done": done.float().expand(len(extras), 1),
                "terminated": terminated.float().expand(len(extras), 1),
            }
        return observation


def arena(bodies: Bodies) -> Canvas:
    """The square that agents start in. Nothing keeps them there, so the view widens to follow."""
    canvas = Canvas((512, 512), width=2 * (max(1, float(bodies.positions.abs().max())) + 0.25))
    canvas.box((-1, -1), (1, 1), SHADE, rounding=0.05)
    return canvas
