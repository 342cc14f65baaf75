"""Packing trials into populations."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from trl_agents._agent.recipe import find_recipe
from trl_agents._base.errors import InputError, notify
from trl_agents._runs.storage.folder import RunFolder, folder_name
from trl_agents._runs.stored import check_recipe
from trl_agents._runs.sweep.jobs import Job
from trl_agents._runs.sweep.notes import digest, read_note, write_note
from trl_agents._runs.sweep.search import SweepSettings, Trial, owner
from trl_agents._settings.config import layered
from trl_agents._settings.presets import Preset, unfitted
from trl_agents._settings.run import ADJUSTABLE, REPORTING

_NOTES = "populations"


def pack(trials: list[Trial], sweep: SweepSettings, out: Path) -> list[Job]:
    """New trials that differ only in numbers share a job. Earlier ones stay in theirs."""
    new = {trial.key: trial for trial in trials}
    jobs = []
    for population in _earlier_populations(trials, sweep, out):
        if [trial for trial in population if new.pop(trial.key, None)]:
            jobs.append(_job(population, sweep, out))
    alike: dict[str, list[Trial]] = {}
    for trial in new.values():
        if not find_recipe(trial.agent).experience.needs_env:
            raise InputError(f"A sweep ranks by return, and {trial.agent} has none.")
        varied = _varied(trial)
        rest = {name: value for name, value in trial.searched.items() if name not in varied}
        alike.setdefault(repr((trial.agent, trial.env, rest)), []).append(trial)
    for group in alike.values():
        size = max(1, sweep.pack // group[0].fixed.get("seeds", 1))
        jobs += [_job(group[k : k + size], sweep, out) for k in range(0, len(group), size)]
    return jobs


def note_populations(jobs: list[Job], sweep: SweepSettings) -> None:
    for job in jobs:
        if not (file := job.folder.parent / _NOTES / f"{job.folder.name}.json").exists():
            searched = [trial.searched for trial in job.trials]
            write_note(file, {"setup": job.trials[0].setup(sweep), "trials": searched})


def _earlier_populations(
    trials: list[Trial], sweep: SweepSettings, out: Path
) -> Iterator[list[Trial]]:
    """Those that were begun with the same fixed settings. Finished ones come first."""
    models = {(trial.agent, trial.env): trial for trial in trials}.values()
    setups = {trial.setup(sweep): trial for trial in models}
    files = sorted((out / _NOTES).glob("[!.]*.json"))
    for file in sorted(files, key=lambda x: not (out / x.stem / "result.json").exists()):
        note = read_note(file)
        if (model := setups.get(note["setup"])) and RunFolder(out / file.stem).holds_run():
            yield [replace(model, searched=searched) for searched in note["trials"]]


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
    identity = [first.env, sweep.preset, first.lasting, [trial.searched for trial in trials]]
    identity += [] if recipe.is_shipped else [recipe.name]
    folder = RunFolder(out / f"{folder_name(first.agent, first.env)}-{digest(identity)}")
    vary = {name: [trial.searched[name] for trial in trials] for name in _varied(first)}
    # One thread unless the file says otherwise, so that every machine rounds alike.
    given: list[Mapping[str, object]] = [
        {"threads": 1},
        first.fixed,
        first.searched,
        {"vary": vary, "paired": True},
    ]
    preset = recipe.preset(first.env) if sweep.preset else Preset()
    if folder.holds_run():
        stored = folder.read_config()
        if not recipe.is_shipped:
            check_recipe(folder, stored, recipe)
        asked = {name for part in layered(recipe.schema, *given) for name in part}
        of_preset = recipe.schema.expand(preset.settings)
        free = {*asked, *unfitted(of_preset), *ADJUSTABLE, *REPORTING}
        defaults = recipe.schema.stored(recipe.schema.defaults) | stored.settings
        if changed := [
            n for n, x in of_preset.items() if n not in free and defaults.get(n, x) != x
        ]:
            notify(
                f"{folder.path} was trained with other values of {', '.join(changed)} than the "
                "preset has now, and keeps them. To compare like with like, use another --out."
            )
        if "steps" not in asked and "steps" in stored.settings:
            given.append({"steps": stored.settings["steps"]})
    agent_settings, settings = layered(recipe.schema, recipe.run_defaults, preset.settings, *given)
    recipe.Settings(**recipe.values(agent_settings))
    return Job(trials, folder.path, given, sweep.preset, settings, sweep.episodes)
