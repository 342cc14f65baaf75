"""Packing trials into populations, and running one of those to its end."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NotRequired, TypedDict

from trl_agents._agent.recipe import find_recipe
from trl_agents._base.errors import InputError, RunError, summary
from trl_agents._runs.scoring import score
from trl_agents._runs.storage.files import replacing
from trl_agents._runs.storage.folder import RunFolder, folder_name
from trl_agents._runs.stored import check_recipe, resume
from trl_agents._runs.sweep.search import SweepSettings, Trial, owner
from trl_agents._runs.train import train
from trl_agents._settings.config import layered
from trl_agents._settings.fields import SettingValues
from trl_agents._settings.run import ADJUSTABLE, RunSettings
from trl_agents._training.assembly import make_agent, open_source

RETRIES = 3  # for a job whose process dies


class MemberScore(TypedDict):
    """What a sweep reads of a member's entry."""

    returns: list[float]
    diverged: NotRequired[bool]


class JobResult(TypedDict):
    """A job's `result.json`: what `eval --json` prints, and the steps and episodes asked for."""

    steps: int
    members: list[MemberScore]
    asked: dict[str, int]


Outcome = JobResult | str  # or the reason why there is no result


@dataclass(frozen=True)
class Job:
    trials: list[Trial]  # the members are each of these with every seed
    folder: Path
    agent_settings: SettingValues
    settings: SettingValues
    episodes: int

    def finished(self) -> JobResult | None:
        try:
            result: JobResult = json.loads((self.folder / "result.json").read_text("utf-8"))
        except (OSError, ValueError):
            return None
        return result if result.get("asked") == self._asked else None

    def run(self) -> Outcome:
        """Train, or go on training, and then score."""
        try:
            self._train()
            scored = score(self.folder, self.episodes)
            result = JobResult(steps=scored["steps"], members=scored["members"], asked=self._asked)
            with replacing(self.folder / "result.json") as file:
                file.write_text(json.dumps(result), "utf-8")
            return result
        except (InputError, RunError) as error:
            return str(error)
        except Exception as error:
            return summary(error)

    @property
    def _asked(self) -> dict[str, int]:
        return {"steps": RunSettings.of(self.settings).steps, "episodes": self.episodes}

    def _train(self) -> None:
        recipe, env = find_recipe(self.trials[0].agent), self.trials[0].env
        if RunFolder(self.folder).holds_run():
            changes = {key: value for key, value in self.settings.items() if key in ADJUSTABLE}
            resume(self.folder, progress=False, **changes)
        else:
            source = open_source(recipe.experience, env, RunSettings.of(self.settings))
            agent = make_agent(recipe, source, self.agent_settings)
            train(agent, env, out=self.folder, progress=False, **self.settings)


def pack(trials: list[Trial], sweep: SweepSettings, out: Path) -> list[Job]:
    """Trials that differ only in numbers share a job. That depends on the file alone."""
    alike: dict[str, list[Trial]] = {}
    for trial in trials:
        if not find_recipe(trial.agent).experience.needs_env:
            raise InputError(f"A sweep ranks by return, and {trial.agent} has none.")
        varied = _varied(trial)
        rest = {name: value for name, value in trial.searched.items() if name not in varied}
        alike.setdefault(repr((trial.agent, trial.env, rest)), []).append(trial)
    jobs = []
    for group in alike.values():
        size = max(1, sweep.pack // group[0].fixed.get("seeds", 1))
        jobs += [_job(group[k : k + size], sweep, out) for k in range(0, len(group), size)]
    return jobs


def _varied(trial: Trial) -> list[str]:
    """Members can't differ in a 0, which may switch a part of the agent off."""
    return [
        name
        for name, value in trial.searched.items()
        if owner(trial.agent, name).can_vary(name) and value not in (0, "none")
    ]


def _job(trials: list[Trial], sweep: SweepSettings, out: Path) -> Job:
    first, recipe = trials[0], find_recipe(trials[0].agent)
    recipe.schema.check_not_overruled(first.searched, first.fixed | first.searched)
    vary = {name: [trial.searched[name] for trial in trials] for name in _varied(first)}
    shipped = recipe.preset(first.env) if sweep.preset else {}
    # One thread unless the file says otherwise, so that every machine rounds alike.
    layers: tuple[Mapping[str, object], ...] = (
        recipe.run_defaults,
        shipped,
        {"threads": 1},
        first.fixed,
        first.searched,
        {"vary": vary, "paired": True},
    )
    agent_settings, settings = layered(recipe.schema, *layers)
    recipe.settings(agent_settings)
    # What a resume may change is no part of the name, so that more `steps` extend the same runs.
    lasting = {name: value for name, value in first.fixed.items() if name not in ADJUSTABLE}
    identity = [first.env, sweep.preset, lasting, [trial.searched for trial in trials]]
    identity += [] if recipe.is_shipped else [recipe.name]
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()
    folder = out / f"{folder_name(first.agent, first.env)}-{digest[:8]}"
    if not recipe.is_shipped and (stored := RunFolder(folder)).holds_run():
        check_recipe(stored, stored.read_config(), recipe)
    return Job(trials, folder, agent_settings, settings, sweep.episodes)
