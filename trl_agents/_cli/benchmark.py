"""`trl-agents benchmark`"""

import importlib.util
import json
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

import tyro

from trl_agents._base.errors import InputError
from trl_agents._base.naming import agent_name
from trl_agents._cli.flags import parse_with_settings, recipe_named
from trl_agents._settings.fields import SettingValues
from trl_agents._settings.ids import PURE
from trl_agents._tools.benchmark.results import Result


@dataclass(frozen=True)
class Task:
    """An agent on an environment.

    Attributes:
        settings: What differs from the defaults.
        preset: Start from the shipped settings, and not from the defaults.
        needs: A module without which a run of all the standard tasks passes it over.
        skip: The parts that such a run leaves out.
        by_name: Whether a command that names this agent and environment gets these settings.
    """

    algo: str
    env: str
    settings: SettingValues = field(default_factory=dict)
    populations: tuple[int, ...] = ()
    preset: bool | str = False
    needs: str | None = None
    skip: tuple[str, ...] = ()
    by_name: bool = True


_LONG_PARTS = ("score", "process")
# DQN is plain, as Stable-Baselines3's is. RLtools' PPO doesn't clip gradients.
_PPO = {"envs": 4, "rollout": 1_024, "epochs": 2, "minibatches": 16, "max_grad_norm": 0}
_PONG = {"batch_size": 32, "update_every": 4, "warmup": 100, "buffer_size": 10_000}
STANDARD = (
    Task("ppo", "pure/HalfCheetah-v5", {}, (4,), preset=True, needs="mujoco", skip=_LONG_PARTS),
    Task("ppo", "gymnax/Breakout-MinAtar", preset=True, needs="gymnax", skip=_LONG_PARTS),
    Task("dqn", "pure/CartPole-v1", {"double": False}, populations=(32,)),
    Task("ddpg", "Pendulum-v1"),
    Task("a2c", "pure/CartPole-v1"),
    Task("ppo", "pure/Pendulum-v1", {"activation": "relu", **_PPO}),
    Task("ppo", "pure/CartPole-v1", {"recurrent": "gru"}, skip=_LONG_PARTS, by_name=False),
    Task("sac", "pure/Pendulum-v1", {"hidden": (64, 64), "batch_size": 100}),
    Task("bicnet", "pure/simple_spread_v4", preset=True, needs="mpe2", skip=_LONG_PARTS),
    Task(
        "dqn",
        "ALE/Pong-v5",
        {"hidden": (512,), "dueling": True, **_PONG},
        needs="ale_py",
        skip=_LONG_PARTS,
    ),
)


@dataclass
class Options:
    """Run our agents beside stock TorchRL and, where installed, Stable-Baselines3 and RLtools. All
    get the same settings: a standard workload's, or else the defaults, not the presets. --steps is
    the length of the scored runs."""

    algo: tyro.conf.Positional[str | None] = None
    """An agent. Without one: the standard workloads."""
    env: tyro.conf.Positional[str | None] = None
    """An environment. With pure/..., the others run on its original, and we run on both."""
    preset: str | None = None
    """Start from this preset, such as torchrl or CartPole-v1."""
    seconds: float = 1.0
    """The length of one turn."""
    rounds: int = 7
    """Turns for each contender."""
    populations: tuple[int, ...] | None = None
    """Also train this many seeds at once, for each number given."""
    score_seeds: int = 3
    """Scored runs for each library."""
    target_return: float | None = None
    """The return to which those runs are timed. By default, one that all reach."""
    skip: tuple[str, ...] = ()
    """Any of compile (TorchRL under torch.compile), sb3, rltools, cores (a population on two
    threads), floor, score and process."""
    brief: bool = False
    """Skip the scores, and time whole processes only for dqn on CartPole."""
    json: bool = False
    """Print JSON, and nothing else, on standard output."""
    save: Path | None = None
    """Write the JSON to this file as well."""
    chart: Path | None = None
    """Draw a chart, as PNG, SVG or PDF."""


def main(arguments: list[str]) -> None:
    options, given = parse_with_settings(Options, "benchmark", arguments)
    if options.algo and not options.env:
        raise InputError("Give an environment after the agent, such as CartPole-v1.")

    if options.preset is not None and not options.algo:
        raise InputError("--preset needs an agent and an environment.")

    from trl_agents._store.files import replacing
    from trl_agents._tools.benchmark import display
    from trl_agents._tools.plot.drawing import check_figure

    if options.chart:
        check_figure(options.chart)
    results = []
    for task in [_named(agent_name(options.algo), str(options.env))] if options.algo else STANDARD:
        if task.needs and not importlib.util.find_spec(task.needs):
            print(f"Leaving out {task.algo} on {task.env}: it needs {task.needs}.", file=sys.stderr)
            continue
        print(f"Measuring {task.algo} on {task.env}. This takes a while.", file=sys.stderr)
        results.append(_measure(task, options, given))
        if not options.json:
            display.print_table(results[-1])
        if options.save:  # after each, so that one that fails loses no other
            with replacing(options.save) as file:
                file.write_text(_as_json(results) + "\n", "utf-8")
    if options.json:
        print(_as_json(results))
    if options.chart:
        display.draw_chart(results, options.chart)


def _as_json(results: list[Result]) -> str:
    return json.dumps({"workloads": results}, indent=2)


def _named(algo: str, env: str) -> Task:
    """With the standard settings, if it has any."""
    for task in (task for task in STANDARD if task.by_name):
        if (task.algo, task.env.removeprefix(PURE)) == (algo, env.removeprefix(PURE)):
            return replace(task, env=env, needs=None, skip=())
    return Task(algo, env)


def _measure(task: Task, options: Options, given: SettingValues) -> Result:
    from trl_agents._run.precedence import configured
    from trl_agents._tools.benchmark.speed import benchmark

    recipe = recipe_named(task.algo)
    if options.preset is not None:
        task = replace(task, preset=options.preset, settings={})
    agent, settings, _ = configured(recipe, task.env, task.preset, [], [task.settings, given])
    skip = options.skip + task.skip
    if options.brief:
        is_dqn = (task.algo, task.env.removeprefix(PURE)) == ("dqn", "CartPole-v1")
        skip += ("score",) if is_dqn else _LONG_PARTS
    return benchmark(
        agent,
        task.env,
        seconds=options.seconds,
        rounds=options.rounds,
        populations=task.populations if options.populations is None else options.populations,
        score_seeds=options.score_seeds,
        target_return=options.target_return,
        skip=skip,
        **settings,
    )
