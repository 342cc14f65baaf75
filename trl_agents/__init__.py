"""TorchRL's losses as pure functions that compile and vmap.

What `__all__` lists is public. Modules and attributes that start with an underscore are not.
"""

import importlib
import os
from typing import TYPE_CHECKING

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
    from trl_agents._agent.teams.team import groups, team
    from trl_agents._agent.update.phases import Phase
    from trl_agents._agent.update.stages import Stage
    from trl_agents._base.errors import InputError, RunError
    from trl_agents._datasets.source import SampleForm
    from trl_agents._envs.hosts.wrappers import MaskFromInfo
    from trl_agents._envs.pure.env import Env
    from trl_agents._envs.spaces import Spaces
    from trl_agents._envs.teams import Group
    from trl_agents._jit import jit, scan
    from trl_agents._recipe.recipe import recipe
    from trl_agents._run.evaluation import evaluate
    from trl_agents._run.resume import resume
    from trl_agents._run.run import Run, save
    from trl_agents._run.train import train
    from trl_agents._settings.fields import setting
    from trl_agents._store.loading import load, load_agent
    from trl_agents._tools.benchmark.speed import benchmark
    from trl_agents._tools.check.checks import check
    from trl_agents._tools.export import export
    from trl_agents._tools.plot.drawing import plot
    from trl_agents._training.training import Training, training
    from trl_agents.recipes.a2c import a2c
    from trl_agents.recipes.bicnet import bicnet
    from trl_agents.recipes.crossq import crossq
    from trl_agents.recipes.ddpg import ddpg
    from trl_agents.recipes.dqn import dqn
    from trl_agents.recipes.iddpg import iddpg
    from trl_agents.recipes.iql import iql
    from trl_agents.recipes.maddpg import maddpg
    from trl_agents.recipes.ppo import ppo
    from trl_agents.recipes.pqn import pqn
    from trl_agents.recipes.sac import sac
    from trl_agents.recipes.td3 import td3
    from trl_agents.recipes.td3_bc import td3_bc
    from trl_agents.recipes.wgan import wgan

__version__ = "0.1.0"

# In a clone, `losses` is a link to the top-level folder, but Git on Windows makes a file of it.
if not os.path.isdir(os.path.join(__path__[0], "losses")):
    __path__.append(os.path.dirname(__path__[0]))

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
_MODULES = {
    "_agent.agent": "Agent State",
    "_agent.compose": "compose",
    "_agent.teams.team": "groups team",
    "_agent.update.phases": "Phase",
    "_agent.update.stages": "Stage",
    "_base.errors": "InputError RunError",
    "_datasets.source": "SampleForm",
    "_envs.hosts.wrappers": "MaskFromInfo",
    "_envs.pure.env": "Env",
    "_envs.spaces": "Spaces",
    "_envs.teams": "Group",
    "_jit": "jit scan",
    "_recipe.recipe": "recipe",
    "_run.evaluation": "evaluate",
    "_run.resume": "resume",
    "_run.run": "Run save",
    "_run.train": "train",
    "_settings.fields": "setting",
    "_store.loading": "load load_agent",
    "_tools.benchmark.speed": "benchmark",
    "_tools.check.checks": "check",
    "_tools.export": "export",
    "_tools.plot.drawing": "plot",
    "_training.training": "Training training",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
_HOMES |= {name: f"recipes.{name}" for name in _SHIPPED}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'trl_agents' has no attribute '{name}'")
    module = importlib.import_module(f"trl_agents.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
