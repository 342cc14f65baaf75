"""What training gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from torchrl.data import TensorDictReplayBuffer

from trl_agents._agent.agent import Agent, State
from trl_agents._run.population import Member
from trl_agents._settings.config import Config
from trl_agents._store.checkpoint import Checkpoint
from trl_agents._store.folder import Row


@dataclass(frozen=True, eq=False)
class Run:
    """A finished run.

    Attributes:
        agent: The agent that was trained.
        state: The latest state. A population's has a leading axis, and `state[k]` is member k's.
        best: Like `state`, at each member's best evaluation. None if there was no evaluation.
        replay: Every member's transitions. None for an on-policy agent.
        metrics: The rows of `metrics.csv`, as dicts.
        members: Each member's `seed`, and its values of the varied `settings`.
        diverged: What went wrong, for each member that diverged, by its index.
        steps: Environment steps for each member.
        backend: The one that was used.
        out: The run folder, if there is one.
        config, checkpoint: What `ta.save` writes. Their contents may change between releases.
    """

    agent: Agent = field(repr=False)
    state: State = field(repr=False)
    best: State | None = field(repr=False)
    replay: TensorDictReplayBuffer | None = field(repr=False)
    metrics: list[Row] = field(repr=False)
    members: list[Member]
    diverged: dict[int, str]
    steps: int
    backend: str
    out: Path | None
    config: Config = field(repr=False)
    checkpoint: Checkpoint = field(repr=False)


# Gets a row of metrics for each member, whenever they are logged. Returning True stops the run.
Callback = Callable[[list[Row]], bool | None]


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped a run, after it was saved. `run` is how far it got."""

    def __init__(self, signal: int, run: Run) -> None:
        advice = f" Continue with: trl-agents resume {run.out}" if run.out else ""
        super().__init__(f"Stopped at step {run.steps:,}.{advice}")
        self.signal, self.run = signal, run
