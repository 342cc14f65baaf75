"""Playing a policy greedily, on seeded episodes."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import torch

from trl_agents import random
from trl_agents._agent.agent import Agent, State, check_is_state
from trl_agents._base.errors import InputError, RunError, notify
from trl_agents._base.streams import ENVS
from trl_agents._envs.batch import Batch, EnvError, EnvSource, Purpose, Seeds
from trl_agents._envs.source import EnvLike, reporting
from trl_agents._envs.spaces import Array, Spaces
from trl_agents._jit import Backend
from trl_agents._run import machine, population
from trl_agents._run.episodes import Player
from trl_agents._run.video import recording
from trl_agents._settings.fields import checked
from trl_agents._settings.limits import EPISODES
from trl_agents._torch import devices, tree
from trl_agents._torch.tree import Nest
from trl_agents._training.assembly import source_for
from trl_agents._training.collecting import Collecting, check_fit, scores
from trl_agents.random import Key

Values = Sequence[Mapping[str, object]]

LONGEST_WITHOUT_LIMIT = 27_000  # the usual limit of an Atari game
_WORTH_COMPILING = 10_000  # calls of a traced step, which take about as long as that


def evaluate(
    agent: Agent,
    state: State,
    env: EnvLike,
    episodes: int = 10,
    *,
    seed: int = 0,
    max_steps: int | None = None,
    env_kwargs: Mapping[str, object] | None = None,
    video: str | Path | None = None,
    wrappers: Sequence[str | type] | None = None,
    info: str | None = None,
) -> Any:
    """The greedy policy's return in each episode: [episodes], or [members, episodes].

    A group's return is the mean over its agents. For several groups, a dict gives each one's.

    Args:
        seed: Chooses the episodes. The same call plays the same ones, and so does every member.
        max_steps: Where an episode is cut off: by default at the environment's own limit, or at
            27,000 if it declares none.
        env_kwargs: Keyword arguments for the environment.
        video: A .gif or .mp4 file for the first episode, of the first member.
        wrappers: Gymnasium wrappers around the environment, innermost first.
        info: A number of each episode's last info, which is given in place of the return.

    Example:
        >>> agent = ta.dqn("CartPole-v1")
        >>> ta.evaluate(agent, agent.init(ta.random.key(0)), "CartPole-v1", episodes=3).shape
        (3,)
    """
    if not isinstance(info, str | None):
        raise InputError(f"info is the name of one number, such as 'is_success', not {info!r}.")
    source = source_for(agent, env, env_kwargs=env_kwargs, wrappers=wrappers)
    source = source if info is None else reporting(source, [info])
    found = evaluate_on(agent, state, source, episodes, seed, max_steps, video)
    return (found.groups or found.overall) if info is None else found.info[info]


class Returns(NamedTuple):
    overall: Array
    groups: dict[str, Array]  # empty unless there are several
    info: dict[str, Array]


def evaluate_on(
    agent: Agent,
    state: State,
    source: EnvSource,
    episodes: int,
    seed: int,
    max_steps: int | None,
    video: str | Path | None = None,
    purpose: Purpose = "evaluate",
    values: Values = (),
) -> Returns:
    """`values` has each member's of the environment's `hyper`, if they have their own."""
    check_fit(agent, source)
    check_is_state(state)
    many = state["counters", "steps"].ndim > 0
    stacked = tree.map_leaves(lambda x: (x if many else x[None]).contiguous(), tree.as_nest(state))
    episodes, seed, max_steps = checked_episodes(episodes, seed, max_steps)
    if video is not None:
        with recording(source, Path(video).expanduser()) as filmed:
            evaluate_on(
                agent, state[0] if many else state, filmed, 1, seed, max_steps, values=values[:1]
            )
    with machine.using_threads(machine.threads_for(population.weight_count(agent, stacked))):
        evaluator = Evaluator(agent, stacked, source, episodes, seed, max_steps, purpose, values)
        with contextlib.closing(evaluator):
            evaluator.prepare("auto" if evaluator.likely_calls >= _WORTH_COMPILING else "traced")
            columns = iter(evaluator() if many else evaluator()[:, 0])
    overall, groups = next(columns), {name: next(columns) for name in agent.traits.groups}
    return Returns(overall, groups, dict(zip(source.spaces.info, columns, strict=True)))


def checked_episodes(count: int, seed: int, max_steps: int | None) -> tuple[int, int, int | None]:
    return (
        checked("episodes", count, int, low=1, high=EPISODES),
        checked("seed", seed, int, low=0),
        None if max_steps is None else checked("max_steps", max_steps, int, low=1),
    )


def evaluation_columns(spaces: Spaces) -> list[str]:
    return ["eval_return", *(f"eval_info/{name}" for name in spaces.info)]


class _Greedy(Collecting):
    """Keeps only the "length" and the "returns" of the episodes that the "last" step ended."""

    explores = False

    def __init__(self, agent: Agent, envs: Batch, purpose: Purpose) -> None:
        super().__init__(agent, envs)
        self._purpose = purpose

    def start(self, agent_state: Nest, key: Key) -> Nest:
        state = super().start(agent_state, key)
        return state | self._last(state, self.envs.blank_outcome())

    def episodes_key(self, keys: Key) -> Key:
        """Other episodes than training's with the same seed."""
        return random.split(keys[ENVS], 4)[get_args(Purpose).index(self._purpose) - 1]

    def absorb(self, state: Nest, taken: Nest, outcome: Nest) -> Nest:
        return (
            state
            | {
                "steps": state["steps"] + 1,
            }
            | self._last(state, outcome)
        )

    def _last(self, state: Nest, outcome: Nest) -> Nest:
        found = scores(self.agent.traits, self.envs.spaces, outcome)
        ended = {"length": outcome["length"], "returns": found}
        return {"last": devices.moved(ended, state["steps"].device)}


class Evaluator:
    """Plays whatever the stacked `state` holds when it is called: [scores, members, episodes].

    To select the best policy, it has episodes, and environments, of its own, so that
    neither the training nor the final score is touched by it.
    """

    def __init__(
        self,
        agent: Agent,
        state: Nest,
        source: EnvSource,
        episodes: int,
        seed: int,
        max_steps: int | None,
        purpose: Purpose,
        values: Values = (),
    ) -> None:
        clock = state["counters"]["steps"]
        self._members, self._episodes, self._slots = len(clock), episodes, source.at_once(episodes)
        self._unasked_limit = not (max_steps or source.time_limit)
        self._longest = max_steps or source.time_limit or LONGEST_WITHOUT_LIMIT
        seeds = Seeds((seed,) * self._members, self._slots, purpose)
        self._envs = source.open(seeds, borrow=purpose != "select", longest=self._longest)
        greedy = _Greedy(agent, self._envs, purpose)
        first = greedy.start({}, random.key(seed, clock.device))
        each = [self._envs.with_values(first["envs"], x) for x in values or [{}] * self._members]
        self._first = tree.map_leaves(
            lambda *x: torch.stack(x), *(first | {"envs": x} for x in each)
        )
        self._player = Player(greedy, tree.map_leaves(torch.clone, self._first) | {"agent": state})
        self._width = population.call_width(agent, state)
        groups, rounds = math.ceil(self._members / self._width), math.ceil(episodes / self._slots)
        # Without a limit, nothing says that episodes are long.
        self.likely_calls = groups * rounds * (1 if self._unasked_limit else self._longest)

    def means(self) -> dict[str, Array]:
        """Plays, and gives each member's mean for each of the `evaluation_columns`."""
        overall, *rest = self().mean(2)
        info = rest[len(rest) - len(self._envs.spaces.info) :]
        return dict(zip(evaluation_columns(self._envs.spaces), [overall, *info], strict=True))

    def prepare(self, backend: Backend) -> None:
        self._player.prepare(backend, self._width)

    def __call__(self) -> Array:
        self._player.refresh()
        try:
            with self._player.stepper.explaining("during evaluation"):
                return self._play()
        except EnvError as error:
            raise RunError(f"{error}, during evaluation.") from error

    def close(self) -> None:
        self._envs.close()

    def _play(self) -> Array:
        state = self._player.stepper.state
        views = [state["last"][x].flatten(0, 1) for x in ("length", "returns")]
        lengths, totals = (x.cpu().numpy() for x in views)
        found = np.zeros((totals.shape[1], self._members, self._episodes))
        for name in ("steps", "envs"):
            tree.map_leaves(torch.Tensor.copy_, state[name], self._first[name])
        for ended in filter(None, self._player.play(self._episodes)):
            if not views[0].is_cpu:
                lengths, totals = (x.cpu().numpy() for x in views)
            for slot, episode in ended.items():
                if lengths[slot] == self._longest and self._unasked_limit:
                    self._unasked_limit = False
                    notify(f"An episode didn't end, and was cut off after {self._longest:,} steps.")
                found[:, slot // self._slots, episode] = totals[slot]
        return found
