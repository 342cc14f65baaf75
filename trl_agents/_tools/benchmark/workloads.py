"""What is measured: an agent, an environment, and settings that every library is given."""

import dataclasses
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from trl_agents._agent.agent import Agent
from trl_agents._base.errors import InputError
from trl_agents._envs.batch import EnvSource
from trl_agents._envs.hosts.source import HostSource
from trl_agents._envs.source import EnvLike, observe_state, source_as_set
from trl_agents._envs.spaces import Picture
from trl_agents._envs.teams import TeamSpaces
from trl_agents._recipe.recipe import Origin, origin_of
from trl_agents._settings.fields import SettingValues
from trl_agents._settings.ids import GYMNAX, PURE, is_atari
from trl_agents._settings.run import RunSettings
from trl_agents._settings.shares import Share, gradient_steps
from trl_agents._training.assembly import with_preset_fitted
from trl_agents._training.collecting import check_fit

# Greedy returns of a contender's policy as it is now, for a number of episodes.
Play = Callable[[int], list[float]]
# A contender calls this with its step count as it goes, and stops when it returns True.
Tick = Callable[[int, Play], bool]

_FRAMES_AT_A_TIME = 100  # fewer would charge TorchRL the collector's overhead more often
# Agents' settings that a library with agents of its own isn't given.
_ONLY_OURS = (
    *("normalize", "dueling", "layer_norm", "network"),
    *("normalize_returns", "fresh_advantages", "value_clip", "max_kl"),
)
# On-policy settings that the others do without. That saves them work, but may cost them score.
_SPARED = {
    "normalize": False,
    "normalize_returns": False,
    "fresh_advantages": False,
    "first_sigma": 1.0,
}


class UnsupportedError(Exception):
    """A library has no like-for-like way to run this workload."""


@dataclass(frozen=True)
class Workload:
    agent: Agent
    env: EnvLike
    source: EnvSource
    settings: RunSettings
    marks: tuple[int, ...] = ()  # the steps at which it is scored, if it is

    @classmethod
    def of(cls, agent: Agent, env: EnvLike, settings: RunSettings) -> "Workload":
        source = source_as_set(env, settings)
        check_fit(agent, source)
        observe_state(source, agent.traits.global_state)
        return cls(
            _without_shares(with_preset_fitted(agent, settings), settings), env, source, settings
        )

    @property
    def name(self) -> str:
        task = (self.source.id or "on your environment").removeprefix(PURE)
        return f"{'recurrent ' * self.agent.traits.in_sequences}{self.agent.traits.name} {task}"

    @property
    def is_pure(self) -> bool:
        return not isinstance(self.source, HostSource)

    @property
    def environment(self) -> str:
        """What steps the environment, in a word."""
        if self.is_pure:
            return "pure"
        if isinstance(self.source.spaces, TeamSpaces):
            return "PettingZoo"
        return "ALE" if is_atari(self.source.id or "") else "Gymnasium"

    @property
    def host(self) -> HostSource:
        assert isinstance(self.source, HostSource)
        return self.source

    @property
    def on_policy(self) -> bool:
        return self.agent.traits.experience.on_policy

    @property
    def has_images(self) -> bool:
        return any(Picture.of(field.space) for field in self.source.spaces.inputs)

    @property
    def precision(self) -> str:
        return self.settings.precision

    @property
    def period(self) -> int:
        """Steps from one round of updates to the next."""
        s = self.settings
        return s.envs * s.rollout if self.on_policy else max(s.envs, s.update_every)

    @property
    def frames(self) -> int:
        """The steps that TorchRL collects at a time."""
        envs = self.settings.envs
        return self.period if self.on_policy else envs * max(1, _FRAMES_AT_A_TIME // envs)

    @property
    def updates(self) -> int:
        """In all its steps, but at least one."""
        return gradient_steps(self.train_settings())

    @property
    def warmup(self) -> int:
        """Steps that aren't timed: the random ones, and the first few updates."""
        if self.on_policy:
            return 4 * self.period
        return self.settings.warmup + max(200, 4 * self.period)

    def train_settings(self) -> SettingValues:
        return self.settings.used_for(self.agent.traits.experience)

    def changed(self, **settings: object) -> "Workload":
        return dataclasses.replace(
            self, settings=RunSettings.of(self.settings.as_dict() | settings)
        )

    def on_original(self) -> "Workload":
        """The same, on the original of a shipped pure environment, or of gymnax's MinAtar game."""
        if not self.is_pure:
            return self
        name = re.sub(rf"^{GYMNAX}(\w+)-MinAtar$", rf"{PURE}MinAtar/\1-v1", self.source.id or "")
        if not name.startswith(PURE):
            raise UnsupportedError("it can't step a pure environment, and this one has no original")
        package = "mpe2:" if isinstance(self.source.spaces, TeamSpaces) else ""
        try:
            original = package + name.removeprefix(PURE)
            return Workload.of(self.agent, original, self.settings)
        except InputError as error:
            raise UnsupportedError(str(error).rstrip(".")) from error

    def for_others(self, has: Collection[str] = ()) -> tuple["Workload", list[str]]:
        """Without the settings that other libraries are spared, and the names of those.

        A library that `has` all that it would be spared runs with them.
        """
        origin = origin_of(self.agent)
        if not (origin and origin.recipe.is_shipped and self.on_policy):
            return self, []
        changes = {name: x for name, x in _SPARED.items() if origin.values.get(name, x) != x}
        if changes.keys() <= set(has):
            return self, []
        return dataclasses.replace(self, agent=origin.remade(**changes)), list(changes)

    def plain_origin(self, recipes: Collection[str]) -> Origin:
        """The recipe and settings, for a library that builds plain layers of its own from them."""
        origin = origin_of(self.agent)
        if origin is None:
            raise UnsupportedError("it can't run a composed agent")
        if origin.recipe.name not in recipes:
            raise UnsupportedError(f"it has no {origin.recipe.name}")
        if extras := [name for name in _ONLY_OURS if origin.values.get(name)]:
            raise UnsupportedError(f"it has no '{extras[0]}'")
        if self.on_policy and origin.values["first_sigma"] != 1:
            raise UnsupportedError("it has no 'first_sigma'")
        if origin.recipe.name == "a2c" and origin.values["minibatches"] != 1:
            raise UnsupportedError("it has no 'minibatches'")
        if self.agent.traits.in_sequences:
            raise UnsupportedError("it has no recurrent networks")
        if self.source.spaces.composite:
            raise UnsupportedError("it has no Dict or Tuple actions")
        if self.settings.prioritized:
            raise UnsupportedError("it has no priorities")
        if self.has_images or self.source.spaces.keys != ["observation"]:
            raise UnsupportedError("it has other networks for these observations")
        return origin

    def registered_id(self) -> str:
        """An id from which `gymnasium.make` gives this environment in a new interpreter."""
        s = self.settings
        if self.source.id is None or self.source.spec is None or s.wrappers or s.mask_from_info:
            raise UnsupportedError("a process of its own needs a Gymnasium id, without wrappers")
        return self.source.id


def _without_shares(agent: Agent, settings: RunSettings) -> Agent:
    """The other libraries' schedules take numbers."""
    if (origin := origin_of(agent)) is None:
        return agent
    counts = gradient_steps(origin.values | settings.used_for(agent.traits.experience))
    lengths = {
        name: x.of(counts if name.endswith("_updates") else settings.steps)
        for name, x in origin.values.items()
        if isinstance(x, Share)
    }
    return origin.remade(**lengths) if lengths else agent
