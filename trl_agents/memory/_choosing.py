"""The memory that a run's settings describe, and whether the machine has room for it."""

from dataclasses import fields

from trl_agents._base import capacity
from trl_agents._envs.spaces import Spaces
from trl_agents._settings.experience import Experience
from trl_agents._settings.run import RunSettings
from trl_agents._torch import devices, tree
from trl_agents._torch.tree import Nest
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


def check_capacity(memory: Memory, state: Nest, members: int) -> None:
    """`state` is an empty one, which has taken no memory yet."""
    size = tree.size_in_bytes(state) if devices.of(state) == devices.CPU else 0
    # A pool of frames is only ever half used, unless episodes last a step or two.
    size = members * (size // 2 if isinstance(memory, FrameReplay) else size)
    rows = getattr(memory, "buffer_size", None)
    noun = f"A replay with buffer_size {rows:,}" if rows else f"The memory {memory!r}"
    capacity.check_capacity({noun: size})
