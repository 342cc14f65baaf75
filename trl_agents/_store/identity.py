"""Checksums of the user's code in an agent or an environment, which is part of what a run is."""

import hashlib
from pathlib import Path

import gymnasium as gym

from trl_agents._agent.agent import Agent
from trl_agents._base.errors import InputError
from trl_agents._envs.batch import EnvSource
from trl_agents._recipe.recipe import Recipe, origin_of
from trl_agents._settings.config import Config
from trl_agents._store.code_text import CoarseWalk, Walk, is_layer
from trl_agents._store.folder import RunFolder
from trl_agents._training.assembly import Source

Code = dict[str, str]  # a checksum for each of "agent", "policy", "network" and "env" that has any
Kind = type[CoarseWalk]

_DIGITS = {CoarseWalk: 16, Walk: 20}  # which tell the kinds of checksum apart
_ACTIVATIONS = "torch.nn.modules.activation"
_ADVICE = "If the weights mean the same to it, give --changed-code, or changed_code=True."


def of_recipe(recipe: Recipe, kind: Kind = Walk) -> Code:
    if recipe.is_shipped:
        return {}
    parts: list[object] = [recipe]
    if kind is Walk:
        parts += [recipe.Settings, *(recipe.schema.defaults[x] for x in recipe.schema.in_code)]
    # A run stores the values of its settings, so their defaults may change.
    return _checksum("agent", parts, kind(recipe.__module__, recipe.Settings.__mro__))


def of_agent(agent: Agent, kind: Kind = Walk) -> Code:
    if origin := origin_of(agent):
        given = [origin.values[name] for name in origin.recipe.schema.in_code]
        return of_recipe(origin.recipe, kind) | _checksum("network", given, kind())
    policy, rest = agent.parts()
    return _checksum("agent", [*policy, *rest], kind()) | _checksum("policy", policy, kind())


def of_source(source: Source, kind: Kind = Walk) -> Code:
    if not isinstance(source, EnvSource):
        return {}
    # Gymnasium notes the arguments of what it makes, and those are compared as the task.
    parts = [type(x) if _is_registered(x) else x for x in source.parts]
    registered = gym.registry.get(source.spec.id) if source.spec else None
    if kind is Walk and source.spec:
        parts += [source.spec.entry_point, *filter(callable, source.spec.kwargs.values())]
    code = _checksum("env", parts, kind())
    if code and registered and registered.kwargs:
        return {"env": of_values([code, registered.kwargs], kind)}
    return code


def of_values(values: object, kind: Kind = CoarseWalk) -> str:
    return _digest(kind().spelt(values), kind)


def kind_in(config: Config) -> Kind:
    """The walk that gave a run's checksums."""
    lengths = {len(str(x)) for x in config.provenance.get("code", {}).values()}
    return CoarseWalk if _DIGITS[CoarseWalk] in lengths else Walk


def check_agent(folder: RunFolder, config: Config, agent: Agent, part: str = "") -> None:
    """All of it, or the one `part`. Weights that fit can mean something else to other code."""
    origin, code = origin_of(agent), of_agent(agent, kind_in(config))
    if origin and config.agent and origin.recipe.is_shipped != (":" not in config.agent):
        raise InputError(
            f"{folder.path} was made by {config.agent}, not by {origin.recipe.name}. {_ADVICE}"
        )
    code = {name: x for name, x in code.items() if part in ("", name)}
    _refuse(folder, edited(config, code, origin.recipe.file if origin else None))


def check_source(folder: RunFolder, config: Config, source: Source) -> None:
    _refuse(folder, edited(config, of_source(source, kind_in(config)), None))


def edited(config: Config, now: Code, file: Path | None) -> list[str]:
    """Of the parts that `now` names. Format 1 has only a checksum of the recipe's `file`."""
    then = config.provenance.get("code", {})
    if "file" in then and file and file.is_file():
        now = {"file": hashlib.sha256(file.read_bytes()).hexdigest()}
    return [part for part, checksum in now.items() if then.get(part, checksum) != checksum]


def _refuse(folder: RunFolder, parts: list[str]) -> None:
    for part in parts:
        noun = {"file": "agent", "env": "environment"}.get(part, part)
        raise InputError(
            f"The code of the {noun} has changed since it made {folder.path}. {_ADVICE}"
        )


def _is_registered(env: object) -> bool:
    return isinstance(env, gym.Env) and not isinstance(env, gym.Wrapper) and env.spec is not None


def _digest(text: str, kind: Kind) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[: _DIGITS[kind]]


def _checksum(name: str, parts: list[object], walk: CoarseWalk) -> Code:
    """Layers count in their order."""
    if isinstance(walk, Walk):
        layers = [walk.spelt(x) for x in parts if is_layer(x)]
    else:
        layers = [x.__name__ for x in parts if isinstance(x, type) and x.__module__ == _ACTIVATIONS]
    whole = "\n".join([*layers, *walk.texts_of(parts)])
    return {name: _digest(whole, type(walk))} if whole else {}
