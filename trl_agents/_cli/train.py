"""`trl-agents train`"""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from trl_agents._base.errors import InputError, notify
from trl_agents._base.naming import refuse_code_inside
from trl_agents._cli.flags import Algo, Env, parse_with_settings, recipe_named
from trl_agents._cli.report import report
from trl_agents._settings.config import Config, layered
from trl_agents._settings.fields import SettingValues
from trl_agents._settings.presets import Preset
from trl_agents._settings.run import RunSettings

if TYPE_CHECKING:
    from trl_agents._agent.recipe import Recipe

_FIRST_VALUES = {"init", "alpha", "first_sigma"}  # of weights


@dataclass
class Options:
    """Train an agent. Settings come from, in rising order: defaults, the preset for ALGO and ENV,
    the agent's settings in --from, --config, and flags. `trl-agents train ALGO --help`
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


def main(arguments: list[str]) -> None:
    options, given = parse_with_settings(Options, "train", arguments)
    recipe = recipe_named(options.algo)
    config = _config_file(options, recipe.name)
    chosen = [_origin_settings(options, recipe), config.settings, given]
    asked = layered(recipe.schema, *chosen)[1]
    recipe.schema.check_not_overruled(given.get("vary", {}), given)

    from trl_agents._runs.stored import state_to_go_on_from
    from trl_agents._runs.train import train
    from trl_agents._training.assembly import make_agent, open_source, preset_for

    uses_preset = options.preset and not config.is_a_runs
    preset = preset_for(recipe, options.env, asked) if uses_preset else Preset()
    agent_settings, settings = layered(recipe.schema, recipe.run_defaults, preset.settings, *chosen)
    source = open_source(recipe.experience, options.env, RunSettings.of(settings))
    agent = make_agent(recipe, source, agent_settings)
    if options.origin is not None:
        for name in sorted(given.keys() & _FIRST_VALUES) if recipe.is_shipped else ():
            notify(f"{name} has no effect, as --from gives the weights.")
        choice = options.from_checkpoint or "latest", options.from_member
        settings["state"] = state_to_go_on_from(options.origin, agent, *choice)
    out = options.out or _new_folder(recipe.name, options.env)
    if options.preset:
        file = "" if recipe.is_shipped else f" in presets/{recipe.name.rpartition(':')[2]}.toml"
        complete = f"{options.config} is a run's, and is complete"
        reason = f"none{file} fits" if uses_preset else complete
        used = f"the preset for {preset.name}" if preset.name else f"no preset, as {reason}"
        print(f"Training {recipe.name} with {used}.", flush=True)
    report(train(agent, options.env, out=out, weights_only=options.weights_only, **settings))


def _origin_settings(options: Options, recipe: "Recipe") -> SettingValues:
    if options.origin is None:
        if options.weights_only or options.from_checkpoint or options.from_member is not None:
            raise InputError("--weights-only, --from-checkpoint and --from-member need --from DIR.")
        return {}
    config = Config.read(options.origin.expanduser() / "config.toml")
    if config.agent != recipe.name:
        other = f"{options.origin} is a run of {config.agent or 'a composed agent'}"
        if recipe.is_shipped and ":" not in str(config.agent):
            raise InputError(f"{other}, not of {recipe.name}.")
        notify(f"{other}, not of {recipe.name}.")  # an edited copy's state may well fit
    from trl_agents._runs.as_trained import trained_config
    from trl_agents._runs.storage.folder import RunFolder

    maker = recipe if config.agent == recipe.name else None
    config = trained_config(RunFolder(options.origin), config, maker)
    known = set(recipe.schema.names) - set(recipe.schema.in_code)
    stored = {name: value for name, value in config.settings.items() if name in known}
    if maker is None:
        return stored
    # A setting that is newer than the run was off in it, whatever a preset says now.
    return {n: x for n, x in recipe.schema.defaults.items() if n in known} | recipe.schema.expand(
        stored
    )


def _config_file(options: Options, algo: str) -> Config:
    if options.config is None:
        return Config(None, None, {})
    from trl_agents._runs.storage.folder import RunFolder

    config = Config.read(options.config)
    if config.agent not in (None, algo):
        raise InputError(f"{options.config} is for {config.agent}, not for {algo}.")
    if config.env not in (None, options.env):
        notify(f"{options.config} is for {config.env}. Using its settings on {options.env}.")
    if (folder := RunFolder(options.config.parent)).saved():
        for wrapper in RunSettings.of({"wrappers": config.settings.get("wrappers", ())}).wrappers:
            refuse_code_inside(folder.path, wrapper, "wrapper")
    return config


def _new_folder(algo: str, env: str) -> Path:
    from trl_agents._runs.storage.folder import folder_name

    stem = folder_name(algo, env)
    names = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
    return next(path for name in names if not (path := Path("runs", name)).exists())
