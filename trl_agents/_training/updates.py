"""Updates from a memory, and the tally of their metrics."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from trl_agents import random
from trl_agents._agent.agent import Agent
from trl_agents._agent.batches import IGNORES_STEPS
from trl_agents._agent.update import time_order
from trl_agents._agent.update.epochs import dry_run
from trl_agents._agent.update.skipping import Skipping
from trl_agents._base.errors import InputError
from trl_agents._base.streams import SAMPLE, UPDATE
from trl_agents._datasets.transitions import STEPS
from trl_agents._torch import devices, tree
from trl_agents._torch.tree import Nest
from trl_agents.memory import Memory

T = TypeVar("T")

SUMS = ("totals", "skipped", "ended")  # the parts of a tally that start anew with each report


class Learner:
    """Samples a run's memory, and updates its agent on each batch.

    Its part of the state's "tally" has each metric's sum, and the step at which it broke. It
    also counts the updates that "skipped" each metric, as a phase or a stage may not be due.

    Args:
        state: One with an empty memory. An update on it names the metrics, and reports a misfit.
        action: Any action of the agent's, since the zeros of an empty memory may be none.
    """

    def __init__(
        self, agent: Agent, memory: Memory, state: Nest, action: Nest | None = None
    ) -> None:
        self.agent, self.memory = agent, memory
        batch = self._batch(state)
        if agent.traits.experience.on_policy and batch.ndim < 2:
            raise InputError(
                f"This agent learns from rollouts, as [environments, time], and a "
                f"{type(memory).__name__} gives it single rows."
            )
        if agent.traits.in_sequences and batch.ndim < 2:
            raise InputError(
                f"A recurrent agent learns from sequences, and {memory!r} gives it single rows."
            )
        time_order.check_has_time(agent.traits.time_axis, batch, sampled=True)
        if batch.ndim > 1:
            time_order.check_time_is_last(agent.traits.time_axis, batch, "A run's batches")
        for key, x in tree.by_path(action or {}).items():
            batch[key] = x.to(batch[key].device).expand_as(batch[key])
        self._skipping = Skipping()
        with self._skipping.applied(), dry_run():
            metrics = self._update(state, batch)[1]
        on_memory(memory.revised, state, batch, metrics)
        self.names = sorted(name for name, value in metrics.items() if not value.ndim)
        if action is not None or STEPS in batch:
            self.check_additions(state, batch)

    def blank_tally(self, device: torch.device) -> Nest:
        # In float32, a sum of millions of updates would round each further one badly.
        totals = torch.zeros(len(self.names), dtype=torch.float64, device=devices.home(device))
        return {"totals": totals} | {n: totals.long().to(device) for n in ("broke_at", "skipped")}

    def learn(self, state: Nest) -> Nest:
        """One update."""
        return self.learn_from(state, self._batch(state))[0]

    def learn_from(self, state: Nest, batch: TensorDictBase) -> tuple[Nest, TensorDict]:
        """The state after an update on `batch`, and the update's metrics."""
        tally = state["tally"]
        with self._skipping.applied():
            agent, metrics = self._update(state, batch)
        if pairs := {name: metrics[name] for name in self.names if metrics[name].ndim}:
            metrics = metrics.copy().update({name: pair[0] for name, pair in pairs.items()})
            never = torch.zeros_like(tally["skipped"][0])
            skipped = [1 - pairs[x][1].long() if x in pairs else never for x in self.names]
            tally = tally | {"skipped": tally["skipped"] + torch.stack(skipped)}
        if self.names:  # stages may report nothing
            values = torch.stack([metrics[name].float() for name in self.names])
            settled = values.isfinite() | (tally["broke_at"] > 0)
            broke_at = torch.where(settled, tally["broke_at"], state["agent"]["counters"]["steps"])
            totals = tally["totals"] + values.to(tally["totals"].device)
            tally = tally | {"totals": totals, "broke_at": broke_at}
        return state | {
            "agent": tree.as_nest(agent),
            "memory": on_memory(self.memory.revised, state, batch, metrics),
            "tally": tally,
        }, metrics

    def _batch(self, state: Nest) -> TensorDictBase:
        hyper = state["agent"].get("hyper", {})
        return on_memory(self.memory.sample, state, _key(state, SAMPLE), hyper)

    def _update(self, state: Nest, batch: TensorDictBase) -> tuple[TensorDict, TensorDict]:
        key = _key(state, UPDATE)
        on_device = batch.exclude("index").apply(lambda leaf: leaf.to(key.device))
        agent = tree.as_tensordict(state["agent"])
        if self.memory.burn_in:
            on_device = self.agent.burned_in(agent, on_device, self.memory.burn_in, key)
        return self.agent.update(agent, on_device, key)

    def check_additions(self, state: Nest, batch: TensorDictBase) -> None:
        """A loss that ignores what a replay adds to a batch would learn something else, unseen."""

        @dry_run()
        def results_of(batch: TensorDictBase) -> tuple[TensorDict, TensorDict]:
            return self._update(state, batch)

        def ignores(name: str) -> bool:
            if name not in batch:
                return False
            try:
                after, found = results_of(batch.copy().set(name, batch[name] * torch.nan))
            except RuntimeError:  # it noticed
                return False
            usual, metrics = results_of(batch)
            return bool((found == metrics).all()) and tree.equal(after, usual)

        if state["agent"].get("hyper", {}).get("gamma") != 1 and ignores(STEPS):
            raise InputError(IGNORES_STEPS)
        if self.memory.corrects and ignores("priority_weight"):
            raise InputError(
                "This loss ignores 'priority_weight', so nothing would correct for the priorities. "
                "Use one that reads it, or do without the correction: set priority_beta to 0."
            )


def on_memory(method: Callable[..., T], state: Nest, *arguments: object) -> T:
    """Call one of a memory's functions on its part of `state`, on the device where that lies."""
    memory = state.get("memory", {})
    device = devices.of(memory, state["steps"].device)
    leaves, structure = tree.flatten(arguments)
    moved = tree.unflatten([leaf.to(device) for leaf in leaves], structure)
    with devices.on(device):
        return method(memory, *moved)


def due_updates(memory: Memory, state: Nest, before: Tensor) -> Tensor:
    """How many there are, now that the steps have gone from `before` to those of `state`."""

    def due(*arguments: Any) -> Tensor:
        return torch.as_tensor(memory.updates_due(*arguments)).long()

    return on_memory(due, state, before, state["steps"])


def _key(state: Nest, stream: int) -> random.Key:
    return random.fold_in(state["keys"][stream], state["agent"]["counters"]["updates"])
