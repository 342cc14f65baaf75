"""EnvPool's and SuperSuit's vector environments, which differ from Gymnasium's in small ways."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, iterate

from trl_agents._base.errors import InputError
from trl_agents._envs.spaces import Array, GymVectorEnv, Info


def is_other_vector(env: object) -> bool:
    packages = {base.__module__.partition(".")[0] for base in type(env).__mro__}
    return not packages.isdisjoint({"envpool", "supersuit"}) and hasattr(env, "num_envs")


class OtherVector(GymVectorEnv):
    """Their spaces are one environment's. EnvPool resets a step later, and SuperSuit at once."""

    def __init__(self, env: Any) -> None:
        self._env, self.num_envs, self._is_pool = env, env.num_envs, hasattr(env, "all_env_ids")
        if self._is_pool and env.is_async:
            raise InputError("A run steps all of a pool's environments. Leave its batch_size out.")
        if self._is_pool and env.config.get("reward_clip"):
            raise InputError(
                "This pool clips rewards, so returns wouldn't be the game's scores. Make it with "
                "reward_clip=False, and train with clip_rewards=True."
            )
        mode = AutoresetMode.NEXT_STEP if self._is_pool else AutoresetMode.SAME_STEP
        self.metadata = {"autoreset_mode": mode}
        self.single_observation_space = getattr(
            env, "single_observation_space", env.observation_space
        )
        self.single_action_space = getattr(env, "single_action_space", env.action_space)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """A pool has its seed from when it was made."""
        return (self._env.reset() if self._is_pool else self._env.reset(seed=seed))[0], {}

    def step(self, actions: Array) -> tuple[Any, Array, Array, Array, Info]:
        observation, reward, terminated, truncated, info = self._env.step(actions)
        if not self._is_pool:
            rows = zip(info, iterate(self.observation_space, observation), strict=True)
            names = set.intersection(*map(set, info))
            final = {name: [x[name] for x in info] for name in names}
            info = {"final_obs": [x.get("terminal_observation", row) for x, row in rows], **final}
        return observation, reward, np.asarray(terminated, bool), np.asarray(truncated, bool), info

    def close_extras(self, **kwargs: object) -> None:
        self._env.close()
