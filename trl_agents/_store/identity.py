"""Checksums of the user's code in an agent or an environment, which is part of what a run is."""

import hashlib
from collections.abc import Sequence

import gymnasium as gym

from trl_agents._agent.agent import Agent
from trl_agents._envs.batch import EnvSource
from trl_agents._recipe.recipe import Recipe, origin_of
from trl_agents._store.code_text import spelt, texts_of
from trl_agents._training.assembly import Source

Code = dict[str, str]  # a checksum for each of "agent", "policy", "network" and "env" that has any

_ACTIVATIONS = "torch.nn.modules.activation"  # which no shape of a weight gives away


def of_recipe(recipe: Recipe) -> Code:
    if recipe.is_shipped:
        return {}
    # A run stores the values of its settings, so their defaults may change.
    return _checksum("agent", [recipe], recipe.__module__, recipe.Settings.__mro__)


def of_agent(agent: Agent) -> Code:
    if origin := origin_of(agent):
        given = [origin.values[name] for name in origin.recipe.schema.in_code]
        return of_recipe(origin.recipe) | _checksum("network", given)
    policy, rest = agent.parts()
    return _checksum("agent", [*policy, *rest]) | _checksum("policy", policy)


def of_source(source: Source) -> Code:
    if not isinstance(source, EnvSource) or not (code := _checksum("env", source.parts)):
        return {}
    registered = gym.registry.get(source.spec.id) if source.spec else None
    return (
        {"env": of_values([code, registered.kwargs])} if registered and registered.kwargs else code
    )


def of_values(values: object) -> str:
    return _digest(spelt(values, []))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _checksum(
    name: str, parts: list[object], package: str = "__main__", settings: Sequence[type] = ()
) -> Code:
    layers = [x.__name__ for x in parts if isinstance(x, type) and x.__module__ == _ACTIVATIONS]
    whole = "\n".join([*layers, *texts_of(parts, package, settings)])
    return {name: _digest(whole)} if whole else {}
