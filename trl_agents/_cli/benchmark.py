"""`trl-agents benchmark`"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from trl_agents._base.errors import InputError
from trl_agents._base.naming import agent_name
from trl_agents._benchmark.results import Result
from trl_agents._cli.flags import named_recipe, parse, recipe_named, setting_flags
from trl_agents._settings.config import layered
from trl_agents._settings.fields import SettingValues
from trl_agents._settings.run import RunSettings

# Each with what differs from the defaults (DQN is plain, as Stable-Baselines3's is), and the
# populations that are measured too.
STANDARD: dict[tuple[str, str], tuple[dict[str, object], tuple[int, ...]]] = {
    ("dqn", "CartPole-v1"): ({"double": False}, (32,)),
    ("ddpg", "Pendulum-v1"): ({}, ()),
    ("a2c", "CartPole-v1"): ({}, ()),
}


@dataclass
class Options:
    """Run our agents beside stock TorchRL and, if it is installed, Stable-Baselines3. All get the
    same settings: the defaults, not the presets. --steps is the length of the scored runs."""

    algo: tyro.conf.Positional[str | None] = None
    """An agent. Without one: dqn and a2c on CartPole, and ddpg on Pendulum."""
    env: tyro.conf.Positional[str | None] = None
    """A Gymnasium id."""
    seconds: float = 1.0
    """The length of one turn."""
    rounds: int = 11
    """Turns for each contender."""
    populations: tuple[int, ...] | None = None
    """Also train this many seeds at once, for each number given."""
    score_seeds: int = 3
    """Scored runs for each library."""
    skip: tuple[str, ...] = ()
    """Any of compile (TorchRL under torch.compile), sb3, floor, score and process."""
    json: bool = False
    """Print JSON, and nothing else, on standard output."""
    save: Path | None = None
    """Write the JSON to this file as well."""
    chart: Path | None = None
    """Draw a chart, as PNG, SVG or PDF."""


def main(arguments: list[str]) -> None:
    options, given = parse(Options, "benchmark", arguments, setting_flags(named_recipe(arguments)))
    if options.algo and not options.env:
        raise InputError("Give an environment after the agent, such as CartPole-v1.")

    from trl_agents._benchmark import display
    from trl_agents._runs.plot import check_figure
    from trl_agents._runs.storage.files import replacing

    if options.chart:
        check_figure(options.chart)
    results = []
    for task in [(agent_name(options.algo), str(options.env))] if options.algo else STANDARD:
        print(f"Measuring {' on '.join(task)}. This takes some minutes.", file=sys.stderr)
        results.append(_measure(task, options, given))
        if not options.json:
            display.print_table(results[-1])
    text = json.dumps({"workloads": results}, indent=2)
    if options.json:
        print(text)
    if options.save:
        with replacing(options.save) as file:
            file.write_text(text + "\n", "utf-8")
    if options.chart:
        display.draw_chart(results, options.chart)


def _measure(task: tuple[str, str], options: Options, given: SettingValues) -> Result:
    from trl_agents._benchmark.speed import benchmark
    from trl_agents._training.assembly import make_agent, open_source

    (algo, env), (standard, populations) = task, STANDARD.get(task, ({}, ()))
    recipe = recipe_named(algo)
    agent_settings, settings = layered(recipe.schema, standard, given)
    source = open_source(recipe.experience, env, RunSettings.of(recipe.run_defaults | settings))
    return benchmark(
        make_agent(recipe, source, agent_settings),
        env,
        seconds=options.seconds,
        rounds=options.rounds,
        populations=populations if options.populations is None else options.populations,
        score_seeds=options.score_seeds,
        skip=options.skip,
        **settings,
    )
