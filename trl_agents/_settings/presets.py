"""Presets: the settings that suit a task, a family of tasks, or a kind of actions."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trl_agents._base.errors import InputError
from trl_agents._settings.config import read_toml
from trl_agents._settings.experience import Experience
from trl_agents._settings.fields import SettingValues, canonical
from trl_agents._settings.ids import GYMNAX, PURE, is_atari, is_minatar, is_mujoco, with_version
from trl_agents._settings.run import RunSettings

FAMILIES: dict[str, Callable[[str], bool]] = {
    "ALE/*": is_atari,
    "MinAtar/*": is_minatar,
    "MuJoCo": is_mujoco,
}
CONTINUOUS, DISCRETE = "continuous actions", "discrete actions"


@dataclass(frozen=True)
class Preset:
    """An empty one has no name."""

    name: str = ""
    settings: SettingValues = field(default_factory=dict)


@dataclass(frozen=True)
class Parts:
    """A number of minibatches that gives way to a rollout which it doesn't divide."""

    most: int


class Presets:
    """A file with a table for each preset. A table's name may list several, with commas."""

    def __init__(self, file: Path | None) -> None:
        self._tables: dict[str, SettingValues] = {}
        for names, values in (read_toml(file) if file else {}).items():
            if not isinstance(values, dict):
                raise InputError(
                    f"In {file}, '{names}' must stand under a task, such as [CartPole-v1]."
                )
            for name in map(str.strip, names.split(",")):
                read = {setting: _read(setting, value) for setting, value in values.items()}
                self._tables[name] = self._tables.get(name, {}) | read

    @property
    def names(self) -> list[str]:
        return list(self._tables)

    def for_task(self, env: str) -> Preset:
        """Its family's settings, and over them its own. `env` may also be a table's name."""
        task = env.removeprefix(PURE).removeprefix(GYMNAX).rpartition(":")[2]
        families = [x for x, holds in FAMILIES.items() if x in self._tables and holds(env)]
        return self._joined(*families, task if task in self._tables else with_version(env))

    def for_actions(self, continuous: bool) -> Preset:
        return self._joined(CONTINUOUS if continuous else DISCRETE)

    def _joined(self, *names: str) -> Preset:
        found = [name for name in names if name in self._tables]
        settings = {n: x for name in found for n, x in self._tables[name].items()}
        return Preset(found[-1], settings) if found else Preset()


def _read(name: str, value: object) -> object:
    is_count = type(value) is int and value > 0
    return Parts(value) if canonical(name) == "minibatches" and is_count else value  # type: ignore[arg-type]


def unfitted(values: Mapping[str, object]) -> dict[str, Parts]:
    """Those of an agent's settings that depend on the run."""
    return {name: x for name, x in values.items() if isinstance(x, Parts)}


def fitted(values: Mapping[str, Any], run: RunSettings, experience: Experience) -> SettingValues:
    """All of an agent's settings, with plain numbers for this run."""
    rows = run.envs * (run.rollout if values.get("recurrent", "none") == "none" else 1)
    parts = unfitted(values).items()
    return {**values} | {n: math.gcd(x.most, rows * experience.on_policy) for n, x in parts}
