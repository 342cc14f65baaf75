"""From a recipe and layers of settings to an agent: presets, files, earlier runs and flags."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from trl_agents._agent.agent import Agent, State
from trl_agents._base.errors import InputError
from trl_agents._base.naming import refuse_code_inside
from trl_agents._envs.source import source_as_set
from trl_agents._recipe.recipe import Recipe, check_have_effect
from trl_agents._run.population import env_values
from trl_agents._run.warm_start import check_sets_no_weights, restore_numbers
from trl_agents._settings.config import Config, layered
from trl_agents._settings.fields import SettingValues, canonical
from trl_agents._settings.presets import Preset
from trl_agents._settings.run import ENV, GROUPS, OF_THE_SOURCE, RunSettings
from trl_agents._store import identity
from trl_agents._store.consistency import asked_checkpoints, same_task, trained_config
from trl_agents._store.folder import RunFolder
from trl_agents._store.loading import chosen_members, stored_state
from trl_agents._training.assembly import open_source, subject_of

Layers = Sequence[Mapping[str, object]]  # later ones win

# What makes the task, and how it is learned from. `--from` keeps these for the same environment.
_OF_THE_TASK = {*GROUPS["environment"], *GROUPS["experience"]} - {"workers", "data", "online"}


class Configured(NamedTuple):
    agent: Agent
    settings: SettingValues  # for `train`
    preset: Preset | None  # None if none was looked for


@dataclass(frozen=True)
class Start:
    """The stored state that a new run starts from."""

    path: Path
    checkpoint: str
    member: int | None
    changed_code: bool


def preset_for(
    recipe: Recipe, env: str, asked: bool | str, *layers: Mapping[str, object]
) -> Preset:
    """The one that is named, or that suits `env` as these layers of settings make it."""
    if isinstance(asked, str):
        return recipe.named_preset(asked)
    of_run = layered(recipe.schema, recipe.run_defaults, *layers)[1]
    settings = RunSettings.of({name: of_run[name] for name in OF_THE_SOURCE if name in of_run})
    return recipe.preset(env, lambda: source_as_set(env, settings).spaces)


def configured(
    recipe: Recipe, env: str, with_preset: bool | str, defaults: Layers, given: Layers
) -> Configured:
    """A preset lies under `defaults`, unless it is named. What is `given` must have effect."""
    preset = preset_for(recipe, env, with_preset, *defaults, *given) if with_preset else None
    place = len(defaults) if isinstance(with_preset, str) else 0
    defaults = [*defaults[:place], preset.settings, *defaults[place:]] if preset else defaults
    own, of_run = layered(recipe.schema, recipe.run_defaults, *defaults, *given)
    source = open_source(recipe.experience, env, RunSettings.of(of_run))
    named = [canonical(name) for layer in given for name in layer]
    of_agent = [name for name in named if name in recipe.schema.names]
    usual = layered(recipe.schema, *defaults)[1]
    agent = recipe.made(subject_of(source), own, usual, of_agent)
    check_have_effect(agent, of_agent)
    return Configured(agent, {name: x for name, x in of_run.items() if name in named}, preset)


def configured_by_command(
    recipe: Recipe,
    env: str,
    with_preset: bool | str,
    start: Start | None,
    file: Path | None,
    flags: SettingValues,
) -> Configured:
    """In rising order: the preset, the settings of `start`, those in `file`, and `flags`."""
    config = _read_file(file, recipe) if file else Config(None, None, {})
    earlier = _trained_with(start.path, recipe) if start else None
    recipe.schema.check_not_overruled(flags.get("vary", {}), flags)
    config = _without_varied(config, recipe, flags)
    defaults, given = [], [config.settings, flags]
    if start and earlier:
        defaults.append(_inherited(earlier, recipe, env, config))
        defaults.append(_of_the_member(start, recipe, given, env == earlier.env))
    if config.is_a_runs:  # it names every setting, whether or not that had an effect
        if isinstance(with_preset, str):
            raise InputError(f"{file} is a run's, and complete, so --preset would have no effect.")
        defaults.append(config.settings)
        given, with_preset = [asked_checkpoints(config, recipe), flags], False
    found = configured(recipe, env, with_preset, defaults, given)
    found.settings["name"] = config.provenance.get("name")
    if start and earlier:
        named = layered(recipe.schema, *given)[0]
        found.settings["state"] = _state_for(found.agent, start, earlier, named)
    return found


def _state_for(agent: Agent, start: Start, earlier: Config, named: SettingValues) -> State:
    folder = RunFolder(start.path)
    if not start.changed_code:
        identity.check_agent(folder, earlier, agent)
    for name in named.keys() & earlier.settings.keys():
        check_sets_no_weights(agent, name, earlier.settings[name])
    states = stored_state(folder, start.checkpoint)[0].reshape(-1)
    state = states[chosen_members(start.member, len(states))]
    restore_numbers(agent, named, state)
    return state


def _read_file(file: Path, recipe: Recipe) -> Config:
    config = Config.read(file)
    if config.agent not in (None, recipe.name):
        raise InputError(f"{file} is for {config.agent}, not for {recipe.name}.")
    if RunFolder(file.parent).saved():
        _refuse_wrappers_inside(file.parent, config)
    return config


def _trained_with(path: Path, recipe: Recipe) -> Config:
    folder = RunFolder(path)
    config = Config.read(folder.config_file)
    if config.agent != recipe.name and recipe.is_shipped and ":" not in str(config.agent):
        maker = config.agent or "a composed agent"
        raise InputError(f"{path} is a run of {maker}, not of {recipe.name}.")
    _refuse_wrappers_inside(folder.path, config)
    return trained_config(folder, config, recipe if config.agent == recipe.name else None)


def _inherited(earlier: Config, recipe: Recipe, env: str, config: Config) -> SettingValues:
    known = set(recipe.schema.names) - set(recipe.schema.in_code)
    # A setting that is newer than the run was off in it, whatever a preset says now.
    defaults = recipe.schema.defaults if earlier.agent == recipe.name else {}
    found = {n: x for n, x in defaults.items() if n in known}
    found |= recipe.schema.expand({n: x for n, x in earlier.settings.items() if n in known})
    if earlier.env and same_task(earlier.env, env):
        names = _OF_THE_TASK - set(config.settings if config.is_a_runs else ())
        names -= {"warmup"} if earlier.settings.get("data") else set()  # the data stood in for it
        found |= {name: x for name, x in earlier.settings.items() if name in names}
    return found


def _of_the_member(start: Start, recipe: Recipe, layers: Layers, same_env: bool) -> SettingValues:
    """The chosen member's values of what its run varied. Its file has only the first member's."""
    members = (RunFolder(start.path).newest_facts() or {}).get("members", [{}])
    own, of_run = layered(recipe.schema, *layers)
    varied = map(canonical, of_run.get("vary", {}))
    anew = {*own, *of_run, *(part for name in varied for part in _parts(name, recipe))}
    known = {*recipe.schema.names, *RunSettings.names()} - {"seed"}
    anew |= {canonical(f"{ENV}{name}") for name in of_run.get("env_kwargs", {})}
    known |= {name for name in members[0] if name.startswith(ENV) and same_env}
    first, *others = (
        {n: x for n, x in members[k].items() if n in known and _parts(n, recipe) - anew}
        for k in chosen_members(start.member, len(members))
    )
    if names := [name for name in first if any(x[name] != first[name] for x in others)]:
        raise InputError(
            f"The members of {start.path} differ in {names[0]}. Give it a value, vary it "
            "again, or choose one with --from-member."
        )
    of_env = {"env_kwargs": values} if (values := env_values(first)) else {}
    return {name: x for name, x in first.items() if not name.startswith(ENV)} | of_env


def _without_varied(config: Config, recipe: Recipe, flags: SettingValues) -> Config:
    """A flag's one value wins over a file's list."""
    fixed = set(recipe.schema.expand(flags))
    of_run = layered(recipe.schema, config.settings)[1]
    recipe.schema.check_not_overruled(of_run.get("vary", {}).keys() - flags.keys(), flags)
    settings = {n: x for n, x in config.settings.items() if canonical(n) != "vary"}
    vary = {n: x for n, x in of_run.get("vary", {}).items() if _parts(n, recipe) - fixed}
    return replace(config, settings=settings | {"vary": vary}) if "vary" in of_run else config


def _parts(name: str, recipe: Recipe) -> set[str]:
    """Those that a shorthand stands for, or the setting itself."""
    return set(recipe.schema.shorthands.get(canonical(name), [canonical(name)]))


def _refuse_wrappers_inside(folder: Path, config: Config) -> None:
    for wrapper in RunSettings.of({"wrappers": config.settings.get("wrappers", ())}).wrappers:
        refuse_code_inside(folder, wrapper, "wrapper")
