"""Playing a policy greedily, on seeded episodes."""

import contextlib
import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase

from trl_agents._agent.agent import Agent, State
from trl_agents._base.errors import InputError, RunError, notify
from trl_agents._envs.hosts.base import Array, EnvError, Seeds
from trl_agents._envs.hosts.opening import open_envs
from trl_agents._envs.hosts.serial import SerialEnvs
from trl_agents._envs.source import EnvLike, EnvSource
from trl_agents._runs import population, steps
from trl_agents._runs.env_trainer import blank_like, observation_buffers
from trl_agents._runs.machine import torch_settings
from trl_agents._runs.scores import Scorer
from trl_agents._runs.trainer import first_member
from trl_agents._runs.video import recording
from trl_agents._settings.fields import checked
from trl_agents._transforms import tree
from trl_agents._transforms.program import Program
from trl_agents._transforms.tracing import TraceError

_MOST_AT_ONCE = 20
_LONGEST_WITHOUT_LIMIT = 27_000  # the usual limit of an Atari game


def evaluate(
    agent: Agent,
    state: State,
    env: EnvLike,
    episodes: int = 10,
    *,
    seed: int = 0,
    max_steps: int | None = None,
    env_kwargs: dict[str, Any] | None = None,
    video: str | Path | None = None,
) -> Any:
    """The greedy policy's return in each episode: [episodes], or [members, episodes].

    The same call plays the same episodes, and so does every member. An episode is cut off after
    `max_steps`: by default the environment's own limit, or 27,000 if it declares none.
    A group's return is the mean over its agents. For several groups, a dict gives each one's.
    `video` is a .gif or .mp4 file for the first episode, of the first member.
    """
    source = EnvSource(env, env_kwargs)
    returns = evaluate_on(agent, state, source, episodes, seed, max_steps, video)
    return returns.groups or returns.overall


class Returns(NamedTuple):
    overall: Array
    groups: dict[str, Array]  # empty unless there are several


def evaluate_on(
    agent: Agent,
    state: State,
    source: EnvSource,
    episodes: int,
    seed: int,
    max_steps: int | None,
    video: str | Path | None = None,
) -> Returns:
    check_fit(agent, source)
    if not isinstance(state, TensorDictBase):
        raise InputError(f"Expected a state, such as run.state, not {type(state).__name__}.")
    many = state["counters", "steps"].ndim > 0
    stacked = tree.map_leaves(
        lambda x: (x if many else x[None]).contiguous(), population.as_nest(state)
    )
    episodes, seed = checked("episodes", episodes, int, low=1), checked("seed", seed, int, low=0)
    max_steps = max_steps if max_steps is None else checked("max_steps", max_steps, int, low=1)
    if video is not None:
        with recording(source, Path(video).expanduser()) as filmed:
            evaluate_on(agent, state[0] if many else state, filmed, 1, seed, max_steps)
    with torch_settings(stacked, threads=0):
        evaluator = Evaluator(agent, stacked, source, episodes, seed, max_steps, selecting=False)
        with contextlib.closing(evaluator):
            overall, *own = evaluator() if many else evaluator()[:, 0]
    return Returns(overall, dict(zip(evaluator.score.groups, own, strict=True)))


def check_fit(agent: Agent, source: EnvSource) -> None:
    if not isinstance(agent, Agent):
        raise InputError(f"Expected an agent, such as ta.dqn(env), not {type(agent).__name__}.")
    if agent.traits.spaces is None:
        raise InputError("This agent learns from data, and has no environment to play in.")
    made_for, found = agent.traits.spaces.signature(), source.spaces.signature()
    if made_for != found:
        raise InputError(
            f"The agent was made for {'; '.join(made_for)}. "
            f"This environment has {'; '.join(found)}."
        )


class Evaluator:
    """Plays whatever the stacked `state` holds when it is called: [scores, members, episodes].

    While `selecting` the best policy it has episodes, and environments, of its own, so that
    neither the training nor the final score is touched by it.
    """

    def __init__(
        self,
        agent: Agent,
        state: dict[str, Any],
        source: EnvSource,
        episodes: int,
        seed: int,
        max_steps: int | None,
        selecting: bool,
    ) -> None:
        clock = torch.zeros_like(state["counters"]["steps"])
        self._members, self._episodes = len(clock), episodes
        self._slots = source.num_envs or (1 if source.is_instance else min(episodes, _MOST_AT_ONCE))
        seeds = Seeds((seed,) * self._members, self._slots, "select" if selecting else "evaluate")
        self._envs = open_envs(source, seeds, borrow=not selecting)
        self.score = Scorer(agent, self._envs)
        self._unasked_limit = not (max_steps or source.time_limit)
        self._longest = max_steps or source.time_limit or _LONGEST_WITHOUT_LIMIT
        buffers: dict[str, Any] = {
            "state": state,
            "clock": clock,
            "keys": torch.stack([steps.member_keys(seed)] * self._members).to(clock.device),
            "observation": observation_buffers(self._envs, self._members),
        }
        act = functools.partial(steps.act_greedily, agent)
        buffers["action"] = blank_like(act(first_member(buffers))["action"], self._members)
        self._action, self._clock = buffers["action"].flatten(0, 1).numpy(), clock
        try:  # compiling would take longer than most evaluations
            self._act = Program(act, buffers, "traced", population.call_width(state))
        except TraceError:
            self._act = Program(act, buffers, "eager", 1)

    def __call__(self) -> Array:
        try:
            return self._play()
        except EnvError as error:
            raise RunError(f"{error}, during evaluation.") from error

    def close(self) -> None:
        self._envs.close()

    def _play(self) -> Array:
        envs, slots = self._envs, self._slots
        returns = np.zeros((1 + len(self.score.groups), self._members, self._episodes))
        # Each slot plays a fixed share. Taking the first to finish would favour short episodes.
        upcoming = {s: s % slots for s in range(envs.count) if s % slots < self._episodes}
        self._clock.zero_()
        envs.start()
        envs.longest = self._longest
        # A vector environment can't restart one episode that we cut off, so it plays in rounds.
        in_rounds, waiting = not isinstance(envs, SerialEnvs), set[int]()
        while upcoming:
            if isinstance(envs, SerialEnvs):
                envs.active = list(upcoming)
            elif waiting.issuperset(upcoming):
                envs.abandon(list(range(envs.count)))
                waiting.clear()
            self._act()
            for episode in envs.step(self._action):
                slot, _, length = episode
                if length == self._longest and self._unasked_limit:
                    self._unasked_limit = False
                    notify(f"An episode didn't end, and was cut off after {length:,} steps.")
                if slot in upcoming and slot not in waiting:
                    waiting |= {slot} if in_rounds else set()
                    returns[:, slot // slots, upcoming[slot]] = self.score(episode)
                    upcoming[slot] += slots
                    if upcoming[slot] >= self._episodes:
                        del upcoming[slot]
        return returns
