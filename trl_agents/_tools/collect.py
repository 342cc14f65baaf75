"""Recording a stored policy's episodes as a data set."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from tensordict import TensorDict

from trl_agents import random
from trl_agents._agent.agent import Agent
from trl_agents._base.errors import InputError, RunError
from trl_agents._base.streams import ENVS
from trl_agents._datasets import minari_sets
from trl_agents._envs.batch import Batch, EnvError, Seeds
from trl_agents._envs.hosts.source import HostSource
from trl_agents._envs.source import reporting
from trl_agents._envs.teams import TeamSpaces
from trl_agents._jit import TraceError
from trl_agents._run import machine, population
from trl_agents._run.evaluation import LONGEST_WITHOUT_LIMIT
from trl_agents._run.steppers import Stepper, stepper
from trl_agents._settings.fields import checked
from trl_agents._settings.limits import EPISODES
from trl_agents._store.files import new_folder
from trl_agents._store.loading import StoredRun, one_member
from trl_agents._torch import tree
from trl_agents._torch.threads import ThreadPool
from trl_agents._torch.tree import Nest
from trl_agents._training.collecting import Collecting
from trl_agents.random import Key

Play = Literal["greedy", "exploring", "random"]


def record(
    folder: Path,
    out: Path,
    episodes: int,
    policy: Play,
    checkpoint: str,
    member: int | None,
    seed: int,
    max_steps: int | None,
    changed_code: bool,
) -> tuple[list[float], int]:
    """Gives each episode's return, and the number of steps."""
    episodes = checked("episodes", episodes, int, low=1, high=EPISODES)
    seed = checked("seed", seed, int, low=0)
    max_steps = max_steps if max_steps is None else checked("max_steps", max_steps, int, low=1)
    stored = StoredRun.open(folder, changed_code=changed_code or policy == "random")
    agent, source = stored.agent, reporting(stored.env_source(), ())
    if isinstance(source, HostSource):
        source.in_own_units = True
        with contextlib.closing(source.make()) as bare:
            source.spec = bare.spec
    name = minari_sets.id_for(out := out.expanduser())
    if isinstance(source.spaces, TeamSpaces) or source.num_envs:
        raise InputError("A Minari data set is of one agent, in single environments.")
    if policy == "random":
        if member is not None or checkpoint != "latest":
            raise InputError("A random policy has no use for --member or --checkpoint.")
        state = tree.as_nest(agent.init(random.key(seed)))
    else:
        state = tree.as_nest(one_member(stored.folder, checkpoint, member))
    longest = max_steps or source.time_limit or LONGEST_WITHOUT_LIMIT
    seeds, returns = Seeds((seed,), source.at_once(episodes), "collect"), list[float]()
    with (
        new_folder(out) as partial,
        contextlib.closing(source.open(seeds, longest=longest)) as envs,
        machine.using_threads(machine.threads_for(population.weight_count(agent, state))),
    ):
        first = (process := _Recording(agent, envs, policy)).start(state, random.key(seed))
        player = stepper(process, tree.map_leaves(lambda x: x[None].clone(), first))
        try:
            player.prepare("traced" if envs.traceable else "eager", 1, ThreadPool(1))
        except TraceError:
            player.prepare("eager", 1, ThreadPool(1))
        played, about = _episodes(player, envs, episodes, returns), f"{agent.traits.name}, {policy}"
        try:
            steps = minari_sets.write(partial, name, played, source, longest, about)
        except EnvError as error:
            raise RunError(f"{error}, after {len(returns):,} episodes.") from error
    return returns, steps


class _Recording(Collecting):
    """Keeps the "last" step of each environment."""

    def __init__(self, agent: Agent, envs: Batch, policy: Play) -> None:
        super().__init__(agent, envs)
        self.explores = policy != "greedy"
        self.warmup = sys.maxsize if policy == "random" else 0

    def start(self, agent_state: Nest, key: Key) -> Nest:
        state = super().start(agent_state, key)
        return self.absorb(state, self.act(state).taken, self.envs.blank_outcome())

    def episodes_key(self, keys: Key) -> Key:
        """Other episodes than those of training and evaluation."""
        return random.split(keys[ENVS], 3)[2]

    def absorb(self, state: Nest, taken: Nest, outcome: Nest) -> Nest:
        rows = self.transitions(taken | {"action": self.actions.playable(taken["action"])}, outcome)
        ending = {name: outcome[name] for name in ("length", "score")}
        return state | {"last": {"rows": tree.as_nest(rows), **ending}}


def _episodes(
    player: Stepper, envs: Batch, count: int, returns: list[float]
) -> Iterator[TensorDict]:
    """Each slot plays a fixed share. Taking the first to finish would favour short episodes."""
    last = tree.first_row(player.state["last"])
    columns = {key: x.numpy() for key, x in tree.by_path(last["rows"]).items()}
    left = {slot: len(range(slot, count, envs.count)) for slot in range(envs.count)}
    steps = {slot: {key: [] for key in columns} for slot in left}  # type: ignore[var-annotated]
    player.start()
    while left:
        player.step()
        for slot in list(left):
            for key, column in columns.items():
                steps[slot][key].append(column[slot].copy())
            if length := int(last["length"][slot]):
                player.check()
                returns.append(float(last["score"][slot]))
                rows = ((key, torch.from_numpy(np.stack(x))) for key, x in steps[slot].items())
                yield TensorDict(tree.from_paths(rows), [length])
                steps[slot], left[slot] = {key: [] for key in columns}, left[slot] - 1
                if not left[slot]:
                    del left[slot]
                    envs.rest_all_but(list(left))
