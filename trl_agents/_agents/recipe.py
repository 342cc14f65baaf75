"""What the recipes share: their keyword arguments, and the parts that settings choose."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from trl_agents import explore, optim
from trl_agents._base.errors import InputError
from trl_agents._compose.agent import Agent, Recipe
from trl_agents._envs.source import EnvLike, spaces_of
from trl_agents._envs.spaces import Spaces
from trl_agents._parts.explore import Exploration
from trl_agents._parts.optim import Optimizer
from trl_agents._parts.schedules import Scalar
from trl_agents._settings.agents import AGENTS, AgentSettings, NoisyActorSettings
from trl_agents.schedules import linear

S = TypeVar("S", bound=AgentSettings)

_FITTING = {
    Discrete: ("dqn", "a2c", "ppo"),
    MultiDiscrete: ("a2c", "ppo"),
    Box: ("ddpg", "td3", "sac", "a2c", "ppo"),
}


class MakeAgent(Protocol):
    def __call__(self, env: EnvLike | Spaces, **settings: Any) -> Agent: ...


def recipe(build: Callable[[Spaces, S], Agent]) -> MakeAgent:
    """Give a recipe its public form: an environment, and its settings as keyword arguments."""
    name = build.__name__
    kind: Any = AGENTS[name]

    @functools.wraps(build)
    def make(env: EnvLike | Spaces, **settings: Any) -> Agent:
        chosen, spaces = kind.of(settings), spaces_of(env)
        fitting = next(
            names for space, names in _FITTING.items() if isinstance(spaces.action, space)
        )
        if name not in fitting:
            raise InputError(
                f"{name} can't act in {spaces.action}. Use one of: {', '.join(fitting)}."
            )
        with torch.random.fork_rng([]):  # building a layer draws weights, which `init` replaces
            agent = build(spaces, chosen)
        agent._recipe = Recipe(name, chosen, make)
        return agent

    _document(make, kind)
    return make


def _document(make: Any, kind: type[AgentSettings]) -> None:
    """Show the settings in `help()` and in editors."""
    defaults, keyword = dataclasses.asdict(kind()), inspect.Parameter.KEYWORD_ONLY
    env = inspect.Parameter("env", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names = [inspect.Parameter(name, keyword, default=defaults.get(name)) for name in kind.names()]
    make.__signature__ = inspect.Signature([env, *names], return_annotation=Agent)
    lines = [f"    {name}: {about.help}" for name, about in kind.abouts().items()]
    make.__doc__ = "\n".join([inspect.cleandoc(make.__doc__), "", "Args:", *lines])


def optimizer(s: AgentSettings, lr: float) -> Optimizer:
    rate = linear(lr, lr * s.lr_end_fraction, s.lr_decay_updates) if s.lr_decay_updates else lr
    options: dict[str, Any] = {"weight_decay": s.weight_decay, "max_grad_norm": s.max_grad_norm}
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
