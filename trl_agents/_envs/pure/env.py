"""`Env`: an environment as two pure functions."""

import abc
from collections.abc import Mapping
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
import torch
from gymnasium import Space
from numpy.typing import NDArray
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from trl_agents._base.errors import InputError
from trl_agents._bind.torchrl_patches import branch_free, stateless_reset, stateless_step
from trl_agents._envs.hosts.torchrl_adapter import from_torchrl
from trl_agents._envs.jax.env import Translation
from trl_agents._envs.pure.hyper import HasHyper
from trl_agents._envs.spaces import GymEnv, Spaces
from trl_agents._python_state.code_names import untraced
from trl_agents.random import Key

EnvState = TypeVar("EnvState")
Frame: TypeAlias = NDArray[np.uint8]


class Env(HasHyper, abc.ABC, Generic[EnvState]):
    """One environment, unbatched. The library batches it, resets it and truncates it.

    `reset` and `step` are traced, so they use torch, keep all that changes in the state, and choose
    with `torch.where`, not with `if`. A state is a tensor, or any nest of them: dicts, tuples,
    dataclasses and TensorDicts. An observation is built like its space.

    Attributes:
        observation_space: A Gymnasium space. A value outside it is an error.
        action_space: The same kinds. A Box needs finite bounds.
        max_episode_steps: Episodes are truncated at this length. None: never.
        render_fps: The speed of its videos.
        hyper: Numbers, or tensors, that are kept in the state. In its methods, `self.hyper[name]`
            is this copy's own tensor. `adapt` changes them, and so does `vary={"env.NAME": ...}`.
        lazy_reset: Run `reset` only when an episode ends, for one copy at a time. Otherwise it runs
            in every step for all, which is faster unless it is costly.
        on_cpu: Keep it on the CPU, wherever the agent is.

    Example:
        >>> from gymnasium.spaces import Box, Discrete
        >>> class Corridor(ta.Env):
        ...     observation_space, action_space = Box(-5, 5, (1,)), Discrete(2)
        ...     def reset(self, key):
        ...         return torch.zeros(1), torch.zeros(1)
        ...     def step(self, place, action, key):
        ...         place = place + 2 * action - 1
        ...         return place, place, (place >= 5).float(), place.abs() >= 5
        >>> agent = ta.dqn(Corridor())
    """

    observation_space: Space[object]
    action_space: Space[object]
    max_episode_steps: int | None = None
    render_fps: float = 30
    lazy_reset = False
    on_cpu = False

    @staticmethod
    def from_torchrl(env: EnvBase, max_episode_steps: int | None = None) -> "Env[Any]":
        """A stateless TorchRL environment, such as its `PendulumEnv`, as a pure one."""
        return Stateless(env, max_episode_steps)

    @staticmethod
    def from_jax(env: object, params: object = None) -> "Env[Any]":
        """An environment with gymnax's interface, translated to torch. JAX then runs no more.

        Args:
            params: Its parameters, which become constants. None: its `default_params`.
        """
        return FromJax(env, params)

    @abc.abstractmethod
    def reset(self, key: Key) -> tuple[EnvState, object]:
        """The first state of an episode, and its observation."""

    @abc.abstractmethod
    def step(self, state: EnvState, action: Tensor, key: Key) -> tuple[object, ...]:
        """The next state, its observation, the reward, and whether the episode has terminated.

        A fifth value may say that the episode is truncated.
        """

    def adapt(self, state: EnvState, key: Key) -> Mapping[str, object]:
        """From an episode's last state, new values of `hyper` for the next. Only in training."""
        return {}

    def info(self, state: EnvState) -> Mapping[str, object]:
        """Numbers about a state, for the settings `info` and `step_info`. It is traced too."""
        return {}

    @untraced
    def render(self, state: EnvState) -> Frame:
        """A picture of `state` for videos, as [height, width, 3] bytes. It needn't be pure."""
        raise NotImplementedError


class FromJax(Translation, Env[Any]):
    """An environment that was written in JAX."""


class Stateless(Env[TensorDictBase]):
    """Its state is what TorchRL would carry from one step to the next."""

    def __init__(self, env: EnvBase, max_episode_steps: int | None) -> None:
        if not isinstance(env, EnvBase) or env.batch_locked or env.batch_size:
            raise InputError(
                "A TorchRL environment is pure only if it is stateless (batch_locked is False, as "
                f"for PendulumEnv) and has no batch size. This {type(env).__name__} isn't."
            )
        adapted: GymEnv = from_torchrl(env)  # type: ignore[assignment]
        self.observation_space, self.action_space = adapted.observation_space, adapted.action_space
        one_hot = getattr(adapted, "one_hot_actions", False)
        self.spaces = Spaces(self.observation_space, self.action_space, one_hot)  # type: ignore[arg-type]
        self.max_episode_steps = max_episode_steps
        self.unwrapped, self._action_spec = env, env.full_action_spec[env.action_key]
        self._kept = [*{*env.observation_spec.keys(True, True), *env.state_spec.keys(True, True)}]

    def reset(self, key: Key) -> tuple[TensorDictBase, TensorDictBase]:
        with branch_free():
            state = stateless_reset(self.unwrapped).select(*self._kept, strict=False)
        return state, state

    def step(self, state: TensorDictBase, action: Tensor, key: Key) -> tuple[object, ...]:
        env, spec = self.unwrapped, self._action_spec
        if self.spaces.one_hot:
            action = action == torch.arange(spec.shape[-1])
        given = state.clone().set(env.action_key, action.to(spec.dtype).reshape(spec.shape))
        with branch_free():
            after = stateless_step(env, given)
        # As in TorchRL, a lone "done" means that the episode has terminated.
        truncated = after.get("truncated", torch.zeros(1, dtype=torch.bool))
        done = after.get("done", truncated)
        terminated = after.get("terminated", done & ~truncated)
        state = state.clone().update(after.select(*state.keys(True, True), strict=False))
        return state, state, after[env.reward_key], terminated, truncated | (done & ~terminated)
