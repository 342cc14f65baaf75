"""simple_spread_v4: agents cover as many landmarks, without bumping into each other."""

from torch import Tensor

from trl_agents._envs.pure.env import Frame
from trl_agents._envs.shipped.drawing import BLUE, GREEN, INK, PAPER
from trl_agents._envs.shipped.particle_env import Members, ParticleEnv, ParticleState, arena
from trl_agents._envs.shipped.particle_physics import Bodies, Build, Physics, lengths, offsets
from trl_agents._settings.fields import checked
from trl_agents._settings.limits import ENTITIES

_AGENT = Build(radius=0.15, thrust=5.0)
_COVERED_WITHIN = 0.1


class SimpleSpread(ParticleEnv):
    """One group, "agent". All pay for the landmarks' distances, and each for its own collisions.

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
            Physics([_AGENT] * self._agents),
            landmarks=self._agents,
            landmark_range=1.0,
            max_cycles=max_cycles,
            continuous_actions=continuous_actions,
            terminate_on_success=terminate_on_success,
        )

    def render(self, state: ParticleState) -> Frame:
        bodies = state.bodies
        canvas = arena(bodies)
        for position in bodies.positions.tolist():
            canvas.disc(position, _AGENT.radius + 0.008, PAPER)
            canvas.disc(position, _AGENT.radius, BLUE)
        for landmark, gap in zip(bodies.landmarks.tolist(), _gaps(bodies).tolist(), strict=True):
            canvas.disc(landmark, 0.058, PAPER)
            canvas.disc(landmark, 0.05, GREEN if gap < _COVERED_WITHIN else INK)
        return canvas.frame()

    def _outcome(self, bodies: Bodies) -> tuple[Tensor, Tensor]:
        gaps = _gaps(bodies)
        touching = lengths(offsets(bodies.positions, bodies.positions)) < 2 * _AGENT.radius
        collisions = touching.to(gaps.dtype).sum(1) - 1  # every agent touches itself
        rewards = (self._local_ratio - 1) * gaps.sum() - self._local_ratio * collisions
        return rewards, gaps.amax() < _COVERED_WITHIN

    def _extras(self, bodies: Bodies) -> list[Tensor]:
        # The original has room for two numbers from each other agent, but they never speak.
        return [bodies.positions.new_zeros(self._agents, 2 * (self._agents - 1))]


def _gaps(bodies: Bodies) -> Tensor:
    """Each landmark's distance from its nearest agent."""
    return lengths(offsets(bodies.positions, bodies.landmarks)).amin(0)
