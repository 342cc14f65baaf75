"""A user's `Env` as functions of flat tensors, with each mistake in it named."""

import contextlib
from collections.abc import Callable, Iterator
from enum import Enum
from typing import NamedTuple, TypeVar

import torch
from gymnasium.spaces import Box
from torch import Tensor

from trl_agents import random
from trl_agents._base import streams
from trl_agents._base.errors import InputError, location, summary
from trl_agents._envs.actions import Actions
from trl_agents._envs.batch import EnvError
from trl_agents._envs.info import entry
from trl_agents._envs.pure import hyper
from trl_agents._envs.pure.env import Env
from trl_agents._envs.spaces import Field, Spaces, as_taken, value_range
from trl_agents._jit import HiddenStateError, TraceError, trace_nested
from trl_agents._torch import context, tree
from trl_agents._torch.randomness import KeyedRandomness
from trl_agents._torch.tree import Nest
from trl_agents.random import Key

T = TypeVar("T")

_ROUNDING = 1e-6  # a value may be this far beyond its bound, relative to it


class TimeStep(NamedTuple):
    """An environment at one time. `faults` marks the fields that are outside their spaces."""

    state: dict[str, Tensor]
    observation: Nest
    faults: Tensor


class Rules:
    """The functions of one environment. Torch's draws inside them come from the key.

    Attributes:
        hyper: The numbers that it declares. Its functions see those that it is `having`.
        read: Those of them that it has a use for, once it is verified.
    """

    def __init__(self, env: Env[object], spaces: Spaces) -> None:
        self.env, self.spaces = env, spaces
        self.name = type(getattr(env, "unwrapped", env)).__name__
        self._bounds = [_bounds(field) for field in spaces.fields]
        self.hyper = hyper.as_tensors(env)
        self.adapts = hyper.adapts(env)
        with self.having(self.hyper):
            leaves, self._structure = tree.flatten(self._reset(random.key(0))[0], numbers=True)
        self._template = tree.Template(leaves, self._structure, f"The state of {self.name}")
        self._names = [".".join(path) or "0" for path in self._structure.paths()]
        for path, value in self._structure.constants().items():
            if not isinstance(value, str | Enum | None):  # its tensors would be frozen in a trace
                raise InputError(
                    f"The state of {self.name} has a {type(value).__name__}{tree.label(path)}. "
                    + tree.ADVICE
                )

    def having(self, values: hyper.Values) -> contextlib.AbstractContextManager[None]:
        return hyper.in_force(self.env, values)

    def reset(self, key: Key) -> TimeStep:
        return self._time_step(*self._reset(key))

    def step(
        self, state: dict[str, Tensor], action: Tensor, key: Key
    ) -> tuple[TimeStep, Tensor, Tensor, Tensor]:
        """What follows, the reward, and whether that terminates or truncates the episode."""
        action = self.spaces.unpacked(action, as_taken)
        with self._blamed("step", key):
            result = self.env.step(self.whole(state), action, key)
        if not isinstance(result, tuple) or len(result) not in (4, 5):
            raise InputError(
                f"{self.name}.step must return (state, observation, reward, terminated)."
            )
        names = ("reward", "terminated", "truncated")
        reward, *flags = map(self._number, names, (*result[2:], False))
        return self._time_step(*result[:2]), reward.float(), flags[0].bool(), flags[1].bool()

    def adapt(self, state: dict[str, Tensor], key: Key, values: hyper.Values) -> hyper.Values:
        with self._blamed("adapt", key):
            changes = self.env.adapt(self.whole(state), key)
        return hyper.changed(self.env, values, changes)

    def info(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """The numbers that were asked for."""
        names = (*self.spaces.info, *self.spaces.step_info)
        found = self.env.info(self.whole(state)) if names else {}
        try:
            values = {name: entry(found, name, when="") for name in names}
        except EnvError as error:
            raise InputError(f"{error}. They come from {self.name}.info(state).") from None
        return {name: self._number(name, x, "info").double() for name, x in values.items()}

    def whole(self, state: dict[str, Tensor]) -> object:
        """A state as the environment has it."""
        return tree.unflatten((state[name] for name in self._names), self._structure)

    def verify(self, steps: int) -> None:
        """Refuse what a trace would get wrong. It would freeze a counter, or NumPy's draw."""
        action = _some_action(self.spaces)
        with self.having(self.hyper):
            state = self.reset(key := random.key(0)).state
            # Outside a trace, mistakes are told better.
            values, copy = (tree.map_leaves(torch.clone, x) for x in (self.hyper, state))
            self._each_function(values, copy, action.clone(), key)
            try:
                graph = trace_nested(self._each_function, self.hyper, state, action, key)[0]
            except HiddenStateError as error:  # its copies share the object, even when eager
                raise InputError(f"{self.name} isn't pure. {error}") from error
            except TraceError as error:
                advice = (
                    " A pure environment can't read a tensor's value: choose with torch.where, and "
                    "join values with torch.stack."
                )
                unsupported = isinstance(error.__cause__, NotImplementedError)
                raise InputError(f"{error}{'' if unsupported else advice}") from error
            names = [name for (name,) in tree.flatten(self.hyper)[1].paths()]
            self.read = {name for k, name in enumerate(names) if graph.reads(k)}
            if any(k < len(names) for k in graph.overwritten):
                raise InputError(f"{self.name} changes its hyper. Return new values from `adapt`.")
            for key in random.split(random.key(1), steps):
                self._twice("reset", self.reset, key)
                state = self._twice("step", self.step, state, action, key)[0].state
                self._twice("adapt", self.adapt, state, key, self.hyper)

    def _each_function(self, values: hyper.Values, state: Nest, action: Tensor, key: Key) -> object:
        with self.having(values):
            adapted = [x for n, x in self.adapt(state, key, values).items() if x is not values[n]]
            return self.reset(key), self.step(state, action, key), self.info(state), adapted

    def _twice(self, name: str, function: Callable[..., T], *args: object) -> T:
        inputs, structure = tree.flatten(args)
        copies = [[leaf.clone() for leaf in inputs] for _ in range(2)]
        first, second = (function(*tree.unflatten(leaves, structure)) for leaves in copies)
        if not tree.equal(inputs, copies[0]):
            raise InputError(f"{self.name}.{name} changes its input. Return new tensors instead.")
        if not tree.equal(first, second):
            raise InputError(
                f"Two equal calls of {self.name}.{name} differ. It keeps hidden state, or draws "
                "from NumPy or `random`. Draw from its key, with ta.random."
            )
        return first

    def _reset(self, key: Key) -> tuple[object, object]:
        with self._blamed("reset", key):
            result = self.env.reset(key)
        if not isinstance(result, tuple) or len(result) != 2:
            raise InputError(f"{self.name}.reset must return (state, observation).")
        return result

    @contextlib.contextmanager
    def _blamed(self, method: str, key: Key) -> Iterator[None]:
        try:
            with torch.no_grad(), KeyedRandomness(random.fold_in(key, streams.IMPLICIT)):
                yield
        except Exception as error:
            if context.in_trace():
                raise
            raise InputError(
                f"{self.name}.{method} raised {summary(error)}, in {location(error)}."
            ) from error

    def _time_step(self, state: object, observation: object) -> TimeStep:
        leaves = self._template.leaves_of(state)
        fields = self.spaces.fields
        values = [self._observed(field, observation) for field in fields]
        outside = [  # counted, as Inductor's `all` is slow on a picture
            torch.where((x >= low) & (x <= high), 0.0, 1.0).sum() > 0
            for x, (low, high) in zip(values, self._bounds, strict=True)
        ]
        return TimeStep(
            dict(zip(self._names, leaves, strict=True)),
            tree.from_paths((f.key, x.to(f.dtype)) for f, x in zip(fields, values, strict=True)),
            torch.stack(outside),
        )

    def _observed(self, field: Field, observation: object) -> Tensor:
        noun = f"'{'.'.join(field.key)}' of {self.name}"
        try:
            value = field.pick(observation)
            value = value if isinstance(value, Tensor) else torch.as_tensor(value)
        except (LookupError, TypeError, ValueError, RuntimeError):
            raise InputError(f"The {noun} is missing, or isn't a tensor.") from None
        if value.shape != field.shape:
            raise InputError(
                f"The {noun} has shape {list(value.shape)}, where its space says "
                f"{list(field.shape)}."
            )
        if value.is_floating_point() and field.dtype in (torch.int64, torch.uint8):
            raise InputError(f"The {noun} is {value.dtype}, and {field.space} has whole numbers.")
        return value

    def _number(self, name: str, value: object, method: str = "step") -> Tensor:
        leaves, structure = tree.flatten(value, numbers=True)
        noun = f"'{name}' of {self.name}.{method}"
        if structure.kind is not Tensor:
            raise InputError(f"{noun} must be a tensor or a number, not a {type(value).__name__}.")
        if leaves[0].numel() != 1:
            raise InputError(f"{noun} must be one value, not of shape {list(leaves[0].shape)}.")
        if method == "step" and name != "reward" and leaves[0].is_floating_point():
            raise InputError(f"{noun} must be true or false, not {leaves[0].dtype}.")
        return leaves[0].reshape(())


def _bounds(field: Field) -> tuple[Tensor, Tensor]:
    """Floats are also kept finite."""
    space = field.space
    if not isinstance(space, Box):
        first, beyond = value_range(space)
        return torch.tensor(first), torch.tensor(beyond - 1)
    if field.dtype != torch.float32:
        return torch.tensor(space.low).long(), torch.tensor(space.high).long()
    low, high = torch.tensor(space.low).float(), torch.tensor(space.high).float()
    return (
        (low - _ROUNDING * low.abs().clamp(min=1)).nan_to_num(),
        (high + _ROUNDING * high.abs().clamp(min=1)).nan_to_num(),
    )


def _some_action(spaces: Spaces) -> Tensor:
    def of(field: Field) -> Tensor:
        value = field.space.high if isinstance(field.space, Box) else value_range(field.space)[0]
        return torch.tensor(value).expand(field.shape).clone()

    action = tree.from_paths((field.key, of(field)) for field in spaces.action_fields)["action"]
    return Actions.plain(spaces).playable(action)
