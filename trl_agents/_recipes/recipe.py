"""What the recipes share: their keyword arguments, and the parts that settings choose."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from trl_agents import explore, optim
from trl_agents._agent.agent import Agent
from trl_agents._agent.team import groups, team
from trl_agents._agent.traits import Recipe
from trl_agents._base.errors import InputError, suggestion
from trl_agents._envs.datasets import DataLike, DataSource, SampleForm
from trl_agents._envs.source import EnvLike, spaces_of
from trl_agents._envs.spaces import Spaces
from trl_agents._envs.teams import Group, TeamSpaces
from trl_agents._settings.agents import AGENTS, AgentSettings, NoisyActorSettings, TeamSettings
from trl_agents.explore import Exploration
from trl_agents.optim import Optimizer
from trl_agents.schedules import Scalar, linear

S = TypeVar("S", bound=AgentSettings)

_FITTING = {
    Discrete: ("dqn", "a2c", "ppo"),
    MultiDiscrete: ("a2c", "ppo"),
    Box: ("ddpg", "td3", "sac", "a2c", "ppo"),
}
_FOR_TEAMS = [name for name, kind in AGENTS.items() if issubclass(kind, TeamSettings)]


class MakeAgent(Protocol):
    def __call__(self, env: EnvLike | Spaces | DataLike, **settings: object) -> Agent: ...


def recipe(build: Callable[[Any, S], Agent]) -> MakeAgent:
    """Give a recipe its public form: an environment, and its settings as keyword arguments."""
    name = build.__name__
    kind: Any = AGENTS[name]
    fit = _for_team if issubclass(kind, TeamSettings) else _for_one
    of_data = not kind.experience.needs_env

    @functools.wraps(build)
    def make(env: Any, **settings: object) -> Agent:
        chosen = kind.of(settings)
        subject: Any = _form_of(env) if of_data else spaces_of(env)
        with torch.random.fork_rng([]):  # building a layer draws weights, which `init` replaces
            agent = build(subject, chosen) if of_data else fit(build, subject, chosen)
        agent.traits = dataclasses.replace(
            agent.traits,
            name=name,
            recipe=Recipe(name, chosen, make, subject),
            run_defaults=kind.run_defaults,
        )
        return agent

    _document(make, kind)
    return make


def _form_of(data: DataLike | SampleForm) -> SampleForm:
    return data if isinstance(data, SampleForm) else DataSource(data).form


def _for_one(build: Callable[..., Agent], spaces: Spaces, s: AgentSettings) -> Agent:
    name = build.__name__
    if isinstance(spaces, TeamSpaces):
        raise InputError(
            f"This environment has several agents. Use one of: {', '.join(_FOR_TEAMS)}. In "
            f"Python, ta.team can also give a group to {name}."
        )
    spaces = spaces.each if isinstance(spaces, Group) else spaces
    fitting = next(names for space, names in _FITTING.items() if isinstance(spaces.action, space))
    if name not in fitting:
        raise InputError(f"{name} can't act in {spaces.action}. Use one of: {', '.join(fitting)}.")
    return build(spaces, s)


def _for_team(build: Callable[..., Agent], spaces: Spaces, s: TeamSettings) -> Agent:
    if isinstance(spaces, Group):
        return build(spaces, s)
    found = groups(spaces)
    for name in set(s.random_groups) - {name.lower() for name in found}:
        raise InputError(f"There is no group '{name}'. {suggestion(name, found)}")
    policies = {
        name: "random" if name.lower() in s.random_groups else build(group, s)
        for name, group in found.items()
    }
    return team(spaces, policies)


def _document(make: Any, kind: type[AgentSettings]) -> None:
    """Show the settings in `help()` and in editors."""
    defaults, keyword = dataclasses.asdict(kind()), inspect.Parameter.KEYWORD_ONLY
    env = inspect.Parameter("env", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names = [inspect.Parameter(name, keyword, default=defaults.get(name)) for name in kind.names()]
    make.__signature__ = inspect.Signature([env, *names], return_annotation=Agent)
    lines = [f"    {name}: {about.help}" for name, about in kind.declarations().items()]
    make.__doc__ = "\n".join([inspect.cleandoc(make.__doc__), "", "Args:", *lines])


def optimizer(s: AgentSettings, lr: float) -> Optimizer:
    rate = linear(lr, lr * s.lr_end_fraction, s.lr_decay_updates) if s.lr_decay_updates else lr
    options: dict[str, object] = {"weight_decay": s.weight_decay, "max_grad_norm": s.max_grad_norm}
    if s.optimizer != "sgd":
        options["eps"] = s.optimizer_eps
    if s.optimizer in ("adam", "adamw"):
        options["betas"] = s.betas
    make: Callable[..., Optimizer] = getattr(optim, s.optimizer)
    return make(rate, **options)


def action_noise(s: NoisyActorSettings) -> Exploration:
    scale: Scalar = linear(1.0, s.noise_end, s.noise_steps) if s.noise_steps else 1.0
    if s.noise == "ou":
        return explore.ou(s.sigma, s.theta, s.dt, scale=scale)
    return explore.gaussian(s.sigma, scale=scale)
