"""TorchRL's losses as pure functions that compile and vmap.

What `__all__` lists is public. Modules and attributes that start with an underscore are not.
"""

import importlib
from typing import TYPE_CHECKING

from trl_agents._base import checkout as _checkout
from trl_agents._base.naming import SHIPPED_RECIPES as _SHIPPED

if TYPE_CHECKING:
    from trl_agents import (
        data,
        explore,
        losses,
        memory,
        networks,
        optim,
        random,
        returns,
        schedules,
        settings,
    )
    from trl_agents._agent.agent import Agent, State
    from trl_agents._agent.compose import compose
    from trl_agents._agent.phases import Phase
    from trl_agents._agent.recipe import recipe
    from trl_agents._agent.stages import Stage
    from trl_agents._agent.team import groups, team
    from trl_agents._base.errors import InputError, RunError
    from trl_agents._benchmark.speed import benchmark
    from trl_agents._envs.datasets import SampleForm
    from trl_agents._envs.hosts.wrappers import MaskFromInfo
    from trl_agents._envs.pure import Env
    from trl_agents._envs.spaces import Spaces
    from trl_agents._envs.teams import Group
    from trl_agents._recipes.a2c import a2c
    from trl_agents._recipes.bicnet import bicnet
    from trl_agents._recipes.crossq import crossq
    from trl_agents._recipes.ddpg import ddpg
    from trl_agents._recipes.dqn import dqn
    from trl_agents._recipes.iddpg import iddpg
    from trl_agents._recipes.iql import iql
    from trl_agents._recipes.maddpg import maddpg
    from trl_agents._recipes.ppo import ppo
    from trl_agents._recipes.pqn import pqn
    from trl_agents._recipes.sac import sac
    from trl_agents._recipes.td3 import td3
    from trl_agents._recipes.td3_bc import td3_bc
    from trl_agents._recipes.wgan import wgan
    from trl_agents._runs.check import check
    from trl_agents._runs.evaluation import evaluate
    from trl_agents._runs.export import export
    from trl_agents._runs.plot import plot
    from trl_agents._runs.run import Run
    from trl_agents._runs.stored import load, load_agent, resume, save
    from trl_agents._runs.train import train
    from trl_agents._settings.fields import setting
    from trl_agents._training.training import Training, training
    from trl_agents._transforms.jit import jit
    from trl_agents._transforms.loops import scan

__version__ = "0.1.0"

_checkout.find_losses_without_the_link()

__all__ = [
    "Agent",
    "Env",
    "Group",
    "InputError",
    "MaskFromInfo",
    "Phase",
    "Run",
    "RunError",
    "SampleForm",
    "Spaces",
    "Stage",
    "State",
    "Training",
    "a2c",
    "benchmark",
    "bicnet",
    "check",
    "compose",
    "crossq",
    "data",
    "ddpg",
    "dqn",
    "evaluate",
    "explore",
    "export",
    "groups",
    "iddpg",
    "iql",
    "jit",
    "load",
    "load_agent",
    "losses",
    "maddpg",
    "memory",
    "networks",
    "optim",
    "plot",
    "ppo",
    "pqn",
    "random",
    "recipe",
    "resume",
    "returns",
    "sac",
    "save",
    "scan",
    "schedules",
    "setting",
    "settings",
    "td3",
    "td3_bc",
    "team",
    "train",
    "training",
    "wgan",
]

# Names load on first use, so that the command line can answer --help without importing torch.
_HOMES = {
    **{name: f"_recipes.{name}" for name in _SHIPPED},
    **dict.fromkeys(("groups", "team"), "_agent.team"),
    **dict.fromkeys(("InputError", "RunError"), "_base.errors"),
    **dict.fromkeys(("Agent", "State"), "_agent.agent"),
    **dict.fromkeys(("load", "load_agent", "resume", "save"), "_runs.stored"),
    "MaskFromInfo": "_envs.hosts.wrappers",
    "Phase": "_agent.phases",
    "Stage": "_agent.stages",
    "Run": "_runs.run",
    "benchmark": "_benchmark.speed",
    "check": "_runs.check",
    "compose": "_agent.compose",
    "evaluate": "_runs.evaluation",
    "export": "_runs.export",
    "plot": "_runs.plot",
    "jit": "_transforms.jit",
    "scan": "_transforms.loops",
    "recipe": "_agent.recipe",
    "setting": "_settings.fields",
    "Spaces": "_envs.spaces",
    "Group": "_envs.teams",
    "SampleForm": "_envs.datasets",
    "Env": "_envs.pure",
    **dict.fromkeys(("Training", "training"), "_training.training"),
    "train": "_runs.train",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'trl_agents' has no attribute '{name}'")
    module = importlib.import_module(f"trl_agents.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
