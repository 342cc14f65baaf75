"""Copies of a user's environment that keep what the user changed in it.

MuJoCo's, Box2D's, Atari's and PettingZoo's environments are `EzPickle`: a deep copy or a pickle of
one is made anew from its constructor's arguments. So its attributes travel beside it.
"""

import contextlib
import copy
import inspect
import io
import types
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.utils import EzPickle
from gymnasium.utils.env_checker import data_equivalence
from torchrl.envs import TrajCounter

from trl_agents._base.errors import InputError, summary
from trl_agents._base.trials import trial
from trl_agents._envs.hosts.contents import attributes, contents, of_kind
from trl_agents._envs.spaces import GymEnv, GymVectorEnv
from trl_agents._torch.tree import Path

Attribute = tuple[object, Path, object]  # its owner, the way from there, and its value

_TRIAL_STEPS = 20
_WAY_OUT = "Pass a function that makes the environment and then changes it."


class Original:
    """An instance to make copies of, here or, once this is pickled, in another process.

    Attributes:
        in_doubt: Whether a copy may differ from it all the same.
    """

    def __init__(self, env: object) -> None:
        parts = contents(env, widest=None)
        self._env, self.in_doubt = env, any(map(_may_copy_badly, parts))
        self._attributes: list[Attribute] = []
        for owner in of_kind(parts, EzPickle):
            self._attributes += [(owner, *entry) for entry in self._copyable(owner, (owner,))]
        if self._attributes:  # as they are now: playing may fill a list with what can't be copied
            self._env, self._attributes = self._copied()

    def copy(self) -> object:
        env, entries = self._copied()
        for holder, (*route, name), value in entries:
            for step in route:
                holder = attributes(holder).get(step)
            if holder is not None:  # or else only a reset makes it
                attributes(holder)[name] = value
        # A copy has lost its shared count.
        for counter in of_kind(contents(env, widest=None), TrajCounter):
            attributes(counter)["_traj_count"] = attributes(TrajCounter())["_traj_count"]
        return env

    def _copied(self) -> tuple[object, list[Attribute]]:
        try:
            return copy.deepcopy((self._env, self._attributes))
        except Exception as error:
            raise InputError(
                f"More than one environment is needed, and this one can't be copied "
                f"({summary(error)}). Pass its id, or a function that makes it."
            ) from error

    def _copyable(
        self, holder: object, holders: tuple[object, ...]
    ) -> Iterator[tuple[Path, object]]:
        """Of what can't be copied whole, such as a renderer with a window, the parts that can."""
        for name, value in attributes(holder).items():
            if _can_be_copied(value):
                yield (name,), value
            elif not any(value is outer for outer in holders):
                self.in_doubt = True
                inner = self._copyable(value, (*holders, value))
                yield from (((name, *path), part) for path, part in inner)


def check_alike(env: GymEnv | GymVectorEnv, make_copy: Callable[[], GymEnv | GymVectorEnv]) -> None:
    """Play both for a few steps, from one seed."""
    with contextlib.closing(make_copy()) as twin:
        played = played_randomly(env)
        if data_equivalence(played, played_randomly(twin)):
            return
    if data_equivalence(played, played_randomly(env)):
        raise InputError(
            "More than one environment is needed, and a copy of this one plays differently: it "
            f"holds something that copying loses. {_WAY_OUT}"
        )
    raise InputError(
        "A copy of this environment may lack what you changed in it. That can't be tested, as it "
        f"doesn't play the same twice from one seed. {_WAY_OUT}"
    )


@trial("Trying the environment")
def played_randomly(env: GymEnv | GymVectorEnv) -> tuple[object, ...]:
    """What it gives for a few random actions, from one seed."""
    actions = copy.deepcopy(env.action_space)
    actions.seed(0)
    seen: list[object] = []
    with contextlib.suppress(Exception):  # a random action may be illegal
        seen.append(copy.deepcopy(env.reset(seed=0)[0]))
        for _ in range(_TRIAL_STEPS):
            observation, reward, terminated, truncated, _ = env.step(actions.sample())
            seen += copy.deepcopy([observation, reward])
            if np.any(terminated) or np.any(truncated):
                break
    return tuple(seen)


def _may_copy_badly(part: object) -> bool:
    """An environment with its own way of being copied, or a function tied to the original."""
    if isinstance(part, types.FunctionType):
        try:
            named = inspect.getclosurevars(part)
        except ValueError:  # a variable that isn't set yet
            return False
        return bool(of_kind([*named.nonlocals.values(), *named.globals.values()], gym.Env))
    return isinstance(part, gym.Env) and any(
        getattr(type(part), name, None) not in (getattr(x, name, None) for x in (object, EzPickle))
        for name in ("__getstate__", "__reduce__", "__reduce_ex__", "__deepcopy__")
    )


def _can_be_copied(value: object) -> bool:
    """Asks pickle, since a deep copy that fails leaves half-made objects behind."""
    try:
        _Probe(io.BytesIO()).dump(value)
    except Exception:
        return False
    return True


class _Probe(cloudpickle.Pickler):  # type: ignore[misc]
    def persistent_id(self, value: Any) -> int | None:
        """A deep copy shares these."""
        return id(value) if isinstance(value, type | types.FunctionType) else None
