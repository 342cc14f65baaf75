"""The forms that an action takes between a policy and its environment."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from trl_agents import random
from trl_agents._base.errors import InputError
from trl_agents._envs.spaces import Spaces, value_range
from trl_agents._torch import tree
from trl_agents._torch.tree import Path


@dataclass(frozen=True)
class Actions:
    """A policy's actions: numbers in a Box's units, indices from 0, or one-hot rows.

    For a Dict or a Tuple, only `playable` takes a whole action. The rest is for its `parts`.
    """

    spaces: Spaces
    shape: tuple[int, ...]  # of one action, as the policy gives it
    dtype: torch.dtype
    _parts: dict[Path, "Actions"] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        space = self.spaces.action
        if self._parts:
            return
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
    def of(cls, spaces: Spaces, forms: Sequence[tuple[tuple[int, ...], torch.dtype]]) -> "Actions":
        """From the shape and the type of each of the `action_fields`."""
        if not spaces.composite:
            return cls(spaces, *forms[0])
        pairs = zip(spaces.action_fields, forms, strict=True)
        parts = {x.key: cls(replace(spaces, action=x.space), *form) for x, form in pairs}
        return cls(spaces, (), torch.float32, parts)

    @classmethod
    def plain(cls, spaces: Spaces) -> "Actions":
        """In the form of the space itself."""
        forms = [
            (x.shape, torch.float32 if isinstance(x.space, Box) else torch.int64)
            for x in spaces.action_fields
        ]
        return cls.of(spaces, forms)

    @property
    def parts(self) -> dict[Path, "Actions"]:
        """By their keys. An action that is one array is its own only part."""
        return self._parts or {("action",): self}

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

    def playable(self, action: Any) -> Tensor:
        """For `Spaces.unpacked`. A member that has diverged must not hand on its NaN."""
        if self._parts:
            leaves, rows = tree.by_path(action), []
            for key, part in self._parts.items():
                played, axes = part.playable(leaves[key[1:]]), len(part.spaces.action.shape or ())
                rows.append(played.reshape(*played.shape[: played.ndim - axes], -1).float())
            return torch.cat(rows, -1)
        if self.continuous:
            return self.in_space(torch.where(action.isnan(), 0.0, action)).float()
        return self._for_gymnasium(action).long()

    def uniform(self, key: random.Key, like: Tensor, mask: Tensor | None) -> Tensor:
        """Uniform actions in the policy's form, among those that `mask` allows."""
        space = self.spaces.action
        if isinstance(space, Box):
            return random.uniform(key, like.shape, *self.bounds(like))
        if mask is None and not isinstance(space, Discrete):
            low, high = value_range(space)  # type: ignore[arg-type]
            return random.randint(
                key, like.shape, 0, torch.tensor((high - low).tolist()).to(like.device)
            )
        if mask is None:
            index = random.randint(key, like.shape[: like.ndim - len(self.shape)], 0, int(space.n))  # type: ignore[attr-defined]
        else:
            index = torch.where(mask, random.uniform(key, mask.shape), -1.0).argmax(-1)
        if self.one_hot:
            index = index.unsqueeze(-1) == torch.arange(like.shape[-1], device=like.device)
        return index.reshape(like.shape).to(like.dtype)

    def drawn(self, key: random.Key, like: Any, mask: Tensor | None) -> Any:
        """A uniform whole action, as the agent gives it out."""
        if not self._parts:
            return self.in_space(self.uniform(key, like, mask))
        leaves = tree.by_path(like)
        for k, (path, part) in enumerate(self._parts.items()):
            leaves[path[1:]] = part.drawn(random.fold_in(key, k), leaves[path[1:]], None)
        return tree.from_paths(leaves.items())

    def _shifted(self, action: Tensor, sign: int) -> Tensor:
        start = value_range(self.spaces.action)[0]  # type: ignore[arg-type]
        if self.one_hot or not np.count_nonzero(start):
            return action
        return action + sign * torch.tensor(start.tolist()).to(action.device)
