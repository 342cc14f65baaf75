"""Discs of unit mass that steer themselves on a plane, and bounce off what they touch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

_SECONDS_PER_STEP, _VELOCITY_KEPT = 0.1, 0.75
_STIFFNESS, _CONTACT_SOFTNESS = 100.0, 0.001
_TINY = 1e-12


class Bodies(NamedTuple):
    """Each has a row of x and y for every agent, or for every landmark."""

    positions: Tensor
    velocities: Tensor
    landmarks: Tensor


class Build(NamedTuple):
    """What one kind of agent is like."""

    radius: float
    thrust: float
    max_speed: float = float("inf")


class Physics:
    """Moves agents of the given builds. Landmarks are solid if they have `obstacle_radii`."""

    def __init__(self, agents: Sequence[Build], obstacle_radii: Sequence[float] = ()) -> None:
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
            excess = lengths(velocities)[:, None] / self._max_speeds.to(velocities)
            velocities = velocities / excess.clamp(min=1)
        # The old velocity moves an agent, so an action shows in its position a step later.
        positions = bodies.positions + _SECONDS_PER_STEP * bodies.velocities
        return Bodies(positions, velocities, bodies.landmarks)

    def _contact_forces(self, bodies: Bodies) -> Tensor:
        positions, _, landmarks = bodies
        solids = torch.cat([positions, landmarks]) if self._has_obstacles else positions
        towards = offsets(positions, solids)
        distances = lengths(towards)
        overlaps = softplus(self._contact_distances.to(solids) - distances, 1 / _CONTACT_SOFTNESS)
        # An agent's offset from itself is zero, and so is its force if the division is finite.
        strengths = overlaps / distances.clamp(min=_TINY)
        return -_STIFFNESS * (towards * strengths[..., None]).sum(1)


def offsets(origins: Tensor, targets: Tensor) -> Tensor:
    """The way from each origin to each target, as [origins, targets, 2]."""
    return targets - origins[:, None]


def lengths(vectors: Tensor) -> Tensor:
    x, y = vectors.unbind(-1)
    return (x * x + y * y).sqrt()


def of_others(rows: Tensor) -> Tensor:
    """For each row, all the others in their order, as [rows, rows - 1, 2]."""
    index = torch.arange(len(rows), device=rows.device)
    return torch.where(index[:-1, None] < index[:, None, None], rows[:-1], rows[1:])
