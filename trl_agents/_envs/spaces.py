"""Which spaces we take, which of them are pictures, and the tensors that stand for their values."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from gymnasium import Env, Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import VectorEnv
from torch import Tensor

from trl_agents._base.errors import InputError
from trl_agents._torch.tree import Path

# NumPy's and Gymnasium's generics, where only a user's environment knows their parameters.
Array = np.ndarray[Any, Any]
AnySpace = Space[Any]
GymEnv = Env[Any, Any]
GymVectorEnv = VectorEnv[Any, Any, Any]

Info = dict[str, object]  # an environment's `info`, or the `options` of its reset
Leaf = Box | Discrete | MultiDiscrete | MultiBinary
Route = tuple[str | int, ...]  # to an entry of an environment's own dicts and tuples

MASK = "action_mask"
OF_A_STEP = {"action", "next", "reward", "done", "terminated", "truncated", "is_init", "collector"}
# What replay, the estimators and the losses put beside an observation.
OF_A_BATCH = {"index", "td_error", "priority_weight", "steps_to_next_obs", "unclipped_action"}
OF_A_BATCH |= {"advantage", "value_target", "state_value", "action_log_prob"}
MOST_COLOURS = 4
_EXACT = 2**24  # whole numbers up to this are the same as float32
_SMALLEST_SIDE = 16  # below this, an observation is a grid of symbols or of measurements


@dataclass(frozen=True)
class Field:
    """One array of an observation, or of an action."""

    key: Path  # in a TensorDict
    route: Route
    space: Leaf

    @property
    def name(self) -> str:
        """Its key as text, by the environment's own name for a Dict's entry."""
        renamed = self.key[0].startswith("observed_")
        return ".".join([str(self.route[0]), *self.key[1:]] if renamed else self.key)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.space.shape or ())

    @property
    def dtype(self) -> torch.dtype:
        """Floats are float32 and bytes stay bytes, which keeps images small in replay."""
        if self.key == (MASK,):
            return torch.bool
        dtype = np.dtype(self.space.dtype)
        if dtype.kind == "f" or isinstance(self.space, MultiBinary):
            return torch.float32
        return torch.uint8 if isinstance(self.space, Box) and dtype == np.uint8 else torch.int64

    def pick(self, observation: Any) -> Any:
        for step in self.route:
            observation = observation[step]
        return observation


@dataclass(frozen=True)
class Spaces:
    """One environment's spaces. A Dict's entries are top-level keys, as they are in TorchRL.

    Attributes:
        one_hot: Whether Discrete actions are one-hot, as a TorchRL environment may want them.
    """

    observation: AnySpace
    action: AnySpace
    one_hot: bool = False
    stacked: bool = False  # an observation is the last few frames, and starts as one repeated
    info: tuple[str, ...] = ()  # the numbers of an episode's last info that a run asks for
    step_info: tuple[str, ...] = ()  # and those of each step's, which are stored beside its reward

    def __post_init__(self) -> None:
        _check_actions(self.action_fields)
        if not self.inputs:
            raise InputError(f"The observation space {self.observation} has nothing to observe.")
        for name in set(self.step_info) & {
            *OF_A_STEP,
            *OF_A_BATCH,
            *(f.key[0] for f in self.fields),
        }:
            raise InputError(f"step_info can't have '{name}': a transition has that entry already.")
        for field in self.fields:
            if field.key == (MASK,) and field.shape != self.mask_shape:
                raise InputError(
                    f"'{MASK}' needs a Discrete action space and one entry for each action, but "
                    f"it has shape {list(field.shape)} and the actions are {self.action}."
                )

    @property
    def observation_space(self) -> AnySpace:
        """The Gymnasium space of an observation."""
        return self.observation

    @property
    def action_space(self) -> AnySpace:
        """The Gymnasium space of an action."""
        return self.action

    @functools.cached_property
    def fields(self) -> list[Field]:
        root = () if isinstance(self.observation, Dict) else ("observation",)
        found = _fields(self.observation, "observation", root)
        return [replace(f, key=(self._key_of(f.key[0]), *f.key[1:])) for f in found]

    @functools.cached_property
    def action_fields(self) -> list[Field]:
        """The arrays of an action. Those of a Dict or a Tuple are under "action"."""
        return list(_fields(self.action, "action", ("action",)))

    @property
    def composite(self) -> bool:
        """Whether an action is a Dict or a Tuple."""
        return isinstance(self.action, Dict | Tuple)

    @property
    def any_continuous(self) -> bool:
        """Whether an action, or a part of one, is in a Box."""
        return any(isinstance(field.space, Box) for field in self.action_fields)

    def unpacked(self, actions: Any, convert: Callable[[Any, Any], object]) -> Any:
        """As an environment takes them. Until then a composite action is one row of floats.

        Args:
            convert: Gives an array or a tensor the type of its space: `in_space` or `as_taken`.
        """
        if not self.composite:
            return convert(actions, self.action)
        parts, start = {}, 0
        for field in self.action_fields:
            part = actions[..., start : (start := start + math.prod(field.shape))]
            parts[field.route] = convert(
                part.reshape((*part.shape[:-1], *field.shape)), field.space
            )
        return built_like(self.action, parts)

    def unused_key(self, name: str) -> str:
        """`name`, or one like it if the observation has that: for a module's own output."""
        while any(field.key[0] == name for field in self.fields):
            name += "_"
        return name

    def _key_of(self, name: str) -> str:
        """A Dict's entry makes way where TorchRL uses its name for something else."""
        if name and name not in OF_A_STEP | OF_A_BATCH:
            return name
        assert isinstance(self.observation, Dict)
        while name in self.observation.spaces:
            name = f"observed_{name}"
        return name

    @property
    def inputs(self) -> list[Field]:
        """The fields that a network reads: all but the action mask."""
        return [field for field in self.fields if field.key != (MASK,)]

    @property
    def keys(self) -> list[str | Path]:
        """The `in_keys` of a network that reads all of an observation but its action mask."""
        return [field.key if len(field.key) > 1 else field.key[0] for field in self.inputs]

    @property
    def masked(self) -> bool:
        """Whether an observation has an "action_mask"."""
        return len(self.inputs) < len(self.fields)

    @property
    def mask_shape(self) -> tuple[int, ...] | None:
        """What a mask's must be, if it can have one."""
        return (int(self.action.n),) if isinstance(self.action, Discrete) else None

    @property
    def outcome_shape(self) -> tuple[int, ...]:
        """Of one step's reward, and of each of its flags."""
        return (1,)

    @property
    def reward_keys(self) -> list[Path]:
        return [("next", "reward")]

    def bounds(self) -> tuple[Tensor, Tensor]:
        """The lowest and the highest action of a Box."""
        if not isinstance(self.action, Box):
            raise InputError(f"This needs actions in a Box, not {self.action}.")
        return _bounds(self.action)

    def signature(self) -> list[str]:
        """All that weights depend on, as text. Environments with equal ones are interchangeable."""
        observed = [f"{'.'.join(field.key)}: {_describe(field.space)}" for field in self.fields]
        acted = []
        for field in self.action_fields:
            is_box = isinstance(field.space, Box)
            bounds = f" in {[x.tolist() for x in _bounds(field.space)]}" if is_box else ""
            acted.append(f"{'.'.join(field.key)}: {_describe(field.space)}{bounds}")
        return [*sorted(observed), *acted]


@dataclass(frozen=True)
class Picture:
    """Where a shape keeps its rows and columns. Every other axis is folded into channels."""

    shape: tuple[int, ...]
    white: float = 1.0

    @classmethod
    def of(cls, space: Space[object]) -> "Picture | None":
        if not isinstance(space, Box) or not 2 <= len(space.shape) <= 4:
            return None
        white = float(space.high.max())
        whites = (1.0, 255.0) if np.dtype(space.dtype).kind == "f" else (255.0,)
        if white not in whites or space.low.min() not in (0, -1):
            return None
        picture = cls(space.shape, white)
        return picture if min(picture.size) >= _SMALLEST_SIDE else None

    @property
    def channels_last(self) -> bool:
        return len(self.shape) > 2 and self.shape[-1] <= MOST_COLOURS < self.shape[-3]

    @property
    def size(self) -> tuple[int, ...]:
        return self.shape[-3:-1] if self.channels_last else self.shape[-2:]

    @property
    def channels(self) -> int:
        colours = self.shape[-1:] if self.channels_last else self.shape[-3:-2]
        return math.prod((*self.shape[:-3], *colours))


def value_range(space: Discrete | MultiDiscrete | MultiBinary) -> tuple[Array, Array]:
    """Each entry's lowest value, and one more than its highest."""
    if isinstance(space, MultiBinary):
        return np.array(0), np.array(2)
    low = np.array(space.start, np.int64)
    return low, low + np.array(space.n if isinstance(space, Discrete) else space.nvec, np.int64)


def in_space(numbers: Array, space: Leaf) -> Any:
    """`numbers` in the space's number type. A float32 bound may lie just outside a float64 one."""
    if not isinstance(space, Box):
        return numbers.astype(space.dtype)[()]  # a lone one as a scalar
    exact = numbers.astype(np.float64)
    rounded = exact if np.dtype(space.dtype).kind == "f" else np.rint(exact)
    return np.asarray(np.clip(rounded, space.low, space.high), space.dtype)


def as_taken(action: Tensor, space: AnySpace) -> Tensor:
    """As `in_space`, for a tensor that is already within the bounds. Whole numbers are int64."""
    is_whole = np.dtype(space.dtype).kind != "f"
    return action.round().long() if is_whole and action.is_floating_point() else action


def built_like(space: AnySpace, leaves: Mapping[Route, object], route: Route = ()) -> Any:
    """In the dicts and tuples of `space`."""
    if isinstance(space, Dict):
        return {name: built_like(x, leaves, (*route, name)) for name, x in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(built_like(x, leaves, (*route, k)) for k, x in enumerate(space.spaces))
    return leaves[route]


def _bounds(space: Any) -> tuple[Tensor, Tensor]:
    low, high = (np.array(x, np.float32) for x in (space.low, space.high))
    return torch.from_numpy(low), torch.from_numpy(high)


def _describe(space: Leaf) -> str:
    if isinstance(space, Discrete | MultiDiscrete):
        low, high = value_range(space)
        return f"{(high - low).tolist()} choices from {low.tolist()}"
    return f"numbers of shape {list(space.shape)}"


def _fields(space: AnySpace, noun: str, key: Path, route: Route = ()) -> Iterator[Field]:
    if isinstance(space, Dict | Tuple):
        parts: Iterable[tuple[str | int, AnySpace]] = (
            space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces)
        )
        for name, part in sorted(parts, key=lambda entry: str(entry[0])):
            yield from _fields(part, noun, (*key, str(name)), (*route, name))
    elif isinstance(space, Leaf):
        yield Field(key, route, space)
    else:
        raise InputError(
            f"{type(space).__name__} {noun}s are not supported. Turn them into Box, Discrete, "
            "MultiDiscrete or MultiBinary, or a Dict or Tuple of those, with "
            f"gymnasium.wrappers.Transform{noun.title()}."
        )


def _check_actions(fields: list[Field]) -> None:
    if not fields:
        raise InputError("The action space has nothing to choose.")
    for field in fields:
        space, limit = field.space, np.finfo(np.float32).max / 2
        if isinstance(space, Box):
            if not (np.all(space.low > -limit) and np.all(space.high < limit)):
                raise InputError(
                    f"The action space {space} is unbounded. Use a Box with finite bounds, for "
                    "example through gymnasium.wrappers.TransformAction."
                )
        elif field.route and max(np.abs(x).max() for x in value_range(space)) > _EXACT:
            raise InputError(f"A part of an action has values up to {_EXACT:,}, unlike {space}.")
        if field.route and any(not x or x.endswith("_log_prob") for x in field.key):
            raise InputError(f"A part of an action can't be named '{'.'.join(field.key[1:])}'.")
