"""How long a run is, for the schedules that are a share of it and for those that would run out."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from trl_agents._agent.traits import ScheduleEntry, Traits
from trl_agents._base.errors import InputError
from trl_agents._torch import tree
from trl_agents._torch.tree import Nest
from trl_agents._training.assembly import Process
from trl_agents._training.updates import on_memory
from trl_agents.memory import Dataset, Replay
from trl_agents.memory._user_replay import UserReplay

ENDLESS = 2**60  # the steps of a run that is only timed


@dataclass(frozen=True)
class Length:
    steps: int
    updates: int

    @classmethod
    def of(cls, process: Process, steps: int, state: Nest) -> "Length":
        """`state` is one member's. For a memory of the user's, the updates are an estimate."""
        memory, ends = process.memory, (torch.tensor(0), torch.tensor(steps))
        at_once = int(on_memory(memory.updates_due, state, *ends))
        if isinstance(memory, Replay | UserReplay | Dataset) or at_once > 1:
            return cls(steps, at_once)
        envs = process.envs.count if process.envs else 1
        return cls(steps, math.ceil(steps / envs) // memory.period)

    def on_clock_of(self, entry: ScheduleEntry) -> int:
        return self.steps if entry.ticks is None else self.updates * entry.ticks


def fit_schedules(traits: Traits, state: Nest, length: Length, anew: bool) -> None:
    """Make each share one of `length`, in place. In a new run it starts from where its clock is."""
    leaves = tree.by_path(state)
    for entry in traits.schedules if length.steps != ENDLESS else ():
        if share := entry.share:
            leaves[entry.part("steps")].fill_(share.of(length.on_clock_of(entry)))
            if anew:
                leaves[entry.part("from")].copy_(leaves[entry.clock])


def check_rates_last(traits: Traits, state: Nest, ahead: Length) -> None:
    """Refuse to go so far `ahead` if a learning rate would be left at 0 before that."""
    leaves = tree.by_path(state)
    for entry in (x for x in traits.schedules if x.path[-1].endswith(".lr")):
        count = leaves[entry.clock] - leaves.get(entry.part("from"), torch.tensor(0))
        more = ahead.on_clock_of(entry) // entry.every
        if callable(entry.schedule):
            count = count.max()
            spent, steps = _runs_out(entry.schedule, count, more)
        else:
            # A whole run's fits, but for a last step of many environments, or a wrong estimate.
            fits, steps = (
                entry.share and entry.share.percent >= 100,
                leaves[entry.part("steps")],
            )
            needed = count * 0.99 - 64 if fits else count + more
            spent = (needed > steps) & (leaves[entry.part("end")] == 0) & (leaves[entry.path] != 0)
        if spent.any():
            raise InputError(
                f"The learning rate {entry.path[-1]} is 0 from count {int(steps[spent][0]):,} of "
                f"its schedule, and this run goes to {int(count[spent][0]) + more:,}. Those steps "
                "would teach nothing. Make the schedule '100%' of the run, as with "
                "--lr-decay-updates 100%, or let it end above 0. To go on from a folder with that, "
                "use `train --from`."
            )


def _runs_out(
    rate: Callable[[Tensor], Tensor | float], count: Tensor, more: int
) -> tuple[Tensor, Tensor]:
    """Whether it falls to 0 for the last tenth of `more` counts, and about where it does."""
    last = int(count) + more - 1
    counts = [last * k // 100 for k in range(101)] if more >= 10 else []
    live = [n for n in counts if float(rate(count.new_tensor(n)))]
    end = min((n for n in counts if live and n > live[-1]), default=last + 1)
    return count.new_tensor(end) <= last - more // 10, count.new_tensor(end)
