"""A PettingZoo parallel environment behind Gymnasium's interface."""

import importlib
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeGuard

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, flatdim, flatten

from trl_agents._base.errors import InputError, require
from trl_agents._base.trials import trial
from trl_agents._envs.spaces import MASK, AnySpace, Array, GymEnv, Info, Picture, Spaces, in_space
from trl_agents._envs.teams import EPISODE_REWARD, OWN_STATE, Group, TeamSpaces
from trl_agents._settings.ids import with_version

AgentId = str | int
Observation = dict[str, dict[str, Array]]  # for each group, arrays with a row for each agent


class ParallelEnv(Protocol):
    """What we use of PettingZoo's class, which is an optional dependency."""

    possible_agents: list[AgentId]
    agents: list[AgentId]
    state_space: AnySpace

    def state(self) -> Any: ...
    def observation_space(self, agent: AgentId) -> AnySpace: ...
    def action_space(self, agent: AgentId) -> AnySpace: ...
    def reset(
        self, seed: int | None, options: Info | None
    ) -> tuple[dict[AgentId, Any], object]: ...
    def step(
        self, actions: Mapping[AgentId, object]
    ) -> tuple[
        dict[AgentId, Any],
        dict[AgentId, float],
        dict[AgentId, bool],
        dict[AgentId, bool],
        dict[AgentId, Info],
    ]: ...
    def render(self) -> Array | None: ...
    def close(self) -> None: ...


def is_parallel_env(env: object) -> bool:
    pettingzoo = sys.modules.get("pettingzoo")
    if pettingzoo is not None and isinstance(env, pettingzoo.AECEnv):
        raise InputError("This PettingZoo environment takes turns. Use its parallel_env.")
    return pettingzoo is not None and isinstance(env, pettingzoo.ParallelEnv)


def maker(name: str) -> Callable[..., ParallelEnv] | None:
    """What makes `package:module` or `module:Class`, if it is a parallel environment."""
    if not re.fullmatch(r"[\w.]+:\w+", name):
        return None
    package, module = name.split(":")
    if package.partition(".")[0] in ("mpe2", "pettingzoo"):
        require(package.partition(".")[0], "multiagent")
    parent = importlib.import_module(package)
    found = getattr(parent, module, None)
    if found is None and hasattr(parent, "__path__") and with_version(name) not in gym.registry:
        found = importlib.import_module(f"{package}.{module}")
    itself = module == "parallel_env" or hasattr(found, "observation_space")
    factory = (
        found if itself and module not in gym.registry else getattr(found, "parallel_env", None)
    )
    if factory is None:
        return None
    defaults = {"continuous_actions": True} if package == "mpe2" else {}

    def make(group_map: Mapping[str, list[AgentId]] | None = None, **kwargs: object) -> ParallelEnv:
        env = factory(**defaults | kwargs)
        if group_map is not None:
            env.group_map = group_map
        return env

    return make


class TeamEnv(GymEnv):
    """An episode lasts while any agent does. Its reward is the mean of all the agents'."""

    def __init__(self, env: ParallelEnv, with_state: bool = False) -> None:
        self._env, self._members, self._with_state = env, _grouped(env), with_state
        self._agent_spaces = {
            name: (env.observation_space(agents[0]), env.action_space(agents[0]))
            for name, agents in self._members.items()
        }
        # Only a reset shows whether its infos have masks.
        with trial("Trying the environment"):
            infos: Any = env.reset(seed=0, options=None)[1] or {}
        with_masks = {
            agent for agent, info in infos.items() if isinstance(info, Mapping) and MASK in info
        }
        self.spaces = TeamSpaces.of(
            {
                name: _group(
                    len(self._members[name]), *pair, bool(with_masks & {*self._members[name]})
                )
                for name, pair in self._agent_spaces.items()
            },
            _state_size(env),
        )
        self.spaces = self.spaces.with_state() if with_state else self.spaces
        self.observation_space, self.action_space = self.spaces.observation, self.spaces.action
        self.metadata = getattr(env, "metadata", {})
        self.render_mode = getattr(env, "render_mode", None)

    def reset(
        self, *, seed: int | None = None, options: Info | None = None
    ) -> tuple[Observation, Info]:
        self._seen, infos = self._env.reset(seed=seed, options=options)
        self._finished: set[AgentId] = set()
        self._note_masks(infos)
        self._returns = dict.fromkeys(self._env.possible_agents, 0.0)
        self._last_infos: Info = {}  # an agent may finish before the others
        return self._observation({}, {}), {}

    def step(self, action: Array) -> tuple[Observation, float, bool, bool, Info]:
        actions, acting = {}, self._acting
        for name, agents in self._members.items():
            rows = action[self.spaces.columns[name]].reshape(len(agents), -1)
            for agent, row in zip(agents, rows, strict=True):
                if agent in acting:
                    space = self._agent_spaces[name][1]
                    actions[agent] = _played(row, space, self._masks.get(agent, True))
        self._seen, rewards, terminated, truncated, infos = self._env.step(actions)
        self._finished |= {x for flags in (terminated, truncated) for x in flags if flags[x]}
        self._finished &= set(self._env.agents)  # one that has left may come back
        self._note_masks(infos)
        rewards = {agent: float(rewards.get(agent, 0)) for agent in self._returns}
        for agent, reward in rewards.items():
            self._returns[agent] += reward
        over, cut = not self._acting, any(truncated.values())
        reward = sum(rewards.values()) / len(self._returns)
        self._last_infos |= {str(agent): found for agent, found in (infos or {}).items()}
        info = self._last_infos if over else {}
        return self._observation(rewards, terminated), reward, over and not cut, over and cut, info

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._env.close()

    @property
    def _acting(self) -> set[AgentId]:
        """Some environments go on listing the agents that have finished."""
        return set(self._env.agents) - self._finished

    def _note_masks(self, infos: Any) -> None:
        self._masks: dict[AgentId, Any] = {}
        for name, agents in self._members.items():
            for agent in (agent for agent in agents if agent in self._seen):
                places = (self._seen[agent], (infos or {}).get(agent))
                masks = [x[MASK] for x in places if isinstance(x, Mapping) and MASK in x]
                if masks and not self.spaces.groups[name].each.masked:
                    raise InputError(
                        f"{agent} has an '{MASK}' that can't be used. It needs Discrete actions, "
                        "and a mask from the first reset on."
                    )
                self._masks |= {agent: masks[0]} if masks else {}

    def _observation(
        self, rewards: dict[AgentId, float], terminated: dict[AgentId, bool]
    ) -> Observation:
        acting = self._acting
        found: Any = {
            name: {
                **{key: self._stacked(name, key) for key in self.spaces.groups[name].observed},
                "reward": np.array([[rewards.get(agent, 0.0)] for agent in agents]),
                EPISODE_REWARD: np.array([[self._returns[agent]] for agent in agents]),
                "done": np.array([[agent not in acting] for agent in agents]),
                "terminated": np.array([[terminated.get(agent, False)] for agent in agents]),
            }
            for name, agents in self._members.items()
        }
        if self._with_state:
            found[OWN_STATE] = flatten(self._env.state_space, self._env.state())
        return found

    def _stacked(self, name: str, key: str) -> Array:
        """An absent agent sees zeros, and may take any action."""
        group, space = self.spaces.groups[name], self._agent_spaces[name][0]
        rows: Any = np.full(group.observed[key].shape, key == MASK, group.observed[key].dtype)
        inner = space["observation"] if _is_wrapped(space) else space
        for row, agent in enumerate(self._members[name]):
            if key == MASK:
                rows[row] = self._masks.get(agent, True)
            elif agent in self._seen:
                seen = self._seen[agent][key] if _is_wrapped(space) else self._seen[agent]
                rows[row] = seen if isinstance(inner, Box) else flatten(inner, seen)
        return rows


def _grouped(env: ParallelEnv) -> dict[str, list[AgentId]]:
    """As `group_map` says. Otherwise, agents whose names differ only in a final number."""
    given = getattr(env, "group_map", None)
    alike: dict[str, list[AgentId]] = {}
    for agent in env.possible_agents:
        alike.setdefault(re.sub(r"[_-]?\d+$", "", str(agent)) or "agent", []).append(agent)
    if given and sorted(a for agents in given.values() for a in agents) != sorted(
        env.possible_agents
    ):
        raise InputError(f"group_map must list each of {env.possible_agents} once.")
    groups: dict[str, list[AgentId]] = {}
    for name, agents in (given or alike).items():
        spaces = [(env.observation_space(agent), env.action_space(agent)) for agent in agents]
        same = all(pair == spaces[0] for pair in spaces)
        if given and not (agents and same):
            raise InputError(f"The group '{name}' needs agents, all with the same spaces.")
        groups |= {name: list(agents)} if same else {str(agent): [agent] for agent in agents}
    return groups


def _state_size(env: ParallelEnv) -> int:
    """0 for a picture too, which would be far too wide for a critic's linear layer."""
    space = getattr(env, "state_space", None)
    usable = isinstance(space, gym.Space) and space.is_np_flattenable and not Picture.of(space)
    return flatdim(env.state_space) if usable else 0


def _is_wrapped(space: AnySpace) -> TypeGuard[Dict]:
    """PettingZoo's custom is a Dict of an "observation" and an "action_mask"."""
    return isinstance(space, Dict) and {"observation"} <= set(space) <= {"observation", MASK}


def _group(size: int, observations: AnySpace, actions: Any, mask_in_info: bool) -> Group:
    if not isinstance(actions, Box | Discrete | MultiDiscrete):
        raise InputError(f"A team's actions are Box, Discrete or MultiDiscrete, not {actions}.")
    masked = Spaces(observations, actions).masked  # which also refuses what can't be used
    masked = masked or (mask_in_info and isinstance(actions, Discrete))
    seen = observations["observation"] if _is_wrapped(observations) else observations
    if not isinstance(seen, Box):
        seen = Box(-np.inf, np.inf, (flatdim(seen),))
    if isinstance(actions, Box):
        actions = Box(actions.low.astype(np.float32), actions.high.astype(np.float32))
    elif isinstance(actions, MultiDiscrete):
        actions = Box(0, 1, (flatdim(actions),))
    return Group.of(size, seen, actions, masked)


def _played(numbers: Array, space: AnySpace, allowed: Any) -> int | Array:
    if isinstance(space, Discrete):
        return int(space.start + np.where(allowed, numbers, -np.inf).argmax())
    if isinstance(space, MultiDiscrete):
        entries = np.split(numbers, space.nvec.cumsum()[:-1])
        return space.start + np.reshape([entry.argmax() for entry in entries], space.shape)
    assert isinstance(space, Box)
    return in_space(numbers.reshape(space.shape), space)
