"""`trl-agents export`"""

from dataclasses import dataclass
from pathlib import Path

import tyro

from trl_agents._cli.flags import parse


@dataclass
class Options:
    """Write a run's greedy policy as a file that runs without this package."""

    dir: tyro.conf.Positional[Path]
    """The run folder."""
    out: Path
    """An .onnx or .pt2 file."""
    checkpoint: str = "latest"
    """latest, best, step:N or episode:N."""
    member: int | None = None
    """Which member of a population, counting from 0."""
    changed_code: bool = False
    """Take the weights although the code that made them has been edited."""


def main(arguments: list[str]) -> None:
    options, _ = parse(Options, "export", arguments)

    from trl_agents._tools.export import export_run

    wrappers = export_run(
        options.dir, options.out, options.checkpoint, options.member, options.changed_code
    )
    print(f"Saved in {options.out}")
    if wrappers:
        print(f"Put these wrappers around its environment, innermost first: {', '.join(wrappers)}")
