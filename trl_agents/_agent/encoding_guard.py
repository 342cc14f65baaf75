"""Stops a TorchRL environment from reading an agent's indices as one-hot rows, or the reverse.

It would take the argmax of an index, and so play action 0. A policy is never told which environment
it acts in, and a jitted `act` runs no Python, so the check has to be in the environment's step.
It is put there once a process has an agent with discrete actions, and looks only for their sizes.
"""

import functools
import threading
from collections.abc import Callable

from gymnasium.spaces import Discrete, MultiDiscrete
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Categorical, OneHot, Stacked, TensorSpec
from torchrl.envs import (
    EnvBase,
    ParallelEnv,
    ProcessorAsyncEnvPool,
    ThreadingAsyncEnvPool,
    Transform,
    TransformedEnv,
)

from trl_agents._base.errors import InputError
from trl_agents._envs.actions import Actions
from trl_agents._torch.tree import path_of

_WAYS_TO_STEP = (
    (EnvBase, "step"),
    # These don't go through that one in this thread.
    (ParallelEnv, "step_and_maybe_reset"),
    (ProcessorAsyncEnvPool, "async_step_send"),
    (ProcessorAsyncEnvPool, "async_step_and_maybe_reset_send"),
    (ThreadingAsyncEnvPool, "async_step_send"),
    (ThreadingAsyncEnvPool, "async_step_and_maybe_reset_send"),
)
# How many numbers are in an agent's action, and how many it would have in the other encoding.
_MISMATCHES: set[tuple[int, int]] = set()
_LOCK = threading.Lock()


def guard(actions: Actions | None) -> None:
    """From now on, an environment with the other encoding refuses these actions."""
    if not (sizes := _sizes(actions)):
        return
    with _LOCK:
        if not _MISMATCHES:
            for owner, name in _WAYS_TO_STEP:
                setattr(owner, name, _guarded(getattr(owner, name)))
            Transform.inv = _guarded_inverse(Transform.inv)
        _MISMATCHES.add(sizes)


def check_fits(actions: Actions | None, env: EnvBase) -> None:
    """The same check, before any step."""
    if sizes := _sizes(actions):
        _check(sizes[0], _discrete(env.full_action_spec.get("action", None)))


def _sizes(actions: Actions | None) -> tuple[int, int] | None:
    space = actions.spaces.action if actions else None
    if isinstance(space, MultiDiscrete):
        return space.nvec.size, int(space.nvec.sum())
    if actions and isinstance(space, Discrete):
        return (int(space.n), 1) if actions.one_hot else (1, int(space.n))
    return None


def _guarded(stock: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(stock)
    def step(env: EnvBase, tensordict: TensorDictBase, *args: object, **kwargs: object) -> object:
        _check_step(env, tensordict)
        return stock(env, tensordict, *args, **kwargs)

    return step


def _guarded_inverse(stock: Callable[..., TensorDictBase]) -> Callable[..., TensorDictBase]:
    """Transforms may change an action, so what counts is what they hand on."""

    @functools.wraps(stock)
    def inv(transform: Transform, *args: object, **kwargs: object) -> TensorDictBase:
        result, env = stock(transform, *args, **kwargs), transform.container
        if isinstance(env, TransformedEnv) and env.transform is transform:
            _check_step(env.base_env, result)
        return result

    return inv


def _check_step(env: EnvBase, tensordict: TensorDictBase) -> None:
    if isinstance(env, TransformedEnv) or not isinstance(tensordict, TensorDictBase):
        return
    for key in env.action_keys:  # the user may have moved "action" to any of them
        spec, action = _discrete(env.full_action_spec[key]), tensordict.get(key, None)
        if spec is not None and isinstance(action, Tensor):
            group = path_of(key)[:-1]
            shape = action.shape[(tensordict[group] if group else tensordict).ndim :]
            rows = env.full_action_spec[group].shape if group else env.batch_size
            if shape != spec.shape[len(rows) :]:
                _check(shape.numel(), spec)


def _discrete(spec: TensorSpec | None) -> TensorSpec | None:
    while isinstance(spec, Stacked):
        spec = spec[0]
    return spec if isinstance(spec, OneHot) or type(spec) is Categorical else None


def _check(given: int, spec: TensorSpec | None) -> None:
    if isinstance(spec, OneHot) and given < spec.shape[-1]:
        found, takes, gives = (given, spec.shape[-1]), "one-hot actions", "indices"
    elif isinstance(spec, Categorical) and 1 < given == spec.n:
        found, takes, gives = (given, 1), "indices as actions", "one-hot rows"
    else:
        return
    if found in _MISMATCHES:
        raise InputError(
            f"This environment takes {takes}, and the policy gives {gives}. Make the agent from "
            f"this environment, or pass categorical_action_encoding={gives == 'indices'} to it."
        )
