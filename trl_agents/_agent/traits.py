"""All that a run needs to know of an agent, besides its functions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from trl_agents._envs.actions import Actions
from trl_agents._envs.spaces import Spaces
from trl_agents._settings.experience import Experience
from trl_agents._settings.shares import Share, as_share
from trl_agents._torch import tree
from trl_agents._torch.tree import Nest, Path
from trl_agents.schedules import Schedule


class ScheduleEntry(NamedTuple):
    """A schedule, and where it is in a state.

    Attributes:
        path: Its first value, which a function lacks. Its other numbers are named after that.
        clock: What it counts.
        ticks: How far that goes in an update. None if it counts steps.
        every: The clock moves only in each `every`-th update.
    """

    schedule: Schedule | Callable[[Tensor], Tensor | float]
    path: Path
    clock: Path
    ticks: int | None
    every: int = 1

    @property
    def share(self) -> Share | None:
        return as_share(self.schedule.steps) if isinstance(self.schedule, Schedule) else None

    def part(self, name: str) -> Path:
        return (*self.path[:-1], f"{self.path[-1]}_{name}")

    def under(self, *place: str) -> "ScheduleEntry":
        return self._replace(path=(*place, *self.path), clock=(*place, *self.clock))


@dataclass(frozen=True, kw_only=True)
class Traits:
    """The facts about an agent.

    Attributes:
        actions: The form of its actions. None for an agent without an environment.
        experience: What it learns from.
        objectives: The metrics that are minimised.
        stored: What `update` needs of the results of `act`.
        minibatches: A batch's size must be a multiple of this.
        time_axis: The batch dimension that its value estimator sums over, if it does.
        carried: The entries of its state that belong to an episode. A run keeps one of each for
            every environment, and `act` resets it where `is_init` is set.
        recurrent: Those of them that greedy play needs too, each with its first value.
        in_sequences: Whether it must learn from [sequences, time].
        reads_returns: Whether it wants each transition's discounted return so far.
        learners: Where its state holds weights, optimizers and hyperparameters.
        schedules: Its numbers that change with a count.
        groups: The groups whose returns are reported apart.
        judged: Those of them whose mean return is the agent's.
        global_state: The size of its environment's own global state, if it learns from that.
        samples: Whether it makes samples out of nothing, as a generator does.
        origin: What a recipe noted of how it was made, for `origin_of`.
        run_defaults: The settings of a run that suit it.
    """

    name: str
    actions: Actions | None
    experience: Experience
    objectives: frozenset[str]
    stored: tuple[str | Path, ...]
    minibatches: int = 1
    time_axis: int | None = None
    carried: tuple[Path, ...] = ()
    recurrent: Mapping[Path, Tensor] = field(default_factory=dict)
    in_sequences: bool = False
    reads_returns: bool = False
    learners: tuple[Path, ...] = ((),)
    schedules: tuple[ScheduleEntry, ...] = ()
    groups: tuple[str, ...] = ()
    judged: tuple[str, ...] = ()
    global_state: int = 0
    samples: bool = False
    origin: Any = None
    run_defaults: Mapping[str, object] = field(default_factory=dict)

    @property
    def spaces(self) -> Spaces | None:
        return self.actions.spaces if self.actions else None

    def entries(self, state: Nest, role: str) -> dict[Path, Tensor]:
        """The tensors of a role, such as "params", of all its learners."""
        places = [(*learner, role) for learner in self.learners]
        leaves = tree.by_path(state).items()
        return {path: x for path, x in leaves if any(path[: len(p)] == p for p in places)}
