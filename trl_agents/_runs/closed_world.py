"""Tells whether a run is made of nothing but shipped code and its settings."""

import cloudpickle

from trl_agents._base import processes
from trl_agents._envs.batch import EnvSource
from trl_agents._settings.config import Config
from trl_agents._settings.run import ADJUSTABLE, REPORTING
from trl_agents._training.assembly import Process, Source

_NOT_TRACED = {"seed", "seeds", *ADJUSTABLE, *REPORTING} - {"device"}


def facts(config: Config, source: Source, process: Process) -> object:
    """All that its steps depend on besides code. None if any code of the user's may have run."""
    origin = process.agent.traits.origin
    if not (processes.is_a_command() and origin and origin.recipe.is_shipped):
        return None
    if not (isinstance(source, EnvSource) and source.id and process.envs):
        return None
    if ":" in source.id or config.settings.get("wrappers"):  # these name a module
        return None
    settings = {name: x for name, x in config.settings.items() if name not in _NOT_TRACED}
    spaces = cloudpickle.dumps(source.spaces)
    return config.agent, source.id, settings, spaces, source.time_limit, process.envs.has_gaps
