"""`trl-agents export`"""

from dataclasses import dataclass
from pathlib import Path

from trl_agents._cli.flags import StoredPolicy, parse


@dataclass
class Options(StoredPolicy):
    """Write a run's greedy policy as a file that runs without this package."""

    out: Path
    """An .onnx or .pt2 file."""


def main(arguments: list[str]) -> None:
    options, _ = parse(Options, "export", arguments)

    from trl_agents._tools.export import export_run

    wrappers = export_run(
        options.dir, options.out, options.checkpoint, options.member, options.changed_code
    )
    print(f"Saved in {options.out}")
    if wrappers:
        print(f"Put these wrappers around its environment, innermost first: {', '.join(wrappers)}")
