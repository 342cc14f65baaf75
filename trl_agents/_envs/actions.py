"""The forms that an action takes between a policy and its environment."""

from dataclasses import dataclass

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from trl_agents import random
from trl_agents._base.errors import InputError
from trl_agents._envs.spaces import Spaces


@dataclass(frozen=True)
class Actions:
    """A policy's actions: numbers in a Box's units, indices from 0, or one-hot rows."""

    spaces: Spaces
    shape: tuple[int, ...]  # of one action, as the policy gives it
    dtype: torch.dtype

    def __post_init__(self) -> None:
        space = self.spaces.action
        if isinstance(space, Box):
            fits = self.shape == space.shape and self.dtype.is_floating_point
        else:
            index = self.shape == space.shape or (
                isinstance(space, Discrete) and self.shape == (1,)
            )
            fits = self.one_hot or (index and not self.dtype.is_floating_point)
        if not fits:
            raise InputError(
                f"The policy's 'action' is {self.dtype} of shape {list(self.shape)}, which doesn't "
                f"fit the action space {space}."
            )

    @classmethod
    def plain(cls, spaces: Spaces) -> "Actions":
        """In the form of the space itself."""
        dtype = torch.float32 if isinstance(spaces.action, Box) else torch.int64
        return cls(spaces, spaces.action.shape or (), dtype)

    @property
    def continuous(self) -> bool:
        return isinstance(self.spaces.action, Box)

    @property
    def one_hot(self) -> bool:
        space = self.spaces.action
        return isinstance(space, Discrete) and self.shape == (int(space.n),) != (1,)

    def bounds(self, like: Tensor) -> tuple[Tensor, Tensor]:
        low, high = self.spaces.bounds()
        return low.to(like.device), high.to(like.device)

    def in_space(self, action: Tensor) -> Tensor:
        """The policy's action as the agent gives it out: clipped, or counted from `start`."""
        if self.continuous:
            low, high = self.bounds(action)
            return torch.minimum(torch.maximum(action, low), high)
        return self._shifted(action, 1)

    def for_loss(self, action: Tensor) -> Tensor:
        """An action that the agent gave out, as the policy had it."""
        return (
            action.to(self.dtype) if self.continuous else self._shifted(action.to(self.dtype), -1)
        )

    def _for_gymnasium(self, action: Tensor) -> Tensor:
        """An action that the agent gave out, as a Gymnasium environment takes it."""
        space = self.spaces.action
        if not isinstance(space, Discrete):
            return action
        if self.one_hot:
            return action.long().argmax(-1) + int(space.start)
        return action.squeeze(-1) if self.shape else action

    def from_gymnasium(self, action: Tensor) -> Tensor:
        """Rows of actions that an environment took, as the agent gives them out."""
        space = self.spaces.action
        if isinstance(space, Discrete) and self.one_hot:
            action = action[:, None] - int(space.start) == torch.arange(int(space.n))
        return action.reshape(len(action), *self.shape).to(self.dtype)

    def playable(self, action: Tensor) -> Tensor:
        """As an environment gets it. A member that has diverged must not crash one with NaN."""
        if self.continuous:
            return self.in_space(torch.where(action.isnan(), 0.0, action)).float()
        return self._for_gymnasium(action).long()

    def uniform(self, key: random.Key, like: Tensor, mask: Tensor | None) -> Tensor:
        """Uniform actions in the policy's form, among those that `mask` allows."""
        space = self.spaces.action
        if isinstance(space, Box):
            return random.uniform(key, like.shape, *self.bounds(like))
        if not isinstance(space, Discrete):
            return random.randint(
                key, like.shape, 0, torch.tensor(space.nvec.tolist()).to(like.device)
            )
        if mask is None:
            index = random.randint(key, like.shape[: like.ndim - len(self.shape)], 0, int(space.n))
        else:
            index = torch.where(mask, random.uniform(key, mask.shape), -1.0).argmax(-1)
        if self.one_hot:
            index = index.unsqueeze(-1) == torch.arange(int(space.n), device=like.device)
        return index.reshape(like.shape).to(like.dtype)

    def _shifted(self, action: Tensor, sign: int) -> Tensor:
        start = self.spaces.action.start  # type: ignore[union-attr]
        if self.one_hot or not np.count_nonzero(start):
            return action
        return action + sign * torch.tensor(start.tolist()).to(action.device)
