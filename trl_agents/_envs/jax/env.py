"""An environment with gymnax's interface as torch's operations, and gymnax's ids."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from torch import Tensor

from trl_agents._base.errors import InputError, location, require, suggestion, summary
from trl_agents._envs.jax.graph import Graph, type_of
from trl_agents._envs.jax.primitives import Type
from trl_agents._python_state.code_names import untraced
from trl_agents._settings.fields import checked
from trl_agents._torch import tree
from trl_agents._torch.tree import Nest
from trl_agents.random import Key

_LIMITS = ("max_steps_in_episode", "max_timesteps")  # the second is Craftax's
# Many of these leave the bounds that they declare, which gymnax never checks.
_UNBOUNDED = ("gymnax.environments.bsuite", "gymnax.environments.misc")
_CHEAP = 10_000  # numbers. A reset that computes fewer isn't worth a loop of its own.


@untraced
class Translation:
    """Its state has the original's arrays under "env", and the last step's numbers under "info"."""

    lazy_reset: bool

    def __init__(self, env: Any, params: Any = None) -> None:
        jax, name = _jax(), type(env).__name__
        methods = {"step", "reset", "step_env", "reset_env"}
        own: Any = next((vars(x) for x in type(env).__mro__ if methods & vars(x).keys()), {})
        if "step_env" not in own and "reset_env" not in own:
            raise InputError(
                f"A JAX environment needs gymnax's reset_env and step_env, and {name} doesn't "
                "define them. A wrapper that changes only reset and step would have no effect."
            )
        try:
            self.unwrapped = env
            params = env.default_params if params is None else params
            self.numbers = list(map(np.asarray, filter(_is_number, jax.tree.leaves(params))))
            actions = env.action_space(params)
            self.action_space = _space(actions)
            unbounded = type(env).__module__.startswith(_UNBOUNDED)
            self.observation_space = _space(env.observation_space(params), unbounded)
            self.max_episode_steps = _limit(params)
            action = jax.ShapeDtypeStruct(self.action_space.shape, actions.dtype)
            self._reset, self._step = _traced(env, params, action, self.max_episode_steps)
            self.lazy_reset = self._reset.graph.work > max(self._step.graph.work, _CHEAP)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"{name} raised {summary(error)}, in {location(error)}.") from error

    def reset(self, key: Key) -> tuple[Nest, object]:
        found = self._reset({"key": key})
        return found["state"], found["observation"]

    def step(self, state: Nest, action: Tensor, key: Key) -> tuple[object, ...]:
        found = self._step({"state": state, "action": action, "key": key})
        return tuple(map(found.get, ("state", "observation", "reward", "terminated", "truncated")))

    def info(self, state: Nest) -> Mapping[str, object]:
        return state.get("info", {})


class _Function:
    """A function of JAX's pytrees as one of nested dicts, whose keys are their fields."""

    def __init__(self, function: Callable[..., object], **examples: object) -> None:
        jaxpr, results = _jax().make_jaxpr(function, return_shape=True)(**examples)
        self.graph, self._inputs, self._results = Graph(jaxpr), _paths(examples), _paths(results)
        self._types = list(map(type_of, jaxpr.in_avals))

    def __call__(self, given: Nest) -> Nest:
        leaves, structure = tree.flatten(given)
        by_path = dict(zip(structure.paths(), leaves, strict=True))
        inputs = [by_path[tuple(map(str, path))] for path in self._inputs]
        results = self.graph(*map(Type.holding, self._types, inputs))  # our actions are int64
        return tree.from_paths(zip(self._results, results, strict=True))


def _traced(env: Any, params: Any, action: Any, limit: int | None) -> tuple[_Function, _Function]:
    jax = _jax()
    jnp, key = jax.numpy, jax.eval_shape(jax.random.key, 0)
    # Before gymnax 1.0, and in Craftax, the time limit is part of `done`. So we count the steps.
    counter = {"steps": 0} if limit and not hasattr(env, "is_truncated") else {}

    def step(state: Nest, action: Any, key: Any) -> Nest:
        observation, after, reward, done, info = env.step_env(key, state["env"], action, params)
        pairs = zip(_paths(info), jax.tree.leaves(info), strict=True)
        numbers = tree.from_paths((path, x) for path, x in pairs if jnp.size(x) == 1)
        new, truncated = {"env": after, "info": numbers}, False
        if counter:
            new["steps"] = state["steps"] + 1
            truncated = new["steps"] >= limit
            done = jnp.logical_and(done, ~truncated)
        elif hasattr(env, "is_truncated"):
            truncated = env.is_truncated(after, params)
        ending = {"reward": reward, "terminated": jnp.bool(done), "truncated": truncated}
        return {"state": new, "observation": observation} | ending

    def promoted(first: Any, later: Any) -> Any:
        """As in `lax.scan`, a Python number takes the type that a step gives it."""
        kind = jax.typeof(first)
        stays = not kind.weak_type or (later.weak_type and later.dtype == kind.dtype)
        return first if stays else jnp.asarray(first, later.dtype)

    def reset(key: Any) -> Nest:
        observation, first = env.reset_env(key, params)
        later = jax.eval_shape(step, {"env": first} | counter, action, key)["state"]
        info = jax.tree.map(jnp.zeros_like, later["info"])
        state = {"env": jax.tree.map(promoted, first, later["env"]), "info": info} | counter
        return {"state": state, "observation": observation}

    state = jax.eval_shape(reset, key)["state"]
    return _Function(reset, key=key), _Function(step, state=state, action=action, key=key)


def from_gymnax(name: str, kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
    """An environment and its parameters. Each argument goes to whichever of the two has it."""
    jax, gymnax = _jax(), require("gymnax", "gymnax")
    if name not in gymnax.registered_envs:
        advice = suggestion(name, gymnax.registered_envs)
        raise InputError(f"gymnax has no environment '{name}'. {advice}")
    env, params = gymnax.make(name)
    kwargs, arguments = dict(kwargs), inspect.signature(type(env)).parameters
    if "max_episode_steps" in kwargs and _LIMITS[0] not in kwargs:  # as every other id takes it
        kwargs[_LIMITS[0]] = kwargs.pop("max_episode_steps")
    fields = [field.name for field in dataclasses.fields(params)]
    for unknown in kwargs.keys() - {*arguments, *fields}:
        advice = suggestion(unknown, {*arguments, *fields})
        raise InputError(f"gymnax's {name} has no argument or parameter '{unknown}'. {advice}")
    env, params = gymnax.make(name, **{k: x for k, x in kwargs.items() if k in arguments})
    for field in kwargs.keys() & fields:
        value, usual = kwargs[field], np.asarray(getattr(params, field))
        kinds = "b" if usual.dtype == bool else "iuf"
        if np.asarray(value).dtype.kind not in kinds or np.shape(value) != usual.shape:
            raise InputError(f"'{field}' of {name} must be like {usual.tolist()}, not {value!r}.")
        value = np.asarray(value, float if usual.dtype.kind == "f" else None)
        params = params.replace(**{field: jax.numpy.asarray(value) if value.ndim else value.item()})
    return env, params


def _jax() -> Any:
    jax = require("jax", "gymnax")
    if not jax.config.jax_platforms:  # it would take most of a GPU's memory when it starts
        jax.config.update("jax_platforms", "cpu")
    # The compiler's forks never call JAX, and one that stalls is replaced.
    warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning, "trl_agents")
    return jax


def _is_number(leaf: Any) -> bool:
    return isinstance(leaf, int | float) or "key" not in str(getattr(leaf, "dtype", "key"))


def _paths(nest: object) -> list[Any]:
    """Each leaf's dict keys, attributes and positions."""
    return [
        tuple(getattr(x, "key", getattr(x, "name", getattr(x, "idx", x))) for x in path)
        for path, _ in _jax().tree.leaves_with_path(nest)
    ]


def _limit(params: Any) -> int | None:
    for name in filter(lambda name: hasattr(params, name), _LIMITS):
        limit = np.asarray(getattr(params, name)).item()
        if limit != np.inf:
            return checked(name, int(limit) if limit % 1 == 0 else limit, int, low=1)
    return None


def _space(space: Any, unbounded: bool = False) -> Space[Any]:
    """Other packages have their own copies of gymnax's classes, so it goes by their names."""
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Discrete" in kinds:
        return spaces.Discrete(int(space.n))
    if "Box" in kinds:
        shape = tuple(map(int, np.ravel(space.shape)))
        if unbounded:
            return spaces.Box(-np.inf, np.inf, shape)
        dtype = np.dtype(np.uint8 if np.dtype(space.dtype) == bool else space.dtype)
        low, high = (np.broadcast_to(x, shape).astype(dtype) for x in (space.low, space.high))
        return spaces.Box(low, high, shape, dtype.type)
    if "Dict" in kinds:
        return spaces.Dict({name: _space(x) for name, x in space.spaces.items()})
    if "Tuple" in kinds:
        return spaces.Tuple(map(_space, space.spaces))
    raise InputError(f"A JAX environment's space is a Discrete, Box, Dict or Tuple, not {space}.")
