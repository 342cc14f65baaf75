"""`trl-agents train`"""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from trl_agents._base.errors import InputError
from trl_agents._base.naming import refuse_code_inside
from trl_agents._cli.flags import Algo, Env, parse_with_settings, recipe_named
from trl_agents._cli.report import report
from trl_agents._settings.config import Config, layered
from trl_agents._settings.fields import SettingValues, canonical
from trl_agents._settings.presets import Preset
from trl_agents._settings.run import GROUPS, RunSettings

if TYPE_CHECKING:
    from trl_agents._recipe.recipe import Recipe

# What makes the task, and how it is learned from. `--from` keeps these for the same environment.
_OF_THE_TASK = {*GROUPS["environment"], *GROUPS["experience"]} - {"workers", "data", "online"}


@dataclass
class Options:
    """Train an agent. Settings come from, in rising order: defaults, the preset for ALGO and ENV,
    the settings of --from, --config, and flags. `trl-agents train ALGO --help`
    lists that agent's own settings."""

    algo: Algo
    """dqn, pqn, ddpg, td3, sac, crossq, a2c or ppo. With --data: iql or td3_bc. For teams: bicnet,
    iddpg or maddpg. For images: wgan. For a recipe of your own: module:function."""
    env: Env
    """A Gymnasium id, such as CartPole-v1 or my_module:MyEnv-v0; a pure environment, such as
    pure/CartPole-v1 or my_module:MyEnv; or a PettingZoo module, such as mpe2:simple_spread_v4. For
    wgan, a folder of images."""
    out: Path | None = None
    """The run folder. By default a new one under runs/."""
    config: Path | None = None
    """A TOML file of settings, such as a run's own config.toml."""
    preset: bool = True
    """Start from the settings that suit this environment, its family or its kind of actions."""
    origin: Annotated[Path | None, tyro.conf.arg(name="from", metavar="DIR")] = None
    """Start from the agent's state in this run folder."""
    from_checkpoint: str | None = None
    """latest (the default), best, step:N or episode:N."""
    from_member: int | None = None
    """Start every member from this one of its population, counting from 0."""
    weights_only: bool = False
    """Take only its weights and statistics, with new optimizers and counters."""
    changed_code: bool = False
    """Take the weights although the code that made them has been edited."""


def main(arguments: list[str]) -> None:
    options, flags = parse_with_settings(Options, "train", arguments)
    recipe = recipe_named(options.algo)
    config, origin = _config_file(options, recipe.name), _origin(options, recipe)
    recipe.schema.check_not_overruled(flags.get("vary", {}), flags)
    config = _without_varied(config, recipe, flags)
    inherited = [_inherited(origin, recipe, options.env, config)] if origin else []
    # A run's own file names every setting, whether or not it had an effect.
    inherited += [config.settings] * config.is_a_runs
    given = [flags] if config.is_a_runs else [config.settings, flags]
    layered(recipe.schema, *inherited, *given)  # so that a slip is reported before the slow import

    from trl_agents._run.train import train
    from trl_agents._run.warm_start import check_sets_no_weights, restore_numbers
    from trl_agents._store.consistency import asked_checkpoints
    from trl_agents._store.folder import RunFolder
    from trl_agents._store.loading import check_agents_code, state_to_go_on_from
    from trl_agents._training.assembly import configured, preset_for

    if origin:
        inherited.insert(1, _of_the_member(options, recipe, config.settings, flags))
    given.insert(0, asked_checkpoints(config, recipe) if config.is_a_runs else {})
    uses_preset = options.preset and not config.is_a_runs
    preset = preset_for(recipe, options.env, *inherited, *given) if uses_preset else Preset()
    agent, settings = configured(recipe, options.env, [preset.settings, *inherited], given)
    if options.origin and origin:
        if not options.changed_code:
            check_agents_code(RunFolder(options.origin), origin, agent)
        named = layered(recipe.schema, *given)[0]
        for name in named.keys() & origin.settings.keys():
            check_sets_no_weights(agent, name, origin.settings[name])
        choice = options.from_checkpoint or "latest", options.from_member
        settings["state"] = state_to_go_on_from(options.origin, *choice)
        restore_numbers(agent, named, settings["state"])
    out = options.out or _new_folder(recipe.name, options.env)
    if options.preset:
        file = "" if recipe.is_shipped else f" in presets/{recipe.name.rpartition(':')[2]}.toml"
        complete = f"{options.config} is a run's, and is complete"
        reason = f"none{file} fits" if uses_preset else complete
        used = f"the preset for {preset.name}" if preset.name else f"no preset, as {reason}"
        print(f"Training {recipe.name} with {used}.", flush=True)
    report(train(agent, options.env, out=out, weights_only=options.weights_only, **settings))


def _origin(options: Options, recipe: "Recipe") -> Config | None:
    """What the run of --from was trained with."""
    if options.origin is None:
        taken = options.weights_only, options.from_checkpoint, options.changed_code
        if any(taken) or options.from_member is not None:
            raise InputError(
                "--weights-only, --from-checkpoint, --from-member and --changed-code need "
                "--from DIR."
            )
        return None
    config = Config.read(options.origin.expanduser() / "config.toml")
    if config.agent != recipe.name and recipe.is_shipped and ":" not in str(config.agent):
        maker = config.agent or "a composed agent"
        raise InputError(f"{options.origin} is a run of {maker}, not of {recipe.name}.")

    from trl_agents._store.consistency import trained_config
    from trl_agents._store.folder import RunFolder

    _refuse_wrappers_inside(options.origin.expanduser(), config)
    return trained_config(
        RunFolder(options.origin), config, recipe if config.agent == recipe.name else None
    )


def _inherited(origin: Config, recipe: "Recipe", env: str, config: Config) -> SettingValues:
    from trl_agents._store.consistency import same_task

    known = set(recipe.schema.names) - set(recipe.schema.in_code)
    # A setting that is newer than the run was off in it, whatever a preset says now.
    found = {
        n: x
        for n, x in recipe.schema.defaults.items()
        if n in known and origin.agent == recipe.name
    }
    found |= recipe.schema.expand({n: x for n, x in origin.settings.items() if n in known})
    if origin.env and same_task(origin.env, env):
        names = _OF_THE_TASK - set(config.settings if config.is_a_runs else ())
        names -= {"warmup"} if origin.settings.get("data") else set()  # the data stood in for it
        found |= {name: x for name, x in origin.settings.items() if name in names}
    return found


def _of_the_member(options: Options, recipe: "Recipe", *layers: SettingValues) -> SettingValues:
    """The chosen member's values of what its run varied. Its file has only the first member's."""
    from trl_agents._store.folder import RunFolder
    from trl_agents._store.loading import chosen_members

    assert options.origin is not None
    members = (RunFolder(options.origin).newest_facts() or {}).get("members", [{}])
    own, of_run = layered(recipe.schema, *layers)
    varied = map(canonical, of_run.get("vary", {}))
    anew = {*own, *of_run, *(part for name in varied for part in _parts(name, recipe))}
    known = {*recipe.schema.names, *RunSettings.names()} - {"seed"}
    first, *others = (
        {n: x for n, x in members[k].items() if n in known and _parts(n, recipe) - anew}
        for k in chosen_members(options.from_member, len(members))
    )
    if names := [name for name in first if any(x[name] != first[name] for x in others)]:
        raise InputError(
            f"The members of {options.origin} differ in {names[0]}. Give it a value, vary it "
            "again, or choose one with --from-member."
        )
    return first


def _without_varied(config: Config, recipe: "Recipe", flags: SettingValues) -> Config:
    """A flag's one value wins over a file's list."""
    fixed = set(recipe.schema.expand(flags))
    of_run = layered(recipe.schema, config.settings)[1]
    recipe.schema.check_not_overruled(of_run.get("vary", {}).keys() - flags.keys(), flags)
    settings = {n: x for n, x in config.settings.items() if canonical(n) != "vary"}
    vary = {n: x for n, x in of_run.get("vary", {}).items() if _parts(n, recipe) - fixed}
    return replace(config, settings=settings | {"vary": vary}) if "vary" in of_run else config


def _parts(name: str, recipe: "Recipe") -> set[str]:
    """Those that a shorthand stands for, or the setting itself."""
    return set(recipe.schema.shorthands.get(canonical(name), [canonical(name)]))


def _config_file(options: Options, algo: str) -> Config:
    if options.config is None:
        return Config(None, None, {})
    from trl_agents._store.folder import RunFolder

    config = Config.read(options.config)
    if config.agent not in (None, algo):
        raise InputError(f"{options.config} is for {config.agent}, not for {algo}.")
    if RunFolder(options.config.parent).saved():
        _refuse_wrappers_inside(options.config.parent, config)
    return config


def _refuse_wrappers_inside(folder: Path, config: Config) -> None:
    for wrapper in RunSettings.of({"wrappers": config.settings.get("wrappers", ())}).wrappers:
        refuse_code_inside(folder, wrapper, "wrapper")


def _new_folder(algo: str, env: str) -> Path:
    from trl_agents._store.folder import folder_name

    stem = folder_name(algo, env)
    names = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
    return next(path for name in names if not (path := Path("runs", name)).exists())
