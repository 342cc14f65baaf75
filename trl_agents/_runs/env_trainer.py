"""Training in environments: act, step them, remember, and update."""

import functools
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from trl_agents._agent.agent import Agent
from trl_agents._base.errors import InputError, notify
from trl_agents._envs.hosts.base import Arrays, Envs, Finished
from trl_agents._envs.hosts.opening import restore_episodes, saved_episodes
from trl_agents._runs import steps
from trl_agents._runs.population import Member
from trl_agents._runs.storage.checkpoint import Checkpoint
from trl_agents._runs.trainer import Trainer, first_member
from trl_agents._settings.run import RunSettings
from trl_agents._transforms import tree
from trl_agents._transforms.program import Program
from trl_agents._transforms.tree import Nest
from trl_agents.memory._base import Memory, as_tensors
from trl_agents.memory._replay import Replay
from trl_agents.memory._rollout import Rollout


class EnvTrainer(Trainer):
    envs: Envs

    def __init__(
        self, agent: Agent, members: list[Member], state: Nest, envs: Envs, settings: RunSettings
    ) -> None:
        super().__init__(agent, members, state, settings)
        self.envs, self.signature, count = envs, envs.spaces.signature(), len(members)
        for own in (state, *state.get("groups", {}).values()):
            if "noise" in own:  # one for each environment
                own["noise"] = torch.stack([own["noise"]] * settings.envs, 1)

        acting: Nest = {"state": state, "keys": self._keys}
        acting["observation"] = observation_buffers(envs, count)
        if not agent.traits.experience.on_policy:
            acting["warmup"] = torch.full((count,), settings.warmup, device=self._device)
        # A first call shows what the step writes, and reports a misfit before anything starts.
        example = steps.act(agent, first_member(acting))
        acting |= {name: blank_like(example[name], count) for name in ("taken", "action")}
        self._acting, self._action = acting, acting["action"].flatten(0, 1).numpy()
        self.memory = self._memory({k: x.numpy() for k, x in tree.by_path(acting["taken"]).items()})

        blank = first_member(self.memory.buffers)
        rows = blank.get("rows", blank)  # they hold zeros, and zero may be no action of the space
        rows["action"] = example["taken"]["action"][0].cpu().expand_as(rows["action"])
        self._learn_from(self.memory, blank)
        if not agent.traits.experience.on_policy:
            self._check_replay_options(blank)

    def start(self) -> None:
        self.envs.start()

    def prepare(self) -> str:
        used = super().prepare()
        # After a fallback there is no point in trying, and failing, once more.
        backend = self._settings.backend if used == "compiled" else used
        act = functools.partial(steps.act, self.agent)
        self._act = Program(act, self._acting, backend, self._width)
        self.read |= self._act.read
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
        own, parts = (
            super().saved(),
            {"memory": self.memory.saved(), "envs": saved_episodes(self.envs)},
        )
        return Checkpoint(
            own.tensors | {name: part.tensors for name, part in parts.items()},
            own.facts | {name: part.facts for name, part in parts.items()},
        )

    def restore(self, saved: Checkpoint) -> None:
        super().restore(saved)
        tensors, facts = saved.tensors, saved.facts
        self.memory.restore(Checkpoint(tensors["memory"], facts["memory"]))
        for slot in restore_episodes(self.envs, Checkpoint(tensors["envs"], facts["envs"])):
            self.memory.cut(*divmod(slot, self._settings.envs))

    def _check_replay_options(self, blank: Nest) -> None:
        """A loss that ignores what these add to a batch would learn something else, unseen."""
        s, state, key = self._settings, TensorDict(first_member(self.state), []), self._keys[0, 0]

        def ignores(name: str) -> bool:
            batch = self.memory.batch(blank, state.get("hyper", {}), key.cpu()).to(key.device)
            spoilt = batch.clone().set(name, batch[name] * torch.nan)
            try:
                first, second = (self.agent.update(state, x, key)[1] for x in (batch, spoilt))
            except RuntimeError:  # it noticed
                return False
            return bool((first == second).all())

        if s.n_step > 1 and state["hyper", "gamma"] != 1 and ignores("steps_to_next_obs"):
            raise InputError(
                "n_step needs a loss that raises gamma to the batch's 'steps_to_next_obs', and "
                "this one doesn't."
            )
        if s.prioritized and ignores("priority_weight"):
            notify("This loss ignores 'priority_weight', so nothing corrects for the priorities.")

    def _memory(self, taken: Arrays) -> Memory:
        s, source = self._settings, by_member(self.envs.transition, len(self.members)) | taken
        if self.agent.traits.experience.on_policy:
            return Rollout(source, s.rollout, self.envs.valid is not None)
        if s.n_step > 1 and "gamma" not in self.state.get("hyper", {}):
            raise InputError("n_step needs a single agent, whose loss has a value estimator.")
        exponents = {
            short: torch.tensor([m.settings.get(name, getattr(s, name)) for m in self.members])
            for short, name in (("alpha", "priority_alpha"), ("beta", "priority_beta"))
        }
        return Replay(source, s, exponents, self.envs.spaces.stacked)


def by_member(arrays: Arrays, members: int) -> Arrays:
    """Views of arrays with a row for each slot, as [members, environments, ...]."""
    return {key: array.reshape(members, -1, *array.shape[1:]) for key, array in arrays.items()}


def observation_buffers(envs: Envs, members: int) -> Nest:
    return as_tensors(by_member(envs.observation | {("is_init",): envs.is_init}, members))


def blank_like(example: Any, members: int) -> Any:
    return tree.map_leaves(lambda x: torch.zeros(members, *x.shape, dtype=x.dtype), example)
