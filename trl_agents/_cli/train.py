"""`trl-agents train`"""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from trl_agents._base.errors import InputError
from trl_agents._cli.flags import Algo, Env, parse_with_settings, recipe_named
from trl_agents._cli.report import report


@dataclass
class Options:
    """Train an agent. Settings come from, in rising order: defaults, the preset for ALGO and ENV,
    the settings of --from, --config, and flags. `trl-agents train ALGO --help`
    lists that agent's own settings."""

    algo: Algo
    """dqn, pqn, ddpg, td3, sac, crossq, xqc, a2c or ppo. With --data: iql or td3_bc. For teams:
    mappo, ippo, qmix, bicnet, iddpg or maddpg. For images: wgan. For a recipe of your own:
    module:function."""
    env: Env
    """A Gymnasium id, such as CartPole-v1 or my_module:MyEnv-v0; a pure environment, such as
    pure/CartPole-v1, gymnax/Breakout-MinAtar or my_module:MyEnv; or a PettingZoo module, such as
    mpe2:simple_spread_v4. For wgan, a folder of images."""
    out: Path | None = None
    """The run folder. By default a new one under runs/."""
    config: Path | None = None
    """A TOML file of settings, such as a run's own config.toml."""
    name: str | None = None
    """What plot and compare call the agent."""
    preset: str | None = None
    """Start from these settings, such as torchrl. By default, from those that suit this
    environment, its family or its kind of actions."""
    no_preset: tyro.conf.FlagCreatePairsOff[bool] = False
    """Start from the defaults."""
    origin: Annotated[Path | None, tyro.conf.arg(name="from", metavar="DIR")] = None
    """Start from the agent's state in this run folder."""
    from_checkpoint: str | None = None
    """latest (the default), best, step:N or episode:N."""
    from_member: int | None = None
    """Start every member from this one of its population, counting from 0."""
    weights_only: bool = False
    """Take only its weights and statistics, with new optimizers and counters."""
    changed_code: bool = False
    """Load the weights even if the code that trained them has been edited."""


def main(arguments: list[str]) -> None:
    options, flags = parse_with_settings(Options, "train", arguments)
    recipe = recipe_named(options.algo)
    if options.preset is not None and (options.no_preset or not options.preset):
        raise InputError("--preset takes a name, and can't go with --no-preset.")
    of_origin = options.weights_only, options.from_checkpoint, options.changed_code
    if options.origin is None and (any(of_origin) or options.from_member is not None):
        raise InputError(
            "--weights-only, --from-checkpoint, --from-member and --changed-code need --from DIR."
        )

    from trl_agents._run.precedence import Start, configured_by_command
    from trl_agents._run.train import train

    choice = options.from_checkpoint or "latest", options.from_member, options.changed_code
    start = Start(options.origin, *choice) if options.origin else None
    agent, settings, preset = configured_by_command(
        recipe, options.env, options.preset or not options.no_preset, start, options.config, flags
    )
    out = options.out or _new_folder(recipe.name, options.env)
    if not options.no_preset:
        file = "" if recipe.is_shipped else f" in presets/{recipe.name.rpartition(':')[2]}.toml"
        reason = f"none{file} fits" if preset else f"{options.config} is a run's, and is complete"
        name = preset and preset.name
        used = f"the preset for {name}" if name else f"no preset, as {reason}"
        print(f"Training {recipe.name} with {used}.", flush=True)
    settings |= {"out": out, "weights_only": options.weights_only}
    settings |= {} if options.name is None else {"name": options.name}
    report(train(agent, options.env, **settings))


def _new_folder(algo: str, env: str) -> Path:
    from trl_agents._store.folder import folder_name

    stem = folder_name(algo, env)
    names = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
    return next(path for name in names if not (path := Path("runs", name)).exists())
