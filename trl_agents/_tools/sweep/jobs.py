"""Running one population of a sweep to its end."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NotRequired, TypedDict

from trl_agents._base.errors import InputError, RunError, summary
from trl_agents._run.precedence import configured
from trl_agents._run.resume import resume
from trl_agents._run.train import train
from trl_agents._settings.fields import SettingValues
from trl_agents._settings.run import ADJUSTABLE, RunSettings
from trl_agents._store.files import replacing
from trl_agents._store.folder import RunFolder
from trl_agents._tools.scoring import score
from trl_agents._tools.sweep.search import Trial
from trl_agents.recipes import find_recipe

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
    given: list[Mapping[str, object]]  # layers of settings
    preset: bool | str
    settings: SettingValues  # the run's
    episodes: int
    inputs: dict[str, str]  # checksums of what it takes from other files than the sweep's

    def finished(self) -> JobResult | None:
        try:
            result: JobResult = json.loads((self.folder / "result.json").read_text("utf-8"))
        except (OSError, ValueError):
            return None
        return result if result.get("asked") == self._asked else None

    def has_begun(self) -> bool:
        return RunFolder(self.folder).holds_run()

    def run(self) -> Outcome:
        """Train, or go on training, and then score."""
        try:
            self._train()
            scored = score(self.folder, self.episodes, ranking=True)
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
        if self.has_begun():
            changes = {key: value for key, value in self.settings.items() if key in ADJUSTABLE}
            resume(self.folder, progress=False, **changes)
            return
        # Where trials are built in several ways, a setting may well count in only some of them.
        structural = self.trials[0].searched.keys() - self.settings["vary"].keys()
        given = {n: x for layer in self.given for n, x in layer.items()}
        checked = {n: x for n, x in given.items() if structural <= {n} and n != "paired"}
        agent, settings, _ = configured(recipe, env, self.preset, self.given, [checked])
        train(agent, env, out=self.folder, progress=False, **settings)
