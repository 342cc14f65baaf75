"""A stateless TorchRL environment as a pure one."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from trl_agents._base.errors import InputError
from trl_agents._envs.hosts.torchrl_adapter import from_torchrl
from trl_agents._envs.pure import Env
from trl_agents._envs.spaces import GymEnv, Spaces
from trl_agents._transforms.torchrl_internals import branch_free, stateless_reset, stateless_step
from trl_agents.random import Key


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
