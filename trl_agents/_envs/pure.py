"""`Env`: an environment as two pure functions."""

import abc
from collections.abc import Mapping
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray
from torch import Tensor
from torchrl.envs import EnvBase

from trl_agents._transforms.code_names import untraced
from trl_agents.random import Key

EnvState = TypeVar("EnvState")
Frame: TypeAlias = NDArray[np.uint8]


class Env(abc.ABC, Generic[EnvState]):
    """One environment, unbatched. The library batches it, resets it and truncates it.

    `reset` and `step` are traced, so they use torch, keep all that changes in the state, and choose
    with `torch.where`, not with `if`. A state is a tensor, or any nest of them: dicts, tuples,
    dataclasses and TensorDicts. An observation is built like its space.

    Attributes:
        observation_space: A Gymnasium space. A value outside it is an error.
        action_space: Discrete, MultiDiscrete, or a Box with finite bounds.
        max_episode_steps: Episodes are truncated at this length. None: never.
        render_fps: The speed of its videos.
    """

    observation_space: Space[object]
    action_space: Space[object]
    max_episode_steps: int | None = None
    render_fps: float = 30

    @staticmethod
    def from_torchrl(env: EnvBase, max_episode_steps: int | None = None) -> "Env[Any]":
        """A stateless TorchRL environment, such as its `PendulumEnv`, as a pure one."""
        from trl_agents._envs.stateless import Stateless  # which is a subclass of this

        return Stateless(env, max_episode_steps)

    @abc.abstractmethod
    def reset(self, key: Key) -> tuple[EnvState, object]:
        """The first state of an episode, and its observation."""

    @abc.abstractmethod
    def step(self, state: EnvState, action: Tensor, key: Key) -> tuple[object, ...]:
        """The next state, its observation, the reward, and whether the episode has terminated.

        A fifth value may say that the episode is truncated.
        """

    def info(self, state: EnvState) -> Mapping[str, object]:
        """Numbers about an episode's last state, for the setting `info`. It is traced too."""
        return {}

    @untraced
    def render(self, state: EnvState) -> Frame:
        """A picture of `state` for videos, as [height, width, 3] bytes. It needn't be pure."""
        raise NotImplementedError
