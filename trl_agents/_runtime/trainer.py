"""The mutable shell around an agent's pure steps: its state, environments and memory."""

import functools
from typing import Any

import numpy as np
import torch

from trl_agents._base.errors import InputError
from trl_agents._compose.agent import Agent
from trl_agents._runtime import population, steps
from trl_agents._runtime.envs.base import Arrays, Envs, Finished
from trl_agents._runtime.envs.opening import restore_episodes, saved_episodes
from trl_agents._runtime.memory.base import Memory, as_tensors, copy_into
from trl_agents._runtime.memory.replay import Replay
from trl_agents._runtime.memory.rollout import Rollout
from trl_agents._runtime.population import Member
from trl_agents._settings.run import RunSettings
from trl_agents._storage.checkpoint import Checkpoint
from trl_agents._transforms import tree
from trl_agents._transforms.program import Program

Nest = dict[str, Any]


class Trainer:
    """One member or many. Every tensor has a leading member axis, and changes in place."""

    def __init__(
        self, agent: Agent, members: list[Member], state: Nest, envs: Envs, settings: RunSettings
    ) -> None:
        self.agent, self.members, self.state, self.envs = agent, members, state, envs
        self.steps = 0
        self._settings = settings
        count, device = len(members), state["counters"]["steps"].device
        for own in (state, *state.get("groups", {}).values()):
            if "noise" in own:  # one for each environment
                own["noise"] = torch.stack([own["noise"]] * settings.envs, 1)
        keys = torch.stack([steps.member_keys(member.seed) for member in members]).to(device)

        acting: Nest = {
            "state": state,
            "keys": keys,
            "observation": observation_buffers(envs, count),
        }
        if not agent._on_policy:
            acting["warmup"] = torch.full((count,), settings.warmup, device=device)
        # A first call shows what the steps write, and reports a misfit before anything starts.
        example = steps.act(agent, first_member(acting))
        acting |= {name: blank_like(example[name], count) for name in ("taken", "action")}
        self._action = acting["action"].flatten(0, 1).numpy()
        self.memory = self._memory({k: x.numpy() for k, x in tree.by_path(acting["taken"]).items()})

        learning = {"state": state, "keys": keys, "memory": self.memory.buffers}
        trial = _with_action(first_member(learning), example["taken"]["action"][0])
        self.metric_names = list(steps.learn(agent, self.memory, trial)[1])
        shape = (count, len(self.metric_names))
        self.tally = learning["tally"] = {
            "totals": torch.zeros(shape, device=device),
            "broke_at": torch.zeros(shape, dtype=torch.int64, device=device),
        }
        self._acting, self._learning = acting, learning

    def prepare(self) -> str:
        """Trace and compile the steps. Gives the backend that they run on."""
        width = population.call_width(self.state)
        learn = functools.partial(steps.learn_and_tally, self.agent, self.memory)
        self._learn = Program(learn, self._learning, self._settings.backend, width)
        # After a fallback there is no point in trying, and failing, once more.
        backend = (
            self._settings.backend if self._learn.backend == "compiled" else self._learn.backend
        )
        self._act = Program(functools.partial(steps.act, self.agent), self._acting, backend, width)
        return self._act.backend

    def step(self) -> list[Finished]:
        """One step of every environment, then the updates that are due."""
        self._act()
        envs, before = self.envs, self.steps
        finished = envs.step(self._action)
        if self._settings.clip_rewards:
            for key in envs.spaces.reward_keys:
                np.clip(envs.transition[key], -1, 1, out=envs.transition[key])
        self.memory.add(envs.valid)
        self.steps += self._settings.envs if envs.valid is None else int(envs.valid.sum())
        for _ in range(self.memory.updates_due(before, self.steps)):
            self._learn()
        return finished

    def saved(self) -> Checkpoint:
        parts = {"memory": self.memory.saved(), "envs": saved_episodes(self.envs)}
        return Checkpoint(
            {"state": self.state, "tally": self.tally} | {n: p.tensors for n, p in parts.items()},
            {"steps": self.steps} | {name: part.facts for name, part in parts.items()},
        )

    def restore(self, saved: Checkpoint) -> None:
        tensors, facts = saved.tensors, saved.facts
        if _shapes(tensors["state"]) != _shapes(self.state):
            raise InputError(
                "The checkpoint is of another agent, or of other settings, than these."
            )
        copy_into(self.state, tensors["state"])
        copy_into(self.tally, tensors["tally"])
        self.steps = facts["steps"]
        self.memory.restore(Checkpoint(tensors["memory"], facts["memory"]))
        for slot in restore_episodes(self.envs, Checkpoint(tensors["envs"], facts["envs"])):
            self.memory.cut(*divmod(slot, self._settings.envs))

    def _memory(self, taken: Arrays) -> Memory:
        source = by_member(self.envs.transition, len(self.members)) | taken
        if self.agent._on_policy:
            return Rollout(source, self._settings.rollout, self.envs.valid is not None)
        if self._settings.n_step > 1 and "gamma" not in self.state.get("hyper", {}):
            raise InputError("n_step needs a single agent, whose loss has a value estimator.")
        exponents = {
            short: torch.tensor(
                [m.settings.get(name, getattr(self._settings, name)) for m in self.members]
            )
            for short, name in (("alpha", "priority_alpha"), ("beta", "priority_beta"))
        }
        return Replay(source, self._settings, exponents, self.envs.spaces.stacked)


def by_member(arrays: Arrays, members: int) -> Arrays:
    """Views of arrays with a row for each slot, as [members, environments, ...]."""
    return {key: array.reshape(members, -1, *array.shape[1:]) for key, array in arrays.items()}


def observation_buffers(envs: Envs, members: int) -> Nest:
    return as_tensors(by_member(envs.observation | {("is_init",): envs.is_init}, members))


def first_member(buffers: Nest) -> Nest:
    return tree.map_leaves(lambda leaf: leaf[0], buffers)


def blank_like(example: Any, members: int) -> Any:
    return tree.map_leaves(lambda x: torch.zeros(members, *x.shape, dtype=x.dtype), example)


def _with_action(own: Nest, action: torch.Tensor) -> Nest:
    """An empty memory holds zeros, and zero may be no action of the space."""
    rows = own["memory"].get("rows", own["memory"])
    rows["action"] = action.expand_as(rows["action"])
    return own


def _shapes(nest: Nest) -> dict[tree.Path, torch.Size]:
    return {path: leaf.shape for path, leaf in tree.by_path(nest).items()}
