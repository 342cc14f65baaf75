"""The memory that a run's settings describe."""

from dataclasses import fields

from trl_agents._envs.spaces import Spaces
from trl_agents._settings.experience import Experience
from trl_agents._settings.run import RunSettings
from trl_agents.memory._frames import FrameReplay
from trl_agents.memory._interface import Memory
from trl_agents.memory._replay import Replay
from trl_agents.memory._rollout import Rollout

SETTINGS = ("rollout", *(field.name for field in fields(Replay)))


def memory_for(experience: Experience, spaces: Spaces, settings: RunSettings) -> Memory:
    if experience.on_policy:
        return Rollout(settings.rollout)
    kind = FrameReplay if spaces.stacked and not settings.data else Replay
    return kind(**{field.name: getattr(settings, field.name) for field in fields(Replay)})
