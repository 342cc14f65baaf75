"""From whatever the user calls an environment to a source of them."""

import dataclasses
import importlib
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from torchrl.envs import EnvBase

from trl_agents._base.errors import InputError, suggestion
from trl_agents._envs.batch import EnvSource
from trl_agents._envs.hosts.source import HostSource, explaining, is_instance, make_env
from trl_agents._envs.hosts.wrappers import MaskFromInfo, named_wrapper
from trl_agents._envs.jax.env import from_gymnax
from trl_agents._envs.pure import hyper
from trl_agents._envs.pure.batch import PureSource
from trl_agents._envs.pure.env import Env
from trl_agents._envs.shipped import SHIPPED
from trl_agents._envs.spaces import GymEnv, GymVectorEnv, Spaces
from trl_agents._envs.teams import TeamSpaces
from trl_agents._settings.ids import GYMNAX, PURE
from trl_agents._settings.run import RunSettings

Instance: TypeAlias = Env[object] | GymEnv | GymVectorEnv | EnvBase
EnvLike: TypeAlias = str | Instance | Callable[..., Instance]


def source_of(
    env: EnvLike,
    kwargs: Mapping[str, object] | None = None,
    mask_from_info: bool = False,
    wrappers: Sequence[str] = (),
) -> EnvSource:
    """The source for an id, an instance or a factory, with its keyword arguments."""
    kwargs, limit = dict(kwargs or {}), None
    if isinstance(env, Env) or is_instance(env):
        if kwargs:
            raise InputError(
                "env_kwargs need an id or a factory: this environment is already made."
            )
        first = env
    elif isinstance(env, str) or callable(env):
        with explaining(env):
            if kind := _pure_class(env):
                if isinstance(env, str):  # as `gymnasium.make` takes it
                    limit = kwargs.pop("max_episode_steps", None)
                first = _made(kind, kwargs)
            elif isinstance(env, str) and env.startswith(GYMNAX):
                first = Env.from_jax(*from_gymnax(env.removeprefix(GYMNAX), kwargs))
            else:
                first = make_env(env, kwargs)
    else:
        raise InputError(
            "An environment is an id, a ta.Env, a gymnasium.Env, a vector environment, a TorchRL "
            "EnvBase, a PettingZoo ParallelEnv, or a function that makes one, not "
            f"{type(env).__name__}."
        )
    if not isinstance(first, Env):
        return HostSource(
            env, first, kwargs, [*map(named_wrapper, wrappers), *[MaskFromInfo] * mask_from_info]
        )
    if wrappers:
        raise InputError(
            "Gymnasium's wrappers can't wrap a pure environment. Use the original, or a subclass."
        )
    if mask_from_info:
        raise InputError("A pure environment has no info. Put 'action_mask' in its observation.")
    return PureSource(first, env if isinstance(env, str) else None, limit)


def source_as_set(env: EnvLike, settings: RunSettings) -> EnvSource:
    source = source_of(env, settings.env_kwargs, settings.mask_from_info, settings.wrappers)
    return reporting(source, (), settings.step_info)


def reporting(source: EnvSource, info: Sequence[str], step_info: Sequence[str] = ()) -> EnvSource:
    """Change `source`, so that its batches give these numbers of an episode's or a step's info."""
    last, each = (tuple(dict.fromkeys(names)) for names in (info, step_info))
    if each and isinstance(source.spaces, TeamSpaces):
        raise InputError("A team's groups can't be given step_info. Put it in their observations.")
    if (last, each) != (source.spaces.info, source.spaces.step_info):
        source.spaces = dataclasses.replace(source.spaces, info=last, step_info=each)
    return source


def observe_state(source: EnvSource, size: int) -> None:
    """Change `source`, so that a team's observations have its global state of this size, if any."""
    spaces = source.spaces
    if not (size and isinstance(spaces, TeamSpaces)):
        return
    if not (isinstance(source, HostSource) and spaces.state == size):
        raise InputError(
            f"The agent learns from a global state of {size:,} numbers, and this environment has "
            f"{spaces.state or 'none'}. Make the agent from this environment."
        )
    source.spaces, source.observes_state = spaces.with_state(), True


def spaces_of(env: EnvLike | Spaces) -> Spaces:
    return env if isinstance(env, Spaces) else source_of(env).spaces


def _made(kind: type[Env[object]], kwargs: dict[str, object]) -> Env[object]:
    """An argument may also be one of its `hyper`."""
    parameters = inspect.signature(kind).parameters
    numbers = hyper.declared(kind).keys() - parameters.keys()
    if numbers and not any(x.kind is x.VAR_KEYWORD for x in parameters.values()):
        for name in kwargs.keys() - (known := {*numbers, *parameters}):
            raise InputError(f"{kind.__name__} takes no '{name}'. {suggestion(name, known)}")
    env = kind(**{name: x for name, x in kwargs.items() if name not in numbers})
    if given := {name: x for name, x in kwargs.items() if name in numbers}:
        env.hyper.update(hyper.changed(env, hyper.as_tensors(env), given))
    return env


def _pure_class(name: object) -> type[Env[object]] | None:
    """What `pure/...` stands for, or `module:Class` or a class if that is an `Env`."""
    if not isinstance(name, str):
        return name if isinstance(name, type) and issubclass(name, Env) else None
    if name.startswith(PURE):
        if name not in SHIPPED:
            raise InputError(f"There is no environment '{name}'. {suggestion(name, SHIPPED)}")
        return SHIPPED[name]
    if not re.fullmatch(r"[\w.]+:\w+", name):
        return None
    module, attribute = name.split(":")
    try:
        found = getattr(importlib.import_module(module), attribute, None)
    except ImportError:
        return None  # it is tried again as a host's id, which knows what to install
    return found if isinstance(found, type) and issubclass(found, Env) else None
