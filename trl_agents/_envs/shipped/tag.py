"""simple_tag_v4: slow adversaries chase faster prey among obstacles."""

import torch
from torch import Tensor

from trl_agents._envs.pure.env import Frame
from trl_agents._envs.shipped.drawing import GREEN, GREY, PAPER, RED
from trl_agents._envs.shipped.particle_env import Members, ParticleEnv, ParticleState, arena
from trl_agents._envs.shipped.particle_physics import (
    Bodies,
    Build,
    Physics,
    lengths,
    of_others,
    offsets,
)
from trl_agents._settings.fields import checked
from trl_agents._settings.limits import ENTITIES

_ADVERSARY = Build(radius=0.075, thrust=3.0, max_speed=1.0)
_PREY = Build(radius=0.05, thrust=4.0, max_speed=1.3)
_OBSTACLE_RADIUS, _CATCH_REWARD = 0.2, 10.0


class SimpleTag(ParticleEnv):
    """Two groups: "adversary", and "agent" for the prey.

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
        canvas = arena(state.bodies)
        for obstacle in state.bodies.landmarks.tolist():
            canvas.disc(obstacle, _OBSTACLE_RADIUS, GREY)
        for row, position in enumerate(state.bodies.positions.tolist()):
            build, colour = (_ADVERSARY, RED) if row < self._adversaries else (_PREY, GREEN)
            canvas.disc(position, build.radius + 0.008, PAPER)
            canvas.disc(position, build.radius, colour)
        return canvas.frame()

    def _outcome(self, bodies: Bodies) -> tuple[Tensor, Tensor]:
        chasers, prey = bodies.positions[: self._adversaries], bodies.positions[self._adversaries :]
        touching = lengths(offsets(prey, chasers)) < _ADVERSARY.radius + _PREY.radius
        losses = _CATCH_REWARD * touching.to(prey.dtype).sum(1)
        rewards = [losses.sum().expand(self._adversaries), -losses - _straying_cost(prey)]
        return torch.cat(rewards), losses.amin() > 0

    def _extras(self, bodies: Bodies) -> list[Tensor]:
        velocities = bodies.velocities[self._adversaries :]
        return [
            velocities.flatten().expand(self._adversaries, -1),
            of_others(velocities).flatten(1),
        ]


def _straying_cost(positions: Tensor) -> Tensor:
    """Along each axis, it rises from 0 at 0.9 to 1 at the edge, then exponentially up to 10."""
    beyond_edge = positions.abs() - 1
    inside, outside = (10 * beyond_edge + 1).clamp(min=0), (2 * beyond_edge).exp().clamp(max=10)
    return torch.where(beyond_edge < 0, inside, outside).sum(1)
