"""What every batch of environments offers the training loop."""

import abc
import hashlib
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from trl_agents._base.errors import InputError, location, summary
from trl_agents._envs.spaces import Path, Spaces
from trl_agents._envs.teams import EPISODE_REWARD

Array = np.ndarray[Any, Any]
Arrays = dict[Path, Array]

REWARD, DONE, TERMINATED, TRUNCATED = (
    ("next", name) for name in ("reward", "done", "terminated", "truncated")
)


class EnvError(Exception):
    """An environment raised, or gave something that can't be used. The loop adds the step."""


class _BlameEnv:
    """A context that turns any exception into an `EnvError`. A class, as it is on the hot path."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, EnvError | InputError):
            message = f"The environment raised {summary(error)}, in {location(error)}"
            raise EnvError(message) from error


BLAME_ENV = _BlameEnv()


class Finished(NamedTuple):
    slot: int
    score: float
    length: int


@dataclass
class Episode:
    """An episode under way. Its number gives its seed, and with its actions that restores it."""

    number: int = 0
    score: float = 0.0
    length: int = 0
    actions: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class Seeds:
    """A seed for each episode of each slot, where each member has `per_member` slots."""

    members: tuple[int, ...]
    per_member: int
    purpose: str = "train"

    def __len__(self) -> int:
        return len(self.members) * self.per_member

    def __call__(self, slot: int, number: int) -> int:
        member, own = divmod(slot, self.per_member)
        text = f"{self.purpose} {self.members[member]} {number * self.per_member + own}"
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4], "big") >> 1


class Envs(abc.ABC):
    """After `step`, `transition` holds what happened and `observation` what to act on next.

    The arrays stay where they are, so tensors can share their memory. One row is one slot.
    """

    valid: Array | None = None  # where it isn't None, the rows of `transition` that are real
    longest: int | None = None  # an episode counts as finished at this length

    def __init__(self, spaces: Spaces, count: int) -> None:
        self.spaces, self.count = spaces, count

        def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Array:
            return torch.zeros(count, *shape, dtype=dtype).numpy()

        self.observation = {f.key: zeros(f.shape, f.dtype) for f in spaces.fields}
        self.is_init = zeros((1,), torch.bool)
        self.transition: Arrays = {
            (*prefix, *f.key): zeros(f.shape, f.dtype)
            for f in spaces.fields
            for prefix in ((), ("next",))
        }
        self.transition[REWARD] = zeros((1,), torch.float32)
        self.transition |= {flag: zeros((1,), torch.bool) for flag in (DONE, TERMINATED, TRUNCATED)}
        self._discrete = isinstance(spaces.action, Discrete)
        self._choices = [
            (f, f.space.start, f.space.start + getattr(f.space, "nvec", getattr(f.space, "n", 0)))
            for f in spaces.fields
            if isinstance(f.space, Discrete | MultiDiscrete)
        ]
        self._floats = [
            (key, array.reshape(-1))
            for key, array in self.transition.items()
            if key[0] == "next" and array.dtype.kind == "f"
        ]

    @abc.abstractmethod
    def start(self, episodes: list[Episode] | None = None) -> None:
        """Begin the first episodes, or play `episodes` again up to where they were."""

    @abc.abstractmethod
    def step(self, actions: Array) -> list[Finished]:
        """Take one action in each slot, and start a new episode wherever one ends."""

    @abc.abstractmethod
    def episodes(self) -> list[Episode]: ...

    @abc.abstractmethod
    def abandon(self, slots: list[int]) -> None:
        """Start the next episode in these slots."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def _in_space(self, actions: Array) -> Any:
        """A new copy of `actions`, in the number type of the action space."""
        space = self.spaces.action
        if self._discrete:
            return list(actions.astype(space.dtype))  # Gymnasium checks these faster than ints
        if not isinstance(space, Box) or space.dtype == actions.dtype:
            return actions.astype(space.dtype)
        exact = actions.astype(np.float64)  # a float32 bound may lie just outside a float64 one
        rounded = exact if np.dtype(space.dtype).kind == "f" else np.rint(exact)
        return np.asarray(np.clip(rounded, space.low, space.high), space.dtype)

    def _check_outcome(self) -> None:
        for key, numbers in self._floats:
            # The quickest tests for each size. They may overflow, so look closer before blaming.
            total = sum(numbers.tolist()) if len(numbers) < 64 else np.vdot(numbers, numbers)
            if not math.isfinite(total):
                check_finite(key[1:], numbers)

    def _check_choices(self) -> None:
        """A value outside its space would reach the network as no value at all."""
        for part, low, high in self._choices:
            values = self.observation[part.key]
            if (outside := (values < low) | (values >= high)).any():
                raise EnvError(f"The environment gave {values[outside][0]}, not in {part.space}")

    def _check_observation(self) -> None:
        self._check_choices()
        for key, array in self.observation.items():
            if array.dtype.kind == "f":
                check_finite(key, array)


def check_finite(key: Path, numbers: Array) -> None:
    if not np.isfinite(numbers).all():
        noun = "reward" if key[-1] in ("reward", EPISODE_REWARD) else "observation"
        entry = "" if key == (noun,) else f" ('{'.'.join(key)}')"
        kind = "a NaN" if np.isnan(numbers).any() else "an infinite"
        raise EnvError(f"The environment gave {kind} {noun}{entry}")
