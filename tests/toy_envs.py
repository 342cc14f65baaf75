"""Small real environments whose right answers are known."""

import contextlib
import os
import signal

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary


class Counter(gym.Env):
    """Observes its step count, always through one and the same array."""

    def __init__(self, length=3, rewards=(1,), ending="terminated", actions=None, dtype="float32"):
        self.observation_space = Box(0, 100, (1,), np.dtype(dtype))
        self.action_space = actions or Discrete(2)
        self.length, self.rewards, self.ending = length, rewards, ending
        self.count = np.zeros(1, dtype)
        self.actions = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[:] = 0
        return self.count, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.actions.append(action)
        reward = self.rewards[int(self.count[0]) % len(self.rewards)]
        self.count += 1
        over = bool(self.count[0] == self.length)
        ends = (over and self.ending != other for other in ("truncated", "terminated"))
        return self.count, reward, *ends, {}


class Constant(Counter):
    def reset(self, **kwargs):
        return np.ones_like(super().reset(**kwargs)[0]), {}

    def step(self, action):
        observation, *rest = super().step(action)
        return np.ones_like(observation), *rest


class Matching(gym.Env):
    """One step: 1 for the action `answer(observation)`, otherwise 0."""

    def __init__(self, observations, answer, actions=None):
        self.observation_space, self.action_space = observations, actions or Discrete(2)
        self.answer = answer

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.shown = self.observation_space.sample()
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.shown, float(np.all(action == self.answer(self.shown))), True, False, {}


class Masked(gym.Env):
    """Refuses an action that its mask forbids. The highest allowed action pays."""

    observation_space = Dict(observation=Box(0, 1, (4,)), action_mask=MultiBinary(4))
    action_space = Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        assert self.mask[action]
        reward = float(action == np.flatnonzero(self.mask).max())
        self.steps += 1
        return self._observe(), reward, self.steps == 4, False, {}

    def _observe(self):
        self.mask = self.np_random.permutation([1, 1, 0, 0]).astype(np.int8)
        return {"observation": self.mask.astype(np.float32), "action_mask": self.mask}


class Faulty(Counter):
    """Goes wrong on its step number `at`."""

    def __init__(self, fault, at=25):
        super().__init__(length=4)
        self.fault, self.at = fault, at

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if len(self.actions) == self.at:
            if self.fault == "raises":
                raise OverflowError("the pole is on fire")
            if self.fault == "dies":
                os._exit(1)
            observation = {"observation": observation * np.nan, "shape": np.zeros(2)}.get(
                self.fault, observation
            )
            reward = {"reward": np.nan, "huge": 1e30, "none": None}.get(self.fault, reward)
        return observation, reward, *rest


class Fatal(CartPoleEnv):
    """Kills its process in mid-run, if it is the one to remove the file that KILL_ONCE names."""

    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 25:
            with contextlib.suppress(KeyError, FileNotFoundError):
                os.unlink(os.environ["KILL_ONCE"])
                os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


class Unrepeatable(Counter):
    """Never shows the same thing twice, whatever its seed."""

    def __init__(self):
        super().__init__(length=7)

    def step(self, action):
        observation, *rest = super().step(action)
        return observation + np.random.default_rng().random(), *rest


class Spaces(Counter):
    def __init__(self, observations=None, actions=None):
        super().__init__(actions=actions)
        self.observation_space = observations or self.observation_space


class Walker(gym.Env):
    """Has the spaces of BipedalWalker, and costs nothing."""

    observation_space, action_space = Box(-5, 5, (24,)), Box(-1, 1, (4,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(24, np.float32), {}

    def step(self, action):
        return self.np_random.random(24, np.float32), 0.5, self.np_random.random() < 0.01, False, {}


gym.register("Counter-v0", Counter)
gym.register("Faulty-v0", Faulty)
gym.register("Unrepeatable-v0", Unrepeatable)
gym.register("Text-v0", lambda: Spaces(observations=gym.spaces.Text(5)))
gym.register("Fatal-v0", Fatal, max_episode_steps=50)
gym.register("Stacked-v0", lambda: gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 3))


def named_entries(**kwargs):
    """CartPole, as a Dict whose entries have names that a batch can have too."""
    space = gym.spaces.Box(-np.inf, np.inf, (2,))
    return gym.wrappers.TransformObservation(
        gym.make("CartPole-v1", **kwargs),
        lambda seen: {"state_value": seen[:2], "position": seen[2:]},
        gym.spaces.Dict({"state_value": space, "position": space}),
    )


def counted_episodes():
    from torchrl.envs import GymEnv, TrajCounter

    return GymEnv("CartPole-v1").append_transform(TrajCounter())


class Ramp(gym.Env):
    """Observes 0 to 8, and pays 3 for each step."""

    observation_space, action_space = Box(0, 8, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        return np.full(1, self.count, np.float32), 3.0, self.count == 8, False, {}
