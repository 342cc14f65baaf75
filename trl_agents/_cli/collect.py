"""`trl-agents collect`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from trl_agents._cli.flags import parse


@dataclass
class Options:
    """Record seeded episodes of a run's policy as a Minari data set, which `train --data` reads."""

    dir: tyro.conf.Positional[Path]
    """The run folder."""
    out: Path
    """A new folder for the data set."""
    episodes: int = 100
    """How many to record."""
    policy: Literal["greedy", "exploring", "random"] = "greedy"
    """Exploring acts as training did. Random takes only the environment from the run."""
    checkpoint: str = "latest"
    """latest, best, step:N or episode:N."""
    member: int | None = None
    """Which member of a population plays, counting from 0."""
    seed: int = 0
    """Chooses the episodes, and the random actions."""
    max_steps: int | None = None
    """Cut episodes off at this length."""
    changed_code: bool = False
    """Take the weights although the code that made them has been edited."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "collect", arguments)[0]

    from trl_agents._tools.collect import record

    returns, steps = record(
        options.dir,
        options.out,
        options.episodes,
        options.policy,
        options.checkpoint,
        options.member,
        options.seed,
        options.max_steps,
        options.changed_code,
    )
    print(
        f"Recorded {len(returns):,} episodes, {steps:,} steps in all, with mean return "
        f"{sum(returns) / len(returns):.1f}. Saved in {options.out}"
    )
