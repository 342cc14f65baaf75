"""Making one environment from an id or a factory, and saying why if that fails."""

import contextlib
from collections.abc import Callable, Iterator

import gymnasium as gym
from gymnasium.vector import VectorEnv
from torchrl.envs import EnvBase

from trl_agents._base.errors import InputError, install_advice, location, summary
from trl_agents._envs.hosts import atari, pettingzoo_adapter
from trl_agents._settings.config import is_atari
from trl_agents._settings.fields import SettingValues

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
    # We check what environments return ourselves, at every step.
    return gym.make(env, **{"disable_env_checker": True, **kwargs})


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
        raise InputError(f"Can't make the environment {name}: {cause}") from error
    except Exception as error:
        raise InputError(
            f"Can't make the environment {name}: {summary(error)}, at {location(error)}."
        ) from error
