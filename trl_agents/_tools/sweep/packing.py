"""Packing trials into populations."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from trl_agents._base.errors import InputError
from trl_agents._datasets import minari_sets
from trl_agents._envs.source import source_as_set
from trl_agents._recipe.recipe import Recipe
from trl_agents._run.precedence import preset_for
from trl_agents._settings.config import layered
from trl_agents._settings.fields import SettingValues
from trl_agents._settings.presets import unfitted
from trl_agents._settings.run import ADJUSTABLE, OF_THE_SOURCE, REPORTING, RunSettings
from trl_agents._settings.shares import as_share
from trl_agents._store import identity
from trl_agents._store.folder import RunFolder, folder_name
from trl_agents._tools.sweep.jobs import Job
from trl_agents._tools.sweep.notes import digest, read_note, write_note
from trl_agents._tools.sweep.search import SweepSettings, Trial, owner
from trl_agents.recipes import find_recipe

_NOTES = "populations"


def pack(trials: list[Trial], sweep: SweepSettings, out: Path) -> list[Job]:
    """Runs from before a shipped preset changed stay, as long as no newer one would join them."""
    inputs = _Inputs(sweep)
    jobs = _packed(trials, sweep, inputs, out)
    if any(job.has_begun() for job in jobs):
        return jobs
    inputs.presets_may_have_changed = True
    earlier = _packed(trials, sweep, inputs, out)
    return earlier if all(job.has_begun() for job in earlier) else jobs


def _packed(trials: list[Trial], sweep: SweepSettings, inputs: "_Inputs", out: Path) -> list[Job]:
    """New trials that differ only in numbers share a job. Earlier ones stay in theirs."""
    new, jobs = {trial.key: trial for trial in trials}, []
    for name, population in _earlier_populations(trials, sweep, out):
        asked = [trial for trial in population if trial.key in new]
        if not asked or (job := _job(population, sweep, inputs, out)).folder.name != name:
            continue
        if job.finished() or len(population) == len(asked) <= sweep.trials_in_a_job(asked[0]):
            jobs.append(job)
            for trial in asked:
                del new[trial.key]
    alike: dict[str, list[Trial]] = {}
    for trial in new.values():
        if not find_recipe(trial.agent).experience.needs_env:
            raise InputError(f"A sweep ranks by return, and {trial.agent} has none.")
        varied = _varied(trial)
        rest = {name: value for name, value in trial.searched.items() if name not in varied}
        alike.setdefault(repr((trial.agent, trial.env, rest)), []).append(trial)
    for group in alike.values():
        size = sweep.trials_in_a_job(group[0])
        jobs += [_job(group[k : k + size], sweep, inputs, out) for k in range(0, len(group), size)]
    return jobs


def note_populations(jobs: list[Job], sweep: SweepSettings) -> None:
    for job in jobs:
        if not (file := job.folder.parent / _NOTES / f"{job.folder.name}.json").exists():
            searched = [trial.searched for trial in job.trials]
            setup = job.trials[0].setup(sweep)
            write_note(file, {"setup": setup, "trials": searched, "inputs": job.inputs})


def _earlier_populations(
    trials: list[Trial], sweep: SweepSettings, out: Path
) -> Iterator[tuple[str, list[Trial]]]:
    """Those that were begun with the same fixed settings, each with its folder's name."""
    models = {(trial.agent, trial.env): trial for trial in trials}.values()
    setups = {trial.setup(sweep): trial for trial in models}
    files = sorted((out / _NOTES).glob("[!.]*.json"))
    finished_first = sorted(files, key=lambda x: not (out / x.stem / "result.json").exists())
    for file in finished_first:
        note = read_note(file)
        if (model := setups.get(note["setup"])) and RunFolder(out / file.stem).holds_run():
            yield file.stem, [replace(model, searched=searched) for searched in note["trials"]]


def _varied(trial: Trial) -> list[str]:
    """Members can't differ in a 0, which may switch a part of the agent off, or in a share."""
    return [
        name
        for name, value in trial.searched.items()
        if owner(trial.agent, name).can_vary(name) and value != 0 and not isinstance(value, str)
    ]


class _Inputs:
    """What jobs take from other files than the sweep's. Each is looked up once, as that is slow."""

    def __init__(self, sweep: SweepSettings) -> None:
        self.presets_may_have_changed = False
        self._asked, self._found = sweep.asked_preset, dict[str, SettingValues]()

    def preset(self, trial: Trial, of_run: SettingValues) -> SettingValues:
        if not self._asked:
            return {}
        recipe, made_with = find_recipe(trial.agent), _of_the_source(of_run)
        if isinstance(self._asked, str):
            return recipe.named_preset(self._asked).settings
        return self._once(
            ("preset", trial.agent, trial.env, made_with),
            lambda: preset_for(recipe, trial.env, True, made_with).settings,
        )

    def code(self, trial: Trial, of_run: SettingValues) -> identity.Code:
        recipe, made_with = find_recipe(trial.agent), _of_the_source(of_run)
        return self._once(trial.agent, lambda: identity.of_recipe(recipe)) | self._once(
            (trial.env, made_with),
            lambda: identity.of_source(source_as_set(trial.env, RunSettings.of(made_with))),
        )

    def data(self, name: str) -> dict[str, str]:
        key = f"data {name}"
        return self._once(key, lambda: {key: minari_sets.checksum(minari_sets.folder_of(name))})

    def _once(self, key: object, find: Callable[[], SettingValues]) -> SettingValues:
        if (key := repr(key)) not in self._found:
            try:
                self._found[key] = find()
            except InputError:  # its job says why, unless only the cluster has this thing
                self._found[key] = {}
        return self._found[key]


def _of_the_source(of_run: SettingValues) -> SettingValues:
    return {name: of_run[name] for name in OF_THE_SOURCE if name in of_run}


def _job(trials: list[Trial], sweep: SweepSettings, inputs: _Inputs, out: Path) -> Job:
    first, recipe = trials[0], find_recipe(trials[0].agent)
    recipe.schema.check_not_overruled(first.searched, first.fixed | first.searched)
    vary = {name: [trial.searched[name] for trial in trials] for name in _varied(first)}
    # One thread unless the file says otherwise, so that every machine rounds alike.
    given: list[Mapping[str, object]] = [
        {"threads": 1},
        first.fixed,
        first.searched,
        {"vary": vary, "paired": True},
    ]
    own, of_run = layered(recipe.schema, *given)
    preset = inputs.preset(first, of_run)
    agent_settings, settings = layered(recipe.schema, recipe.run_defaults, preset, *given)
    recipe.Settings(**recipe.values(agent_settings))

    def folder_for(what: object) -> RunFolder:
        return RunFolder(out / f"{folder_name(first.agent, first.env)}-{digest(what)}")

    key: list[object] = [first.env, sweep.asked_preset, first.lasting, [x.searched for x in trials]]
    key += [] if recipe.is_shipped else [recipe.name]
    folder, run = folder_for(key), RunSettings.of(settings)
    # A run whose schedules were stretched isn't the run that these steps would give.
    if any(map(as_share, agent_settings.values())) and not (
        folder.holds_run() and folder.read_config().settings["steps"] == run.steps
    ):
        folder = folder_for(key := [key, run.steps])
    in_use = {n: x for n, x in recipe.schema.expand(preset).items() if n not in own | of_run}
    in_use = {} if inputs.presets_may_have_changed and recipe.is_shipped else in_use
    code = functools.partial(inputs.code, first, of_run)
    sums = {label: x for name in run.data for label, x in inputs.data(name).items()}
    if not recipe.is_shipped:
        left = recipe.schema.stored(recipe.schema.defaults) | recipe.run_defaults | in_use
        free = {*own, *of_run, *ADJUSTABLE, *REPORTING}
        sums["defaults"] = digest({n: x for n, x in left.items() if n not in free})
    if folder.holds_run() and not _is_current(folder, recipe, in_use, code, sums):
        folder = folder_for([key, repr(in_use), code(), sums])
    return Job(trials, folder.path, given, sweep.asked_preset, settings, sweep.episodes, sums)


def _is_current(
    folder: RunFolder,
    recipe: Recipe,
    preset: SettingValues,
    code: Callable[[], identity.Code],
    sums: dict[str, str],
) -> bool:
    """Whether it was trained with today's code, preset and other inputs."""
    note = folder.path.parent / _NOTES / f"{folder.path.name}.json"
    noted = read_note(note).get("inputs", {}) if note.exists() else {}
    if any(noted.get(name, x) != x for name, x in sums.items()):
        return False
    config = folder.read_config()
    if identity.edited(config, code(), recipe.file):
        return False
    trained = recipe.schema.stored(recipe.schema.defaults) | config.settings
    free = {*unfitted(preset), *ADJUSTABLE, *REPORTING}
    return all(
        n in free
        or trained.get(n, x) == x
        or (as_share(x) and as_share(trained[n]) in (None, as_share(x)))  # format 1 has numbers
        for n, x in preset.items()
    )
