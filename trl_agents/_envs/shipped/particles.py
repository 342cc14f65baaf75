"""simple_spread_v4 and simple_tag_v4: agents are discs that steer themselves on a plane."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor
from torch.nn.functional import softplus

from trl_agents import random
from trl_agents._envs.pure.env import Env, Frame
from trl_agents._envs.shipped.drawing import BLUE, GREEN, GREY, INK, PAPER, RED, SHADE, Canvas
from trl_agents._envs.teams import EPISODE_REWARD, Group, TeamSpaces
from trl_agents._settings.fields import checked
from trl_agents._settings.limits import ENTITIES
from trl_agents.random import Key

Observation = dict[str, dict[str, Tensor]]

_SECONDS_PER_STEP, _VELOCITY_KEPT = 0.1, 0.75
_STIFFNESS, _CONTACT_SOFTNESS = 100.0, 0.001
_TINY = 1e-12
_MOVES = 5  # stay, left, right, down, up


class Bodies(NamedTuple):
    """Each has a row of x and y for every agent, or for every landmark."""

    positions: Tensor
    velocities: Tensor
    landmarks: Tensor


class AgentKind(NamedTuple):
    radius: float
    thrust: float
    max_speed: float = float("inf")


class Physics:
    """Agents have unit mass, and bounce off what they touch: landmarks too, if those have radii."""

    def __init__(self, agents: Sequence[AgentKind], obstacle_radii: Sequence[float] = ()) -> None:
        radii = [agent.radius for agent in agents]
        self._contact_distances = torch.tensor(
            [[own + other for other in (*radii, *obstacle_radii)] for own in radii]
        )
        self._thrusts = torch.tensor([[agent.thrust] for agent in agents])
        self._max_speeds = torch.tensor([[agent.max_speed] for agent in agents])
        self._has_speed_limit = bool(self._max_speeds.isfinite().any())
        self._has_obstacles = bool(obstacle_radii)

    def step(self, bodies: Bodies, steering: Tensor) -> Bodies:
        """`steering` is each agent's share of its thrust along x and y, from -1 to 1."""
        forces = steering * self._thrusts.to(steering) + self._contact_forces(bodies)
        velocities = _VELOCITY_KEPT * bodies.velocities + _SECONDS_PER_STEP * forces
        if self._has_speed_limit:
            excess = _lengths(velocities)[:, None] / self._max_speeds.to(velocities)
            velocities = velocities / excess.clamp(min=1)
        # The old velocity moves an agent, so an action shows in its position a step later.
        positions = bodies.positions + _SECONDS_PER_STEP * bodies.velocities
        return Bodies(positions, velocities, bodies.landmarks)

    def _contact_forces(self, bodies: Bodies) -> Tensor:
        positions, _, landmarks = bodies
        solids = torch.cat([positions, landmarks]) if self._has_obstacles else positions
        towards = _offsets(positions, solids)
        distances = _lengths(towards)
        overlaps = softplus(self._contact_distances.to(solids) - distances, 1 / _CONTACT_SOFTNESS)
        # An agent's offset from itself is zero, and so is its force if the division is finite.
        strengths = overlaps / distances.clamp(min=_TINY)
        return -_STIFFNESS * (towards * strengths[..., None]).sum(1)


def _offsets(origins: Tensor, targets: Tensor) -> Tensor:
    """The way from each origin to each target, as [origins, targets, 2]."""
    return targets - origins[:, None]


def _lengths(vectors: Tensor) -> Tensor:
    x, y = vectors.unbind(-1)
    return (x * x + y * y).sqrt()


def _of_others(rows: Tensor) -> Tensor:
    """For each row, all the others in their order, as [rows, rows - 1, 2]."""
    index = torch.arange(len(rows), device=rows.device)
    return torch.where(index[:-1, None] < index[:, None, None], rows[:-1], rows[1:])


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
        to_landmarks = _offsets(positions, landmarks).flatten(1)
        to_others = (_of_others(positions) - positions[:, None]).flatten(1)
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


def _arena(bodies: Bodies) -> Canvas:
    """The square that agents start in. Nothing keeps them there, so the view widens to follow."""
    canvas = Canvas((512, 512), width=2 * (max(1, float(bodies.positions.abs().max())) + 0.25))
    canvas.box((-1, -1), (1, 1), SHADE, rounding=0.05)
    return canvas


_SPREADER = AgentKind(radius=0.15, thrust=5.0)
_COVERED_WITHIN = 0.1


class SimpleSpread(ParticleEnv):
    """Agents cover as many landmarks, without bumping into each other.

    One group, "agent". All pay for the landmarks' distances, and each for its own collisions.

    Args:
        N: The number of agents, and of landmarks.
        local_ratio: The weight of an agent's collisions in its reward. The distances get the rest.
        max_cycles: The length of an episode.
        continuous_actions: If false, an agent's five numbers are scores, and the highest is played.
        terminate_on_success: End the episode once every landmark is covered.
    """

    def __init__(
        self,
        *,
        N: int = 3,
        local_ratio: float = 0.5,
        max_cycles: int = 25,
        continuous_actions: bool = True,
        terminate_on_success: bool = False,
    ) -> None:
        self._agents: int = checked("N", N, int, low=1, high=ENTITIES)
        self._local_ratio: float = checked("local_ratio", local_ratio, low=0, high=1)
        super().__init__(
            {"agent": Members(self._agents, observed=6 * self._agents)},
            Physics([_SPREADER] * self._agents),
            landmarks=self._agents,
            landmark_range=1.0,
            max_cycles=max_cycles,
            continuous_actions=continuous_actions,
            terminate_on_success=terminate_on_success,
        )

    def render(self, state: ParticleState) -> Frame:
        bodies = state.bodies
        canvas = _arena(bodies)
        for position in bodies.positions.tolist():
            canvas.disc(position, _SPREADER.radius + 0.008, PAPER)
            canvas.disc(position, _SPREADER.radius, BLUE)
        for landmark, gap in zip(bodies.landmarks.tolist(), _gaps(bodies).tolist(), strict=True):
            canvas.disc(landmark, 0.058, PAPER)
            canvas.disc(landmark, 0.05, GREEN if gap < _COVERED_WITHIN else INK)
        return canvas.frame()

    def _outcome(self, bodies: Bodies) -> tuple[Tensor, Tensor]:
        gaps = _gaps(bodies)
        touching = _lengths(_offsets(bodies.positions, bodies.positions)) < 2 * _SPREADER.radius
        collisions = touching.to(gaps.dtype).sum(1) - 1  # every agent touches itself
        rewards = (self._local_ratio - 1) * gaps.sum() - self._local_ratio * collisions
        return rewards, gaps.amax() < _COVERED_WITHIN

    def _extras(self, bodies: Bodies) -> list[Tensor]:
        # The original observes two numbers from each other agent, but they never speak.
        return [bodies.positions.new_zeros(self._agents, 2 * (self._agents - 1))]


def _gaps(bodies: Bodies) -> Tensor:
    """Each landmark's distance from its nearest agent."""
    return _lengths(_offsets(bodies.positions, bodies.landmarks)).amin(0)


_ADVERSARY = AgentKind(radius=0.075, thrust=3.0, max_speed=1.0)
_PREY = AgentKind(radius=0.05, thrust=4.0, max_speed=1.3)
_OBSTACLE_RADIUS, _CATCH_REWARD = 0.2, 10.0


class SimpleTag(ParticleEnv):
    """Slow adversaries chase faster prey among obstacles. The groups are "adversary" and "agent".

    A catch pays every adversary, and costs the one that is caught. Prey also pay for straying.

    Args:
        num_good: The number of prey.
        num_adversaries: The number of chasers.
        num_obstacles: The number of fixed, solid discs.
        max_cycles: The length of an episode.
        continuous_actions: If false, an agent's five numbers are scores, and the highest is played.
        terminate_on_success: End the episode when all prey are caught at once.
    """

    def __init__(
        self,
        *,
        num_good: int = 1,
        num_adversaries: int = 3,
        num_obstacles: int = 2,
        max_cycles: int = 25,
        continuous_actions: bool = True,
        terminate_on_success: bool = False,
    ) -> None:
        prey: int = checked("num_good", num_good, int, low=1, high=ENTITIES)
        self._adversaries: int = checked(
            "num_adversaries", num_adversaries, int, low=1, high=ENTITIES
        )
        obstacles: int = checked("num_obstacles", num_obstacles, int, low=0, high=ENTITIES)
        coordinates = 2 * (self._adversaries + prey + obstacles)
        super().__init__(
            {
                # All see their own velocity, and that of every prey.
                "adversary": Members(self._adversaries, observed=coordinates + 2 * (prey + 1)),
                "agent": Members(prey, observed=coordinates + 2 * prey),
            },
            Physics(
                [_ADVERSARY] * self._adversaries + [_PREY] * prey, [_OBSTACLE_RADIUS] * obstacles
            ),
            landmarks=obstacles,
            landmark_range=0.9,
            max_cycles=max_cycles,
            continuous_actions=continuous_actions,
            terminate_on_success=terminate_on_success,
        )

    def render(self, state: ParticleState) -> Frame:
        canvas = _arena(state.bodies)
        for obstacle in state.bodies.landmarks.tolist():
            canvas.disc(obstacle, _OBSTACLE_RADIUS, GREY)
        for row, position in enumerate(state.bodies.positions.tolist()):
            kind, colour = (_ADVERSARY, RED) if row < self._adversaries else (_PREY, GREEN)
            canvas.disc(position, kind.radius + 0.008, PAPER)
            canvas.disc(position, kind.radius, colour)
        return canvas.frame()

    def _outcome(self, bodies: Bodies) -> tuple[Tensor, Tensor]:
        chasers, prey = bodies.positions[: self._adversaries], bodies.positions[self._adversaries :]
        touching = _lengths(_offsets(prey, chasers)) < _ADVERSARY.radius + _PREY.radius
        losses = _CATCH_REWARD * touching.to(prey.dtype).sum(1)
        rewards = [losses.sum().expand(self._adversaries), -losses - _straying_cost(prey)]
        return torch.cat(rewards), losses.amin() > 0

    def _extras(self, bodies: Bodies) -> list[Tensor]:
        velocities = bodies.velocities[self._adversaries :]
        return [
            velocities.flatten().expand(self._adversaries, -1),
            _of_others(velocities).flatten(1),
        ]


def _straying_cost(positions: Tensor) -> Tensor:
    """Along each axis, it rises from 0 at 0.9 to 1 at the edge, then exponentially up to 10."""
    beyond_edge = positions.abs() - 1
    inside, outside = (10 * beyond_edge + 1).clamp(min=0), (2 * beyond_edge).exp().clamp(max=10)
    return torch.where(beyond_edge < 0, inside, outside).sum(1)
