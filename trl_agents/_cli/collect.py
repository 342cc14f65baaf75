"""`trl-agents collect`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from trl_agents._cli.flags import StoredPolicy, parse


@dataclass
class Options(StoredPolicy):
    """Record seeded episodes of a run's policy as a Minari data set, which `train --data` reads."""

    out: Path
    """A new folder for the data set."""
    episodes: int = 100
    """How many to record."""
    policy: Literal["greedy", "exploring", "random"] = "greedy"
    """Exploring acts as training did. Random takes only the environment from the run."""
    seed: int = 0
    """Chooses the episodes, and the random actions."""
    max_steps: int | None = None
    """Cut episodes off at this length."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "collect", arguments)[0]

    from trl_agents._tools.collect import record

    returns, steps = record(**vars(options))
    print(
        f"Recorded {len(returns):,} episodes, {steps:,} steps in all, with mean return "
        f"{sum(returns) / len(returns):.1f}. Saved in {options.out}"
    )
