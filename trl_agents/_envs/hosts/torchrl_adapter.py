"""A TorchRL environment behind Gymnasium's interface."""

from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space
from tensordict import NestedKey, TensorDictBase
from torchrl.data import Binary, Bounded, Categorical, Composite, OneHot, TensorSpec, Unbounded
from torchrl.envs import (
    EnvBase,
    InitTracker,
    RewardSum,
    StepCounter,
    TensorDictPrimer,
    Timer,
    TrajCounter,
    Transform,
    step_mdp,
)

from trl_agents._base.errors import InputError
from trl_agents._envs.hosts.contents import of_kind, with_remote_contents
from trl_agents._envs.spaces import AnySpace, Array, GymEnv, GymVectorEnv, Info
from trl_agents._torch import generators
from trl_agents._torch.tree import Path, path_of

Observation: TypeAlias = dict[str, "Array | Observation"]

# What transforms add is not observed. It goes by these names, unless they were given others.
_NEVER_OBSERVED: set[Path] = {("step_count",), ("is_init",), ("episode_reward",)}
_BOOKKEEPERS = {
    StepCounter: "step_count_keys",
    InitTracker: "init_keys",
    RewardSum: "out_keys",
    TrajCounter: "out_keys",
    Timer: "out_keys",
}


def from_torchrl(env: EnvBase, with_counters: bool = False) -> GymEnv | GymVectorEnv:
    """`with_counters` observes `TrajCounter`, `Timer` and primers, for a run that reads them."""
    if len(env.batch_size) > 1 or len(env.action_keys) != 1:
        raise InputError(
            "A TorchRL environment needs one action key and at most one batch dimension, but this "
            f"one has {env.action_keys} and batch size {list(env.batch_size)}."
        )
    return (_Batched if env.batch_size else _Single)(env, with_counters)


class _Adapter:
    def __init__(self, env: EnvBase, with_counters: bool) -> None:
        self._env = env
        self._generator = torch.Generator()  # they may draw from torch's own, and seed it
        with with_remote_contents(env) as parts:
            hidden = _NEVER_OBSERVED if with_counters else _bookkeeping(parts)
            self._observed = _observed(env.observation_spec_unbatched, hidden)
            self._return_key = _return_key(parts, env.reward_key)
        spec = env.full_action_spec_unbatched[env.action_key]
        self.one_hot_actions = type(spec) is OneHot
        if isinstance(spec, OneHot) and not self.one_hot_actions:  # it would pass for MultiBinary
            raise InputError(
                f"{type(spec).__name__} actions aren't supported. Use MultiCategorical."
            )
        self._actions = spaces.Discrete(spec.shape[-1]) if self.one_hot_actions else _space(spec)
        self._action_spec = env.full_action_spec[env.action_key]

    def _reset(self, seed: int | None, mask: object = None) -> Observation:
        with generators.as_default(self._generator):
            if seed is not None:
                torch.default_generator.manual_seed(seed)
                self._env.set_seed(seed % 2**31)
            if mask is None:
                self._current = self._env.reset()
            else:
                rows = torch.as_tensor(mask, device=self._env.device).unsqueeze(-1)
                self._current = self._env.reset(self._current.set("_reset", rows))
        return _arrays(self._current, self._observed)

    def _step(self, given: Array) -> tuple[Observation, Array, Array, Array, Info]:
        action = torch.as_tensor(given, device=self._action_spec.device)
        if self.one_hot_actions:
            action = torch.nn.functional.one_hot(action, self._action_spec.shape[-1])
        action = action.to(self._action_spec.dtype).reshape(self._action_spec.shape)
        with generators.as_default(self._generator):
            stepped = self._env.step(self._current.set(self._env.action_key, action))
        after, self._current = stepped["next"], step_mdp(stepped)
        reward, done, terminated = (
            after[key].reshape(self._env.batch_size).numpy(force=True)
            for key in (self._env.reward_key, "done", "terminated")
        )
        total = after.get(self._return_key, None) if self._return_key else None
        info: Info = {} if total is None else {"episode": {"r": total.numpy(force=True)}}
        info |= after.exclude("episode", "final_info").to_dict()  # it reports in its entries
        return _arrays(after, self._observed), reward, terminated, done & ~terminated, info


class _Single(_Adapter, GymEnv):
    def __init__(self, env: EnvBase, with_counters: bool) -> None:
        super().__init__(env, with_counters)
        self.observation_space, self.action_space = self._observed, self._actions

    def reset(
        self, *, seed: int | None = None, options: Info | None = None
    ) -> tuple[Observation, Info]:
        return self._reset(seed), {}

    def step(self, action: Array) -> Any:
        return self._step(action)

    def close(self) -> None:
        self._env.close(raise_if_closed=False)


class _Batched(_Adapter, GymVectorEnv):
    def __init__(self, env: EnvBase, with_counters: bool) -> None:
        super().__init__(env, with_counters)
        self.metadata = {"autoreset_mode": AutoresetMode.DISABLED}
        self.num_envs = env.batch_size[0]
        self.single_observation_space, self.single_action_space = self._observed, self._actions
        self.observation_space = batch_space(self._observed, self.num_envs)
        self.action_space = batch_space(self._actions, self.num_envs)

    def reset(
        self, *, seed: int | None = None, options: Info | None = None
    ) -> tuple[Observation, Info]:
        return self._reset(seed, (options or {}).get("reset_mask")), {}

    def step(self, actions: Array) -> tuple[Observation, Array, Array, Array, Info]:
        return self._step(actions)

    def close_extras(self, **kwargs: object) -> None:
        self._env.close(raise_if_closed=False)


def _bookkeeping(parts: list[object]) -> set[Path]:
    found = _NEVER_OBSERVED | {("traj_count",)}
    # A primer only reserves an entry for what a policy carries, unless a transform writes there.
    written = {path_of(key) for x in of_kind(parts, Transform) for key in x.out_keys or ()}
    for primer in of_kind(parts, TensorDictPrimer):
        if type(primer) is TensorDictPrimer and not primer.random:
            found |= set(map(path_of, primer.primers.keys(True, True))) - written
    return found | {
        path_of(key)
        for kind, attribute in _BOOKKEEPERS.items()
        for transform in of_kind(parts, kind)
        for key in getattr(transform, attribute)
    }


def _return_key(parts: list[object], reward_key: NestedKey) -> NestedKey | None:
    """Where the first `RewardSum` adds up rewards, before later transforms scale them."""
    for transform in of_kind(parts, RewardSum):
        if reward_key in transform.in_keys:
            return transform.out_keys[transform.in_keys.index(reward_key)]
    return None


def _observed(spec: Composite, hidden: set[Path], path: Path = ()) -> spaces.Dict:
    return spaces.Dict(
        {
            name: _observed(x, hidden, (*path, name)) if isinstance(x, Composite) else _space(x)
            for name, x in spec.items()
            if (*path, name) not in hidden
        }
    )


def _arrays(data: TensorDictBase, space: spaces.Dict) -> Observation:
    return {
        name: _arrays(data[name], part)
        if isinstance(part, spaces.Dict)
        else data[name].numpy(force=True)
        for name, part in space.items()
    }


def _space(spec: TensorSpec) -> AnySpace:
    shape = tuple(spec.shape)
    if isinstance(spec, OneHot | Binary):
        return spaces.MultiBinary(shape)
    if isinstance(spec, Categorical):
        counts = spec.nvec.numpy(force=True) if hasattr(spec, "nvec") else spec.n
        return (
            spaces.MultiDiscrete(np.broadcast_to(counts, shape))
            if shape
            else spaces.Discrete(counts)
        )
    if isinstance(spec, Bounded | Unbounded):
        dtype = torch.empty((), dtype=spec.dtype).numpy().dtype
        if isinstance(spec, Unbounded) and dtype.kind == "f":
            return spaces.Box(-np.inf, np.inf, shape, dtype)
        low, high = (x.expand(shape).numpy(force=True) for x in (spec.space.low, spec.space.high))
        return spaces.Box(low, high, shape, dtype)
    raise InputError(
        f"The TorchRL spec {type(spec).__name__} is not supported. Use Bounded, Unbounded, "
        "Categorical, OneHot or Binary, or remove the entry with ExcludeTransform."
    )
