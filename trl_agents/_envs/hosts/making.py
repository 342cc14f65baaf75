"""Making one environment from an id or a factory, and saying why if that fails."""

import contextlib
import importlib.metadata
import re
import sys
from collections.abc import Callable, Iterator

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv
from torchrl.envs import EnvBase

from trl_agents._base.errors import InputError, install_advice, location, require, summary
from trl_agents._envs.hosts import atari, pettingzoo_adapter
from trl_agents._settings.fields import SettingValues
from trl_agents._settings.ids import is_atari

_EXTRAS = {"box2d": "box2d", "mujoco": "mujoco"}  # a word in Gymnasium's complaint, and our extra


def is_instance(env: object) -> bool:
    return isinstance(env, gym.Env | VectorEnv | EnvBase) or pettingzoo_adapter.is_parallel_env(env)


def make(env: str | Callable[..., object], kwargs: SettingValues) -> object:
    if not isinstance(env, str):
        return env(**kwargs)
    if maker := pettingzoo_adapter.maker(env):
        return maker(**kwargs)
    if is_atari(env):
        return atari.make(env, kwargs)
    namespace = env.rpartition(":")[2].rpartition("/")[0]
    if namespace and ":" not in env.removeprefix("minatar:"):  # else the module registers it
        _register(namespace)
    # We check what environments return ourselves, at every step.
    made = gym.make(env, **{"disable_env_checker": True, **kwargs})
    if namespace == "MinAtar" and made.observation_space.dtype == bool:
        # As bytes, its flags take an eighth of the room in replay.
        return gym.wrappers.DtypeObservation(made, np.uint8)
    return made


def _register(namespace: str) -> None:
    """Some packages register through an entry point, which Gymnasium no longer reads."""
    if any(spec.namespace == namespace for spec in gym.registry.values()):
        return
    if namespace == "MinAtar":
        require("minatar", "minatar")
    for entry in importlib.metadata.entry_points(group="gymnasium.envs", name=namespace):
        if callable(register := entry.load()):
            register()


@contextlib.contextmanager
def explaining(env: object) -> Iterator[None]:
    name = env if isinstance(env, str) else "of the factory"
    try:
        yield
    except InputError:
        raise
    except (gym.error.Error, ImportError) as error:
        extra = next((x for word, x in _EXTRAS.items() if word in str(error).lower()), None)
        cause = f"it needs the extra '{extra}'. {install_advice(extra)}" if extra else error
        if isinstance(error, gym.error.NameNotFound) and _may_be_atari(name):
            cause = f"{error} An Atari game needs the extra 'atari'. {install_advice('atari')}"
        raise InputError(f"Can't make the environment {name}: {cause}") from error
    except Exception as error:
        raise InputError(
            f"Can't make the environment {name}: {summary(error)}, at {location(error)}."
        ) from error


def _may_be_atari(name: str) -> bool:
    """Without its package, we can't tell Pong-v4 from a misspelling."""
    return bool(re.fullmatch(r"[A-Z][A-Za-z]+-v[04]", name)) and not sys.modules.get("ale_py")
