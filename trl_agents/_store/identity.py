"""Checksums of the user's code in an agent or an environment, which is part of what a run is."""

import hashlib
from pathlib import Path

import gymnasium as gym

from trl_agents._agent.agent import Agent
from trl_agents._base.errors import InputError
from trl_agents._envs.batch import EnvSource
from trl_agents._envs.hosts.source import HostSource
from trl_agents._envs.jax.env import Translation
from trl_agents._envs.physics.robot import MuJoCo
from trl_agents._recipe.recipe import Recipe, origin_of
from trl_agents._settings.config import Config
from trl_agents._store.code_text import Walk, is_layer
from trl_agents._store.folder import RunFolder
from trl_agents._training.assembly import Source

Code = dict[str, str]  # checksums of any "agent", "policy", "network", "env", "model" and "factory"

_ADVICE = "If the weights mean the same to it, give --changed-code, or changed_code=True."


def of_recipe(recipe: Recipe) -> Code:
    if recipe.is_shipped:
        return {}
    parts = [recipe, recipe.Settings, *(recipe.schema.defaults[x] for x in recipe.schema.in_code)]
    # A run stores the values of its settings, so their defaults may change.
    return _checksum("agent", parts, recipe.__module__, recipe.Settings.__mro__)


def of_agent(agent: Agent) -> Code:
    if origin := origin_of(agent):
        given = [origin.values[name] for name in origin.recipe.schema.in_code]
        return of_recipe(origin.recipe) | _checksum("network", given)
    policy, rest = agent.parts()
    return _checksum("agent", [*policy, *rest]) | _checksum("policy", policy)


def of_source(source: Source) -> Code:
    if not isinstance(source, EnvSource):
        return {}
    # Gymnasium notes the arguments of what it makes, and those are compared as the task.
    parts = [type(x) if _is_registered(x) else x for x in source.parts]
    registered = gym.registry.get(source.spec.id) if source.spec else None
    if source.spec:
        parts += [source.spec.entry_point, *filter(callable, source.spec.kwargs.values())]
    code = _checksum("env", parts)
    if code and registered and registered.kwargs:
        code = {"env": of_values([code, registered.kwargs])}
    if isinstance(env := getattr(source, "env", None), MuJoCo):
        code["model"] = of_values(env.definition())
    if not source.id and isinstance(env, Translation):
        code = {"env": of_values([_checksum("env", [env.unwrapped]), env.numbers])}
    if isinstance(source, HostSource) and not source.is_instance:
        code |= _checksum("factory", [source.given])
    return code


def of_values(values: object) -> str:
    return _digest(Walk().spelt(values))


def check_agent(folder: RunFolder, config: Config, agent: Agent, part: str = "") -> None:
    """All of it, or the one `part`. Weights that fit can mean something else to other code."""
    origin, code = origin_of(agent), of_agent(agent)
    if origin and config.agent and origin.recipe.is_shipped != (":" not in config.agent):
        raise InputError(
            f"{folder.path} was made by {config.agent}, not by {origin.recipe.name}. {_ADVICE}"
        )
    code = {name: x for name, x in code.items() if part in ("", name)}
    _refuse(folder, edited(config, code, origin.recipe.file if origin else None))


def check_source(folder: RunFolder, config: Config, source: Source) -> None:
    _refuse(folder, edited(config, of_source(source), None))


def edited(config: Config, now: Code, file: Path | None) -> list[str]:
    """Of the parts that `now` names. Format 1 has only a checksum of the recipe's `file`."""
    then = config.provenance.get("code", {})
    if "file" in then and file and file.is_file():
        now = {"file": hashlib.sha256(file.read_bytes()).hexdigest()}
    return [part for part, checksum in now.items() if then.get(part, checksum) != checksum]


def _refuse(folder: RunFolder, parts: list[str]) -> None:
    for part in parts:
        noun = {"file": "agent", "env": "environment", "factory": "environment"}.get(part, part)
        raise InputError(
            f"The code of the {noun} has changed since it made {folder.path}. {_ADVICE}"
        )


def _is_registered(env: object) -> bool:
    return isinstance(env, gym.Env) and not isinstance(env, gym.Wrapper) and env.spec is not None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _checksum(
    name: str, parts: list[object], package: str = "__main__", settings: tuple[type, ...] = ()
) -> Code:
    walk = Walk(package, settings)
    layers = [walk.spelt(x) for x in parts if is_layer(x) or type(x) is tuple]  # in their order
    whole = "\n".join([*layers, *walk.texts_of(parts)])
    return {name: _digest(whole)} if whole else {}
