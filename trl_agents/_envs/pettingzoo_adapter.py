"""A PettingZoo parallel environment behind Gymnasium's interface."""

import importlib
import re
import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete, flatten, flatten_space

from trl_agents._base.errors import InputError, require
from trl_agents._envs.spaces import MASK, Spaces
from trl_agents._envs.teams import EPISODE_REWARD, Group, TeamSpaces


def is_parallel_env(env: object) -> bool:
    pettingzoo = sys.modules.get("pettingzoo")
    if pettingzoo is not None and isinstance(env, pettingzoo.AECEnv):
        raise InputError("This PettingZoo environment takes turns. Use its parallel_env.")
    return pettingzoo is not None and isinstance(env, pettingzoo.ParallelEnv)


def maker(name: str) -> Callable[..., Any] | None:
    """What makes `package:module`, if that module has a `parallel_env`."""
    if not re.fullmatch(r"[\w.]+:\w+", name):
        return None
    package, module = name.split(":")
    if package.partition(".")[0] in ("mpe2", "pettingzoo"):
        require(package.partition(".")[0], "multiagent")
    parent = importlib.import_module(package)
    found = getattr(parent, module, None)
    if found is None and hasattr(parent, "__path__") and module not in gym.registry:
        found = importlib.import_module(f"{package}.{module}")
    make = getattr(found, "parallel_env", None)
    defaults = {"continuous_actions": True} if package == "mpe2" else {}
    return make and (lambda **kwargs: make(**defaults | kwargs))


class TeamEnv(gym.Env[Any, Any]):
    """An episode lasts while any agent does. Its reward is the mean of all the agents'."""

    def __init__(self, env: Any) -> None:
        self._env, self._members = env, _grouped(env)
        self._own_spaces = {
            name: (env.observation_space(agents[0]), env.action_space(agents[0]))
            for name, agents in self._members.items()
        }
        self.spaces = TeamSpaces.of(
            {name: _group(len(self._members[name]), *own) for name, own in self._own_spaces.items()}
        )
        self.observation_space, self.action_space = self.spaces.observation, self.spaces.action
        self.metadata, self.render_mode = env.metadata, getattr(env, "render_mode", None)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._seen, _ = self._env.reset(seed=seed, options=options)
        self._returns = dict.fromkeys(self._env.possible_agents, 0.0)
        return self._observation({}, {}), {}

    def step(self, action: Any) -> Any:
        actions, acting = {}, set(self._env.agents)
        for name, agents in self._members.items():
            rows = action[self.spaces.columns[name]].reshape(len(agents), -1)
            for agent, row in zip(agents, rows, strict=True):
                if agent in acting:
                    actions[agent] = _played(row, self._own_spaces[name][1], self._seen[agent])
        self._seen, rewards, terminated, truncated, _ = self._env.step(actions)
        rewards = {agent: float(rewards.get(agent, 0)) for agent in actions}
        for agent, reward in rewards.items():
            self._returns[agent] += reward
        over, cut = not self._env.agents, any(truncated.values())
        reward = sum(rewards.values()) / len(self._returns)
        return self._observation(rewards, terminated), reward, over and not cut, over and cut, {}

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._env.close()

    def _observation(self, rewards: dict[Any, float], terminated: dict[Any, bool]) -> Any:
        acting = set(self._env.agents)
        return {
            name: {
                "observation": np.stack([self._seen_by(agent, name) for agent in agents]),
                "reward": np.array([[rewards.get(agent, 0.0)] for agent in agents]),
                EPISODE_REWARD: np.array([[self._returns[agent]] for agent in agents]),
                "done": np.array([[agent not in acting] for agent in agents]),
                "terminated": np.array([[terminated.get(agent, False)] for agent in agents]),
            }
            for name, agents in self._members.items()
        }

    def _seen_by(self, agent: Any, group: str) -> Any:
        if agent not in self._seen:
            return np.zeros(self.spaces.groups[group].each.observation.shape or ())
        space = self._own_spaces[group][0]
        return self._seen[agent] if isinstance(space, Box) else flatten(space, self._seen[agent])


def _grouped(env: Any) -> dict[str, list[Any]]:
    """Agents whose names differ only in a final number, and whose spaces are equal."""
    alike: dict[str, list[Any]] = {}
    for agent in env.possible_agents:
        alike.setdefault(re.sub(r"[_-]?\d+$", "", str(agent)) or "agent", []).append(agent)
    groups: dict[str, list[Any]] = {}
    for name, agents in alike.items():
        spaces = [(env.observation_space(agent), env.action_space(agent)) for agent in agents]
        same = all(own == spaces[0] for own in spaces)
        groups |= {name: agents} if same else {str(agent): [agent] for agent in agents}
    return groups


def _group(size: int, observations: gym.Space[Any], actions: Any) -> Group:
    Spaces(observations, actions)  # refuses what can't be used
    seen = observations if isinstance(observations, Box) else flatten_space(observations)
    if isinstance(actions, Box):
        scores = Box(actions.low.astype(np.float32), actions.high.astype(np.float32))
    else:
        scores = Box(0, 1, flatten_space(actions).shape)
    return Group.of(
        size, Spaces(seen, actions if isinstance(actions, Discrete) else scores), scores
    )


def _played(numbers: Any, space: Any, observation: Any) -> Any:
    if isinstance(space, Discrete):
        allowed = observation.get(MASK, True) if isinstance(observation, dict) else True
        return int(space.start + np.where(allowed, numbers, -np.inf).argmax())
    if isinstance(space, MultiDiscrete):
        entries = np.split(numbers, space.nvec.cumsum()[:-1])
        return space.start + np.reshape([entry.argmax() for entry in entries], space.shape)
    exact = numbers.reshape(space.shape).astype(np.float64)
    rounded = exact if space.dtype.kind == "f" else np.rint(exact)
    return np.clip(rounded, space.low, space.high).astype(space.dtype)
