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
from trl_agents._envs.spaces import Array
from trl_agents._envs.teams import TeamSpaces
from trl_agents._run import machine, population
from trl_agents._run.episodes import Player
from trl_agents._run.evaluation import LONGEST_WITHOUT_LIMIT, checked_episodes
from trl_agents._store.files import new_folder
from trl_agents._store.loading import StoredRun, chosen_members, one_member
from trl_agents._torch import tree
from trl_agents._torch.tree import Nest
from trl_agents._training.collecting import Collecting
from trl_agents.random import Key

Play = Literal["greedy", "exploring", "random"]


def record(
    dir: Path,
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
    episodes, seed, max_steps = checked_episodes(episodes, seed, max_steps)
    stored = StoredRun.open(dir, changed_code=changed_code or policy == "random")
    agent, source = stored.agent, reporting(stored.env_source(), ())
    if isinstance(source, HostSource):
        source.in_own_units = True
        with contextlib.closing(source.make()) as bare:
            source.spec = bare.spec
    name = minari_sets.id_for(out := out.expanduser())
    if isinstance(source.spaces, TeamSpaces) or source.num_envs:
        raise InputError("A Minari data set is of one agent, in single environments.")
    state = tree.by_path(agent.init(random.key(seed)))
    values = list(
        map(population.env_values, (stored.folder.newest_facts() or {}).get("members", [{}]))
    )
    if policy == "random":
        if any(values) and len(chosen_members(member, len(values))) > 1:
            raise InputError("The members' environments differ. Choose one with --member.")
        if (member is not None and not any(values)) or checkpoint != "latest":
            raise InputError("A random policy has no use for --member or --checkpoint.")
    else:  # its noise belongs to the episodes of its run
        blank = {path: state[path] for path in agent.traits.carried}
        state = tree.by_path(one_member(stored.folder, checkpoint, member)) | blank
    nest = tree.from_paths(state.items())
    longest = max_steps or source.time_limit or LONGEST_WITHOUT_LIMIT
    seeds, returns = Seeds((seed,), source.at_once(episodes), "collect"), list[float]()
    with (
        new_folder(out) as partial,
        contextlib.closing(source.open(seeds, longest=longest)) as envs,
        machine.using_threads(machine.threads_for(population.weight_count(agent, nest))),
    ):
        first = (process := _Recording(agent, envs, policy)).start(nest, random.key(seed))
        first["envs"] = envs.with_values(first["envs"], values[member or 0])
        player = Player(process, tree.map_leaves(lambda x: x[None].clone(), first))
        player.prepare("traced")
        played, about = _episodes(player, episodes, returns), f"{agent.traits.name}, {policy}"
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


def _episodes(player: Player, count: int, returns: list[float]) -> Iterator[TensorDict]:
    last = tree.first_row(player.stepper.state["last"])
    columns = {key: x.numpy() for key, x in tree.by_path(last["rows"]).items()}
    # The steps of each episode that is under way, by its slot.
    steps: dict[int, list[list[Array]]] = {slot: [] for slot in range(len(last["length"]))}
    for ended in player.play(count):
        for slot, episode in steps.items():
            episode.append([column[slot].copy() for column in columns.values()])
        for slot, number in ended.items():
            player.stepper.check()
            returns.append(float(last["score"][slot]))
            stacked = (torch.from_numpy(np.stack(x)) for x in zip(*steps[slot], strict=True))
            yield TensorDict(
                tree.from_paths(zip(columns, stacked, strict=True)), [len(steps[slot])]
            )
            steps[slot] = []
            if number + len(last["length"]) >= count:  # it has played its share
                del steps[slot]
