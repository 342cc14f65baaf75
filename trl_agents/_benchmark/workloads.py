"""What is measured: an agent, an environment, and settings that every library is given."""

from collections.abc import Callable
from dataclasses import dataclass

from trl_agents._agent.composed import Composed
from trl_agents._envs.hosts.source import HostSource
from trl_agents._settings.fields import SettingValues
from trl_agents._settings.run import RunSettings

# A contender calls this with its step count as it goes, and stops when it returns True.
Tick = Callable[[int], bool]
# Greedy returns of the policy that a contender trained, for a number of episodes.
Play = Callable[[int], list[float]]


@dataclass(frozen=True)
class Workload:
    agent: Composed
    source: HostSource
    settings: RunSettings

    @property
    def name(self) -> str:
        return f"{self.agent.traits.name} {self.source.id or 'on your environment'}"

    @property
    def on_policy(self) -> bool:
        return self.agent.traits.experience.on_policy

    @property
    def warmup(self) -> int:
        """Steps that aren't timed: the random ones, and the first few updates."""
        s = self.settings
        return 4 * s.envs * s.rollout if self.on_policy else s.warmup + max(200, 2 * s.update_every)

    def train_settings(self) -> SettingValues:
        return self.settings.used_for(self.agent.traits.experience)


class UnsupportedError(Exception):
    """A library has no like-for-like way to run this workload."""
