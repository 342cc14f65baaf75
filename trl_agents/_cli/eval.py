"""`trl-agents eval`"""

import contextlib
import json
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

from trl_agents._cli.flags import StoredPolicy, flags_for, parse
from trl_agents._cli.report import member_label
from trl_agents._settings.run import RunSettings


@dataclass
class Options(StoredPolicy):
    """Play a run's policy greedily, on seeded episodes: the same call gives the same returns."""

    episodes: int = 10
    """Episodes for each member."""
    seed: int = 0
    """Chooses the episodes."""
    env: str | None = None
    """Play on this environment, which has the same spaces: a pure one's original, for example. It
    gets the run's env_kwargs, unless --env-kwargs gives others."""
    max_steps: int | None = None
    """Cut episodes off at this length."""
    video: Path | None = None
    """Record the first episode, of the first member that is played, as a .gif or .mp4 file."""
    json: bool = False
    """Print JSON, and nothing else, on standard output."""


def main(arguments: list[str]) -> None:
    options, given = parse(
        Options,
        "eval",
        arguments,
        flags_for(RunSettings.schema(), ["env_kwargs", "info"], {"info": "the run's own"}),
    )
    with contextlib.redirect_stdout(sys.stderr):  # an environment may print
        from trl_agents._tools.scoring import score

        result = score(
            options.dir,
            options.episodes,
            options.checkpoint,
            options.member,
            options.seed,
            options.max_steps,
            options.video,
            options.env,
            given.get("env_kwargs"),
            RunSettings.schema().read("info", given.get("info", ())),
            options.changed_code,
        )
    if options.json:
        print(json.dumps(result))
        return
    for member in result["members"]:
        returns, steps = member.pop("returns"), member.pop("steps")
        groups, info = member.pop("groups", {}), member.pop("info", {})
        print(
            f"{member_label(member)}: mean return {statistics.fmean(returns):.1f} "
            f"(deviation {statistics.pstdev(returns):.1f}) over {len(returns)} episodes, "
            f"after {steps:,} steps"
        )
        for name, of_group in groups.items():
            print(f"  {name}: {statistics.fmean(of_group):.1f} for each agent")
        for name, values in info.items():
            print(f"  {name}: {statistics.fmean(values):.3g}")
