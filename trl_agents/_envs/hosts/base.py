"""What every batch of host environments offers: fixed arrays, and episodes that can be restored."""

import abc
import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete, MultiDiscrete

from trl_agents._base.errors import InputError, location, notify, summary
from trl_agents._base.trials import trial
from trl_agents._envs.batch import Batch, EnvError
from trl_agents._envs.info import number
from trl_agents._envs.spaces import Array, Spaces, in_space, value_range
from trl_agents._envs.teams import EPISODE_REWARD
from trl_agents._python_state.code_names import untraced
from trl_agents._torch import tree
from trl_agents._torch.tree import Nest, Path
from trl_agents.random import Key

Arrays = dict[Path, Array]
Moments = list[tuple[str, object]]  # the type and the values of each running statistic of rewards
Progress = list[tuple[Any, ...]]  # each episode's number, score and length, and then its moments

_ALIGNMENT = 16  # bytes


class _BlameEnv:
    """A context that turns any exception into an `EnvError`. A class, as it is on the hot path."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, EnvError | InputError):
            message = f"The environment raised {summary(error)}, in {location(error)}"
            raise EnvError(message) from error


BLAME_ENV = _BlameEnv()


@dataclass
class Episode:
    """An episode under way. Its number gives its seed, and with its actions that restores it."""

    number: int = 0
    score: float = 0.0
    length: int = 0
    actions: list[object] = field(default_factory=list)
    moments: Moments = field(default_factory=list, compare=False)


@untraced
class HostBatch(Batch):
    """After `step`, `outcome` holds what happened and `observation` what to act on next.

    It serves a whole population: a row is a slot, and each member has `count` of them in a row.
    All these arrays lie in `block`, so that one copy records a step.
    """

    def __init__(self, spaces: Spaces, count: int, slots: int) -> None:
        super().__init__(spaces, count)
        self.slots = slots

        parts = {"observation": self._blank_observation(), "outcome": self.blank_outcome()}
        parts["start"] = {"is_init": torch.zeros(count, 1, dtype=torch.bool)}
        self.block, arrays = _in_one_block(tree.by_path(parts), slots)
        self.observation, self.outcome, start = (
            {key[1:]: x for key, x in arrays.items() if key[0] == name} for name in parts
        )
        self.is_init = start["is_init",]
        self._discrete = isinstance(spaces.action, Discrete)
        self._choices = [
            (f, *value_range(f.space))
            for f in spaces.fields
            if isinstance(f.space, Discrete | MultiDiscrete)
        ]
        self._floats = [
            (key, array.reshape(-1))
            for key, array in self.outcome.items()
            if key[0] == "next" and array.dtype.kind == "f"
        ]

    def init(self, key: Key) -> Nest:
        """Only its layout. `shared_state` takes its place."""
        is_init = torch.zeros(self.count, 1, dtype=torch.bool)
        return {"observation": self._blank_observation(), "is_init": is_init}

    def shared_state(self) -> Nest:
        """Every member's part of the state, in the memory of the arrays."""
        return self._shared({("is_init",): self.is_init}) | {
            "observation": self._shared(self.observation)
        }

    def shared_outcome(self) -> Nest:
        return self._shared(self.outcome)

    @abc.abstractmethod
    def start(self, episodes: list[Episode] | None = None) -> None:
        """Begin the first episodes, or play `episodes` again up to where they were."""

    @abc.abstractmethod
    def step(self, actions: Array) -> None:
        """Take one action in each slot, and start a new episode wherever one ends."""

    @abc.abstractmethod
    def episodes(self) -> list[Episode]: ...

    @abc.abstractmethod
    def abandon(self, slots: list[int]) -> None:
        """Start the next episode in these slots."""

    def _blank_observation(self) -> Nest:
        fields = self.spaces.fields
        return tree.from_paths(
            (f.key, torch.zeros(self.count, *f.shape, dtype=f.dtype)) for f in fields
        )

    def _shared(self, arrays: Arrays) -> Nest:
        by_member = {key: x.reshape(-1, self.count, *x.shape[1:]) for key, x in arrays.items()}
        return tree.from_paths((key, torch.from_numpy(x)) for key, x in by_member.items())

    def _in_space(self, actions: Array) -> Any:
        """A new copy of each row of `actions`, in the types of the action space."""
        if self._discrete:
            return list(actions.astype(self.spaces.action.dtype))  # quicker to check than ints
        if self.spaces.composite:
            return [self.spaces.unpacked(row, in_space) for row in actions]
        is_ready = self.spaces.action.dtype == actions.dtype
        return actions.copy() if is_ready else self.spaces.unpacked(actions, in_space)

    def _note_info(self, slot: int, info: object, ended: bool, row: int | None = None) -> None:
        try:
            for name in self.spaces.info:
                self.outcome["info", name][slot] = number(info, name, row)
        except EnvError as error:
            if ended:
                raise
            raise EnvError(f"{error}. The episode was cut off by max_steps") from None

    def _note_step_info(self, slot: int, info: object, row: int | None = None) -> None:
        for name in self.spaces.step_info:
            self.outcome["next", name][slot] = number(info, name, row, " of a step")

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


def _in_one_block(examples: dict[Path, torch.Tensor], slots: int) -> tuple[Array, Arrays]:
    """Bytes, and in them an array like each example, with a row for each slot."""
    rows = {key: x[0].numpy() for key, x in examples.items()}
    sizes = [-(-slots * row.nbytes // _ALIGNMENT) * _ALIGNMENT for row in rows.values()]
    block, starts = np.zeros(sum(sizes), np.uint8), itertools.accumulate(sizes, initial=0)
    return block, {
        key: np.ndarray((slots, *row.shape), row.dtype, block, start)
        for (key, row), start in zip(rows.items(), starts, strict=False)
    }


def check_finite(key: Path, numbers: Array) -> None:
    if not np.isfinite(numbers).all():
        noun = "reward" if key[-1] in ("reward", EPISODE_REWARD) else "observation"
        entry = "" if key == (noun,) else f" ('{'.'.join(key)}')"
        kind = "a NaN" if np.isnan(numbers).any() else "an infinite"
        raise EnvError(f"The environment gave {kind} {noun}{entry}")


def saved_episodes(envs: HostBatch) -> tuple[Nest, Progress]:
    episodes = envs.episodes()
    tensors = {
        "actions": {str(slot): torch.tensor(e.actions) for slot, e in enumerate(episodes)},
        "observation": {"/".join(key): torch.tensor(x) for key, x in envs.observation.items()},
    }
    return tensors, [(e.number, e.score, e.length, *e.moments) for e in episodes]


def restore_episodes(envs: HostBatch, tensors: Nest, progress: Progress) -> list[int]:
    """Play each episode again. Gives the slots where that failed, and a new one was started."""
    wanted = [
        Episode(number, score, length, tensors["actions"][str(slot)].tolist(), moments)
        for slot, (number, score, length, *moments) in enumerate(progress)
    ]
    with trial("Playing the episodes under way again, to restore them"):
        envs.start(wanted)
    same = np.array([found == e for found, e in zip(envs.episodes(), wanted, strict=True)])
    for key, array in envs.observation.items():
        equal = array == tensors["observation"]["/".join(key)].numpy()
        same &= equal.reshape(envs.slots, -1).all(1)
    lost: list[int] = np.flatnonzero(~(same & envs.seeds_episodes)).tolist()
    if lost:
        notify(
            f"Playing their actions again didn't restore {len(lost)} of {envs.slots} environments, "
            "so those start a new episode. The run won't match an uninterrupted one exactly."
        )
        envs.abandon(lost)
    return lost
